"""Writes the rule for the values that fit a schema. What it cannot enforce, it allows and names."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import combinations
from typing import Any, Final

from manyslot.native.grammar.schema.builder import RuleBuilder, counts
from manyslot.native.grammar.schema.document import CONDITIONALS, TYPES, Keywords, forbids_all, type_of
from manyslot.native.grammar.schema.notation import JSON, Notation
from manyslot.native.grammar.schema.objects import NOT_IN_OBJECTS, ObjectWriter
from manyslot.native.grammar.schema.quoting import JSON_QUOTING
from manyslot.native.grammar.schema.scalars import OUT_OF_REACH, number_rule, size_limits, string_body

MAX_COMPARED_BRANCHES: Final = 512
_UNIONS: Final = ("anyOf", "oneOf")
_COMBINERS: Final = frozenset({"allOf", *_UNIONS})
_NEVER_ENFORCED: Final = CONDITIONALS | {"not"}
_NOT_IN_ARRAYS: Final = frozenset({"uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"})
_ANY: Final = dict(
    zip(TYPES, ('"null"', "/true|false/", "INTEGER", "NUMBER", "STRING", "array", "object"), strict=True)
)


def _identity(value: Any) -> Hashable:
    """Equal for the values that JSON Schema calls equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, dict):
        return frozenset((key, _identity(item)) for key, item in value.items())
    return tuple(map(_identity, value)) if isinstance(value, list) else (type_of(value), value)


def _schema_of(value: list[Any] | dict[str, Any]) -> Keywords:
    if isinstance(value, list):
        return {"prefixItems": [{"const": item} for item in value], "minItems": len(value), "items": False}
    members = {name: {"const": item} for name, item in value.items()}
    return {"properties": members, "required": list(value), "additionalProperties": False}


