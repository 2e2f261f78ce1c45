"""No kernel reads or writes outside its buffers. One that does ends this run with a segmentation fault."""

import signal
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from manyslot.bench.model_shapes import SHAPES, DeltaNetShape, FamilyShape, experts
from manyslot.bench.random_model import write_random_model
from manyslot.native.compiler.library import Library
from manyslot.native.host.shares import Seat
from manyslot.native.runtime.workers import Workers
from manyslot.native.sampling.sampler import NativeSampler
from manyslot.slots.drafts import MOST_DRAFT_TOKENS
from manyslot.slots.request import Request, Sampling
from manyslot.slots.runner import NO_STATE, PAGE_TOKENS, Span
from tests.support.guard_pages import guard_buffers, guarded_copy
from tests.support.instruction_sets import ISAS_OF_FAMILIES
from tests.support.models import FAMILY_SHAPES, random_tokens
from tests.support.runners import open_runner

POOL_TOKENS = 9 * PAGE_TOKENS
ODD_SHAPES = [
    FamilyShape(1, 96, 160, 6, 2, 48, 1001, 512, family="qwen3", qkv_bias=True),
    FamilyShape(1, 96, 32, 1, 1, 32, 261, 512, tied_output=True, keys=experts(3, 3)),
    replace(SHAPES["tiny-gemma3"], layers=1, vocabulary_size=263, keys={"attention.sliding_window": 1}),
    DeltaNetShape(3, 96, 32, 2, 1, 32, 261, 512, period=2, key_heads=1, value_heads=3, state_size=32, fused=()),
]
sides = pytest.mark.parametrize("side", ["start", "end"])


@sides
@pytest.mark.parametrize("isa", ISAS_OF_FAMILIES)
@pytest.mark.parametrize(
    "shape", [*FAMILY_SHAPES, *ODD_SHAPES], ids=[*FAMILY_SHAPES, "widths", "experts", "window", "states"]
)
def test_a_model_with_every_buffer_full(tmp_path, monkeypatch, shape, isa, side):
    guard_buffers(monkeypatch, side)
    path = write_random_model(tmp_path / "model.gguf", shape)
    with open_runner(path, 3, nodes=2, pool_tokens=POOL_TOKENS, pass_tokens=32, isa=isa) as runner:
        last_token = runner.model.vocabulary - 1
        tokens, pages = [last_token, *random_tokens(POOL_TOKENS - 2, last_token), 0], range(runner.pool_pages)
        state = runner.states.count - 1 if runner.states else NO_STATE
        runner.run([Span(0, 0, tokens[:160], pages, 1, state=state, snapshots=[(160, 0)])])
        # 128 rows fill the buffer of logits, in four whole passes, up to the pool's last position.
        span = Span(0, 160, tokens[160:], pages, 128, True, state=state, tentative_tokens=MOST_DRAFT_TOKENS)
        logits = runner.run([span]).logits.copy()
        assert np.isfinite(logits).all()
        last = Span(0, POOL_TOKENS - 1, tokens[-1:], pages, 1, state=state)
        assert np.array_equal(runner.run([last]).logits, logits[-1:])


@sides
@pytest.mark.parametrize("size", [1, 63, 64, 1001, 1024])
def test_the_sampler_at_any_size_of_vocabulary(tiny_model, size, side):
    samplings = [
        Sampling(temperature=0),
        Sampling(top_k=0, n_probs=size + 5, repeat_penalty=1.2, logit_bias=((size - 1, 2.0), (size, 9.0))),
        Sampling(top_k=size + 1, typical_p=0.9, xtc_probability=0.5, top_n_sigma=2, dynatemp_range=0.5),
        Sampling(mirostat=1, n_probs=3, post_sampling_probs=True),
    ]
    with closing(Workers(Library(), [Seat()])) as workers:
        sampler = NativeSampler(workers, tiny_model)
        sampler._make_room(1, size)
        sampler._scratch = guarded_copy(sampler._scratch, side)
        sampler._make_room(1, size)
        for number, sampling in enumerate(samplings):
            sampler.open(Request(number, (0, size - 1), sampling))
            for seed in range(70):  # past the window of penalties
                row = np.random.default_rng(seed).standard_normal((1, size), np.float32)
                assert 0 <= sampler.draw(guarded_copy(row, side), [number])[0].token < size


@pytest.mark.parametrize(("side", "row"), [("start", -1), ("end", 2)])
def test_a_kernel_that_strays_is_caught(side, row):
    stray = f"""
import resource, numpy as np, pytest
from manyslot.native.layers.graph import Graph
from manyslot.native.compiler.library import Library
from manyslot.native.host.shares import Seat
from manyslot.native.runtime.table import Numbers
from manyslot.native.runtime.workers import Workers
from tests.support.guard_pages import guard_buffers
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
guard_buffers(pytest.MonkeyPatch(), {side!r})
graph, indices = Graph(Library(), 2, 32, 1), Numbers(1)
graph.select("copy", graph.rows("rows", 32, indices.count), indices)
for row in (0, 1, {row}):
    print(row, flush=True)
    indices.set([row])
    Workers(graph.library, [Seat()]).run(graph.table)
"""
    ended = subprocess.run([sys.executable, "-c", stray], cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout.split()) == (-signal.SIGSEGV, ["0", "1", str(row)]), ended.stderr
