"""A back end whose model wants to say the request's `cache_salt`. The real sampler has the last word."""

import numpy as np

from manyslot.native.sampling.sampler import NativeSampler
from manyslot.native.tokeniser.vocabulary import Vocabulary
from tests.native.sampling.harness import InlineWorkers
from tests.server import parrot


class Actor(NativeSampler):
    def __init__(self, vocabulary):
        super().__init__(InlineWorkers(), vocabulary)
        self.vocabulary, self.lines = vocabulary, {}

    def open(self, request):
        super().open(request)
        self.lines[request.id] = iter(self.vocabulary.encode(request.cache_salt, add_special=False, parse_special=True))

    def close(self, request):
        super().close(request)
        del self.lines[request]

    def draw(self, logits, requests):
        wishes = np.zeros((len(requests), self.vocabulary.size), np.float32)
        for row, request in enumerate(requests):
            wishes[row, next(self.lines[request], self.vocabulary.eos)] = 100
        return super().draw(wishes, requests)


def load(path, config):
    return parrot.load(path, config)._replace(sampler=Actor(Vocabulary(path)))
