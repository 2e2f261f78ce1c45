"""The chain leaves the candidates and probabilities that llama.cpp's own samplers leave."""

import ctypes
import math
from dataclasses import replace
from random import Random

import llama_cpp as llama
import numpy as np
import pytest

from manyslot.slots.request import Sampling
from tests.native.sampling.harness import NEUTRAL, draw, encode, open_request, random_logits

CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
EVERYTHING = {"n_probs": 60_000, "post_sampling_probs": True}


def their_steps(s, size, vocabulary):
    biases = (llama.llama_logit_bias * len(s.logit_bias))(*s.logit_bias)
    yield llama.llama_sampler_init_logit_bias(size, len(biases), biases)
    if s.mirostat:
        yield llama.llama_sampler_init_temp(s.temperature)
        if s.mirostat == 1:
            yield llama.llama_sampler_init_mirostat(size, 1, s.mirostat_tau, s.mirostat_eta, 100)
        else:
            yield llama.llama_sampler_init_mirostat_v2(1, s.mirostat_tau, s.mirostat_eta)
        return
    breakers = (ctypes.c_char_p * len(s.dry_sequence_breakers))(*(text.encode() for text in s.dry_sequence_breakers))
    dry = (s.dry_multiplier, s.dry_base, s.dry_allowed_length, s.dry_penalty_last_n, breakers, len(breakers))
    steps = {
        "e": ("penalties", size, s.repeat_last_n, s.repeat_penalty, s.frequency_penalty, s.presence_penalty),
        "d": ("dry", ctypes.cast(vocabulary.address, llama.llama_vocab_p_ctypes), *dry),
        "s": ("top_n_sigma", s.top_n_sigma),
        "k": ("top_k", s.top_k),
        "y": ("typical", s.typical_p, s.min_keep),
        "p": ("top_p", s.top_p, s.min_keep),
        "m": ("min_p", s.min_p, s.min_keep),
        "x": ("xtc", s.xtc_probability, s.xtc_threshold, s.min_keep, 1),
        "t": ("temp_ext", s.temperature, s.dynatemp_range, s.dynatemp_exponent),
        "i": ("infill", ctypes.cast(vocabulary.address, llama.llama_vocab_p_ctypes)),
    }
    for letter in s.chain.replace("a", ""):
        name, *arguments = steps[letter]
        yield getattr(llama, f"llama_sampler_init_{name}")(*arguments)
    if "a" in s.chain:
        yield llama.llama_sampler_init_adaptive_p(s.adaptive_target, s.adaptive_decay, 1)
    else:
        yield llama.llama_sampler_init_dist(1)


def their_probabilities(sampling, history, logits, vocabulary):
    chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
    for step in their_steps(sampling, len(logits), vocabulary):
        llama.llama_sampler_chain_add(chain, step)
    for token in history:
        llama.llama_sampler_accept(chain, token)
    candidates = np.zeros(len(logits), CANDIDATE)
    candidates["id"], candidates["logit"] = np.arange(len(logits)), logits
    array = llama.llama_token_data_array(candidates.ctypes.data_as(llama.llama_token_data_p), len(logits), -1, False)
    llama.llama_sampler_apply(chain, ctypes.byref(array))
    left = np.frombuffer(ctypes.string_at(array.data, array.size * CANDIDATE.itemsize), CANDIDATE)
    llama.llama_sampler_free(chain)
    return {token: p for token, _, p in left.tolist() if p > 0}


def assert_same(drawn, theirs):
    ours = dict(drawn.probabilities.top)
    assert ours.keys() == theirs.keys()
    np.testing.assert_allclose([ours[token] for token in theirs], list(theirs.values()), rtol=1e-3)
    assert drawn.probabilities.drawn == ours[drawn.token]


def follow(sampler, vocabulary, settings, prompt, rows):
    request, history = open_request(sampler, prompt, **settings, **EVERYTHING), list(prompt)
    for logits in rows:
        drawn = draw(sampler, logits, request)
        assert_same(drawn, their_probabilities(Sampling(**settings), history, logits, vocabulary))
        history.append(drawn.token)


CASES = {
    "default": {},
    "greedy": {"temperature": 0.0},
    "greedy after typical": {"temperature": 0.0, "typical_p": 0.3},
    "neutral": NEUTRAL,
    "temperature alone": NEUTRAL | {"temperature": 1.7},
    "large top-k": NEUTRAL | {"top_k": 900},
    "top-k beyond the vocabulary": NEUTRAL | {"top_k": 10**6},
    "top-p alone": NEUTRAL | {"top_p": 0.9},
    "top-p of zero": NEUTRAL | {"top_p": 0.0},
    "top-p then min-p": {"top_k": 0, "top_p": 0.7, "min_p": 0.01},
    "top-p with min_keep": NEUTRAL | {"top_p": 0.1, "min_keep": 100},
    "min-p alone": NEUTRAL | {"min_p": 0.001},
    "min-p with min_keep": NEUTRAL | {"min_p": 1.0, "min_keep": 7},
    "top-n-sigma": NEUTRAL | {"top_n_sigma": 1.5},
    "typical": NEUTRAL | {"typical_p": 0.5},
    "xtc": NEUTRAL | {"xtc_probability": 1.0, "xtc_threshold": 0.02},
    "dynamic temperature": {"dynatemp_range": 0.5, "dynatemp_exponent": 2.0},
    "bias": {"logit_bias": ((3, 12.0), (3, 2.0), (7, -math.inf), (999, 15.0))},
}


