"""Finds the strictest grammar for a schema that llguidance can follow, and remembers it."""

import hashlib
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Final, NamedTuple

import orjson
from cachetools import LRUCache, cached

from manyslot.native.grammar.matcher import failure_of_trial, refusal
from manyslot.native.grammar.schema.builder import MAX_WORK, RuleBuilder, TooLarge, digest, lark
from manyslot.native.grammar.schema.document import Document, InvalidSchema
from manyslot.native.grammar.schema.notation import JSON, Notation
from manyslot.native.grammar.schema.values import ValueWriter

DEPTHS: Final = (64, 8, 4, 2, 1, 0)  # tried in turn; at 0, a tool takes any object
MAX_SCHEMA_CHARACTERS: Final = 1 << 21
MAX_TOOLS_CHARACTERS: Final = 1 << 20  # of the definitions for all of a chat's tools
MAX_TOOLS_WORK: Final = 4 * MAX_WORK
REMEMBERED_CHARACTERS: Final = 1 << 23
ENTRY_CHARACTERS: Final = 128  # what Python spends on keeping a definition
_BRING_PROPERTIES: Final = ("$ref", "allOf", "anyOf", "oneOf", "if", "patternProperties")

log = logging.getLogger(__name__)


class Rules(NamedTuple):
    start: str
    definitions: Mapping[str, str]
    unenforced: tuple[str, ...]
    depth: int = 0
    work: int = 0

    @property
    def characters(self) -> int:
        return sum(len(body) + ENTRY_CHARACTERS for body in (self.start, *self.definitions.values()))

    def grammar(self) -> str:
        return lark(self.start, self.definitions)


@cached(
    LRUCache(REMEMBERED_CHARACTERS, getsizeof=lambda rules: rules.characters),
    key=lambda subject, write: hashlib.sha256(subject.encode(errors="surrogatepass")).digest(),
    lock=threading.Lock(),
)
def _remembered(subject: str, write: Callable[[], Rules]) -> Rules:
    """An agent sends the same schemas with every request."""
    return write()


def _any_arguments(notation: Notation, unenforced: str = "type", work: int = 0) -> Rules:
    builder = RuleBuilder(Document({}, lenient=True), {})
    start = ValueWriter(builder, "any", notation).rule([{"type": "object"}], 0)
    assert start is not None
    return Rules(start, builder.definitions, (unenforced,), 0, work)


def answer_rules(text: str) -> Rules:
    """`text` is a schema, and the empty one means any object. An invalid one raises `RequestError`."""

    def write() -> Rules:
        schema = orjson.loads(text)
        if not isinstance(schema, dict | bool):
            raise InvalidSchema("it must be an object.")
        document = Document({"type": "object"} if schema == {} else schema, lenient=False)
        return _strictest(document, JSON, text, DEPTHS[0])

    if len(text) > MAX_SCHEMA_CHARACTERS:
        reason = f"it has {len(text):,} characters, and the most is {MAX_SCHEMA_CHARACTERS:,}."
        raise refusal("The JSON Schema is too long", reason)
    try:
        rules = _remembered(f"answer {text}", write)
    except (InvalidSchema, orjson.JSONDecodeError) as error:
        raise refusal("The JSON Schema is invalid", error) from None
    if rules.unenforced:
        _warn_once("a reply's format", rules.unenforced)
    return rules


def tool_rules(
    tools: Sequence[tuple[str, str]], notation: Notation, grammar_of: Callable[[list[Rules]], str]
) -> list[Rules]:
    """Returns the rules of each tool's arguments, given its name and the text of its schema. Nothing is refused.

    `grammar_of` writes a whole reply's grammar with such rules, so that it can be tried.
    """
    found = [Rules("", {}, ())] * len(tools)
    work = 0
    for index in sorted(range(len(tools)), key=lambda index: len(tools[index][1])):  # so the largest go short
        found[index] = _arguments(tools[index][1], notation, DEPTHS[0] if work < MAX_TOOLS_WORK else 0)
        work += found[index].work
    while any(rules.depth for rules in found) and not _fits(found, grammar_of):
        # The largest give way first, until a quarter of the whole has been made smaller.
        sizes = [rules.characters if rules.depth else 0 for rules in found]
        wanted = sum(sizes) / 4
        for index in sorted(range(len(found)), key=lambda index: -sizes[index]):
            if wanted > 0 and sizes[index]:
                depth = DEPTHS[DEPTHS.index(found[index].depth) + 1] if work < 2 * MAX_TOOLS_WORK else 0
                found[index] = _arguments(tools[index][1], notation, depth)
                work += found[index].work
                wanted -= sizes[index]
    for (name, _), rules in zip(tools, found, strict=True):
        if rules.unenforced:
            _warn_once(f"the tool {name[:64]!r}", rules.unenforced)
    return found


@lru_cache(maxsize=4096)
def _warn_once(subject: str, keywords: tuple[str, ...]) -> None:
    log.warning("In the schema of %s, these are not enforced in full: %s.", subject, ", ".join(keywords))


def _arguments(text: str, notation: Notation, depth: int) -> Rules:
    def write() -> Rules:
        try:
            schema = orjson.loads(text)
            if (
                schema.get("properties") == {}
                and schema.keys().isdisjoint(_BRING_PROPERTIES)
                and not schema.get("required")
            ):
                schema.setdefault("additionalProperties", False)  # the tool takes no arguments
            return _strictest(Document(schema, lenient=True), notation, text, depth)
        except (InvalidSchema, orjson.JSONDecodeError):
            return _any_arguments(notation)

    return _remembered(f"arguments {notation} {depth} {text}", write)


def _strictest(document: Document, notation: Notation, text: str, deepest: int) -> Rules:
    """A lenient document is a tool's, whose arguments are an object whatever it says."""
    schemas = [document.root, {"type": "object"}] if document.lenient else [document.root]
    trials: dict[str, str | None] = {}
    work = 0
    for depth in DEPTHS[DEPTHS.index(deepest) :]:
        builder = RuleBuilder(document, trials)
        try:
            start = ValueWriter(builder, digest(f"{document.lenient} {depth} {text}"), notation).rule(schemas, depth)
        except (TooLarge, RecursionError):
            continue
        finally:
            work += builder.work
        if start is None:
            raise InvalidSchema("no value fits it. Look for a minimum above its maximum, or an enum of another type.")
        unenforced = tuple(sorted(builder.unenforced | document.unenforced))
        rules = Rules(start, builder.definitions, unenforced, depth, work)
        if depth == 0 or failure_of_trial(rules.grammar()) is None:
            return rules
    # There are too many even to list.
    return _any_arguments(notation, "allOf", work) if document.lenient else Rules("value", {}, ("allOf",), 0, work)


def _fits(found: list[Rules], grammar_of: Callable[[list[Rules]], str]) -> bool:
    definitions = {name: body for rules in found for name, body in rules.definitions.items()}
    if Rules("", definitions, ()).characters > MAX_TOOLS_CHARACTERS:
        return False
    grammar = grammar_of(found)
    verdict = _remembered(f"whole {grammar}", lambda: Rules("" if failure_of_trial(grammar) else "fits", {}, ()))
    return bool(verdict.start)
