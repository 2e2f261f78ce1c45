"""A recurrent state holds the same bits, however a sequence came by it."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest

from manyslot.bench.model_shapes import SHAPES
from manyslot.bench.random_model import write_random_model
from manyslot.slots.drafts import MOST_DRAFT_TOKENS
from manyslot.slots.runner import Span
from tests.support.models import random_tokens
from tests.support.runners import alone, open_runner

TOKENS = random_tokens(150, 1000)


def span(start, tokens, state=0, **fields):
    """Each state has five pages of its own."""
    return Span(state, start, tokens, range(5 * state, 5 * state + 5), len(tokens), state=state, **fields)


def content(runner, state):
    return [runner.states.read(state, layer) for layer in range(runner.states.layers)]


@pytest.fixture(scope="module", params=["tiny-qwen35", "tiny-lfm2", "tiny-nemotronmoe", "tiny-qwen4exp"])
def model(request, tmp_path_factory):
    shape = SHAPES[request.param]
    shape = replace(shape, keys=shape.keys | {"attention.indexer.top_k": 24})  # so that drafts end within sparse blocks
    return write_random_model(tmp_path_factory.mktemp("states") / "model.gguf", shape)


@pytest.fixture(scope="module")
def expected(model):
    """The logits, and the state after each whole page."""
    with open_runner(model) as runner:
        states = {}
        for end in range(32, len(TOKENS), 32):
            alone(runner, TOKENS[:end])
            states[end] = content(runner, 0)
        return alone(runner, TOKENS), states


@pytest.mark.parametrize(("workers", "nodes", "pass_tokens"), [(1, 1, 512), (3, 2, 7), (2, 1, 1)])
def test_only_the_accepted_part_of_a_draft_counts(model, expected, workers, nodes, pass_tokens):
    random, done, (logits, states) = Random(pass_tokens), [0, 0, 0], expected
    with open_runner(model, workers, nodes=nodes, pass_tokens=pass_tokens) as runner:
        while going := [state for state in range(3) if done[state] < 130]:
            plan = []
            for state in random.sample(going, random.randint(1, len(going))):
                start, firm, drafted = (
                    done[state],
                    random.choice([1, 1, 5]),
                    random.choice([0, 1, 4, MOST_DRAFT_TOKENS]),
                )
                done[state] += firm + random.choice([0, drafted, random.randint(0, drafted)])
                tokens = [*TOKENS[start : done[state]], *[7] * (start + firm + drafted - done[state])]
                snapshots = [(end, 3 + state) for end in states if start < end <= start + firm]
                plan.append(span(start, tokens, state, tentative_tokens=drafted, snapshots=snapshots))
            rows = runner.run(plan).logits
            for own in plan:
                right = logits[own.first_position : done[own.state]]
                assert np.array_equal(rows[: len(right)], right)
                assert all(content(runner, target) == states[end] for end, target in own.snapshots)
                rows = rows[len(own.tokens) :]


@pytest.mark.parametrize("pass_tokens", [512, 32, 5])
def test_a_sequence_goes_on_from_a_snapshot_taken_in_mid_span(model, expected, pass_tokens):
    logits, states = expected
    with open_runner(model, 3, nodes=2, pass_tokens=pass_tokens) as runner:
        runner.run([span(0, TOKENS[:9], 4, tentative_tokens=4)])  # the copy's target has tokens waiting
        runner.run([span(0, TOKENS[:100], snapshots=[(32, 3), (64, 1), (96, 2)])])
        assert [content(runner, state) for state in (3, 1, 2)] == [states[32], states[64], states[96]]
        runner.states.copy(1, 4)
        assert np.array_equal(runner.run([span(64, TOKENS[64:])._replace(state=4)]).logits, logits[64:])
        assert content(runner, 1) == states[64]


def test_a_state_that_was_read_can_be_written_under_another_placement(model, expected):
    logits, states = expected
    with open_runner(model, 3, nodes=3) as runner:
        alone(runner, TOKENS)
        for layer, stored in enumerate(states[96]):
            assert len(stored) == runner.states.layer_bytes
            runner.states.write(0, layer, stored)
        assert np.array_equal(runner.run([span(96, TOKENS[96:])]).logits, logits[96:])


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        (span(7, [1]), "cannot rewind"),
        (span(11, [1]), "cannot rewind"),
        (span(10, [1])._replace(state=-1), "does not exist"),
        (span(10, [1])._replace(state=1 << 20), "does not exist"),
        (span(10, [1] * 22, snapshots=[(32, 1 << 20)]), "does not exist"),
        (span(10, [1] * 20, tentative_tokens=MOST_DRAFT_TOKENS + 1), "room for"),
    ],
)
def test_a_span_that_its_state_cannot_follow_is_refused_and_harms_no_other(model, expected, wrong, cause):
    with open_runner(model) as runner:
        runner.run([span(0, TOKENS[:10], state, tentative_tokens=2) for state in (0, 1)])
        with pytest.raises(ValueError, match=cause):
            runner.run([wrong])
        assert np.array_equal(runner.run([span(9, TOKENS[9:20], 1)]).logits, expected[0][9:20])
