"""Constraints in llguidance's terms. Both processes use this, so it stays clear of the compiled sampler."""

import json
import re
import threading
from contextlib import suppress
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from llguidance import LLMatcher

from manyslot.native.grammar.expansion import MAX_PARTS, lark_parts, regex_parts
from manyslot.native.grammar.gbnf import lark_from_gbnf
from manyslot.native.grammar.matcher import (
    SPECIAL_MARK,
    Matcher,
    TokenIndex,
    after_blank_space,
    failure_of_first_mask,
    lark_definition,
    on_compiler_stack,
    refusal,
)
from manyslot.native.grammar.schema.to_grammar import answer_rules
from manyslot.native.grammar.triggers import Triggers
from manyslot.native.tokeniser.vocabulary import Vocabulary
from manyslot.slots.errors import RequestError
from manyslot.slots.request import Constraint, GrammarKind

MAX_GRAMMAR_CHARACTERS = 1 << 18  # of one that a client wrote; those made from schemas have limits of their own
LOWEST_NUMBER = -9.2e18
_BOUND_FROM_ABOVE = frozenset({"const", "enum", "maximum", "exclusiveMaximum"})
_INVALID = "The grammar is invalid"

_indexes: WeakKeyDictionary[Vocabulary, dict[tuple[bool, frozenset[int]], TokenIndex]] = WeakKeyDictionary()
_indexes_lock = threading.Lock()


def _index(vocabulary: Vocabulary, spelled_tokens: frozenset[int], *, with_words: bool) -> TokenIndex:
    """Checking a grammar needs only control tokens and bytes, which saves the time and memory of indexing words."""

    def spelling(token: int) -> bytes:
        piece = vocabulary.piece(token, special=True)
        if token in spelled_tokens:
            return piece
        if vocabulary.is_control(token) or token in vocabulary.end_tokens:
            return SPECIAL_MARK + piece
        return piece if with_words or len(piece) == 1 else b""

    if not vocabulary.end_tokens or vocabulary.characters is not None:
        raise RequestError("A grammar needs an end token and byte tokens, which this model lacks. Leave it out.")
    with _indexes_lock:  # they are few: only a chat's template names spelled tokens
        if (key := (with_words, spelled_tokens)) not in (indexes := _indexes.setdefault(vocabulary, {})):
            spellings = [spelling(token) for token in range(vocabulary.size)]
            ends = sorted(vocabulary.end_tokens, key=lambda token: (token != vocabulary.eos, token))
            indexes[key] = TokenIndex(spellings, ends, sliced=with_words)
        return indexes[key]


def _check_numbers(value: Any, is_bound: bool = False) -> None:
    """llguidance negates a range that ends at the lowest int64 again and again, until its stack overflows."""
    if isinstance(value, dict):
        for key, item in value.items():  # all of them, since a $ref may point anywhere
            _check_numbers(item, is_bound or key in _BOUND_FROM_ABOVE)
    elif isinstance(value, list):
        for item in value:
            _check_numbers(item, is_bound)
    elif is_bound and isinstance(value, int | float) and value < LOWEST_NUMBER:
        raise ValueError(f"a const, enum or maximum holds {value}, and the lowest it may hold is {LOWEST_NUMBER}.")


def _check_parts(parts: int) -> None:
    if parts > MAX_PARTS:
        raise ValueError(f"one expression has over {MAX_PARTS:,} repeats, groups and classes. Write it in GBNF.")


def _from_lark(text: str) -> str:
    _check_parts(lark_parts(text))
    for opening in re.finditer(r"%json\s*(?=\{)", text):
        with suppress(json.JSONDecodeError):  # it is part of a string, or llguidance will explain
            _check_numbers(json.JSONDecoder().raw_decode(text, opening.end())[0])
    return lark_definition(text)


def _definition(constraint: Constraint, vocabulary: Vocabulary) -> str:
    text = constraint.text
    if constraint.kind is GrammarKind.LARK:  # a client's own comes as GBNF
        return lark_definition(text)
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise refusal(_INVALID, f"it has {len(text):,} characters, and the most is {MAX_GRAMMAR_CHARACTERS:,}.")
    try:
        if constraint.kind is GrammarKind.REGEX:
            _check_parts(regex_parts(text))
            return LLMatcher.grammar_from_regex(text)
        lark = lark_from_gbnf(text, vocabulary)
        return _from_lark(lark) if lark.lstrip().startswith("%llguidance") else lark_definition(lark)
    except RecursionError:
        raise refusal(_INVALID, "it is nested too deeply.") from None
    except MemoryError:
        raise
    except Exception as error:  # llguidance's GBNF reader raises plain exceptions
        raise refusal(_INVALID, error) from error


def _without_schema(constraint: Constraint) -> Constraint:
    if constraint.kind is not GrammarKind.JSON_SCHEMA:
        return constraint
    rules = answer_rules(constraint.text)
    unenforced = tuple(sorted({*constraint.unenforced, *rules.unenforced}))
    return replace(constraint, kind=GrammarKind.LARK, text=rules.grammar(), unenforced=unenforced)


def _matcher(constraint: Constraint, vocabulary: Vocabulary, *, with_words: bool) -> Matcher:
    """A lack of memory or threads is our failure, and so no `RequestError`."""
    index = _index(vocabulary, constraint.spelled_tokens, with_words=with_words)
    definition = _definition(constraint, vocabulary)
    if constraint.starts_after:
        definition = after_blank_space(definition)
    matcher = on_compiler_stack(definition, lambda: Matcher(index, definition))
    if (reason := matcher.error()) is not None:
        raise refusal(_INVALID, reason)
    for token in index.tokens_of(constraint.begun.encode()):
        matcher.consume(token)
    if matcher.error() is not None:
        raise RequestError("The last assistant message begins no answer that fits the schema. Correct it, or drop it.")
    return matcher


def compile_matcher(constraint: Constraint, vocabulary: Vocabulary) -> Matcher:
    """Blocks, mostly without the GIL."""
    return _matcher(_without_schema(constraint), vocabulary, with_words=True)


def check_constraint(constraint: Constraint, vocabulary: Vocabulary) -> Constraint:
    """Returns the constraint that the engine will enforce, or raises a `RequestError` with the reason. It blocks.

    A schema comes back as a Lark grammar, with the keywords that it leaves out in `unenforced`.
    """
    Triggers(constraint, vocabulary)
    constraint = _without_schema(constraint)
    if (reason := failure_of_first_mask(_matcher(constraint, vocabulary, with_words=False))) is not None:
        raise refusal("The grammar allows no first token; simplify or correct it", reason)
    return constraint
