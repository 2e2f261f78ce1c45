"""Models of any size, for whatever reads only a header: their weights are a hole in the file."""

import os
from unittest.mock import patch

import numpy as np

from manyslot.bench import random_model


def write_hollow_model(path, shape, quant="Q4_K_M"):
    def write_header(partial, header, tensors):
        for tensor in tensors:
            header.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.nbytes, tensor.kind)
        header.write_header_to_file(partial)
        header.write_kv_data_to_file()
        header.write_ti_data_to_file()
        header.close()
        sizes = [partial.stat().st_size, *(tensor.nbytes for tensor in tensors)]
        os.truncate(partial, sum(header.ggml_pad(size, header.data_alignment) for size in sizes))

    with patch.object(random_model, "write_gguf", write_header):
        return random_model.write_random_model(path, shape, quant)
