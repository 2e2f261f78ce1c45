"""Tokens are drawn and reported by the odds that the chain gives to those allowed, as numpy works them out here."""

import math
import re
import time
from itertools import pairwise

import numpy as np
import pytest

from manyslot.native.sampling import guide
from manyslot.native.sampling.sampler import NativeSampler
from manyslot.native.tokeniser.vocabulary import Vocabulary
from manyslot.slots.events import Token
from manyslot.slots.request import Constraint, GrammarKind, Sampling
from manyslot.slots.runner import Outputs
from tests.native.sampling.harness import NEUTRAL, InlineWorkers, draw, draw_rows, open_request, random_logits
from tests.slots.driver import Driver
from tests.slots.fakes import Machine, PagedRunner

LETTERS = list(b"ABCDEFGH")  # the tiny model's first tokens are the bytes
ODDS = np.array([0.3, 0.2, 0.15, 0.12, 0.09, 0.07, 0.04, 0.03])
ALLOWED = list(b"BDEGH")
GRAMMAR = Constraint(GrammarKind.REGEX, "[BDEGH]*!")
CHAINS = {
    "neutral": NEUTRAL,
    "default": {},
    "top-k": NEUTRAL | {"top_k": 3},
    "top-p": NEUTRAL | {"top_p": 0.7},
    "min-p": NEUTRAL | {"min_p": 0.35, "temperature": 1.5},
    "typical": NEUTRAL | {"typical_p": 0.6},
    "xtc": NEUTRAL | {"xtc_probability": 0.5, "xtc_threshold": 0.14, "top_k": 4},
    "bias": {"logit_bias": ((LETTERS[-1], 2.0),), "top_k": 4},
}


@pytest.fixture(scope="module")
def vocabulary(tiny_model):
    return Vocabulary(tiny_model)


def row_of(vocabulary, tokens=LETTERS, odds=ODDS):
    logits = np.full(vocabulary.size, -60, np.float32)
    logits[tokens] = np.log(odds)
    return logits


def pieces_of(vocabulary):
    return [vocabulary.piece(token, special=False) for token in range(vocabulary.size)]


def only(odds, kept):
    left = np.zeros_like(odds)
    left[kept] = odds[kept]
    return left / left.sum()


def smallest_prefix(order, odds, mass):
    return order[: np.searchsorted(np.cumsum(odds[order]), mass) + 1]


def expected_odds(logits, allowed, sampling):
    logits = logits.astype(np.float64)
    for token, bias in sampling.logit_bias:
        logits[token] += bias
    odds = only(np.exp(logits), allowed)
    odds = only(odds, np.argsort(-odds)[: sampling.top_k or None])
    surprise = -np.log(np.maximum(odds, 1e-300))
    odds = only(odds, smallest_prefix(np.argsort(abs(surprise - odds @ surprise)), odds, sampling.typical_p))
    odds = only(odds, smallest_prefix(np.argsort(-odds), odds, sampling.top_p))
    odds = only(odds, odds >= sampling.min_p * odds.max())
    excluding = only(odds, np.argsort(-odds)[max((odds >= sampling.xtc_threshold).sum() - 1, 0) :])
    plain, excluding = (only(one ** (1 / sampling.temperature), slice(None)) for one in (odds, excluding))
    return (1 - sampling.xtc_probability) * plain + sampling.xtc_probability * excluding


def assert_fits(counts, expected):
    """Pearson's chi-square, against Wilson and Hilferty's value for p = 0.0001."""
    possible = expected > 1e-9
    assert counts[~possible].sum() == 0
    degrees = possible.sum() - 1
    limit = degrees * (1 - 2 / (9 * degrees) + 3.72 * math.sqrt(2 / (9 * degrees))) ** 3
    assert ((counts - expected)[possible] ** 2 / expected[possible]).sum() < limit


def assert_drawn_by(tokens, odds):
    assert_fits(np.bincount(tokens, minlength=len(odds)), odds * len(tokens))


