"""Brings every spelling of a prompt to token ids."""

from array import array
from collections.abc import Sequence
from typing import Any, TypeVar, cast

from manyslot.server.api.options import read_limit
from manyslot.server.api.service import Service
from manyslot.server.errors import ApiError, as_api_error, field_error
from manyslot.server.generation.admission import about_input
from manyslot.server.http.body import SMALL_BODY_BYTES
from manyslot.server.http.fields import Fields, describe, token_id
from manyslot.slots.errors import RequestError

Tokens = TypeVar("Tokens", bound=Sequence[int])


async def read_prompts(body: Fields, name: str, service: Service, most: int = 0) -> "list[array[int]]":
    """A string, token ids, a mix of the two or `{"prompt_string": ...}`; a list with no bare number is several.

    The body gives the field up, since a parsed token id takes ten times the memory. Without `most`, all of the
    prompts must fit in the queue at once.
    """
    value = body.required(name)
    if value == []:
        raise field_error(name, "must not be empty.")
    several = isinstance(value, list) and int not in map(type, value)
    prompts = value if several else [value]
    if most and len(prompts) > most:
        raise field_error(name, f"holds {len(prompts):,} inputs, and the most is {most:,}. Send fewer at a time.")
    service.open_requests.check_room(1 if most else len(prompts))  # before any work is spent on them
    add_special = body.boolean("add_special_tokens", True)
    body.values = {**body.values, name: None}

    def encode(index: int) -> "array[int]":
        try:
            tokens = encode_prompt(prompts[index], name, service, add_special=add_special)
        except (ApiError, RequestError) as error:
            raise about_input(as_api_error(error), index, len(prompts)) from None
        return truncated(array("I", tokens), body, service.context_tokens)

    # Ids that waited for a thread would all be parsed at once in a burst, and leave the heap that large.
    is_quick = body.size_bytes <= SMALL_BODY_BYTES and all(_are_ids(prompt, service) for prompt in prompts)
    return await service.threads.run_if_long(
        0 if is_quick else body.size_bytes, lambda: list(map(encode, range(len(prompts))))
    )


def _are_ids(prompt: Any, service: Service) -> bool:
    is_numbers = isinstance(prompt, list) and set(map(type, prompt)) == {int}
    return is_numbers and min(prompt) >= 0 and max(prompt) < service.vocabulary.size


def encode_prompt(
    prompt: Any, name: str, service: Service, *, add_special: bool = True, parse_special: bool = True
) -> list[int]:
    """One prompt. Blocks: call it through `service.threads.run_if_long`."""
    if _are_ids(prompt, service):
        return list(prompt)
    if isinstance(prompt, dict):
        if prompt.get("multimodal_data"):
            raise ApiError(400, "Images, audio and video are not supported: this server takes text only.")
        prompt = Fields(prompt, f"{name}.").required("prompt_string")
    if not isinstance(prompt, str | list):
        raise field_error(name, f"must be a string or a list of token ids and strings, but is {describe(prompt)}.")
    tokens: list[int] = []
    for position, part in enumerate([prompt] if isinstance(prompt, str) else prompt):
        if isinstance(part, str):
            first = add_special and position == 0
            tokens += service.vocabulary.encode(part, add_special=first, parse_special=parse_special)
        else:
            tokens.append(token_id(name, part, service.vocabulary.size))
    return tokens


def truncated(tokens: Tokens, body: Fields, context_tokens: int) -> Tokens:
    """Obeys vLLM's `truncate_prompt_tokens`, of which -1 keeps what fits beside the answer."""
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