@pytest.mark.parametrize("size", [1000, 8192])
@pytest.mark.parametrize("case", CASES)
def test_each_step(sampler, vocabulary, case, size):
    follow(sampler, vocabulary, CASES[case], (1, 2), [random_logits(seed, size) for seed in range(3)])


@pytest.mark.parametrize("seed", range(100))
def test_any_settings_in_any_order(sampler, vocabulary, seed):
    random = Random(seed)
    choices = {
        "top_k": (0, 5, 40, 200),
        "top_p": (1.0, 0.5, 0.95),
        "min_p": (0.0, 0.01, 0.2),
        "typical_p": (1.0, 1.0, 0.7),
        "min_keep": (0, 3),
        "xtc_probability": (0.0, 1.0),
        "temperature": (0.7, 1.0, 1.5),
        "dynatemp_range": (0.0, 0.0, 0.3),
        "repeat_penalty": (1.0, 1.3, 0.8),
        "frequency_penalty": (0.0, 0.4),
        "presence_penalty": (0.0, -0.5, 1.0),
        "repeat_last_n": (0, 2, 64),
    }
    settings = {name: random.choice(values) for name, values in choices.items()}
    settings["chain"] = "".join(random.sample("ekypmxt", 7))
    logits = random_logits(seed, 700, 2.0)
    prompt = [*random.choices(np.argsort(logits)[-12:].tolist(), k=10), int(np.argmin(logits))]
    follow(sampler, vocabulary, settings, prompt, [logits] * 6)


@pytest.mark.parametrize(
    ("chain", "window", "breakers"), [("dk", 64, ("\n", ":")), ("kd", 9, ("\n",)), ("dk", 64, ("c d",))]
)
def test_dry(sampler, vocabulary, chain, window, breakers):
    prompt = vocabulary.encode("x a b c d e\n a b c d: e a b c a b c d e a b", add_special=False, parse_special=False)
    rows = [random_logits(seed, vocabulary.size, 1.0) for seed in range(16)]
    for logits, favourite in zip(rows, prompt[3:] * 2, strict=False):
        logits[prompt] += 9
        logits[favourite] += 5
    settings = {"chain": chain, "top_k": 12, "dry_multiplier": 0.8, "dry_allowed_length": 1}
    settings |= {"dry_penalty_last_n": window, "dry_sequence_breakers": breakers}
    follow(sampler, vocabulary, settings, prompt, rows)


def unsure_logits(vocabulary, seed):
    """They favour words that begin alike, and at times an end token."""
    words = (" re", " ret", " return", " returns", " result", " x", " ", "\n", "(", "()", "):")
    favourites = [*(token for word in words for token in encode(vocabulary, word)), *vocabulary.end_tokens]
    logits = random_logits(seed, vocabulary.size, 1.0)
    logits[favourites] = 7 + logits[favourites] * (0.3, 1, 2)[seed % 3]
    logits[list(vocabulary.end_tokens)] -= seed % 7
    return logits


@pytest.mark.parametrize("chain", ["kpi", "kit"])
def test_infill(sampler, vocabulary, chain):
    settings = {"chain": chain, "top_k": 60, "top_p": 0.9}
    request, kinds = open_request(sampler, **settings, **EVERYTHING), set()
    for seed in range(80):
        logits = unsure_logits(vocabulary, seed)
        theirs = their_probabilities(Sampling(**settings), (), logits, vocabulary)
        assert_same(draw(sampler, logits, request), theirs)
        kinds.add(min(len(theirs.keys() - vocabulary.end_tokens), 2))
    assert kinds == {0, 1, 2}


def test_infill_ends_the_text_when_it_is_unsure_unless_that_is_banned(sampler, vocabulary):
    logits = random_logits(0, vocabulary.size, 0.1)
    logits[list(vocabulary.end_tokens)] = -50
    (end,) = their_probabilities(Sampling(chain="ki"), (), logits, vocabulary)
    for chain in ("ki", "i"):
        assert draw(sampler, logits, open_request(sampler, chain=chain)).token == end in vocabulary.end_tokens
        banned = open_request(sampler, chain=chain, logit_bias=((end, -math.inf),))
        assert draw(sampler, logits, banned).token == logits.argmax()


@pytest.mark.parametrize("version", [1, 2])
def test_mirostat_follows_its_surprise(sampler, vocabulary, version):
    settings = {"mirostat": version, "mirostat_tau": 3.0, "mirostat_eta": 0.3, "top_k": 1, "dynatemp_range": 1.0}
    request, mu = open_request(sampler, **settings, **EVERYTHING), 6.0
    for seed in range(12):
        logits = random_logits(seed, 4096)
        drawn = draw(sampler, logits, request)
        # llama.cpp draws with other random numbers, so it is started afresh from the mu that our draws lead to.
        assert_same(
            drawn, their_probabilities(replace(Sampling(**settings), mirostat_tau=mu / 2), (), logits, vocabulary)
        )
        mu -= 0.3 * (-math.log2(drawn.probabilities.drawn) - 3.0)


def test_adaptive_p_follows_its_mean(sampler, vocabulary):
    plain = {"chain": "k", "top_k": 10}
    settings = plain | {"chain": "ka", "adaptive_target": 0.4, "adaptive_decay": 0.5}
    request, mean = open_request(sampler, **settings, **EVERYTHING), 0.4
    for seed in range(12):
        logits = random_logits(seed, 4096)
        drawn = draw(sampler, logits, request)
        afresh = replace(Sampling(**settings), adaptive_target=max(0.8 - mean, 0))
        assert_same(drawn, their_probabilities(afresh, (), logits, vocabulary))
        mean = (mean + their_probabilities(Sampling(**plain), (), logits, vocabulary)[drawn.token]) / 2
