"""A request's logits are the same bits, whatever else is going on."""

from itertools import product
from random import Random

import numpy as np
import pytest

from manyslot.bench.random_model import write_random_model
from manyslot.slots.runner import PAGE_TOKENS, Span
from tests.support.instruction_sets import ISAS, ISAS_OF_FAMILIES
from tests.support.models import FAMILY_SHAPES, random_tokens
from tests.support.references import float_logits, kl_divergence
from tests.support.runners import alone, open_runner

LENGTHS = (600, 1, 17, 33, 270, 64)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exactness")
    return lambda shape, quant: write_random_model(folder / f"{shape}-{quant}.gguf", shape, quant)


def fill_pool_with_nan(runner):
    for page in range(runner.pool_pages):
        runner.write_page(page, b"\xff" * runner.page_bytes)
    for state, layer in product(range(len(LENGTHS)), range(runner.states.layers if runner.states else 0)):
        runner.states.write(state, layer, b"\xff" * runner.states.layer_bytes)


def in_a_crowd(runner, prompts, random):
    """Random chunks of each prompt, in random company, on scattered pages."""
    free = random.sample(range(runner.pool_pages), runner.pool_pages)
    pages = [[free.pop() for _ in range(0, len(prompt), PAGE_TOKENS)] for prompt in prompts]
    logits = [[] for _ in prompts]
    while unfinished := [index for index, prompt in enumerate(prompts) if len(logits[index]) < len(prompt)]:
        plan = []
        for index in random.sample(unfinished, random.randint(1, len(unfinished))):
            done = len(logits[index])
            tokens = prompts[index][done : done + random.choice([1, 1, 1, 2, 3, 7, 40])]
            plan.append(Span(index, done, tokens, pages[index], len(tokens), state=index))
        rows = iter(runner.run(plan).logits.copy())
        for span in plan:
            logits[span.sequence] += [next(rows) for _ in span.tokens]
    return logits


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(
    ("shape", "quant", "cache"),
    [("tiny-smollm2", "Q4_K_M", "i16"), ("tiny-llama-2", "F16", "f16"), ("tiny", "Q4_0", "q8_0")],
)
def test_logits_do_not_depend_on_company_chunks_passes_or_threads(models, isa, shape, quant, cache):
    path, settings = models(shape, quant), {"isa": isa, "key_type": cache, "value_type": cache}
    prompts = [random_tokens(length, 1000) for length in LENGTHS]
    with open_runner(path, **settings) as runner:
        expected = [alone(runner, prompt) for prompt in prompts]
    assert kl_divergence(float_logits(path, prompts[0]), expected[0]) < (1e-5 if quant == "F16" else 5e-3)
    assert_the_same_in_crowds(path, settings, prompts, expected)


@pytest.mark.parametrize("isa", ISAS_OF_FAMILIES)
@pytest.mark.parametrize("shape", FAMILY_SHAPES)
def test_the_same_holds_for_every_family(models, isa, shape):
    path, prompts = models(shape, "Q4_K_M"), [random_tokens(length, 1000) for length in (360, 1, 17, 33, 90)]
    with open_runner(path, isa=isa) as runner:
        expected = [alone(runner, prompt) for prompt in prompts]
    with open_runner(path) as runner:
        assert kl_divergence(alone(runner, prompts[-1]), expected[-1]) < 5e-3
    assert_the_same_in_crowds(path, {"isa": isa}, prompts, expected)


def assert_the_same_in_crowds(path, settings, prompts, expected):
    for workers, nodes, pass_tokens in ((2, 1, 512), (3, 2, 5)):
        with open_runner(path, workers, nodes=nodes, pass_tokens=pass_tokens, **settings) as runner:
            fill_pool_with_nan(runner)
            for got, wanted in zip(in_a_crowd(runner, prompts, Random(workers)), expected, strict=True):
                assert np.array_equal(got, wanted)


@pytest.mark.parametrize(("workers", "groups", "nodes"), [(48, 1, 1), (192, 24, 8)])
@pytest.mark.parametrize(("shape", "tokens"), [("tiny", 600), ("tiny-qwen35moe", 60)])
def test_many_workers_on_fewer_cores_finish_with_the_same_bits(models, shape, tokens, workers, groups, nodes):
    path, prompt = models(shape, "Q4_K_M"), random_tokens(tokens, 1000)
    with open_runner(path) as runner:
        expected = alone(runner, prompt)
    with open_runner(path, workers, groups, nodes) as runner:
        assert runner.workers.count == workers
        assert np.array_equal(in_a_crowd(runner, [prompt], Random(0))[0], expected)
        assert np.array_equal(alone(runner, prompt), expected)  # whole passes are cut by tokens and by rows


def test_pages_and_the_fingerprint_do_not_depend_on_placement(tiny_model):
    prompt = random_tokens(40, 1000)
    with open_runner(tiny_model) as runner:
        expected, page, fingerprint = alone(runner, prompt), runner.read_page(0), runner.fingerprint
    with open_runner(tiny_model, workers=3, nodes=3) as runner:
        runner.write_page(5, page)
        assert (runner.read_page(5), runner.fingerprint) == (page, fingerprint)
        assert np.array_equal(runner.run([Span(0, 32, prompt[32:], [5, 9], 8)]).logits, expected[32:])


def test_asking_for_fewer_rows_or_for_hidden_states_changes_no_logit(tiny_model):
    prompt = random_tokens(70, 1000)
    with open_runner(tiny_model, pass_tokens=16) as runner:
        expected = alone(runner, prompt)
        whole = runner.run([Span(0, 0, prompt, [0, 1, 2], wants_hidden=True)]).hidden
        plan = [Span(0, 0, prompt, [0, 1, 2], 20), Span(1, 0, prompt[:9], [3]), Span(2, 0, prompt[:30], [4], 1, True)]
        logits, hidden, _ = runner.run(plan)
        assert np.array_equal(logits, expected[[*range(50, 70), 29]])
        assert np.array_equal(hidden, whole[:30])


def test_nan_in_one_sequence_reaches_its_logits_and_no_other(tiny_model):
    prompt = random_tokens(40, 1000)
    with open_runner(tiny_model) as runner:
        expected = alone(runner, prompt)[-1]
        fill_pool_with_nan(runner)
        poisoned, clean = runner.run([Span(0, 5, [7], [9], 1), Span(1, 0, prompt, [1, 2], 1)]).logits
        assert np.isnan(poisoned).all()
        assert np.array_equal(clean, expected)


@pytest.mark.parametrize(
    "span",
    [
        Span(0, 0, [1024], [0]),
        Span(0, 0, [-1], [0]),
        Span(0, 0, [1], [64]),
        Span(0, 0, [1], [-1]),
        Span(0, 32, [1], [0]),
    ],
)
def test_a_plan_outside_the_buffers_is_refused(tiny_model, span):
    with open_runner(tiny_model) as runner, pytest.raises(ValueError, match=r"does not exist|do not cover"):
        runner.run([span])
