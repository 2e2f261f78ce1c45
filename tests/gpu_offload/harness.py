"""The engine on llama.cpp's runner, with every row of logits held against llama.cpp's own for that request alone."""

from collections import defaultdict
from contextlib import closing, contextmanager
from random import Random

import numpy as np
from llama_cpp import Llama

from manyslot.gpu_offload.model import Layout, Model
from manyslot.gpu_offload.runner import LlamaCppRunner
from manyslot.gpu_offload.settings import OffloadSettings
from manyslot.native.host.shares import Seat
from manyslot.slots.events import Failed, Scored, Scores
from manyslot.slots.runner import Drawn
from tests.slots.driver import Driver
from tests.slots.fakes import POISON, Machine
from tests.support.references import kl_divergence

# Of the logits' spread. llama.cpp rounds differently in each size of batch; one wrong token of context costs more.
TOLERANCE = 0.03
MOST_DIVERGENCE = 5e-3  # in nats, with quantised weights: the bound that the native engine is held to


class RecordingSampler:
    """Its tokens ignore the logits, so that rounding cannot send two runs different ways."""

    def __init__(self):
        self.rows, self._random = defaultdict(list), {}

    def open(self, request):
        self._random[request.id] = Random(hash(request.tokens))

    def is_ready(self, request):
        return True

    def draw(self, logits, requests):
        for row, request in zip(logits, requests, strict=True):
            self.rows[request].append(row.copy())
        return [Drawn(self._random[request].randrange(POISON)) for request in requests]

    def score(self, logits, tokens, alternatives):
        """Each whole row stands for its token's alternatives."""
        return Scores(np.zeros(len(tokens)), np.array(tokens), np.zeros(logits.shape), logits.copy())

    def close(self, request):
        del self._random[request]


class Ticking(Machine):
    def __call__(self):
        self.now += 1e-6
        return self.now


@contextmanager
def offload_driver(
    path, pool_tokens, slots=16, batch_tokens=2048, devices=(), layers=0, is_quantised=False, **settings
):
    """Checks every request's logits on the way out."""
    settings = OffloadSettings(slots=slots, batch_tokens=batch_tokens, **settings)
    model = Model(path, settings, Layout(devices, layers, pool_tokens))
    with closing(LlamaCppRunner(model, [Seat()])) as runner:
        limits = {"batch_tokens": batch_tokens, "most_running": model.most_running, "scored_rows": batch_tokens}
        driver = Driver(runner, RecordingSampler(), slots, machine=Ticking(), **limits)
        driver.layer_devices = model.layer_devices
        yield driver
    assert not [client.ending for client in driver.clients.values() if isinstance(client.ending, Failed)]
    if is_quantised:
        # Over all rows, since rounding may send a token to another expert. One row of a wrong context still fails it.
        expected, found = map(np.concatenate, zip(*expected_and_found(path, driver), strict=True))
        assert kl_divergence(expected, found) < MOST_DIVERGENCE
    else:
        assert worst_error(path, driver) < TOLERANCE


def worst_error(path, driver):
    errors = (np.abs(found - expected).max() / expected.std() for expected, found in expected_and_found(path, driver))
    return np.max([0.0, *errors])


def expected_and_found(path, driver):
    with closing(reference(path, driver.context_tokens, logits_all=True)) as alone:
        for request, rows in driver.sampler.rows.items():
            tokens = driver.clients[request].conversation[:-1]
            alone.reset()
            alone.eval(tokens)
            rows = [
                row for scored in driver.clients[request].heard(Scored) for row in scored.scores.top_logprobs
            ] + rows
            yield alone.scores[len(tokens) - len(rows) : len(tokens)].copy(), np.array(rows)


def reference(path, context_tokens=512, **options):
    return Llama(str(path), n_ctx=context_tokens, n_threads=1, n_threads_batch=1, verbose=False, **options)
