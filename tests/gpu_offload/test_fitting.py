"""What llama.cpp's engine decides from a file's header alone."""

from dataclasses import replace

import pytest

from manyslot.bench.model_shapes import SHAPES
from manyslot.bench.random_model import write_random_model
from manyslot.gpu_offload.fitting import default_pools
from manyslot.gpu_offload.places import idle_patterns
from manyslot.native.files.gguf_file import GgufFile


@pytest.mark.parametrize(
    ("long_rope", "original_tokens", "pools"),
    [
        (True, 4096, [32768, 16384, 8192]),
        (True, 32768, [65536]),
        (False, 4096, [32768, 16384, 8192, 4096]),
    ],
)
def test_under_longrope_every_pool_exceeds_the_original_context(tmp_path, long_rope, original_tokens, pools):
    settings = {"rope.scaling.original_context_length": original_tokens}
    shape = replace(SHAPES["tiny-phi"], long_rope=long_rope, keys=settings)
    assert default_pools(GgufFile(write_random_model(tmp_path / "model.gguf", shape))) == pools


def test_a_pattern_that_decides_no_tensors_place_is_found(tiny_model):
    places = (("attn_", "CPU"), ("attn_q", "CUDA0"), ("exps", "CPU"), ("blk.[[:digit:]].ffn_up", "CPU"))
    assert idle_patterns(GgufFile(tiny_model), places) == ["attn_q=CUDA0", "exps=CPU"]