@pytest.mark.parametrize("constraint", [None, GRAMMAR], ids=["free", "grammar"])
@pytest.mark.parametrize("chain", CHAINS)
def test_tokens_come_by_the_odds_of_the_chain(sampler, vocabulary, chain, constraint):
    logits = row_of(vocabulary)
    requests = [open_request(sampler, seed=seed, constraint=constraint, **CHAINS[chain]) for seed in range(20)]
    tokens = [drawn.token for _ in range(100) for drawn in draw_rows(sampler, [logits] * 20, requests)]
    assert_drawn_by(tokens, expected_odds(logits, ALLOWED if constraint else LETTERS, Sampling(**CHAINS[chain])))


def test_the_first_token_of_a_choice_comes_by_its_odds_over_many_seeds(sampler, vocabulary):
    logits, choice = row_of(vocabulary, list(b"XAB"), [0.5, 0.26, 0.24]), Constraint(GrammarKind.REGEX, "A|B")
    requests = (open_request(sampler, seed=seed, temperature=1.0, constraint=choice) for seed in range(300))
    tokens = [draw(sampler, logits, request).token for request in requests]
    assert_drawn_by(tokens, expected_odds(logits, list(b"AB"), Sampling(temperature=1.0)))


@pytest.mark.parametrize("chain", [name for name in CHAINS if name != "xtc"])
def test_reported_odds_are_among_the_tokens_allowed(sampler, vocabulary, chain):
    logits, settings = row_of(vocabulary), CHAINS[chain] | {"constraint": GRAMMAR, "n_probs": 5}
    after, before = open_request(sampler, post_sampling_probs=True, **settings), open_request(sampler, **settings)
    final_odds = expected_odds(logits, ALLOWED, Sampling(**settings))
    raw_odds = expected_odds(logits, ALLOWED, Sampling(**NEUTRAL))
    for _ in range(20):
        final, raw = draw_rows(sampler, [logits] * 2, [after, before])
        assert dict(final.probabilities.top) == pytest.approx({t: final_odds[t] for t in ALLOWED if final_odds[t]})
        assert dict(raw.probabilities.top) == pytest.approx({t: math.log(raw_odds[t]) for t in ALLOWED}, abs=1e-5)
        assert raw.probabilities.drawn == pytest.approx(math.log(raw_odds[raw.token]), abs=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        *({"top_k": top_k, "frequency_penalty": 0.5} for top_k in (1, 5, 40, 200, 0)),
        {"temperature": 0.0, "repeat_penalty": 1.5},
        {"chain": "kedt", "top_k": 6, "temperature": 0.0, "presence_penalty": 3.0},
        {"top_n_sigma": 1.0},
        {"mirostat": 1},
        {"mirostat": 2},
        {"chain": "ka", "adaptive_target": 0.3},
        {"xtc_probability": 0.5, "dynatemp_range": 0.5},
    ],
)
@pytest.mark.parametrize("letters", ["0-9", " -w"])
@pytest.mark.parametrize("slow_seconds", [math.inf, -1], ids=["in the step", "on the side"])
def test_a_grammar_draws_as_if_the_other_tokens_were_banned(
    sampler, vocabulary, monkeypatch, settings, letters, slow_seconds
):
    monkeypatch.setattr(guide, "SLOW_SECONDS", slow_seconds)
    fits, pieces = re.compile(f"[{letters}]+".encode()).fullmatch, pieces_of(vocabulary)
    bans = tuple((token, -math.inf) for token, piece in enumerate(pieces) if not fits(piece))
    settings = settings | {"seed": 3, "n_probs": 4, "post_sampling_probs": True}
    masked = open_request(sampler, constraint=Constraint(GrammarKind.REGEX, f"[{letters}]{{99}}"), **settings)
    banned = open_request(sampler, logit_bias=bans, **settings)
    for step in range(20):
        logits = np.full(vocabulary.size, -1e4)
        logits[32:127] = random_logits(step, 95, 1.0)
        first, second = draw_rows(sampler, [logits, logits], [masked, banned])
        assert first == second


@pytest.mark.parametrize("chain", ["neutral", "top-k", "min-p"])
def test_tokens_before_a_trigger_come_by_their_odds_among_those_that_do_not_overshoot(sampler, vocabulary, chain):
    word = next(token for token, piece in enumerate(pieces_of(vocabulary)) if len(piece) > 1)
    first = vocabulary.piece(word, special=False)[:1].hex()
    lazy = Constraint(GrammarKind.REGEX, rf"\x{first}!", (rf"\x{first}",))
    logits = row_of(vocabulary, [word, *LETTERS[1:]])
    requests = [open_request(sampler, seed=seed, constraint=lazy, **CHAINS[chain]) for seed in range(10)]
    tokens = [drawn.token for _ in range(60) for drawn in draw_rows(sampler, [logits] * 10, requests)]
    assert_drawn_by(tokens, expected_odds(logits, LETTERS[1:], Sampling(**CHAINS[chain])))


