"""No tensor that llama.cpp can use costs a file the native back end."""

import re
from dataclasses import replace
from itertools import cycle

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

from manyslot.bench.model_shapes import SHAPES
from manyslot.bench.random_model import KINDS, add_vocabulary, random_matrix, write_random_model
from manyslot.native.errors import StartupError
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.files.gguf_writer import PlannedTensor, write_gguf
from manyslot.native.loader import read_model
from manyslot.native.runtime.weights import loaded_bytes, scale_name
from tests.support.models import SNAPSHOT_SHAPES, random_tokens
from tests.support.references import decoded, float_logits, kl_divergence, llama_cpp_logits
from tests.support.runners import alone, open_runner

TOKENS = random_tokens(24, 1000)


def changed(path, shape, *tensors, stem="changed"):
    """Copies the model, with these tensors added or replaced."""
    file, header = GgufFile(path), shape.header("changed")
    add_vocabulary(header, shape.vocabulary_size, adds_bos=False)
    kept = {name: PlannedTensor(name, t.shape, t.kind, [file.read(t)]) for name, t in file.tensors.items()}
    write_gguf(path.with_stem(stem), header, [*(kept | {tensor.name: tensor for tensor in tensors}).values()])
    return path.with_stem(stem)


def floats(name, numbers):
    return PlannedTensor(name, np.shape(numbers), Kind.F32, [np.float32(numbers)])


def native_logits(path):
    with open_runner(path, 2) as runner:
        return alone(runner, TOKENS)


@pytest.mark.parametrize(("name", "quant"), [("tiny", "NVFP4"), ("tiny-mixtral", "F16")])
def test_scale_tensors_multiply_their_matrices_and_each_expert(tmp_path, name, quant):
    shape, random = replace(SHAPES[name], tied_output=False), np.random.default_rng(0)
    plain = write_random_model(tmp_path / "plain.gguf", shape, quant)
    scales = [floats(f"blk.0.attn_{part}_scale", [3]) for part in ("q.input", "k.k", "v.v")]
    for tensor in GgufFile(plain).tensors.values():
        if len(tensor.shape) > 1 and not any(part in tensor.name for part in ("token_embd", "gate_inp", "1.attn_k")):
            scales.append(floats(scale_name(tensor.name), random.uniform(0.5, 1.3, tensor.shape[:-2] or 1)))
    scaled = changed(plain, shape, *scales)
    expected = llama_cpp_logits(scaled, TOKENS)
    assert kl_divergence(expected, native_logits(scaled)) < (1e-4 if quant == "F16" else 5e-3)
    assert kl_divergence(expected, native_logits(plain)) > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tiny-qwen35", "tiny-qwen35moe", "tiny-gemma4", "tiny-gemma4moe"])
def test_so_they_do_in_the_newer_families(tmp_path, name):
    """NVFP4 files have a delta net's tensors apart, and may have K and V in layers that read another's."""
    shape, random = SHAPES[name], np.random.default_rng(0)
    shape = replace(shape, fused=()) if "qwen" in name else shape
    plain = write_random_model(tmp_path / "plain.gguf", shape, "F16")
    shapes = {name: tensor.shape for name, tensor in GgufFile(plain).tensors.items()}
    unread = {f"blk.2.attn_{part}.weight": (256, 256) for part in "kv" if name == "tiny-gemma4"}
    added = [floats(name, np.ones(sizes)) for name, sizes in unread.items()]
    for tensor, sizes in (shapes | unread).items():
        if len(sizes) > 1 and re.search(
            r"attn_|ffn_(gate|up|gate_up|down)(_exps|_shexp)?\.|ssm_(out|alpha|beta)", tensor
        ):
            added.append(floats(scale_name(tensor), random.uniform(0.5, 1.3, sizes[:-2] or 1)))
    scaled = changed(plain, shape, *added)
    expected = llama_cpp_logits(scaled, TOKENS)
    assert kl_divergence(expected, native_logits(scaled)) < 1e-4 < 1e-2 < kl_divergence(expected, native_logits(plain))


def test_a_scale_of_the_wrong_shape_is_refused(tmp_path):
    shape = SHAPES["tiny-mixtral"]
    path = changed(write_random_model(tmp_path / "plain.gguf", shape), shape, floats("blk.0.ffn_up_exps.scale", [2]))
    with pytest.raises(StartupError, match=r"ffn_up_exps.scale has the shape \(1,\)"):
        read_model(GgufFile(path))


