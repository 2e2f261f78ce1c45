"""Builds the prompts with which a code model fills in the middle of a file."""

from array import array
from collections.abc import Sequence
from typing import Final

from manyslot.server.api.prompts import encode_prompt
from manyslot.server.api.service import Service
from manyslot.server.http.fields import Fields

NO_INFILL_TOKENS: Final = "this model has no fill-in-the-middle tokens. Use a code model that has them."


def can_infill(service: Service) -> bool:
    return service.vocabulary.infill_tokens.keys() >= {"pre", "suf", "mid"}


def around_gap(prefix: Sequence[int], suffix: Sequence[int], service: Service) -> "array[int]":
    vocabulary = service.vocabulary
    marks = vocabulary.infill_tokens
    before, after = array("I", [marks["pre"], *prefix]), array("I", [marks["suf"], *suffix])
    tokens = array("I", [vocabulary.bos] if vocabulary.adds_bos else [])
    tokens += after + before if service.config.suffix_first else before + after
    tokens.append(marks["mid"])
    return tokens


def infill_prompt(body: Fields, max_new_tokens: int | None, service: Service) -> "array[int]":
    """Editors send all that they have, and rely on a cut: the file gets about -b tokens, and other files the rest."""
    prefix, suffix = (_plain_tokens(body.required(name), name, service) for name in ("input_prefix", "input_suffix"))
    begun = encode_prompt(body.string("prompt", ""), "prompt", service, add_special=False)
    batch_tokens = service.config.batch_tokens
    prefix = _last(prefix, 3 * (batch_tokens // 4))
    suffix = suffix[: max(batch_tokens // 4 - 2 - len(begun), 0)]
    file = around_gap(prefix + begun, suffix, service)
    # The room seldom depends on the file or the answer, so the other files stay in the cache while the user types,
    # cut as they were for the request with which the editor warmed it.
    room = service.context_tokens - max(len(file), batch_tokens + 2) - max(max_new_tokens or 0, batch_tokens // 4)
    return array("I", _last(_other_files(body, service), room)) + file


def _plain_tokens(text: object, name: str, service: Service) -> list[int]:
    """A file may spell a control token, which stays text."""
    return encode_prompt(text, name, service, add_special=False, parse_special=False)


def _other_files(body: Fields, service: Service) -> list[int]:
    """The headings are llama-server's, so that the model gets the same prompt."""
    marks = service.vocabulary.infill_tokens
    parts: list[int | str] = [marks["rep"], "myproject\n"] if "rep" in marks else []
    for chunk in body.objects("input_extra"):
        name = chunk.string("filename", "tmp")
        parts += [marks["sep"], f"{name}\n"] if "sep" in marks else ["\n\n--- snippet ---\n\n"]
        parts.append(chunk.required_string("text"))
    parts += [marks["sep"], "filename\n"] if "sep" in marks else []
    return _plain_tokens(parts, "input_extra", service)


def _last(tokens: list[int], count: int) -> list[int]:
    return tokens[-count:] if count > 0 else []
