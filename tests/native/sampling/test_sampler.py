"""Draws are fair, depend on nothing but their own request, and survive extreme input."""

import math
from array import array
from collections import Counter
from random import Random

import numpy as np
import pytest

from manyslot.native.sampling.layout import REAL_OPTIONS
from manyslot.slots.errors import RequestError
from manyslot.slots.request import ThinkingBudget
from tests.native.sampling.harness import NEUTRAL, draw, draw_rows, open_request, random_logits

KINDS = (
    {},
    NEUTRAL,
    {"temperature": 0.0, "repeat_penalty": 1.5},
    {"mirostat": 1},
    {"mirostat": 2, "n_probs": 3},
    {"xtc_probability": 0.5, "frequency_penalty": 1.0, "n_probs": 2, "post_sampling_probs": True},
    {"chain": "ka", "adaptive_target": 0.3},
    {"top_k": 0, "typical_p": 0.8, "logit_bias": ((5, 4.0),)},
)


@pytest.mark.parametrize("settings", [NEUTRAL, NEUTRAL | {"top_k": 4}])
@pytest.mark.parametrize("varying", ["seed", "position"])
def test_tokens_come_as_often_as_they_are_likely(sampler, settings, varying):
    likely, draws = {3: 0.5, 40: 0.05, 70: 0.3, 199: 0.15}, 4000
    logits = np.full(200, -80.0)
    logits[list(likely)] = np.log(list(likely.values()))
    requests = [open_request(sampler, seed=seed, **settings) for seed in range(draws if varying == "seed" else 1)]
    steps = [draw_rows(sampler, [logits] * len(requests), requests) for _ in range(draws // len(requests))]
    counts = Counter(drawn.token for step in steps for drawn in step)
    assert counts.keys() == likely.keys()
    assert sum((counts[token] - p * draws) ** 2 / (p * draws) for token, p in likely.items()) < 16.3  # chi², p = 0.001


def test_neighbours_and_workers_change_nothing(sampler):
    def logits(kind, step):
        return random_logits(100 * kind + step % 3, 3000)

    alone = []
    for kind, settings in enumerate(KINDS):
        request = open_request(sampler, seed=kind, **settings)
        alone.append([draw(sampler, logits(kind, step), request) for step in range(20)])
    requests = [open_request(sampler, seed=kind, **settings) for kind, settings in enumerate(KINDS)]
    together, random = [[] for _ in KINDS], Random(0)
    while waiting := [kind for kind, drawn in enumerate(together) if len(drawn) < 20]:
        batch = random.sample(waiting, random.randint(1, len(waiting)))
        padded = np.full((len(batch), 3072), np.nan, np.float32)
        padded[:, :3000] = [logits(kind, len(together[kind])) for kind in batch]
        for kind, drawn in zip(batch, sampler.draw(padded[:, :3000], [requests[kind] for kind in batch]), strict=True):
            together[kind].append(drawn)
    assert together == alone


@pytest.mark.parametrize(("size", "alternatives"), [(3000, 0), (3072, 5), (70, 100)])
def test_scores_are_the_log_softmax_and_ranks_follow_a_stable_sort(sampler, size, alternatives):
    logits = np.array([random_logits(row, size).round(1) for row in range(20)])  # with many ties
    order, exact = np.argsort(-logits, axis=1, kind="stable"), logits.astype(np.float64)
    logprobs = exact - np.log(np.exp(exact).sum(axis=1, keepdims=True))
    ranks = [1, 2, size, *range(3, 70, 4)]
    tokens = order[range(20), np.array(ranks) - 1]
    scores = sampler.score(logits, tokens.tolist(), alternatives)
    assert scores.ranks.tolist() == ranks and np.array_equal(scores.top_tokens, order[:, :alternatives])
    assert np.allclose(scores.logprobs, logprobs[range(20), tokens], rtol=0, atol=1e-5)
    assert np.allclose(scores.top_logprobs, np.take_along_axis(logprobs, scores.top_tokens, 1), rtol=0, atol=1e-5)
    logits[7, 9] = np.nan
    with pytest.raises(FloatingPointError):
        sampler.score(logits, tokens.tolist(), alternatives)


def test_a_reply_continues_the_same_from_a_longer_prompt(sampler):
    settings, logits = {"seed": 9, "repeat_penalty": 1.2, "repeat_last_n": 4}, random_logits(0, 512, 1.0)
    first = open_request(sampler, (1, 2), **settings)
    tokens = [draw(sampler, logits, first).token for _ in range(30)]
    second = open_request(sampler, (1, 2, *tokens[:13]), **settings)
    assert [draw(sampler, logits, second).token for _ in range(17)] == tokens[13:]


def test_probabilities_are_of_the_raw_logits(sampler):
    logits = random_logits(1, 49152)
    expected = logits.astype(np.float64) - np.log(np.exp(logits.astype(np.float64)).sum())
    request = open_request(sampler, n_probs=20, temperature=0.3, logit_bias=((77, 100.0),))
    token, (drawn, top) = draw(sampler, logits, request)
    assert (token, drawn) == (77, pytest.approx(expected[77], abs=1e-5))
    assert [token for token, _ in top] == np.argsort(-logits)[:20].tolist()
    assert [logprob for _, logprob in top] == pytest.approx(np.sort(expected)[:-21:-1], abs=1e-5)
    assert draw(sampler, logits, open_request(sampler, n_probs=0)).probabilities.top == ()


def test_greedy_takes_the_first_of_equals(sampler):
    assert (
        draw(sampler, np.zeros(4096), open_request(sampler, temperature=0.0, logit_bias=((0, -math.inf),))).token == 1
    )


@pytest.mark.parametrize("poison", [math.nan, -math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(("size", "place"), [(1024, 0), (1024, 1023), (1001, 1000)])
def test_a_logit_that_is_not_finite_fails_its_request_alone(sampler, poison, size, place):
    rows = [random_logits(0, size) for _ in range(3)]
    rows[1][place] = poison
    outcomes = draw_rows(sampler, rows, [open_request(sampler) for _ in rows])
    assert isinstance(outcomes[1], FloatingPointError)
    assert outcomes[0] == outcomes[2] == draw(sampler, rows[0], open_request(sampler))


@pytest.mark.parametrize("seed", range(300))
def test_extreme_settings_still_give_a_token_and_finite_probabilities(sampler, seed):
    random = Random(seed)
    extremes = (0.0, 1.0, -1.0, 1e-45, 1e-15, 0.5, 1e38, -1e38, 1e308, -1e308)
    settings = {name: random.choice(extremes) for name in random.sample(REAL_OPTIONS, 6) if name != "dry_multiplier"}
    settings |= {"chain": "".join(random.choices("eskypmxta", k=9)), "mirostat": random.choice((0, 0, 0, 1, 2))}
    settings |= {"top_k": random.choice((0, 1, 2**40)), "min_keep": random.choice((0, 2**40))}
    bias = ((0, -math.inf), (0, math.inf), (1, random.choice((*extremes, math.inf))), (10**9, 1.0), (-1, 1.0))
    request = open_request(sampler, (0, 1, 1, 10**9), logit_bias=bias, n_probs=5, post_sampling_probs=True, **settings)
    logits = random_logits(seed, random.choice((2, 130, 640)), random.choice((0.0, 3.0, 5e37)))
    for _ in range(3):
        token, (drawn, top) = draw(sampler, logits, request)
        assert 0 < token < len(logits)
        assert all(0 < p <= 1 for p in (drawn, *dict(top).values()))


def test_banning_every_token_is_an_error(sampler):
    request = open_request(sampler, logit_bias=tuple((token, -math.inf) for token in range(100)))
    with pytest.raises(RequestError, match="No token is left"):
        draw(sampler, np.zeros(100), request)


@pytest.mark.parametrize("settings", [{"top_p": math.nan}, {"logit_bias": ((1, math.nan),)}, {"chain": "k" * 1000}])
def test_senseless_settings_are_refused(sampler, settings):
    with pytest.raises(RequestError):
        open_request(sampler, **settings)


def favouring(sampler, vocabulary, request, tokens):
    return [draw(sampler, 50.0 * (np.arange(vocabulary.size) == token), request).token for token in tokens]


@pytest.mark.parametrize(
    ("budget", "wanted", "drawn"),
    [
        (ThinkingBudget(2, (7, 8), (9, 10)), [50, 7, 8, 50, 50, 50, 50, 50], [50, 7, 8, 50, 50, 9, 10, 50]),
        (ThinkingBudget(0, (7,), (9, 10), already_open=True), [50, 50, 50], [9, 10, 50]),
        (ThinkingBudget(2, (7,), (9, 10), already_open=True), [50, 9, 50, 50], [50, 9, 10, 50]),
        (ThinkingBudget(1, (7,), (9, 10), True, (60, 9, 61)), [50] * 7, [50, 60, 9, 61, 9, 10, 50]),
        (ThinkingBudget(2, (7,), (9, 10), True, (60, 61)), [50, 9, 50, 50], [50, 9, 10, 50]),
        (ThinkingBudget(4, (7,), (9,)), [7, 50, 9, 50, 50, 50, 50], [7, 50, 9, 50, 50, 50, 50]),
    ],
)
def test_a_thought_is_closed_when_its_budget_is_spent(sampler, vocabulary, budget, wanted, drawn):
    assert favouring(sampler, vocabulary, open_request(sampler, thinking_budget=budget, n_probs=1), wanted) == drawn


def test_a_thought_that_the_model_closed_in_other_tokens_is_not_closed_again(sampler, vocabulary):
    def encode(*texts):
        return [token for text in texts for token in vocabulary.encode(text, add_special=False, parse_special=False)]

    wanted = encode("<", "/th", "ink", ">", "a b c d e f")
    budget = ThinkingBudget(7, (), tuple(encode("</think>")), already_open=True)
    assert favouring(sampler, vocabulary, open_request(sampler, thinking_budget=budget), wanted) == wanted


@pytest.mark.parametrize("window", [-1, 5000, 2**31 - 1])
@pytest.mark.parametrize("penalty", [{"presence_penalty": 2.0}, {"dry_multiplier": 2.0}])
def test_a_window_may_be_the_whole_context(sampler, vocabulary, window, penalty):
    prompt, logits = array("I", [1000, 1001, 1002, *range(2000, 6000), 1000, 1001]), np.zeros(vocabulary.size)
    logits[[1002, 7000]] = 10, 9
    settings = {"temperature": 0.0, "dry_sequence_breakers": ()} | penalty
    whole = open_request(sampler, prompt, repeat_last_n=window, dry_penalty_last_n=window, **settings)
    drawn = draw_rows(sampler, [logits] * 2, [whole, open_request(sampler, prompt, **settings)])
    assert [token for token, _ in drawn] == [7000, 1002]


@pytest.mark.parametrize("settings", [{}, NEUTRAL, {"temperature": 0.0}, {"mirostat": 2}])
@pytest.mark.parametrize("least", [0, 1, 5])
def test_no_stop_token_comes_before_min_tokens(sampler, settings, least):
    logits = np.zeros(200)
    logits[[7, 150, 20]] = 90, 60, 30
    request = open_request(sampler, (1, 2, 3), frozenset({7, 150, 10**6}), min_tokens=least, **settings)
    assert [draw(sampler, logits, request).token for _ in range(least + 1)] == [20] * least + [7]


def test_a_thought_is_not_closed_inside_a_character(sampler, vocabulary):
    character = vocabulary.encode("🦩", add_special=False, parse_special=False)
    request = open_request(sampler, thinking_budget=ThinkingBudget(1, (7,), (9,), already_open=True))
    assert len(character) > 1
    assert favouring(sampler, vocabulary, request, [*character, 50]) == [*character, 9]
