"""The native back end, scripted: a prompt's last `cue-N` makes its model say line N of $STAGE/script.json.

Every token is really computed. $STAGE/turns.jsonl gets each request's tokens, and where the runner began on them.
"""

import json
import os
import re
from itertools import product
from pathlib import Path

from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.sampling.sampler import NativeSampler
from manyslot.native.tokeniser.vocabulary import Vocabulary
from manyslot.server.model import native_backend


class Scripted(NativeSampler):
    def __init__(self, runner, vocabulary, stage):
        super().__init__(runner.workers, vocabulary)
        self.vocabulary, self.stage, self.lines, self.turns = vocabulary, stage, {}, {}

    def open(self, request):
        super().open(request)
        prompt = b"".join(self.vocabulary.piece(token, special=True) for token in request.tokens)
        cue = int(re.findall(rb"cue-(\d+)", b"cue-0" + prompt)[-1])
        line = json.loads((self.stage / "script.json").read_text())[cue]
        self.lines[request.id] = iter(self.vocabulary.encode(line, add_special=False, parse_special=True))
        self.turns[request.id] = {"cue": cue, "prompt": list(request.tokens), "reply": []}

    def note(self, plan):
        for span, turn in product(plan, self.turns.values()):
            if list(span.tokens) == turn["prompt"][span.first_position :][: len(span.tokens)]:
                turn.setdefault("cached", span.first_position)

    def draw(self, logits, requests):
        for row, request in enumerate(requests):
            logits[row, next(self.lines[request], self.vocabulary.eos)] += 1000
        drawn = super().draw(logits, requests)
        for request, one in zip(requests, drawn, strict=True):
            self.turns[request]["reply"].append(one.token)
        return drawn

    def close(self, request):
        super().close(request)
        del self.lines[request]
        with (self.stage / "turns.jsonl").open("a") as log:
            print(json.dumps(self.turns.pop(request)), file=log)


def load(path, config):
    backend = native_backend.load(GgufFile(path), config)
    sampler, run = Scripted(backend.runner, Vocabulary(path), Path(os.environ["STAGE"])), backend.runner.run

    def noted_run(plan):
        sampler.note(plan)
        return run(plan)

    backend.runner.run = noted_run
    return backend._replace(sampler=sampler, draft_types=())
