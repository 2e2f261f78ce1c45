"""Whole models on llama.cpp with our products, against llama.cpp alone."""

import ctypes
import sys
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest

from manyslot.bench.model_shapes import SHAPES
from manyslot.bench.random_model import write_random_model
from manyslot.gpu_offload.context import Context
from manyslot.gpu_offload.devices import Device
from manyslot.gpu_offload.model import Layout, Model
from manyslot.gpu_offload.products import takeover
from manyslot.gpu_offload.products.matrices import QUANTISED
from manyslot.gpu_offload.products.streaming import NEVER, Timings
from manyslot.gpu_offload.settings import OffloadSettings
from manyslot.native.convert.quantiser import quantise
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.host.shares import Seat
from manyslot.slots.runner import Span
from tests.gpu_offload.harness import MOST_DIVERGENCE, reference
from tests.gpu_offload.models import write_adapter
from tests.native.files.test_split_files import split
from tests.support.models import FAMILY_SHAPES, random_tokens
from tests.support.references import kl_divergence, llama_cpp_logits

TOKENS = random_tokens(100, 1000)
QUICK_SHAPES = ("tiny", "tiny-qwen3moe")
SHAPES_TRIED = sorted({*QUICK_SHAPES, *FAMILY_SHAPES})


@contextmanager
def opened(path, threads=1, **settings):
    """Attention is set as the reference has it."""
    settings = OffloadSettings(slots=32, flash_attention="off", key_type="f32", value_type="f32", **settings)
    with closing(Context(Model(path, settings, Layout((), 0, 256)), [Seat()] * threads)) as context:
        yield context


def logits(context):
    """A prompt, then single tokens."""
    spans = [Span(0, 0, TOKENS[:90], (), 90), *(Span(0, at, TOKENS[at : at + 1], (), 1) for at in range(90, 100))]
    return [row for span in spans for row in context.logits([span]).copy()]


@pytest.mark.parametrize(
    "shape",
    [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK_SHAPES)) for name in SHAPES_TRIED],
)
def test_we_multiply_every_quantised_matrix_and_logits_agree_with_llama_cpp(tmp_path, shape, caplog):
    file = GgufFile(write_random_model(tmp_path / "model.gguf", shape))
    looked_up = {"per_layer_token_embd.weight", *["token_embd.weight"] * ("output.weight" in file.tensors)}
    matrices = [name for name, tensor in file.tensors.items() if tensor.kind in QUANTISED and name not in looked_up]
    with caplog.at_level("INFO"), opened(file.path, threads=2) as context:
        assert kl_divergence(llama_cpp_logits(file.path, TOKENS), np.array(logits(context))) < MOST_DIVERGENCE
    assert f"for the {len(matrices)} quantised tensors" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(("family", "is_adapted"), [("mamba", False), ("llama", True)])
def test_so_do_they_for_what_the_native_engine_lacks(models, tmp_path, family, is_adapted, caplog):
    quantise(models[family], path := tmp_path / "model.gguf", "Q8_0", print)
    adapter = str(write_adapter(tmp_path / "adapter.gguf", path)) if is_adapted else None
    with closing(reference(path, logits_all=True, lora_path=adapter)) as alone:
        alone.eval(TOKENS)
        with caplog.at_level("INFO"), opened(path, adapters=((adapter, 1.0),) * is_adapted) as context:
            assert kl_divergence(alone.scores[: len(TOKENS)], np.array(logits(context))) < MOST_DIVERGENCE
    assert "quantised tensors on the CPU" in caplog.text


@pytest.mark.parametrize("load_mode", ["auto", "none"])
def test_a_model_in_parts_gives_the_same_bits(tiny_model, tmp_path, load_mode):
    first, *_ = split(tiny_model, tmp_path, small_first_shard=True)
    with opened(tiny_model) as whole, opened(first, load_mode=load_mode) as parts:
        assert np.array_equal(logits(whole), logits(parts))


def test_no_python_runs_within_a_pass(tiny_model):
    called = []
    with opened(tiny_model) as context:
        sys.setprofile(lambda frame, event, _: called.append(frame.f_code.co_filename))
        try:
            logits(context)
        finally:
            sys.setprofile(None)
    assert {Path(name).name for name in called if "manyslot/gpu_offload" in name} == {"context.py"}


@pytest.mark.parametrize("load_mode", ["auto", "none", "mlock", "mmap+mlock"])
def test_weights_are_held_once(tmp_path, load_mode):
    """Memory is counted as a difference between two depths of one model."""

    def resident_and_weight_bytes(layers):
        shape = replace(SHAPES["tiny-llama-3.1"], layers=layers)
        file = GgufFile(write_random_model(tmp_path / f"{layers}.gguf", shape, "Q4_0"))
        ctypes.CDLL(None).malloc_trim(0)
        before = psutil.Process().memory_info().rss
        with opened(file.path, load_mode=load_mode) as context:
            context.logits([Span(0, 0, TOKENS[:2], (), 1)])
            return np.array([psutil.Process().memory_info().rss - before, file.weight_bytes])

    resident_and_weight_bytes(1)  # loads the kernels
    resident_bytes, weight_bytes = resident_and_weight_bytes(40) - resident_and_weight_bytes(2)
    assert 0.9 < resident_bytes / weight_bytes < 1.6


def test_timing_a_gpu_on_tied_embeddings_leaves_them_for_look_ups(tmp_path, monkeypatch):
    """Without a mapping, llama.cpp's copy is the only one that look-ups can read."""
    shape = replace(SHAPES["tiny"], layers=1, vocabulary_size=2048, tied_output=True)
    path, timed = write_random_model(tmp_path / "model.gguf", shape, "Q4_0"), []
    monkeypatch.setattr(takeover, "time_both_ways", lambda weights, *_: timed.append(weights.name))
    monkeypatch.setattr(takeover, "streaming_from", lambda *_: nullcontext())
    settings = OffloadSettings(slots=32, flash_attention="off", key_type="f32", value_type="f32", load_mode="none")
    model = Model(path, settings, Layout((), 0, 256))
    model.layout = model.layout._replace(devices=[Device(0, "GPU", "", 0, 0, False, takes_streams=True)])
    with closing(Context(model, [Seat()])) as context:
        assert timed == [b"token_embd.weight"]
        assert kl_divergence(llama_cpp_logits(path, TOKENS), np.array(logits(context))) < MOST_DIVERGENCE


def test_streaming_starts_where_the_copy_is_repaid():
    timings = Timings(copy=1.0, row_on_cpu=0.011, row_on_gpu=0.001)
    assert timings.fewest_tokens(rows_per_token=1) == 128  # 100, rounded up
    assert timings.fewest_tokens(rows_per_token=1 / 15) == 1504
    assert timings._replace(copy=1e-6).fewest_tokens(1) == 32
    assert timings._replace(row_on_gpu=0.02).fewest_tokens(1) == NEVER
