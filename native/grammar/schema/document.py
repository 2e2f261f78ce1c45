"""Reads a schema of any draft from 4 to 2020-12, or OpenAPI's, into the keywords of 2020-12 that constrain a value."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, Final
from urllib.parse import unquote, urldefrag, urljoin

Schema = dict[str, Any] | bool
Keywords = dict[str, Any]

TYPES: Final = ("null", "boolean", "integer", "number", "string", "array", "object")
_OLD_DRAFTS: Final = ("draft-04", "draft-06", "draft-07")
CONDITIONALS: Final = frozenset({"if", "$dynamicRef", "$recursiveRef"})  # which schema applies is known too late
_APPLICATORS: Final = {"allOf", "anyOf", "oneOf", "contains", "dependentSchemas", "dependencies"}
_TYPE_NAMES: Final = dict(zip((type(None), bool, int, float, str, list, dict), TYPES, strict=True))


class InvalidSchema(ValueError):
    pass


def type_of(value: Any) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else _TYPE_NAMES[type(value)]


def forbids_all(schema: Any) -> bool:
    return schema is False or (isinstance(schema, dict) and schema.get("not") in ({}, True))


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _list_of(fits: Callable[[Any], bool], least: int = 0) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and len(value) >= least and all(map(fits, value))


_FORMS: Final[dict[str, tuple[str, Callable[[Any], bool]]]] = {
    keyword: (wanted, fits)
    for keywords, wanted, fits in (
        ("type", f"one or more of {', '.join(TYPES)}", lambda v: v in TYPES or _list_of(TYPES.__contains__, 1)(v)),
        ("const $recursiveRef $dynamicRef", "anything", lambda v: True),
        ("enum", "a list", lambda v: isinstance(v, list)),
        ("$ref pattern format", "a string", lambda v: isinstance(v, str)),
        ("required", "a list of strings", _list_of(lambda v: isinstance(v, str))),
        ("uniqueItems", "true or false", lambda v: isinstance(v, bool)),
        ("minimum maximum", "a number", _is_number),
        ("exclusiveMinimum exclusiveMaximum", "a number", lambda v: isinstance(v, int | float)),
        ("multipleOf", "a number above 0", lambda v: _is_number(v) and v > 0),
        (
            "minLength maxLength minItems maxItems minProperties maxProperties minContains maxContains",
            "a whole number, 0 or more",
            lambda v: _is_number(v) and v >= 0 and v == int(v),
        ),
        ("allOf anyOf oneOf", "a list of one or more schemas", _list_of(_is_schema, 1)),
        ("prefixItems", "a list of schemas", _list_of(_is_schema)),
        ("items", "a schema", lambda v: _is_schema(v) or _list_of(_is_schema)(v)),
        ("not if then else contains additionalItems unevaluatedItems", "a schema", _is_schema),
        ("additionalProperties unevaluatedProperties propertyNames", "a schema", _is_schema),
        ("properties patternProperties dependentSchemas", "an object", lambda v: isinstance(v, dict)),
        ("dependencies dependentRequired", "an object", lambda v: isinstance(v, dict)),
    )
    for keyword in keywords.split()
}


class Document:
    """A malformed keyword is an `InvalidSchema`, or if `lenient` one more name in `unenforced`."""

    def __init__(self, root: Any, *, lenient: bool) -> None:
        self.root = root
        self.lenient = lenient
        self.unenforced: set[str] = set()
        self._read: dict[int, tuple[Schema, Keywords]] = {}  # holds the schema too, so that no other takes its id
        draft = str(root.get("$schema")) if isinstance(root, dict) else ""
        self._reference_stands_alone = any(old in draft for old in _OLD_DRAFTS)

    def malformed(self, keyword: str, problem: str) -> None:
        if not self.lenient:
            raise InvalidSchema(f"'{keyword}' {problem}.")
        self.unenforced.add(keyword)

    def keywords(self, schema: Any) -> Keywords:
        """Always the same object for one schema. Its `$ref` is among its `allOf`."""
        if id(schema) not in self._read:
            self._read[id(schema)] = schema, self._keywords(schema)
        return self._read[id(schema)][1]

    def _keywords(self, schema: Any) -> Keywords:
        if not _is_schema(schema):
            self.malformed("properties", f"must hold schemas, but holds {json.dumps(schema)[:60]}")
            return {}
        if forbids_all(schema):
            return {"enum": []}
        if schema is True:
            return {}
        found = self._well_formed(schema)
        if "$ref" in found:
            target = self._target(schema, found.pop("$ref"))
            found = {} if self._reference_stands_alone else found
            found["allOf"] = [target, *found.get("allOf", ())]
        _modernise(found)
        if schema.get("nullable") is True and found:
            self._read[id(found)] = found, found
            return {"anyOf": [found, {"type": "null"}]}
        return found

    def _well_formed(self, schema: Keywords) -> Keywords:
        found = {}
        for keyword, value in schema.items():
            if keyword in _FORMS and (value is not None or keyword == "const"):
                wanted, fits = _FORMS[keyword]
                if fits(value):
                    found[keyword] = value
                else:
                    self.malformed(keyword, f"must be {wanted}, but is {json.dumps(value)[:60]}")
        return found

    def _target(self, schema: Keywords, reference: str) -> Any:
        bases, named = self._addresses
        base = bases.get(id(schema), "")
        address, fragment = (base, reference[1:]) if reference.startswith("#") else _join(base, reference)
        if address not in named:  # another document, which a server must not fetch
            self.unenforced.add("$ref")
            return True
        if fragment and not fragment.startswith("/"):
            targets = [named.get(f"{address}#{fragment}")]
        else:
            targets = [_follow(start, unquote(fragment)) for start in (named[address], self.root)]
        for target in filter(_is_schema, targets):
            return target
        self.malformed("$ref", f"points to {reference[:200]!r}, where there is no schema")
        return True

    @cached_property
    def _addresses(self) -> tuple[dict[int, str], dict[str, Any]]:
        """Finds the base address of each object, and the schemas that have an address of their own."""
        bases, named = {}, {"": self.root}
        waiting: list[tuple[Any, str]] = [(self.root, "")]
        while waiting:
            node, base = waiting.pop()
            if isinstance(node, dict):
                anchors = [node.get("$anchor"), node.get("$dynamicAnchor")]
                if isinstance(name := node.get("$id", node.get("id")), str):
                    base, anchor = _join(base, name)
                    named.setdefault(base, node)
                    anchors.append(anchor)
                named |= {f"{base}#{anchor}": node for anchor in anchors if anchor and isinstance(anchor, str)}
                bases[id(node)] = base
            children = node.values() if isinstance(node, dict) else node
            waiting += [(child, base) for child in children if isinstance(child, dict | list)]
        return bases, named


def _join(base: str, reference: str) -> tuple[str, str]:
    with suppress(ValueError):
        if not reference.startswith("#"):
            address, fragment = urldefrag(urljoin(base, reference))
            return address[:2000], fragment
    return base, reference[1:]


def _follow(node: Any, pointer: str) -> Any:
    try:
        for step in pointer.split("/")[1:]:
            node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return node


def _modernise(found: Keywords) -> None:
    if isinstance(found.get("type"), str):
        found["type"] = [found["type"]]
    if "const" in found:
        value = found.pop("const")
        found["enum"] = [value] if value in found.get("enum", [value]) else []
    further_items = found.pop("additionalItems", True)
    if isinstance(found.get("items"), list):
        found["prefixItems"], found["items"] = found["items"], further_items
    for exclusive, inclusive in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(found.get(exclusive), bool) and found.pop(exclusive) and inclusive in found:
            found[exclusive] = found.pop(inclusive)
    for unevaluated, further in (("unevaluatedProperties", "additionalProperties"), ("unevaluatedItems", "items")):
        if unevaluated in found and found.keys().isdisjoint({*_APPLICATORS, *CONDITIONALS, "patternProperties"}):
            found.setdefault(further, found.pop(unevaluated))
    for keyword in ("uniqueItems", "not", "dependencies", "dependentRequired", "dependentSchemas"):
        if found.get(keyword) in (False, {}):
            del found[keyword]
