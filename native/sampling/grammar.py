"""Constraints in llguidance's terms. Both processes use this, so it stays clear of the compiled sampler."""

import ctypes
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from llguidance import LLMatcher

from manyslot.native.sampling.gbnf import lark_from_gbnf
from manyslot.native.sampling.matcher import Matcher, TokenIndex
from manyslot.native.sampling.schema import check_numbers, with_closed_objects
from manyslot.native.sampling.triggers import Triggers
from manyslot.native.vocabulary import Vocabulary
from manyslot.slots.errors import RequestError
from manyslot.slots.request import Constraint, GrammarKind

MAX_GRAMMAR_CHARACTERS = 1 << 18
MAX_REASON_CHARACTERS = 500
SPECIAL_MARK = b"\xff"  # llguidance's prefix for a token that no text can match

# llguidance compiles a chain of rules by recursion, and a stack that overflows ends the process. This one holds the
# longest chain that a grammar has room for. It is only address space until it is used.
COMPILER_STACK_BYTES = 1 << 30

# Room for pretty-printing, but no way to fill a reply with blank space. The lexer reads the pattern at most once
# between two JSON tokens.
JSON_OPTIONS: Any = {"whitespace_flexible": True, "whitespace_pattern": r"[\x20]|(\x0D?\x0A){1,2}[\x20\x09]{0,40}"}

_indexes: dict[bool, WeakKeyDictionary[Vocabulary, TokenIndex]] = {
    False: WeakKeyDictionary(),
    True: WeakKeyDictionary(),
}
_indexes_lock = threading.Lock()
_stack_size_lock = threading.Lock()


def _index(vocabulary: Vocabulary, *, with_words: bool) -> TokenIndex:
    """Checking a grammar needs only control tokens and bytes, which saves the time and memory of indexing words."""

    def spelling(token: int) -> bytes:
        piece = vocabulary.piece(token, special=True)
        if vocabulary.is_control(token) or token in vocabulary.end_tokens:
            return SPECIAL_MARK + piece
        return piece if with_words or len(piece) == 1 else b""

    if not vocabulary.end_tokens or vocabulary.characters is not None:
        raise RequestError("A grammar needs an end token and byte tokens, which this model lacks. Leave it out.")
    with _indexes_lock:
        if vocabulary not in _indexes[with_words]:
            spellings = [spelling(token) for token in range(vocabulary.size)]
            ends = sorted(vocabulary.end_tokens, key=lambda token: (token != vocabulary.eos, token))
            _indexes[with_words][vocabulary] = TokenIndex(spellings, ends, sliced=with_words)
        return _indexes[with_words][vocabulary]


def _from_lark(text: str) -> str:
    """As JSON, since a C string would end at the first NUL."""
    for opening in re.finditer(r"%json\s*(?=\{)", text):
        with suppress(json.JSONDecodeError):  # it is part of a string, or llguidance will explain
            check_numbers(json.JSONDecoder().raw_decode(text, opening.end())[0])
    return json.dumps({"grammars": [{"lark_grammar": text}]})


def _definition(constraint: Constraint) -> str:
    match constraint.kind:
        case GrammarKind.GBNF:
            return _from_lark(lark_from_gbnf(constraint.text))
        case GrammarKind.LARK:
            return _from_lark(constraint.text)
        case GrammarKind.REGEX:
            return LLMatcher.grammar_from_regex(constraint.text)
        case GrammarKind.JSON_SCHEMA:
            schema = json.loads(constraint.text)
            check_numbers(schema)
            schema = {"type": "object"} if schema == {} else with_closed_objects(schema)
            return LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=None, overrides=JSON_OPTIONS)


def refusal(what: str, reason: object) -> RequestError:
    return RequestError(f"{what}: {' '.join(str(reason).partition('<state>')[0].split())[:MAX_REASON_CHARACTERS]}")


def _compile_on_a_deep_stack(definition: str, index: TokenIndex) -> Matcher:
    with ThreadPoolExecutor(1, "grammar-compiler") as thread:
        with _stack_size_lock:
            usual_bytes = threading.stack_size(COMPILER_STACK_BYTES)
            try:
                matcher = thread.submit(Matcher, index, definition)
            finally:
                threading.stack_size(usual_bytes)
        return matcher.result()


def _matcher(constraint: Constraint, index: TokenIndex) -> Matcher:
    what = "The JSON Schema is invalid" if constraint.kind is GrammarKind.JSON_SCHEMA else "The grammar is invalid"
    if len(constraint.text) > MAX_GRAMMAR_CHARACTERS:
        raise refusal(what, f"it has {len(constraint.text):,} characters, and the most is {MAX_GRAMMAR_CHARACTERS:,}.")
    try:
        matcher = _compile_on_a_deep_stack(_definition(constraint), index)
    except RecursionError:
        raise refusal(what, "it is nested too deeply.") from None
    except Exception as error:  # llguidance's GBNF reader raises plain exceptions
        raise refusal(what, error) from error
    if (reason := matcher.error()) is not None:
        raise refusal(what, reason)
    return matcher


def compile_matcher(constraint: Constraint, vocabulary: Vocabulary) -> Matcher:
    """Blocks, mostly without the GIL."""
    return _matcher(constraint, _index(vocabulary, with_words=True))


def check_constraint(constraint: Constraint, vocabulary: Vocabulary) -> Constraint:
    """The constraint that the engine will enforce, or a `RequestError` with the reason. Blocks."""
    Triggers(constraint, vocabulary)
    matcher = _matcher(constraint, _index(vocabulary, with_words=False))
    mask = ctypes.create_string_buffer(matcher.index.mask_bytes)
    matcher.write_mask(ctypes.addressof(mask))
    if (reason := matcher.error()) is not None:
        raise refusal("The grammar allows no first token; simplify or correct it", reason)
    return constraint
