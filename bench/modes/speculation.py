"""One user asks for a passage back, whole or lightly edited, from a server that drafts and from one that does not."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from statistics import median
from typing import Any, Final

from manyslot.bench.errors import BenchError
from manyslot.bench.limits import ModelCosts
from manyslot.bench.load.client import Endpoint, post
from manyslot.bench.load.replies import send
from manyslot.bench.load.servers import Program
from manyslot.bench.reports.results import Finding
from manyslot.server.flags.config import MTP_DRAFTS, NGRAM_DRAFTS

PASSAGE: Final = (
    "The ferry leaves the north pier at seven, unless fog closes the channel. Tickets are sold on board, and bicycles "
    "travel free on the lower deck. In winter the crossing takes about fifty minutes, because the captain keeps well "
    "clear of the sandbanks. Passengers who miss the last boat can sleep at the old customs house, where a bed costs "
    "less than a taxi to the bridge. Dogs are welcome, but must stay on a lead near the engine room. On market days a "
    "second boat follows an hour later, carrying vegetables, timber and the island's post. The cafe on the ferry "
    "serves soup and bread until noon, and closes whenever the sea is too rough for the cook to stand."
)
TASKS: Final = {
    "repeat": f"Repeat this passage word for word.\n\n{PASSAGE}",
    "edit": f'Copy this passage, but write "ship" in place of "ferry" and "boat".\n\n{PASSAGE}',
    "invent": "Write a long story about a lighthouse keeper.",  # drafts can hardly pay, and must not cost
}
NEW_TOKENS: Final = 160
ROUNDS: Final = 3


def measure_speculation(program: Program, model: ModelCosts) -> Iterator[Finding]:
    with ExitStack() as stack:
        plain, drafting = (
            stack.enter_context(program.with_flags("--spec-type", kind).running()).endpoint
            for kind in ("none", f"{NGRAM_DRAFTS},{MTP_DRAFTS}")
        )
        for name, task in TASKS.items():
            pairs = [(_ask(plain, task), _ask(drafting, task)) for _ in range(ROUNDS)]
            gain = median(_speed(on) / _speed(off) for off, on in pairs)
            is_same = all(on["choices"] == off["choices"] for off, on in pairs)
            counts = {
                key: pairs[-1][1]["timings"].get(key, 0) for key in ("predicted_n", "draft_n", "draft_n_accepted")
            }
            summary = (
                f"{gain:.2f}x the {median(_speed(off) for off, _ in pairs):.1f} tokens/s without drafts; "
                f"{counts['draft_n_accepted']} of {counts['draft_n']} drafted tokens accepted, in "
                f"{counts['predicted_n']}; {'the same answer' if is_same else 'THE ANSWERS DIFFER'}"
            )
            yield Finding(model.digest, "manyslot", f"speculation-{name}", summary, {"gain": gain, **counts}, is_same)


def _ask(endpoint: Endpoint, task: str) -> Any:
    body = {"messages": [{"role": "user", "content": task}], "temperature": 0, "max_tokens": NEW_TOKENS}
    if (response := send(post(endpoint, "/v1/chat/completions", body))).failure:
        raise BenchError(f"A request failed: {response.failure}")
    reply = json.loads(response.body)
    if not _speed(reply):
        raise BenchError("The model answered with a single token. Use one that was tuned for chat.")
    return reply


def _speed(reply: Any) -> float:
    return float(reply["timings"]["predicted_per_second"])
