"""Window layers keep only their window, in pages of their own, and give the bits that they would with all their KV."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest

from manyslot.bench.model_shapes import SHAPES
from manyslot.bench.random_model import write_random_model
from manyslot.slots.runner import DUMMY_PAGE, PAGE_TOKENS, Span
from tests.support.guard_pages import guard_buffers
from tests.support.models import random_tokens
from tests.support.runners import alone, open_runner

TOKENS = random_tokens(620, 1000)
NAN, INFINITY = b"\xff\xff", b"\x00\x7c"  # in f16


@pytest.mark.parametrize(("side", "junk"), [("start", NAN), ("end", INFINITY)], ids=["NaN", "infinity"])
@pytest.mark.parametrize("shape", ["tiny-gemma3", "tiny-gemma4", "tiny-gpt-oss"])
def test_released_pages_may_hold_anything(tmp_path, monkeypatch, shape, side, junk):
    path, random = write_random_model(tmp_path / "model.gguf", shape), Random(side)
    with open_runner(path, full_windows=True) as runner:
        assert runner.windows is None
        expected = alone(runner, TOKENS)
    guard_buffers(monkeypatch, side)
    with open_runner(path, 3, nodes=2, pool_tokens=640, pass_tokens=24) as runner:
        windows, free, held, done = runner.windows, list(range(1, 7)), [], 0
        for page in range(windows.pages):
            windows.write(page, junk * (windows.page_bytes // 2))
        while tokens := TOKENS[done : done + random.choice([1, 1, 2, 40, 64])]:
            for index in range((done + 1 - windows.window_tokens) // PAGE_TOKENS):
                if held[index] != DUMMY_PAGE:
                    windows.write(held[index], junk * (windows.page_bytes // 2))
                    free.append(held[index])
                    held[index] = DUMMY_PAGE
            while len(held) * PAGE_TOKENS < done + len(tokens):
                held.append(free.pop(random.randrange(len(free))))
            rows = random.randint(0, len(tokens))
            logits = runner.run([Span(0, done, tokens, range(20), rows, window_pages=held)]).logits
            done += len(tokens)
            assert np.array_equal(logits, expected[done - rows : done])
        assert windows.read(DUMMY_PAGE) == junk * (windows.page_bytes // 2)


@pytest.mark.parametrize(
    ("changes", "keys", "window_layers"),
    [
        ({}, {}, [0, 2]),
        ({"layers": 1}, {}, []),  # it has no other kind of layer
        ({}, {"attention.sliding_window": 8192}, []),  # which is its whole context
    ],
)
def test_which_layers_are_in_the_window_pool(tmp_path, changes, keys, window_layers):
    shape = replace(SHAPES["tiny-gemma3"], **changes, keys=SHAPES["tiny-gemma3"].keys | keys)
    with open_runner(write_random_model(tmp_path / "model.gguf", shape)) as runner:
        assert list(runner.windows.layouts if runner.windows else []) == window_layers
        assert sorted([*runner.pool.layouts, *window_layers]) == list(range(shape.layers))


@pytest.mark.parametrize("window_pages", [[1], [1, -1], [1, 66]])
def test_a_plan_outside_the_window_pool_is_refused(tmp_path, window_pages):
    path = write_random_model(tmp_path / "model.gguf", "tiny-gemma3")
    with open_runner(path) as runner, pytest.raises(ValueError, match=r"does not exist|do not cover"):
        runner.run([Span(0, 32, [1], [0, 1], window_pages=window_pages)])
