"""Runs the sampler without an engine."""

import ctypes
import itertools
import time

import numpy as np

from manyslot.native.grammar.constraints import check_constraint
from manyslot.slots.request import Request, Sampling

Kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
NEUTRAL = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "temperature": 1.0}
_ids = itertools.count()


class InlineWorkers:
    """Runs tiles backwards, each as another worker than the last time."""

    count = 3

    def __init__(self):
        self.turns = itertools.cycle(range(self.count))

    def run_tiles(self, kernel, arguments, tiles):
        for tile in reversed(range(tiles)):
            Kernel(kernel)(arguments.ctypes.data, tile, next(self.turns))


def open_request(sampler, prompt=(1,), stop_tokens=frozenset(), **settings):
    request = Request(next(_ids), prompt, Sampling(**settings), stop_tokens=stop_tokens)
    sampler.open(request)
    return request.id


def draw_rows(sampler, rows, requests):
    while not all(map(sampler.is_ready, requests)):
        time.sleep(0.0002)
    return sampler.draw(np.array(rows, np.float32), requests)


def draw(sampler, row, request):
    (outcome,) = draw_rows(sampler, [row], [request])
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def random_logits(seed, size, deviation=3.0):
    return np.random.default_rng(seed).standard_normal(size, np.float32) * np.float32(deviation)


def encode(vocabulary, text):
    return vocabulary.encode(text, add_special=False, parse_special=True)


def reply(sampler, vocabulary, constraint, wanted="", **settings):
    """The text up to the end token. The logits push for `wanted`, a text or tokens, and after that for the end."""
    constraint = check_constraint(constraint, vocabulary)
    request = open_request(sampler, stop_tokens=vocabulary.end_tokens, constraint=constraint, **settings)
    favourites, text = encode(vocabulary, wanted) if isinstance(wanted, str) else wanted, b""
    for step in range(400):
        logits = random_logits(step, vocabulary.size)
        logits[favourites[step] if step < len(favourites) else vocabulary.eos] = 40
        token = draw(sampler, logits, request).token
        if token in vocabulary.end_tokens:
            return text.decode(errors="replace")
        text += vocabulary.piece(token, special=True)
    raise AssertionError(f"No end after {text!r}")
