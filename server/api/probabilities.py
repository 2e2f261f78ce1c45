"""Token probabilities as llama.cpp and OpenAI both write them."""

from collections.abc import Iterable
from typing import Any

import orjson

from manyslot.server.generation.detokeniser import Spellings
from manyslot.server.http.fields import FLOAT32_MAX
from manyslot.server.http.responses import json_list
from manyslot.slots.events import Token


def probabilities_json(tokens: Iterable[Token], spellings: Spellings, post_sampling: bool) -> orjson.Fragment:
    """`spellings` is usually `service.shown`. JSON has no infinity, so log 0 is the lowest float32."""
    key, top_key = ("prob", "top_probs") if post_sampling else ("logprob", "top_logprobs")

    def entry(token: int, value: float) -> dict[str, Any]:
        text, exact = spellings.whole_characters(token), list(spellings.exact(token))
        return {"id": token, "token": text, "bytes": exact, key: max(-FLOAT32_MAX, float(value))}

    entries = (
        entry(event.token, scores.drawn) | {top_key: [entry(*candidate) for candidate in scores.top]}
        for event in tokens
        if (scores := event.probabilities)
    )
    return json_list(entries, at_a_time=16)
