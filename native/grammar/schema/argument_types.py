"""The types that a tool's schema allows for an argument. A format that leaves strings unquoted reads by them."""

from collections.abc import Callable, Mapping
from typing import Any, Final

from manyslot.native.grammar.schema.document import TYPES, Document, Keywords, type_of

Types = frozenset[str]

EVERY_TYPE: Final = frozenset(TYPES) - {"integer"}  # an integer counts as a number
_MAX_DEPTH: Final = 64


class ArgumentTypes:
    def __init__(self, parameters: Mapping[str, Any]) -> None:
        self._document = Document(parameters, lenient=True)

    def of(self, name: str) -> Types:
        """Where no value would fit, the grammar allows any, and so does this."""

        def of_member(part: Keywords) -> Types:
            if name in part.get("properties", ()):
                return self._combined(part["properties"][name], _own_types, {})
            if "patternProperties" in part:
                return EVERY_TYPE
            if "additionalProperties" in part:
                return self._combined(part["additionalProperties"], _own_types, {})
            return EVERY_TYPE

        return self._combined(self._document.root, of_member, {}) or EVERY_TYPE

    def _combined(
        self, schema: Any, own: Callable[[Keywords], Types], known: dict[int, Types], depth: int = 0
    ) -> Types:
        """Applies `own` to a schema and to those that it combines. An object's silent branch does not count."""
        if id(schema) in known or depth > _MAX_DEPTH:
            return known.get(id(schema), EVERY_TYPE)
        known[id(schema)] = EVERY_TYPE
        part = self._document.keywords(schema)
        types = own(part)
        for other in part.get("allOf", ()):
            types &= self._combined(other, own, known, depth + 1)
        for branches in filter(None, (part.get("anyOf"), part.get("oneOf"))):
            found = {self._combined(branch, own, known, depth + 1) for branch in branches}
            types &= frozenset().union(*(found if own is _own_types else found - {EVERY_TYPE} or found))
        known[id(schema)] = types
        return types


def _own_types(part: Keywords) -> Types:
    def broad(kinds: Any) -> Types:
        return frozenset("number" if kind == "integer" else kind for kind in kinds)

    return broad(part.get("type", TYPES)) & broad(map(type_of, part["enum"]) if "enum" in part else TYPES)
