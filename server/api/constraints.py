"""Brings llama.cpp's, OpenAI's and vLLM's ways of constraining an answer to one form, so that none is dropped."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Final, TypeVar

import orjson

from manyslot.native.tokeniser.vocabulary import Vocabulary
from manyslot.server.chat.grammar import schema_constraint
from manyslot.server.http.fields import Fields
from manyslot.server.json_size import count_values
from manyslot.slots.request import Constraint, GrammarKind

MAX_TRIGGERS: Final = 256
_ABOUT_A_SCHEMA: Final = {"name", "description", "strict", "schema"}
_OF_A_SCHEMA: Final = {"properties", "items", "enum", "anyOf", "oneOf", "allOf", "$ref"}
_VLLM_OUTPUTS: Final = {"json", "regex", "choice", "grammar", "json_object"}
_VLLM_HINTS: Final = {"disable_fallback", "disable_additional_properties"}  # they ask for what happens anyway

T = TypeVar("T")


def read_constraint(body: Fields, vocabulary: Vocabulary) -> Constraint | None:
    constraint, schema = read_grammar(body), read_schema(body)
    if constraint and schema is not None:
        if not body.string("grammar", "") or "json_schema" not in body:
            raise body.error(next(_grammars(body))[0], "cannot be combined with a JSON schema. Send one of them.")
        constraint = replace(constraint, unenforced=("json_schema",))  # llama.cpp's clients count on this order
    elif schema is not None:
        constraint = schema_constraint(schema)
    is_lazy = constraint is not None and body.boolean("grammar_lazy", False)
    return _with_triggers(constraint, body, vocabulary) if constraint and is_lazy else constraint


def read_grammar(body: Fields) -> Constraint | None:
    return _only(body, list(_grammars(body)))


def read_schema(body: Fields, *formats: Fields) -> Mapping[str, Any] | None:
    """`formats` are read like `response_format`. A wish for any object goes with every schema."""
    _refuse_unoffered_outputs(body.object("structured_outputs"))
    given = [pair for wanted in (body.object("response_format"), *formats) for pair in _format_schemas(wanted)]
    given += _schemas(body)
    return _only(body, [pair for pair in given if pair[1]]) or ({"type": "object"} if given else None)


def _only(body: Fields, given: list[tuple[str, T]]) -> T | None:
    """Some clients send one constraint under several names, to suit several servers."""
    for name, value in given[1:]:
        if value != given[0][1]:
            raise body.error(name, f"differs from '{given[0][0]}', and a reply can follow only one. Send one of them.")
    return given[0][1] if given else None


def _in_vllm(body: Fields, name: str) -> list[tuple[str, Fields, str]]:
    """The path, the holder and the key of a field, in `structured_outputs` and under its older name."""
    outputs = body.object("structured_outputs")
    return [(f"structured_outputs.{name}", outputs, name), (f"guided_{name}", body, f"guided_{name}")]


def _grammars(body: Fields) -> Iterator[tuple[str, Constraint]]:
    for path, holder, key in [("grammar", body, "grammar"), ("ebnf", body, "ebnf"), *_in_vllm(body, "grammar")]:
        if grammar := holder.string(key, ""):
            yield path, Constraint(GrammarKind.GBNF, grammar)
    for path, holder, key in [("regex", body, "regex"), *_in_vllm(body, "regex")]:
        if pattern := holder.string(key, ""):
            yield path, Constraint(GrammarKind.REGEX, pattern)
    for path, holder, key in _in_vllm(body, "choice"):
        if (choices := holder.strings(key, None)) == ():
            raise holder.error(key, "must hold at least one string.")
        if choices:
            yield path, Constraint(GrammarKind.REGEX, "|".join(map(_literal_pattern, choices)))


def _format_schemas(wanted: Fields) -> Iterator[tuple[str, Mapping[str, Any]]]:
    if stray := wanted.values.keys() & _OF_A_SCHEMA:
        raise wanted.error(min(stray), "belongs to a schema. Put the schema under 'json_schema': {'schema': ...}.")
    kind = wanted.string("type", "json_schema" if "schema" in wanted or "json_schema" in wanted else "text")
    if kind not in ("text", "json_object", "json_schema"):
        raise wanted.error("type", f"must be 'text', 'json_object' or 'json_schema', but is '{kind}'.")
    wrapper = wanted.object("json_schema")
    is_bare = "schema" not in wrapper and wrapper.values.keys() - _ABOUT_A_SCHEMA
    in_format = {
        f"{wanted.path}json_schema": wrapper.values if is_bare else _schema(wrapper, "schema"),
        f"{wanted.path}schema": _schema(wanted, "schema"),
        f"{wanted.path}value": _schema(wanted, "value"),  # TGI's
    }
    if kind != "text":
        yield from in_format.items()
    elif any(in_format.values()):
        raise wanted.error("type", "is 'text', but a schema is given. Make it 'json_schema', or drop the schema.")


def _schemas(body: Fields) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for path, holder, key in [("json_schema", body, "json_schema"), *_in_vllm(body, "json")]:
        if key in holder:
            yield path, _schema(holder, key)
    for path, holder, key in _in_vllm(body, "json_object"):
        if holder.boolean(key, False):
            yield path, {}


def _schema(holder: Fields, name: str) -> Mapping[str, Any]:
    """An object, or the text of one."""
    if not isinstance(text := holder.raw(name), str):
        return holder.object(name).values
    count_values(text.encode(), f"The schema in '{name}'")
    try:
        return Fields({name: orjson.loads(text)}).object(name).values
    except orjson.JSONDecodeError as error:
        raise holder.error(name, f"is not valid JSON: {error}") from None


def _refuse_unoffered_outputs(outputs: Fields) -> None:
    for name in outputs.values:
        if outputs.raw(name) and name not in _VLLM_OUTPUTS | _VLLM_HINTS and not name.startswith("_"):
            raise outputs.error(name, f"is not offered. Use one of {', '.join(sorted(_VLLM_OUTPUTS))}.")


def _literal_pattern(text: str) -> str:
    return "".join(f"\\{letter}" if letter in r"\.^$*+?()[]{}|" else letter for letter in text)


def _with_triggers(constraint: Constraint, body: Fields, vocabulary: Vocabulary) -> Constraint:
    """A trigger's `type` is llama.cpp's: 0 a token, 1 a word, 2 a pattern, 3 a pattern for the whole output."""
    triggers = body.array("grammar_triggers", [])
    if not 0 < len(triggers) <= MAX_TRIGGERS or not all(isinstance(trigger, dict) for trigger in triggers):
        raise body.error("grammar_triggers", f"a lazy grammar needs 1 to {MAX_TRIGGERS} of {{type, value}}.")
    patterns: list[str] = []
    tokens: list[int] = []
    for trigger in (Fields(values, "grammar_triggers.") for values in triggers):
        kind, value = trigger.integer("type", 1, 0, 3), trigger.string("value", "")
        if kind == 0:
            trigger.required("token")
            tokens.append(trigger.integer("token", 0, 0, vocabulary.size - 1))
        elif not value:
            raise trigger.error("value", "is required.")
        elif kind == 1 and value in vocabulary.special_spellings:
            tokens.append(vocabulary.special_spellings[value])
        elif kind == 1:
            patterns.append(_literal_pattern(value))
        else:
            patterns.append(value if kind == 2 else f"^(?:{value})$")
    return replace(constraint, trigger_patterns=tuple(patterns), trigger_tokens=tuple(tokens))
