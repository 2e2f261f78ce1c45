"""Files that cannot run are refused with one line that names the cause."""

import ctypes
import struct
from dataclasses import replace
from random import Random

import gguf
import numpy as np
import pytest

from manyslot.bench.random_model import write_random_model
from manyslot.native.errors import StartupError
from manyslot.native.files.gguf_file import BLOCK_SIZES, GgufFile, NewerKind
from manyslot.native.files.keys import Unsupported
from manyslot.native.kernels.matmul.formats import FORMATS
from manyslot.native.loader import read_model
from manyslot.native.tokeniser.llama_library import opened_library


def test_it_reads_what_the_reference_reader_does(tiny_model):
    ours, theirs = GgufFile(tiny_model), gguf.GGUFReader(tiny_model)
    for key, value in ours.metadata.items():
        assert np.array_equal(value if np.isscalar(value) else list(value), theirs.fields[key].contents()), key
    assert list(ours.tensors) == [tensor.name for tensor in theirs.tensors]
    for tensor in theirs.tensors:
        assert ours.read(ours.tensors[tensor.name]).tobytes() == tensor.data.tobytes()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<html>", "not a GGUF file"),
        (b"GGUF\0\0\0\3" + bytes(16), "little-endian"),
        (b"GGUF\3\0\0\0" + b"\xff" * 16, "is damaged"),
        (b"GGUF\3\0\0\0" + bytes(16), "names no architecture"),
    ],
)
def test_something_else_is_named(tmp_path, content, cause):
    (path := tmp_path / "model.gguf").write_bytes(content)
    with pytest.raises(StartupError, match=f"model.gguf .*{cause}"):
        read_model(GgufFile(path))


def test_a_file_cut_anywhere_is_called_cut_short(tmp_path, tiny_model):
    content = tiny_model.read_bytes()
    for size in [*range(1, 200), *Random(0).sample(range(30_000), 100), len(content) - 1]:
        (path := tmp_path / "cut.gguf").write_bytes(content[:size])
        with pytest.raises(StartupError, match="cut short"):
            GgufFile(path)


def test_a_damaged_header_is_refused_or_still_matches_its_tensors(tmp_path, tiny_model):
    content, random, refused = tiny_model.read_bytes(), Random(0), 0
    tensors_at = content.index(b"token_embd.weight")
    (path := tmp_path / "damaged.gguf").write_bytes(content)
    for at in [*random.sample(range(800), 150), *random.sample(range(tensors_at - 100, tensors_at + 1000), 150)]:
        with path.open("r+b") as file:
            file.write(content[:at] + random.randbytes(1) + content[at + 1 : tensors_at + 1001])
        try:
            damaged = GgufFile(path)
            shapes = read_model(damaged).tensor_shapes()
        except StartupError:
            refused += 1
        else:
            assert shapes == {name: tensor.shape for name, tensor in damaged.tensors.items()}
    assert refused > 150


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("general.architecture", "mamba", "architecture 'mamba'"),
        ("llama.expert_count", 8, "expert_used_count is missing"),
        ("llama.attention.causal", False, "attention.causal"),
        ("llama.nextn_predict_layers", 1, "nextn_predict_layers"),
        ("llama.embedding_length_out", 128, "embedding_length_out"),
        ("llama.rope.scaling.factor", -2.0, "factor is missing or out of range"),
        ("llama.rope.dimension_count", 32, "rotates 32 of"),
        ("llama.attention.head_count_kv", np.int32([2, 1]), "layer by layer"),
        ("llama.rope.scaling.type", "dynamic", "'dynamic' RoPE"),
        ("llama.attention.head_count", 0, "head_count is missing or out of range"),
        ("llama.attention.head_count_kv", 3, "4 heads over 3 KV heads"),
        ("llama.block_count", 3, "lacks the tensor blk.2"),
        ("llama.block_count", 1, "would run wrongly"),
        ("llama.feed_forward_length", 1024, "has the shape"),
        ("tokenizer.ggml.tokens", ["a"], "another number of tokens"),
    ],
)
def test_a_model_that_would_run_wrongly_is_refused(tiny_model, key, value, cause):
    file = GgufFile(tiny_model)
    file.metadata[key] = value
    with pytest.raises(StartupError, match=cause):
        read_model(file)


def test_every_format_of_llama_cpps_is_known():
    ggml = opened_library()
    ggml.ggml_type_name.restype = ctypes.c_char_p
    for kind in NewerKind:
        assert ggml.ggml_type_name(kind).decode() == kind.name.lower()
        assert (ggml.ggml_blck_size(kind), ggml.ggml_type_size(kind)) == BLOCK_SIZES[kind]
    assert {kind for kind in range(max(NewerKind) + 1) if ggml.ggml_blck_size(kind)} == set(BLOCK_SIZES)


@pytest.mark.parametrize("kind", sorted(BLOCK_SIZES.keys() - FORMATS.keys()))
def test_the_only_formats_refused_are_those_that_llama_cpp_cannot_multiply(tmp_path, kind):
    traits_of = opened_library()["ggml_get_type_traits_cpu"]
    traits_of.restype = ctypes.POINTER(ctypes.c_void_p)
    assert traits_of(int(kind))[1] is None  # vec_dot
    path = write_random_model(tmp_path / "model.gguf", "tiny", "F16")
    entry = b"blk.0.attn_q.weight" + struct.pack("<IQQ", 2, 256, 256)
    path.write_bytes(path.read_bytes().replace(entry + struct.pack("<I", 1), entry + struct.pack("<I", kind)))
    with pytest.raises(Unsupported, match=f"stores blk.0.attn_q.weight as {kind.name}"):
        read_model(GgufFile(path))


def test_a_projection_beside_a_fused_one_is_named_and_none_is_called_missing(tiny_model):
    file = GgufFile(tiny_model)
    file.tensors["blk.0.attn_qkv.weight"] = file.tensors.pop("blk.0.attn_q.weight")
    with pytest.raises(StartupError, match=r"has the tensor 'blk\.0\.attn_k\.weight'"):
        read_model(file)


@pytest.mark.parametrize(
    ("settings", "rope_scale"),
    [
        ({"rope.scaling.factor": 0.0}, 1),
        ({"rope.scale_linear": 0.0}, 1),
        ({"rope.scale_linear": 4.0}, 0.25),
        ({"rope.scale_linear": 4.0, "rope.scaling.factor": 2.0}, 0.5),
        ({"rope.scaling.type": "none", "rope.scaling.factor": 8.0}, 1),
        ({"rope.scaling.attn_factor": 1.0, "attention.scale": 0.0, "attention.causal": True}, 1),
        ({"embedding_length_out": 256, "nextn_predict_layers": 0}, 1),
        ({"expert_count": 0, "expert_used_count": 0, "attention.sliding_window": 4096}, 1),
    ],
)
def test_optional_settings_mean_what_they_do_to_llama_cpp(tiny_model, settings, rope_scale):
    file = GgufFile(tiny_model)
    plain = read_model(file)
    file.metadata.update({f"llama.{key}": value for key, value in settings.items()})
    model = read_model(file)
    rope, plain_rope = model.attention[0].rope, plain.attention[0].rope
    assert np.allclose(rope.frequencies(), plain_rope.frequencies() * rope_scale, atol=0)
    layers = tuple(replace(layer, mixer=replace(layer.mixer, rope=plain_rope)) for layer in model.layers)
    assert replace(model, layers=layers) == plain and rope.whole_magnitude == 1
