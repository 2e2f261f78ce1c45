"""Reads a JSON Schema as llama.cpp does: an object that lists its properties has no others, unless it says so.

JSON Schema's own default is the opposite, and a model that may invent a tool's arguments does.
"""

import copy
from collections.abc import Iterator
from typing import Any, Final

_HOLD_NAMED_SCHEMAS: Final = ("properties", "patternProperties", "$defs", "definitions")
_HOLD_SCHEMAS: Final = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_ASK_FOR_MORE: Final = frozenset({"patternProperties", "minProperties"})
_DESCRIBE_THE_OBJECT: Final = frozenset({"properties", "required", "$ref", "anyOf", "oneOf", "allOf"})
_BOUND_FROM_ABOVE: Final = frozenset({"const", "enum", "maximum", "exclusiveMaximum"})
LOWEST_NUMBER: Final = -9.2e18


def check_numbers(value: Any, is_bound: bool = False) -> None:
    """llguidance negates a range that ends at the lowest int64 again and again, until its stack overflows."""
    if isinstance(value, dict):
        for key, item in value.items():  # all of them, since a $ref may point anywhere
            check_numbers(item, is_bound or key in _BOUND_FROM_ABOVE)
    elif isinstance(value, list):
        for item in value:
            check_numbers(item, is_bound)
    elif is_bound and isinstance(value, int | float) and value < LOWEST_NUMBER:
        raise ValueError(f"a const, enum or maximum holds {value}, and the lowest it may hold is {LOWEST_NUMBER}.")


def with_closed_objects(schema: Any) -> Any:
    closed = copy.deepcopy(schema)
    parts = list(_parts(closed))
    if any(map(_is_merged, parts)):
        return schema  # closing one side would forbid the other's properties
    for part in parts:
        listed, required = part.get("properties"), part.get("required", [])
        if not isinstance(listed, dict) or not isinstance(required, list) or _ASK_FOR_MORE & part.keys():
            continue
        if all(isinstance(name, str) and name in listed for name in required):
            part.setdefault("additionalProperties", False)
    return closed


def _parts(schema: Any) -> Iterator[dict[str, Any]]:
    """The schema and all those within it. What is malformed is left for llguidance to explain."""
    if isinstance(schema, list):
        for item in schema:
            yield from _parts(item)
    elif isinstance(schema, dict):
        yield schema
        yield from _parts([schema[key] for key in _HOLD_SCHEMAS if key in schema])
        for key in _HOLD_NAMED_SCHEMAS:
            if isinstance(named := schema.get(key), dict):
                yield from _parts(list(named.values()))


def _is_merged(part: dict[str, Any]) -> bool:
    """Whether several schemas describe the one value."""
    described = _DESCRIBE_THE_OBJECT & part.keys()
    if isinstance(together := part.get("allOf"), list) and len(together) > 1:
        return True
    return len(described) > 1 and described != {"properties", "required"}
