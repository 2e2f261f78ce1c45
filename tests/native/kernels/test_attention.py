"""Integer sums at their limits, and prefixes that are read once for many sequences."""

from collections import Counter

import gguf
import numpy as np
import pytest

from manyslot.bench.random_model import write_random_model
from manyslot.native.runtime import attention_work
from manyslot.slots.cache.page_pool import pages_for
from manyslot.slots.runner import PAGE_TOKENS, Span
from tests.support.instruction_sets import ISAS_OF_FAMILIES
from tests.support.models import random_tokens
from tests.support.references import float_logits, kl_divergence
from tests.support.runners import alone, open_runner


@pytest.mark.parametrize(
    ("query_gain", "tokens"), [(1, random_tokens(300, 1000)), (0, [7] * 300)], ids=["scores", "values"]
)
def test_the_largest_sums_do_not_overflow(tmp_path, query_gain, tokens):
    """All dimensions of a head are equal. A query is its own key, or all weights and all values are alike."""
    path = write_random_model(tmp_path / "model.gguf", "tiny", "F16")
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path, "r+").tensors}
    row = tensors["blk.0.attn_k.weight"][0].copy()
    for part, gain in (("q", query_gain), ("k", 1), ("v", 1)):
        tensors[f"blk.0.attn_{part}.weight"][:] = gain * row
    with open_runner(path) as runner:
        assert kl_divergence(float_logits(path, tokens), alone(runner, tokens)) < 1e-5


class Crowd:
    """Sequences that branch off one text, and have its pages up to there."""

    # Where each leaves the text, its length, and how many of its tokens the last step has.
    BRANCHES = ((800, 801, 1), (800, 840, 3), (768, 790, 16), (768, 785, 16), (544, 775, 9), (288, 300, 1), (0, 270, 1))

    def __init__(self, runner):
        text, used = random_tokens(800, 1000), pages_for(800)
        runner.run([Span(0, 0, text, range(used))])
        self.last_step = []
        for number, (common, length, last) in enumerate(self.BRANCHES):
            tokens, own = text[:common] + random_tokens(length, 1000)[common:], pages_for(length - common)
            pages, used = [*range(common // PAGE_TOKENS), *range(used, used + own)], used + own
            if length - last > common:
                runner.run([Span(number, common, tokens[common:-last], pages)])
            self.last_step.append(Span(number, length - last, tokens[-last:], pages, last))


def reads_of_first_segments(runner):
    """How many tiles of a head read each of the segments 0 to 2 in the last pass, in layers without a window."""
    work = next(work for work in runner._inputs._attention.values() if not work.window_tokens)
    pieces = work.split(work.queries.chunks(work.tables), work.tables.pages).pieces
    reads = Counter(segment for piece in pieces for segment in range(piece.first_segment, piece.end_segment))
    return [reads[segment] for segment in range(3)]


@pytest.mark.parametrize("isa", ISAS_OF_FAMILIES)
@pytest.mark.parametrize(
    ("shape", "cache", "workers"),
    [
        ("tiny", "i16", 1),
        ("tiny", "f16", 3),
        ("tiny", "q8_0", 2),
        ("tiny-gemma4", "i16", 2),
        ("tiny-gpt-oss", "i16", 3),
    ],
)
def test_a_shared_prefix_is_read_once_and_gives_the_same_bits(tmp_path, monkeypatch, isa, shape, cache, workers):
    path = write_random_model(tmp_path / "model.gguf", shape)
    with open_runner(path, workers, nodes=min(workers, 2), isa=isa, key_type=cache, value_type=cache) as runner:
        step = Crowd(runner).last_step
        expected = np.concatenate([runner.run([span]).logits.copy() for span in step])
        assert np.array_equal(runner.run(step).logits, expected)
        # Segment 0 is read for two tiles of sharers and for the stranger. The fifth branch has a chunk on either side
        # of position 768, and the earlier one ends in its third segment.
        assert reads_of_first_segments(runner) == [2 + 1, 2 + 2, 2 + 2]
        monkeypatch.setattr(attention_work, "WAITING_RESULTS", 30)  # room for only some of them
        assert np.array_equal(runner.run(step).logits, expected)
