"""Reads the typed fields of a JSON object. Null means absent, and a wrong type is a 400 that names the field."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Final, TypeVar

from manyslot.server.errors import ApiError, field_error

INT32_MAX: Final = 2**31 - 1
FLOAT32_MAX: Final = 3.4028235e38
MAX_LISTED_STRINGS: Final = 256
MAX_LISTED_CHARACTERS: Final = 1 << 16  # text in one field that is tokenised or searched on the event loop
_JSON_NAMES: Final = {
    bool: "a boolean",
    int: "a number",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "an object",
    type(None): "null",
}

Default = TypeVar("Default")


def describe(value: object) -> str:
    """The JSON type of a value, for a message."""
    return _JSON_NAMES.get(type(value), "something else")


class Fields:
    """One JSON object. Each reader takes a name and the default for when it is absent or null."""

    def __init__(self, values: Mapping[str, Any], path: str = "", *, size_bytes: int = 0) -> None:
        self.values = values
        self.size_bytes = size_bytes  # of a whole body: a bound on the work that reading it can be
        self.path = path

    def __contains__(self, name: str) -> bool:
        return self.values.get(name) is not None

    def first(self, *names: str) -> str:
        """Of several names for one field, the first that is present."""
        return next((name for name in names if name in self), names[0])

    def without(self, *names: str) -> "Fields":
        kept = {name: value for name, value in self.values.items() if name not in names}
        return Fields(kept, self.path, size_bytes=self.size_bytes)

    def error(self, name: str, problem: str) -> ApiError:
        return field_error(self.path + name, problem)

    def raw(self, name: str) -> Any:
        return self.values.get(name)

    def required(self, name: str) -> Any:
        if name not in self:
            raise self.error(name, "is required.")
        return self.values[name]

    def _typed(self, name: str, kinds: tuple[type, ...], wanted: str) -> Any:
        value = self.values.get(name)
        if value is not None and type(value) not in kinds:
            raise self.error(name, f"must be {wanted}, but is {describe(value)}.")
        return value

    def boolean(self, name: str, default: Default) -> bool | Default:
        value: bool | None = self._typed(name, (bool,), "true or false")
        return default if value is None else value

    def string(self, name: str, default: Default) -> str | Default:
        value: str | None = self._typed(name, (str,), "a string")
        return default if value is None else value

    def required_string(self, name: str) -> str:
        self.required(name)
        return self.string(name, "")

    def array(self, name: str, default: Default) -> list[Any] | Default:
        value: list[Any] | None = self._typed(name, (list,), "a list")
        return default if value is None else value

    def object(self, name: str) -> "Fields":
        """A nested object, empty if absent."""
        return Fields(self._typed(name, (dict,), "an object") or {}, f"{self.path}{name}.")

    def objects(self, name: str, items: list[Any] | None = None) -> "Iterator[Fields]":
        """A list of objects, each of which knows its place for error messages. `items` stands in for the list."""
        for index, item in enumerate(self.array(name, []) if items is None else items):
            place = f"{name}[{index}]"
            if not isinstance(item, dict):
                raise self.error(place, f"must be an object, but is {describe(item)}.")
            yield Fields(item, f"{self.path}{place}.")

    def strings(self, name: str, default: Default) -> tuple[str, ...] | Default:
        """One string, or a list of them."""
        value = self._typed(name, (str, list), "a string or a list of strings")
        if value is None:
            return default
        if isinstance(value, str):
            return (value,)
        if not all(isinstance(item, str) for item in value):
            raise self.error(name, "must hold only strings.")
        return tuple(value)

    def number(
        self, name: str, default: Default, low: float = -FLOAT32_MAX, high: float = FLOAT32_MAX, *, clamp: bool = False
    ) -> float | Default:
        value = self._typed(name, (int, float), "a number")
        return default if value is None else float(self._in_range(name, value, low, high, clamp))

    def integer(
        self, name: str, default: Default, low: int = -INT32_MAX - 1, high: int = INT32_MAX, *, clamp: bool = False
    ) -> int | Default:
        """Takes 16.0 too, which is how some languages write 16."""
        value = self._typed(name, (int, float), "a whole number")
        if value is None:
            return default
        if not math.isfinite(value) or value != int(value):
            raise self.error(name, f"must be a whole number, but is {value}.")
        return int(self._in_range(name, value, low, high, clamp))

    def token(self, name: str, value: Any, vocabulary_size: int) -> int:
        """One of the token ids that the field holds."""
        return token_id(self.path + name, value, vocabulary_size)

    def _in_range(self, name: str, value: float, low: float, high: float, clamp: bool) -> float:
        if clamp:
            return min(max(value, low), high)
        if not low <= value <= high:
            bound = f"at least {low}" if value < low else f"at most {high}"
            raise self.error(name, f"must be {bound}, but is {value}.")
        return value


def bounded_strings(body: Fields, name: str) -> tuple[str, ...]:
    """Without the empty ones."""
    strings = tuple(filter(None, body.strings(name, ())))
    if len(strings) > MAX_LISTED_STRINGS or sum(map(len, strings)) > MAX_LISTED_CHARACTERS:
        most = f"{MAX_LISTED_STRINGS} strings and {MAX_LISTED_CHARACTERS:,} characters"
        raise body.error(name, f"may hold at most {most}.")
    return strings


def token_id(name: str, value: Any, vocabulary_size: int) -> int:
    if type(value) not in (int, float) or not float(value).is_integer():
        raise field_error(name, f"a token id must be a whole number, but one is {describe(value)}.")
    if not 0 <= value < vocabulary_size:
        raise field_error(name, f"token id {value} is outside the vocabulary, which ends at {vocabulary_size - 1}.")
    return int(value)
