"""The types that a tool's schema allows for an argument. A format that leaves strings unquoted reads by them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Final

from manyslot.native.grammar.schema.document import TYPES, Document, Keywords, type_of

Types = frozenset[str]

EVERY_TYPE: Final = frozenset(TYPES) - {"integer"}  # an integer counts as a number
_MAX_DEPTH: Final = 32  # of combined schemas, for each step of a path
_MAX_PATH: Final = 8  # together they stay within Python's recursion limit


class ArgumentTypes:
    def __init__(self, parameters: Mapping[str, Any]) -> None:
        self._document = Document(parameters, lenient=True)

    def of(self, *path: str | int) -> Types:
        """`path` has names of members and places in arrays. Where no value would fit, any may, as in the grammar."""
        if len(path) > _MAX_PATH:
            return EVERY_TYPE
        own: Callable[[Keywords], Types] = _own_types
        for step in reversed(path):
            own = partial(self._of_member, step, own, {})
        return self._combined(self._document.root, own, {}) or EVERY_TYPE

    def _of_member(
        self, step: str | int, own: Callable[[Keywords], Types], known: dict[int, Types], part: Keywords
    ) -> Types:
        if isinstance(step, int):
            prefix = part.get("prefixItems", ())
            schema = prefix[step] if step < len(prefix) else part.get("items", True)
        else:
            further = "patternProperties" in part or part.get("additionalProperties", True)
            schema = part.get("properties", {}).get(step, further)
        return EVERY_TYPE if schema is True else self._combined(schema, own, known)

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
