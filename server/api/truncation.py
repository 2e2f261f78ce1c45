"""Cuts a prompt short for a request that asks for it, with vLLM's `truncate_prompt_tokens`."""

from collections.abc import Sequence
from typing import TypeVar, cast

from manyslot.server.api.options import read_limit
from manyslot.server.http.fields import Fields

Tokens = TypeVar("Tokens", bound=Sequence[int])


def truncated(tokens: Tokens, body: Fields, context_tokens: int) -> Tokens:
    """A count of -1 keeps what fits beside the answer. The prompt's end is kept, unless `truncation_side` is right."""
    kept = body.integer("truncate_prompt_tokens", None, -1, 2**63)
    if kept is None:
        return tokens
    if (side := body.string("truncation_side", "left")) not in ("left", "right"):
        raise body.error("truncation_side", f"must be 'left' or 'right', but is '{side}'.")
    if kept < 0:
        kept = context_tokens - max(read_limit(body), 1)
    if kept < 1:
        raise body.error("truncate_prompt_tokens", "leaves nothing of the prompt. Raise it, or lower 'max_tokens'.")
    return cast(Tokens, tokens[:kept] if side == "right" else tokens[-kept:])
