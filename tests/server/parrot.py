"""A back end that says its prompt back, so that a test chooses the model's output. It loads no compiler.

A request's `cache_salt` plants a fault after its first token: `fail`, `crash`, or `hold:PATH` until that file exists.
"""

import math
import os
import signal
import time
from pathlib import Path

import numpy as np

from manyslot.native.files.gguf_file import GgufFile
from manyslot.server.model.backend import Backend
from manyslot.slots.events import Probabilities, Scores
from manyslot.slots.runner import PAGE_TOKENS, Drawn, Outputs


class EmptyRunner:
    fingerprint, page_bytes = "parrot", 0
    windows = states = None

    def __init__(self, pool_pages):
        self.pool_pages = pool_pages

    def run(self, plan):
        rows = sum(span.logit_rows for span in plan)
        hidden_rows = sum(len(span.tokens) for span in plan if span.wants_hidden)
        return Outputs(np.zeros((rows, 1), np.float32), np.ones((hidden_rows, 1), np.float32))

    def fork(self, sequence, source, tokens):
        return tokens

    def truncate(self, sequence, tokens):
        pass

    def drop(self, sequence):
        pass


class Parrot:
    """Ends after one round of the prompt, or goes round for ever if the end token is banned."""

    def __init__(self, end_token):
        self.end_token, self.requests, self.counts = end_token, {}, {}

    def open(self, request):
        self.requests[request.id], self.counts[request.id] = request, 0

    def close(self, request):
        del self.requests[request], self.counts[request]

    def is_ready(self, request):
        fault, _, path = self.requests[request].cache_salt.partition(":")
        return fault != "hold" or not self.counts[request] or os.path.exists(path)

    def draw(self, logits, requests):
        return [self.next_token(self.requests[request]) for request in requests]

    def score(self, logits, tokens, alternatives):
        """With as many digits as real ones, and tokens that fit any vocabulary."""
        logprobs = np.full((len(tokens), 1 + alternatives), -math.pi)
        top_tokens = np.tile(100 + np.arange(alternatives) % 100, (len(tokens), 1))
        return Scores(logprobs[:, 0].copy(), np.ones(len(tokens), np.int64), top_tokens, logprobs[:, 1:].copy())

    def next_token(self, request):
        count = self.counts[request.id]
        self.counts[request.id] += 1
        if count and request.cache_salt == "fail":
            return FloatingPointError("a planted fault")
        if count and request.cache_salt == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        token = request.tokens[count % len(request.tokens)]
        if count == len(request.tokens) and (self.end_token, -math.inf) not in request.sampling.logit_bias:
            token = self.end_token
        wanted = request.sampling.n_probs
        return Drawn(token, None if wanted is None else Probabilities(0.0, ((token, 0.0), (0, -math.inf))[:wanted]))


def load(path, config):
    while (gate := os.environ.get("PARROT_LOADS_AFTER")) and not Path(gate).exists():
        time.sleep(0.01)
    file = GgufFile(path)
    runner = EmptyRunner((config.pool_tokens or 1 << 16) // PAGE_TOKENS)
    sampler = Parrot(file.metadata["tokenizer.ggml.eos_token_id"])
    sizes = len(file.metadata["tokenizer.ggml.tokens"]), file.metadata[file.own_key("context_length")]
    return Backend(runner, sampler, *sizes)