def test_a_second_try_takes_a_new_random_number(sampler, vocabulary):
    """This trigger is asked only about the token drawn."""
    word = next(token for token, piece in enumerate(pieces_of(vocabulary)) if len(piece) > 1)
    first = vocabulary.piece(word, special=False)[:1].hex()
    lazy = Constraint(GrammarKind.REGEX, rf"\x{first}!", (rf"(\x{first})[\s\S]*",))
    logits = row_of(vocabulary, [word, *b"AB"], [0.5, 0.26, 0.24])
    request = open_request(sampler, constraint=lazy, **NEUTRAL)
    tokens = [draw(sampler, logits, request).token for _ in range(600)]
    assert_drawn_by(tokens, expected_odds(logits, list(b"AB"), Sampling(**NEUTRAL)))


class Unhurried(Machine):
    def sleep(self, seconds):
        time.sleep(seconds)  # grammars compile in real time


class MarkovRunner(PagedRunner):
    """The logits after a token are its row of a table."""

    def __init__(self, table):
        super().__init__(256, Unhurried())
        self.table = table

    def run(self, plan):
        self.machine.charge(plan)
        rows = [self.table[token] for span in plan for token in span.tokens[len(span.tokens) - span.logit_rows :]]
        return Outputs(np.array(rows, np.float32), np.zeros(0, np.float32))


@pytest.mark.parametrize("constraint", [None, GRAMMAR], ids=["free", "grammar"])
@pytest.mark.parametrize("drafts", [False, True], ids=["plain", "drafts"])
def test_the_engine_follows_the_odds(vocabulary, monkeypatch, drafts, constraint):
    monkeypatch.setattr(guide, "SLOW_SECONDS", math.inf)  # a grammar on the side gets no drafts
    odds = [0.55, 0.25, 0.08, 0.05, 0.03, 0.02, 0.012, 0.008]
    table = {token: row_of(vocabulary, odds=np.roll(odds, index + 1)) for index, token in enumerate(LETTERS)}
    sampler, sampling = NativeSampler(InlineWorkers(), vocabulary), Sampling(top_k=3, constraint=constraint)
    driver = Driver(MarkovRunner(table), sampler, vocabulary_size=vocabulary.size, drafts=drafts)
    client = driver.ask(b"B", 3000, sampling=sampling)
    assert (sum(event.was_drafted for event in client.heard(Token)) > 300) == drafts
    steps, allowed = np.array(list(pairwise(client.conversation))), ALLOWED if constraint else LETTERS
    for token in allowed:
        assert_drawn_by(steps[steps[:, 0] == token, 1], expected_odds(table[token], allowed, sampling))


def uniform_draws(sampler, seeds, positions):
    """A row for each position, of tokens from 0 to 3."""
    requests = [open_request(sampler, seed=seed, **NEUTRAL) for seed in seeds]
    steps = [draw_rows(sampler, np.zeros((len(seeds), 4)), requests) for _ in range(positions)]
    return np.array([[drawn.token for drawn in step] for step in steps])


def test_every_bit_of_a_seed_counts(sampler):
    seeds = [0, *(1 << bit for bit in range(64)), 2**63 - 1, 2**64 - 1]
    answers = uniform_draws(sampler, seeds * 2, 24).T.tolist()
    assert answers[: len(seeds)] == answers[len(seeds) :]
    assert len(set(map(tuple, answers))) == len(seeds)


@pytest.mark.parametrize("stride", [1, 2**32])
def test_neighbouring_seeds_and_positions_are_independent(sampler, stride):
    tokens = uniform_draws(sampler, range(0, 100 * stride, stride), 100)
    middle = tokens[1:-1, :-1]
    for neighbours in (tokens[2:, :-1], tokens[1:-1, 1:], tokens[2:, 1:], tokens[:-2, 1:]):
        assert_drawn_by((4 * middle + neighbours).ravel(), np.full(16, 1 / 16))
