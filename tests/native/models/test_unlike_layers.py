"""A toy family whose layers differ gives the bits of a llama model that computes the same thing."""

import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

from manyslot.bench.model_shapes import SHAPES, FamilyShape
from manyslot.bench.predict.replay import name_of
from manyslot.bench.random_model import add_vocabulary
from manyslot.native import models
from manyslot.native.files.gguf_writer import PlannedTensor, write_gguf
from manyslot.native.kernels.attention import paged
from manyslot.native.kernels.moe import GroupedMatmul
from manyslot.slots.runner import Span
from tests.support.models import random_tokens
from tests.support.runners import alone, open_runner
from tests.support.traces import matmuls_for_all_rows, notes_of, trace_of

FAMILY = """
from dataclasses import replace

from manyslot.native.layers.mixers.attention import Attention
from manyslot.native.layers.feed_forward import Dense, Experts
from manyslot.native.layers.model import Layer, Model


def describe(keys):
    attention, dense = Attention.read(keys), Dense.read(keys)
    wide = replace(attention, heads=3, kv_heads=1, head_size=128, window_tokens=9, rope=replace(attention.rope, base=9))
    layers = [Layer(attention, dense), Layer(wide, Experts(dense, 3, 2)), Layer(replace(attention, kv_layer=0), dense)]
    return Model.read(keys, layers)
"""
TOY = FamilyShape(3, 256, 512, 4, 2, 64, 1024, 8192, family="toy-model")
LLAMA = replace(SHAPES["tiny"], layers=1)
TOKENS = random_tokens(300, 1000)


def write(path, shape, weights):
    add_vocabulary(header := shape.header("toy"), shape.vocabulary_size, adds_bos=False)
    write_gguf(path, header, [PlannedTensor(name, array.shape, Kind.F32, [array]) for name, array in weights.items()])
    return path


@pytest.fixture
def toy_and_expected(tmp_path, monkeypatch):
    """The toy's first two layers add nothing, and its last reads the first's KV: together, one llama layer."""
    (tmp_path / "toy_model.py").write_text(FAMILY)
    monkeypatch.setattr(models, "__path__", [*models.__path__, str(tmp_path)])
    random = np.random.default_rng(0)
    toy = {name: random.standard_normal(shape, np.float32) for name, shape in TOY.weight_shapes().items()}
    for name, weights in toy.items():
        weights /= 16 if weights.ndim > 1 else 1
        weights *= not (name.startswith(("blk.0", "blk.1")) and ("attn_output" in name or "down" in name))
    toy["blk.2.attn_norm.weight"] = toy["blk.0.attn_norm.weight"]
    llama = {name: toy.get(name.replace("blk.0", "blk.2"), toy[name]) for name in LLAMA.weight_shapes()}
    with open_runner(write(tmp_path / "llama.gguf", LLAMA, llama)) as runner:
        expected = alone(runner, TOKENS)
    yield write(tmp_path / "toy.gguf", TOY, toy), expected
    del sys.modules[f"{models.__name__}.toy_model"]


def test_layers_have_their_own_heads_and_may_read_anothers_kv(toy_and_expected):
    path, expected = toy_and_expected
    with open_runner(path) as runner:
        assert np.array_equal(alone(runner, TOKENS), expected)
        assert runner.page_bytes == 32 * 2 * (2 * (2 * 64 + 4) + (2 * 128 + 4))  # tokens, K and V, heads with scales
        pages = [runner.read_page(page) for page in range(9)]
    with open_runner(path, 3, nodes=2) as runner:
        for page, content in enumerate(pages):
            runner.write_page(page, content)
        assert np.array_equal(runner.run([Span(0, 288, TOKENS[288:], range(10), 12)]).logits, expected[288:])
        assert [runner.read_page(page) for page in range(9)] == pages


def test_a_plan_sees_each_layers_own_work(toy_and_expected):
    with open_runner(toy_and_expected[0]) as runner:
        trace = trace_of(toy_and_expected[0], runner)
    works = [note.reads[0] for note in notes_of(trace) if isinstance(note.kernel, paged.Attention)]
    assert Counter((work.layout.head_size, work.window_tokens) for work in works) == {(64, 0): 2, (128, 9): 1}
    # The last layer stores nothing.
    assert matmuls_for_all_rows(trace) == {"q+k+v": 2, "output": 1, "gate+up": 1, "down": 1}
    grouped = [note for note in notes_of(trace) if isinstance(note.kernel, GroupedMatmul)]
    assert {name_of(note): len(note.reads[0].matrices) for note in grouped} == {"gate_exps+up_exps": 3, "down_exps": 3}
