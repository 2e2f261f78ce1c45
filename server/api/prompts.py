"""Brings every spelling of a prompt to token ids."""

from array import array
from typing import Any

from manyslot.server.api.service import Service
from manyslot.server.api.truncation import truncated
from manyslot.server.errors import ApiError, field_error
from manyslot.server.generation.admission import about_input
from manyslot.server.http.fields import Fields, describe
from manyslot.server.http.responses import as_api_error
from manyslot.slots.errors import RequestError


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
    service.dispatcher.check_room(1 if most else len(prompts))  # before any work is spent on them
    add_special = body.boolean("add_special_tokens", True)
    body.values = {**body.values, name: None}

    def encode(index: int) -> "array[int]":
        try:
            tokens = encode_prompt(prompts[index], name, service, add_special=add_special)
        except (ApiError, RequestError) as error:
            raise about_input(as_api_error(error), index, len(prompts)) from None
        return truncated(array("I", tokens), body, service.context_tokens)

    return await service.off_loop(body.size_bytes, lambda: list(map(encode, range(len(prompts)))))


def encode_prompt(
    prompt: Any, name: str, service: Service, *, add_special: bool = True, parse_special: bool = True
) -> list[int]:
    """One prompt. Blocks: call it through `service.off_loop`."""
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
            tokens.append(checked_token(part, name, service.vocabulary.size))
    return tokens


def checked_token(value: Any, name: str, vocabulary_size: int) -> int:
    if type(value) is not int:
        raise field_error(name, f"a token id must be a whole number, but one is {describe(value)}.")
    if not 0 <= value < vocabulary_size:
        raise field_error(name, f"token id {value} is outside the vocabulary, which ends at {vocabulary_size - 1}.")
    return value
