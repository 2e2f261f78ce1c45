"""A server whose tiny model follows a script, for agents to talk to. `scripted.py` is its back end."""

import json
import sys
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise, takewhile
from pathlib import Path
from typing import NamedTuple

from manyslot.bench.model_shapes import SHAPES
from manyslot.bench.random_model import write_random_model
from manyslot.slots.runner import PAGE_TOKENS
from tests.server.talk import ROOT, speaking_to, wait_until_idle
from tests.support.server import running_server

SCRIPTED = (sys.executable, "-c", "from manyslot.server.main import main; main(backend='tests.clients.scripted:load')")
TEMPLATE = Path(__file__).with_name("agent.jinja")
CONTEXT_TOKENS = 131072


class Turn(NamedTuple):
    cue: int
    prompt: list[int]
    reply: list[int]
    cached: int


def line(text="", **calls):
    """Its thoughts are longer than a page, so that a prompt which lacks them misses the cache."""
    written = (json.dumps({"name": name, "arguments": given}, ensure_ascii=False) for name, given in calls.items())
    thoughts = "Let me think about what the user wants, and which tool would do it.\n" * 2
    return f"{thoughts}</think>\n\n{text}" + "".join(f"<tool_call>\n{call}\n</tool_call>" for call in written)


def assert_only_new_text_is_computed(turns):
    """Each prompt goes on from the last reply, and starts computing in that reply's last page."""
    for earlier, turn in pairwise(turns):
        known = earlier.prompt + earlier.reply
        assert shared_tokens(known, turn.prompt) == len(known), f"the prompt of turn {turn.cue} rewrites the history"
        assert len(known) - turn.cached <= PAGE_TOKENS, f"turn {turn.cue} misses the cache"


def shared_tokens(first, second):
    return sum(takewhile(bool, map(int.__eq__, first, second)))


class Stage:
    def __init__(self, server, folder):
        self.server, self._folder = server, folder

    def set_script(self, *lines):
        (self._folder / "script.json").write_text(json.dumps([line("No cue."), *lines]))
        (self._folder / "turns.jsonl").write_text("")

    def turns(self):
        wait_until_idle(self.server)
        return [Turn(**json.loads(text)) for text in (self._folder / "turns.jsonl").read_text().splitlines()]

    def system_tokens(self, turn):
        return turn.prompt.index(turn.reply[-1])  # a reply ends with the token that ends every message

    def text(self, tokens):
        return self.server.http.post("/detokenize", json={"tokens": tokens}).json()["content"]


@contextmanager
def staged(shape, folder, template=TEMPLATE):
    sizes = replace(SHAPES[shape], layers=2, context_tokens=CONTEXT_TOKENS)
    model = write_random_model(folder / "model.gguf", sizes)
    flags = ("-m", model, "-c", 2 * CONTEXT_TOKENS, "-np", 4, "-t", 1, "--chat-template-file", template)
    with (
        running_server(*flags, "--no-warmup", command=SCRIPTED, cwd=ROOT, env={"STAGE": str(folder)}) as server,
        speaking_to(server),
    ):
        yield Stage(server, folder)
