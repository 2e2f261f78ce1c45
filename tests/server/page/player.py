"""A back end that plays a script. A request's `cache_salt` is JSON: the text to `say`, and whether to `hold` then."""

import json

from manyslot.native.tokeniser.vocabulary import Vocabulary
from manyslot.slots.runner import Drawn
from tests.server import parrot


class Player(parrot.Parrot):
    def __init__(self, vocabulary):
        super().__init__(vocabulary.eos)
        self.vocabulary, self.lines, self.holds = vocabulary, {}, {}

    def open(self, request):
        super().open(request)
        script = json.loads(request.cache_salt or '{"say": "Fine."}')
        self.lines[request.id] = list(self.vocabulary.encode(script["say"], add_special=False, parse_special=True))
        self.holds[request.id] = script.get("hold", False)

    def is_ready(self, request):
        return bool(self.lines[request]) or not self.holds[request]

    def next_token(self, request):
        line = self.lines[request.id]
        return Drawn(line.pop(0) if line else self.end_token, None)


def load(path, config):
    return parrot.load(path, config)._replace(sampler=Player(Vocabulary(path)))
