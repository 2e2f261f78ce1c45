"""A model in parts is the same model, and each way of getting the parts wrong is named."""

from contextlib import closing

import gguf
import numpy as np
import pytest

from manyslot.native.errors import StartupError
from manyslot.native.files.gguf_file import GgufFile
from tests.server.talk import complete, speaking_to
from tests.support.models import random_tokens
from tests.support.runners import alone, open_runner
from tests.support.server import running_server


def split(model, folder, **options):
    reader = gguf.GGUFReader(model)
    with closing(gguf.GGUFWriter(folder / "model.gguf", "llama", split_max_tensors=8, **options)) as writer:
        for field in reader.fields.values():
            if not field.name.startswith(("GGUF.", "general.architecture")):
                writer.add_key_value(field.name, field.contents(), field.types[0], field.types[-1])
        for tensor in reader.tensors:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
        writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    return sorted(folder.glob("model-*.gguf"))


@pytest.mark.parametrize("first_has_no_tensors", [False, True])
def test_the_parts_give_the_same_bits(tiny_model, tmp_path, first_has_no_tensors):
    first, *_ = split(tiny_model, tmp_path, small_first_shard=first_has_no_tensors)
    with open_runner(tiny_model) as whole, open_runner(first) as parts:
        assert np.array_equal(alone(whole, random_tokens(40, 1000)), alone(parts, random_tokens(40, 1000)))


def test_they_are_served_natively(tiny_model, tmp_path):
    with running_server("-m", split(tiny_model, tmp_path)[0]) as server, speaking_to(server):
        assert complete(server, "a cat", n_predict=3, ignore_eos=True)["tokens_predicted"] == 3
        assert server.http.get("/props").json()["engine"] == {"name": "native"}


def test_each_mistake_is_named(tiny_model, tmp_path):
    first, second, third = parts = split(tiny_model, tmp_path)

    def refusal(path):
        with pytest.raises(StartupError) as refused:
            GgufFile(path)
        return str(refused.value)

    assert "is part 2 of 3. Give -m the first" in refusal(second)
    (joined := tmp_path / "joined.gguf").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert "llama-gguf-split --merge" in refusal(joined)
    (renamed := tmp_path / "renamed.gguf").write_bytes(first.read_bytes())
    assert "its name must end in -00001-of-00003.gguf" in refusal(renamed)
    third.write_bytes(third.read_bytes()[:-100])
    assert f"{third} has" in refusal(first) and "cut short" in refusal(first)
    third.write_bytes(second.read_bytes())
    assert f"{third} is not part 3" in refusal(first)
    second.unlink()
    assert f"lacks part 2 of 3. Put {second.name} beside it" in refusal(first)