def test_a_quantised_vector_is_decoded(tmp_path):
    shape, name = SHAPES["tiny"], "blk.0.ffn_norm.weight"
    plain = write_random_model(tmp_path / "plain.gguf", shape, "F16")
    blocks = gguf.quantize(decoded(GgufFile(plain), name), Kind.Q4_0)
    quantised = native_logits(changed(plain, shape, PlannedTensor(name, (shape.width,), Kind.Q4_0, [blocks])))
    assert np.array_equal(
        quantised, native_logits(changed(plain, shape, floats(name, gguf.dequantize(blocks, Kind.Q4_0))))
    )


@pytest.mark.slow
def test_one_file_may_mix_every_format(tmp_path):
    shape, random = replace(SHAPES["tiny"], layers=5), np.random.default_rng(0)
    plain = write_random_model(tmp_path / "plain.gguf", shape, "F16")
    matrices = [t for t in GgufFile(plain).tensors.values() if len(t.shape) > 1 and t.name.startswith("blk")]
    mixed = changed(plain, shape, *(
        PlannedTensor(t.name, t.shape, kind, random_matrix(kind, np.prod(t.shape), t.shape[1] ** -0.5, random))
        for t, kind in zip(matrices[: len(KINDS)], KINDS.values(), strict=True)
    ))  # fmt: skip
    assert kl_divergence(float_logits(mixed, TOKENS), native_logits(mixed)) < 5e-3


@pytest.mark.slow
@pytest.mark.parametrize("quant", ["MXFP4_MOE", "IQ3_S", "IQ2_XS"])
def test_experts_take_any_format(tmp_path, quant):
    shape = SHAPES["tiny-mixtral"]
    path = write_random_model(tmp_path / "model.gguf", shape, quant)
    file, logits = GgufFile(path), native_logits(path)
    as_floats = changed(path, shape, *(floats(name, decoded(file, name)) for name in file.tensors))
    divergences = [kl_divergence([a], [b]) for a, b in zip(llama_cpp_logits(as_floats, TOKENS), logits, strict=True)]
    assert np.median(divergences) < 5e-3  # rounding may send a token to another expert


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in SNAPSHOT_SHAPES if name != "tiny-gemma3"])
def test_neighbouring_tensors_of_the_newer_families_may_differ_in_format(tmp_path, name):
    """Tensors that share an operation, such as a delta net's betas and alphas, do in files that mix formats."""
    shape, random = SHAPES[name], np.random.default_rng(0)
    kinds = cycle([Kind.IQ3_S, Kind.BF16, Kind.MXFP4, Kind.Q2_K, Kind.Q8_0])
    plain = write_random_model(tmp_path / "plain.gguf", shape, "F16")
    file, recoded = GgufFile(plain), []
    for t in file.tensors.values():
        if t.kind == Kind.F16 and t.shape[-1] % 256 == 0:
            blocks = random_matrix(kind := next(kinds), np.prod(t.shape), decoded(file, t.name).std(), random)
            recoded.append(PlannedTensor(t.name, t.shape, kind, blocks))
    mixed = changed(plain, shape, *recoded)
    file, logits = GgufFile(mixed), native_logits(mixed)
    assert len({tensor.kind for tensor in file.tensors.values()}) >= 6
    as_floats = changed(mixed, shape, *(floats(name, decoded(file, name)) for name in file.tensors), stem="floats")
    divergences = [kl_divergence([a], [b]) for a, b in zip(llama_cpp_logits(as_floats, TOKENS), logits, strict=True)]
    assert np.median(divergences) < 5e-3


def test_the_budget_counts_weights_as_they_lie_in_memory(tmp_path):
    path = write_random_model(tmp_path / "model.gguf", replace(SHAPES["tiny"], vocabulary_size=1024), "IQ3_S")
    with open_runner(path, 1) as runner:
        held = sum(part.nbytes for matrix in runner.weights.matrices for part in matrix.parts)
    file = GgufFile(path)
    assert loaded_bytes(file) == held + sum(t.nbytes for t in file.tensors.values() if len(t.shape) == 1)
    assert file.weight_bytes < loaded_bytes(file) < 1.25 * file.weight_bytes