class ValueWriter:
    """A rule is for the values that fit all of several schemas, since `allOf` and `$ref` lay one over another.

    None stands for a rule that no value fits. `tag` makes the names of recursive rules differ between schemas.
    """

    def __init__(self, builder: RuleBuilder, tag: str, notation: Notation) -> None:
        self._builder, self._tag, self._notation = builder, tag, notation
        self._inner = ValueWriter(builder, f"{tag}i", notation.inner) if notation.inner else self
        self._rules: dict[Hashable, str | None] = {}
        self._recursive: set[str] = set()

    def rule(self, schemas: Sequence[Any], depth: int, chosen: frozenset[int] = frozenset()) -> str | None:
        """Below `depth` levels only types are enforced. `chosen` has the ids of the unions that `schemas` settle."""
        parts = self._parts(schemas)
        unions = [(key, part[key]) for part in parts for key in _UNIONS if key in part and id(part[key]) not in chosen]
        parts = [part for part in parts if part.keys() - _COMBINERS]
        key = frozenset(map(id, parts)), frozenset(id(branches) for _, branches in unions)
        if key in self._rules:
            self._recursive.add(self._rules[key] or "")
            return self._rules[key]
        if not parts and not unions:
            if self._notation == JSON:
                return "value"
            parts, depth = [{}], 1  # there is no common rule for any value, so it is written here
        if depth == 0:
            self._builder.unenforced.update({key for part in parts for key in part} - {"type", "allOf"}, dict(unions))
            if self._notation == JSON:
                return self._builder.either(_ANY[kind] for kind in self._types(parts))
            return self._builder.either(self._by_type([{"type": self._types(parts)}], 0))
        name = self._rules[key] = f"again{self._tag}_{len(self._rules)}"
        if unions:
            keyword, branches = unions[0]
            if keyword == "oneOf" and not self._exclude_each_other(schemas, branches):
                self._builder.unenforced.add(keyword)
            settled = chosen | {id(branches)}
            rule = self._builder.either(self.rule([*schemas, branch], depth - 1, settled) for branch in branches)
        else:
            rule = self._builder.either(self._by_type(parts, depth - 1))
        if name in self._recursive:
            self._builder.define(name, rule or "value")
            self._builder.unenforced.update([] if rule else ["$ref"])
        self._rules[key] = rule
        return rule

    def _parts(self, schemas: Sequence[Any]) -> list[Keywords]:
        parts: dict[int, Keywords] = {}
        waiting = list(reversed(schemas))
        while waiting:
            self._builder.spend(1)
            if id(part := self._builder.document.keywords(waiting.pop())) not in parts:
                parts[id(part)] = part
                waiting += reversed(part.get("allOf", ()))
        return list(parts.values())

    def _types(self, parts: list[Keywords]) -> list[str]:
        kinds = list(TYPES)
        for allowed in (part["type"] for part in parts if "type" in part):
            kinds = [kind for kind in kinds if kind in allowed or (kind == "integer" and "number" in allowed)]
        return kinds

    def _listed(self, parts: list[Keywords]) -> dict[Hashable, Any] | None:
        """Returns the values that every `enum` allows, or None if there is no `enum`."""
        listed = None
        for values in (part["enum"] for part in parts if "enum" in part):
            self._builder.spend(len(values) // 16)
            own = {_identity(value): value for value in values}
            listed = own if listed is None else {key: value for key, value in own.items() if key in listed}
        return listed

    def _by_type(self, parts: list[Keywords], depth: int) -> Iterator[str | None]:
        builder, notation, kinds, listed = self._builder, self._notation, self._types(parts), self._listed(parts)

        def values(*wanted: str) -> Any:
            return None if listed is None else [value for value in listed.values() if type_of(value) in wanted]

        def ways() -> Iterator[tuple[str, str | None]]:
            if "null" in kinds and values("null") != []:
                yield "null", notation.word(None)
            if "boolean" in kinds:
                for flag in (True, False) if listed is None else values("boolean"):
                    yield "boolean", notation.word(flag)
            if "integer" in kinds:
                yield "number", number_rule(builder, parts, values("integer", "number"), whole="number" not in kinds)
            for quoting in notation.quotings if "string" in kinds else ():
                body = string_body(builder, parts, values("string"), quoting)
                if body and (listed is not None or quoting.takes_limits or body == quoting.any()):
                    yield "string", builder.lazy(body) if quoting.is_lazy else builder.terminal(body)
            for kind, write in (("array", self._array), ("object", self._object)):
                if kind in kinds and listed is None:
                    yield kind, write(parts, depth)
                elif kind in kinds:
                    yield from ((kind, write([*parts, _schema_of(value)], depth)) for value in values(kind))

        self._skip(parts, _NEVER_ENFORCED)
        for kind, rule in ways():
            yield notation.framed(builder, kind, rule)

    def _skip(self, parts: list[Keywords], keywords: frozenset[str]) -> None:
        self._builder.unenforced.update(*(part.keys() & keywords for part in parts))

    def _array(self, parts: list[Keywords], depth: int) -> str | None:
        self._skip(parts, _NOT_IN_ARRAYS)
        least, most = size_limits(parts, "Items")
        if least >= OUT_OF_REACH:
            self._builder.unenforced.add("minItems")
            least = 0
        prefixes = [part.get("prefixItems", []) for part in parts]
        further = [part.get("items", True) for part in parts]
        items: list[str] = []  # a rule for each place; the last is also for all later ones
        for place in range(max(map(len, prefixes)) + 1):
            schemas = [own[place] if place < len(own) else rest for own, rest in zip(prefixes, further, strict=True)]
            if place == most or (item := self._inner.rule(schemas, depth)) is None:
                most = place
                break
            key = self._notation.item_key
            items.append(self._builder.rule(self._notation.member(self._notation.key(key), item)) if key else item)
        if most is not None and most < least:
            return None
        opening, comma, closing = self._notation.array_signs
        if not items:
            return self._builder.rule(f"{opening} {closing}")
        left = None if most is None else most - len(items)
        body = "" if left == 0 else f"({comma} {items[-1]}){counts(max(least - len(items), 0), left)}"
        for place in reversed(range(len(items))):
            body = f"{comma + ' ' if place else ''}{items[place]} {body}"
            if place >= least:
                body = self._builder.rule(body) + "?"
        return self._builder.rule(f"{opening} {body} {closing}")

    def _object(self, parts: list[Keywords], depth: int) -> str | None:
        self._skip(parts, NOT_IN_OBJECTS)

        def rule_for(schemas: list[Any]) -> str | None:
            rule = self._inner.rule(schemas, depth)
            if rule is None and self._builder.document.lenient and len(schemas) == 1 and not forbids_all(schemas[0]):
                # A slip of the tool's author, such as an enum of the wrong type, must not lose the argument.
                self._builder.unenforced.update(self._builder.document.keywords(schemas[0]))
                return self._inner.rule([], depth)
            return rule

        return ObjectWriter(self._builder, self._notation, parts, rule_for, self._keys(parts)).rule()

    def _keys(self, parts: list[Keywords]) -> str | None:
        """Writes the body of a terminal for the names that `propertyNames` allows."""
        names = self._parts([part["propertyNames"] for part in parts if "propertyNames" in part])
        if not self._notation.has_json_keys:
            self._skip(parts, frozenset({"propertyNames"}))
            return self._notation.any_key()
        if any(part.keys() & {*_UNIONS, *_NEVER_ENFORCED} for part in names):
            self._builder.unenforced.add("propertyNames")
        listed = self._listed(names)
        texts = None if listed is None else [name for name in listed.values() if isinstance(name, str)]
        return string_body(self._builder, names, texts, JSON_QUOTING) if "string" in self._types(names) else None

    def _exclude_each_other(self, schemas: Sequence[Any], branches: list[Any]) -> bool:
        """Says whether `oneOf` surely means the same as `anyOf`: by types, by values, or by one required property's."""
        if len(branches) > MAX_COMPARED_BRANCHES:
            return False
        summaries = []
        for branch in branches:
            parts = self._parts([*schemas, branch])
            required = {name for part in parts for name in part.get("required", ())}
            members = (member for part in parts for member in part.get("properties", {}).items())
            by_name = {name: self._listed(self._parts([schema])) for name, schema in members if name in required}
            listed = self._listed(parts)
            kinds = set(self._types(parts)) if listed is None else set(map(type_of, listed.values()))
            summaries.append((kinds, listed, {name: values for name, values in by_name.items() if values is not None}))
        self._builder.spend(len(summaries) ** 2 // 32)
        for (kinds, listed, tags), (other_kinds, other_listed, other_tags) in combinations(summaries, 2):
            shared = kinds & other_kinds
            if not shared or (
                listed is not None and other_listed is not None and listed.keys().isdisjoint(other_listed)
            ):
                continue
            if shared != {"object"} or not any(
                tags[n].keys().isdisjoint(other_tags[n]) for n in tags if n in other_tags
            ):
                return False
        return True
