"""Brings llama.cpp's, OpenAI's and vLLM's ways of constraining an answer to one form, so that none is dropped."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Final

import orjson

from manyslot.server.fields import Fields
from manyslot.slots.request import Constraint, GrammarKind

if TYPE_CHECKING:
    from manyslot.native.vocabulary import Vocabulary

MAX_TRIGGERS: Final = 256
_ABOUT_A_SCHEMA: Final = {"name", "description", "strict", "schema"}


def read_constraint(body: Fields, vocabulary: "Vocabulary") -> Constraint | None:
    constraint = read_grammar(body)
    if constraint is None and (schema := read_schema(body)) is not None:
        constraint = schema_constraint(schema)
    is_lazy = constraint is not None and body.boolean("grammar_lazy", False)
    return _with_triggers(constraint, body, vocabulary) if constraint and is_lazy else constraint


def schema_constraint(schema: Any) -> Constraint:
    """The empty schema means any object."""
    return Constraint(GrammarKind.JSON_SCHEMA, orjson.dumps(schema or {"type": "object"}).decode())


def read_grammar(body: Fields) -> Constraint | None:
    if grammar := body.string("grammar", "") or Fields.string(*_in_vllm(body, "grammar"), ""):
        return Constraint(GrammarKind.GBNF, grammar)
    if pattern := Fields.string(*_in_vllm(body, "regex"), ""):
        return Constraint(GrammarKind.REGEX, pattern)
    if choices := Fields.strings(*_in_vllm(body, "choice"), ()):
        return Constraint(GrammarKind.REGEX, "|".join(map(_literal_pattern, choices)))
    return None


def read_schema(body: Fields) -> Mapping[str, Any] | None:
    wanted = body.object("response_format")
    kind = wanted.string("type", "json_schema" if "schema" in wanted or "json_schema" in wanted else "text")
    if kind not in ("text", "json_object", "json_schema"):
        raise wanted.error("type", f"must be 'text', 'json_object' or 'json_schema', but is '{kind}'.")
    schema = body.object("json_schema").values or _vllm_schema(body)
    if kind != "text":
        holder = wanted.object("json_schema")
        is_bare = "schema" not in holder and holder.values.keys() - _ABOUT_A_SCHEMA
        schema = holder.values if is_bare else (holder if holder.values else wanted).object("schema").values or schema
    elif not schema and "json_schema" not in body and not Fields.boolean(*_in_vllm(body, "json_object"), False):
        return None
    return schema or {"type": "object"}


def _in_vllm(body: Fields, name: str) -> tuple[Fields, str]:
    """Where a field is: in `structured_outputs`, or under its older name."""
    outputs = body.object("structured_outputs")
    return (outputs, name) if name in outputs else (body, f"guided_{name}")


def _vllm_schema(body: Fields) -> Mapping[str, Any]:
    holder, name = _in_vllm(body, "json")
    if not isinstance(text := holder.raw(name), str):
        return holder.object(name).values
    try:
        return Fields({name: orjson.loads(text)}).object(name).values
    except orjson.JSONDecodeError as error:
        raise holder.error(name, f"is not valid JSON: {error}") from None


def _literal_pattern(text: str) -> str:
    return "".join(f"\\{letter}" if letter in r"\.^$*+?()[]{}|" else letter for letter in text)


def _with_triggers(constraint: Constraint, body: Fields, vocabulary: "Vocabulary") -> Constraint:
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
