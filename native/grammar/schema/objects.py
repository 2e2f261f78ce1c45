"""Rules for objects whose properties come in any order. A rule's parameter has a bit for each that has been written."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import combinations
from typing import Any, Final, NamedTuple

from manyslot.native.grammar.schema.builder import RuleBuilder, counts, digest
from manyslot.native.grammar.schema.characters import quoted
from manyslot.native.grammar.schema.document import CONDITIONALS, Keywords
from manyslot.native.grammar.schema.notation import Notation
from manyslot.native.grammar.schema.scalars import pattern_of, size_limits

PARAMETER_BITS: Final = 64
NOT_IN_OBJECTS: Final = frozenset({"dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"})
_MAY_ADD_NAMES: Final = NOT_IN_OBJECTS | CONDITIONALS | {"additionalProperties", "patternProperties", "propertyNames"}

RuleFor = Callable[[list[Any]], str | None]


class _Member(NamedTuple):
    key: str
    value: str


class ObjectWriter:
    """For the objects that fit all of `parts`. `rule_for` gives the rule for a value that fits all of some schemas.

    `keys` is the body of a terminal for the names that `propertyNames` allows, or None if it allows none.
    """

    def __init__(
        self, builder: RuleBuilder, notation: Notation, parts: list[Keywords], rule_for: RuleFor, keys: str | None
    ) -> None:
        self._notation = notation
        self._builder, self._parts, self._rule_for, self._keys = builder, parts, rule_for, keys
        self._required = dict.fromkeys(name for part in parts for name in part.get("required", ()))
        self._listed = dict.fromkeys(name for part in parts for name in part.get("properties", ()))
        self._least, self._most = size_limits(parts, "Properties")
        self._patterns = [self._patterns_of(part) for part in parts]

    def rule(self) -> str | None:
        required: list[_Member] = []
        optional: list[_Member] = []
        for name in self._listed | self._required:
            if self._may_be_named(name) and (value := self._rule_for(list(self._schemas_of(name)))) is not None:
                (required if name in self._required else optional).append(_Member(self._key(name), value))
            elif name in self._required:
                return None
        if self._most is not None and self._most < max(self._least, len(required)):
            return None
        others = [] if self._is_closed() else list(self._others())
        if self._most == 0 or not (required or optional or others):
            return None if self._least else self._builder.rule(f"{self._notation.opening} {self._notation.closing}")
        if not others and self._least > len(required) + len(optional):
            return None
        return self._any_order(required, optional, others)

    def _key(self, name: str) -> str:
        key = self._notation.key(name)
        return key if self._notation.has_json_keys else self._builder.terminal(key)

    def _written(self, member: _Member) -> str:
        return self._notation.member(*member)

    def _may_be_named(self, name: str) -> bool:
        if (keys := self._keys) == self._notation.any_key():
            return True
        return keys is not None and self._builder.can_match(f"{keys} & {quoted(name)}")

    def _patterns_of(self, part: Keywords) -> list[tuple[str, Any]] | None:
        """None if it cannot be told which names they match."""
        found = []
        for pattern, schema in part.get("patternProperties", {}).items():
            is_json = self._notation.has_json_keys
            translation = pattern_of(self._builder, "patternProperties", pattern) if is_json else None
            if translation is None or not translation.is_exact or not self._builder.can_match(translation.terminal):
                self._builder.unenforced.update({"patternProperties"}, part.keys() & {"additionalProperties"})
                return None
            found.append((translation.terminal, schema))
        return found

    def _schemas_of(self, name: str) -> Iterator[Any]:
        self._builder.spend(len(self._parts))
        for part, patterns in zip(self._parts, self._patterns, strict=True):
            found = [schema for key, schema in patterns or () if self._builder.can_match(f"{key} & {quoted(name)}")]
            if name in part.get("properties", ()):
                found.append(part["properties"][name])
            if not found and patterns is not None and "additionalProperties" in part:
                found.append(part["additionalProperties"])
            yield from found

    def _is_closed(self) -> bool:
        """As in llama.cpp, an object that lists its properties has no others, unless its schema speaks of more.

        JSON Schema's own default is the opposite, and a model that may invent a tool's arguments does.
        """
        keywords = {keyword for part in self._parts for keyword in part}
        if keywords & _MAY_ADD_NAMES or self._least > len(self._listed):
            return False
        lists = sum(bool(part.get("properties")) for part in self._parts)
        return lists == 1 and self._required.keys() <= self._listed.keys()

    def _others(self) -> Iterator[_Member]:
        if self._keys is None:
            return
        builder, keys = self._builder, self._keys
        if names := self._listed | self._required:
            keys += f" & ~({' | '.join(map(self._key, names))})"
        further = [
            True if patterns is None else part.get("additionalProperties", True)
            for part, patterns in zip(self._parts, self._patterns, strict=True)
        ]
        patterned = [(index, *pair) for index, patterns in enumerate(self._patterns) for pair in patterns or ()]
        overlaps = (builder.can_match(f"{one[1]} & {other[1]}") for one, other in combinations(patterned, 2))
        if any(overlaps) or sum(map(bool, self._patterns)) > 1:
            builder.unenforced.add("patternProperties")  # a name that two of them match is held to either
        unpatterned = [schema for schema, patterns in zip(further, self._patterns, strict=True) if not patterns]
        kinds = [(f"{keys} & {key}", [schema, *unpatterned]) for _, key, schema in patterned]
        kinds.append((keys + "".join(f" & ~{key}" for _, key, _ in patterned), further))
        is_plain = self._keys == self._notation.any_key() and not patterned
        for key, schemas in kinds:
            if (value := self._rule_for(schemas)) is not None and (is_plain or builder.can_match(key)):
                yield _Member(builder.terminal(key), value)

    def _any_order(self, required: list[_Member], optional: list[_Member], others: list[_Member]) -> str:
        builder, notation = self._builder, self._notation
        opening, comma, closing = notation.opening, notation.comma, notation.closing
        spare_bits = max(PARAMETER_BITS - len(required), 0)
        keys_by_value = defaultdict(list)
        for member in optional[spare_bits:]:  # with no bit of its own, a property may be written twice
            keys_by_value[member.value].append(member.key)
        unmarked = [_Member(builder.terminal(" | ".join(keys)), value) for value, keys in keys_by_value.items()]
        free = builder.rule(" | ".join(map(self._written, unmarked + others))) if unmarked or others else None
        marked = required + optional[:spare_bits]
        least, most = self._least if self._least > len(required) else 0, self._most
        if not marked:
            if least > 1:  # nothing keeps a name from coming twice
                builder.unenforced.add("minProperties")
                least = 1
            more = "" if most == 1 else f"({comma} {free}){counts(0, most and most - 1)}"
            return builder.rule(f"{opening} ({free} {more}){'' if least else '?'} {closing}")
        if free or len(marked) > PARAMETER_BITS:
            if most is not None and (others or most < len(required) + len(optional)):
                builder.unenforced.add("maxProperties")
            if least > 1:
                builder.unenforced.add("minProperties")
            least, most = 0, None
        # More required properties than bits come in batches, and their order is free within each.
        ending = closing
        for first in reversed(range(0, len(marked), PARAMETER_BITS)):
            batch = marked[first : first + PARAMETER_BITS]
            members = self._members(batch, min(len(required) - first, len(batch)), free, ending, least, most)
            ending = f"{comma} {members}"
        ways = [members]
        if not required and free:
            ways.append(f"{free} ({comma} {free})* {closing}")
        if not required and not self._least:
            ways.append(closing)
        return builder.rule(" | ".join(f"{opening} {way}" for way in ways))

    def _members(
        self, batch: list[_Member], required: int, free: str | None, ending: str, least: int, most: int | None
    ) -> str:
        """Matches one or more of `batch`, among them its first `required`, with `free` ones between; then `ending`."""
        comma, written = self._notation.comma, list(map(self._written, batch))
        tag = digest(repr((written, comma, required, free, ending, least, most)))
        member, rest = f"member{tag}", f"rest{tag}"
        most = len(batch) if most is None else min(most, len(batch))
        ways = []
        for bit, one in enumerate(written):
            is_due = f"bit_clear({bit})"
            if bit >= required and most < len(batch):  # the optional ones must leave room for the others
                is_due = f"and({is_due}, bit_count_lt([{required}:{len(batch)}], {most - required}))"
            ways.append(f"{one} {rest}::set_bit({bit}) %if {is_due}")
        self._builder.define(f"{member}::_", " | ".join(ways))
        may_end = f"is_ones([0:{required}])" if required else "true"
        if least:
            may_end = f"and({may_end}, bit_count_ge(_, {least}))"
        may_go_on = f"bit_count_lt(_, {most})" if most < len(batch) else f"not(is_ones([0:{most}]))"
        lead = self._builder.rule(f"({free} {comma})+") + "?" if free else ""
        trail = self._builder.rule(f"({comma} {free})+") + "?" if free else ""
        self._builder.define(
            f"{rest}::_", f"{trail} {ending} %if {may_end} | {trail} {comma} {member}::_ %if {may_go_on}"
        )
        return f"{lead} {member}::0"
