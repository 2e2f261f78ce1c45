"""Refuses JSON text that holds too many values, before it is parsed."""

from typing import Final

from manyslot.server.errors import ApiError

# Parsing JSON, collecting its objects and freeing them each hold the GIL throughout, for a time that these bound.
MAX_JSON_VALUES: Final = 1 << 21
MAX_JSON_PARTS: Final = 1 << 19  # keys, strings, lists and objects, which cost several times what a number does
_COUNTED_BYTES: Final = 1 << 16  # at a time


def count_values(text: bytes, what: str) -> int:
    """About how many values JSON text holds, found without parsing it. Refuses too many. Blocks."""
    commas = brackets = quotes = 0
    escape = b""
    for start in range(0, len(text), _COUNTED_BYTES):
        piece = (escape + text[start : start + _COUNTED_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        stretches = piece.split(b'"')
        outside_strings = b"".join(stretches[quotes % 2 :: 2])
        quotes += len(stretches) - 1
        commas += outside_strings.count(b",")
        brackets += outside_strings.count(b"[") + outside_strings.count(b"{")
        if commas > MAX_JSON_VALUES or brackets + quotes // 2 > MAX_JSON_PARTS:
            raise ApiError(
                413,
                f"{what} may hold at most {MAX_JSON_VALUES:,} JSON values, and {MAX_JSON_PARTS:,} keys, strings, "
                "lists and objects. Send less at a time.",
            )
    return commas + brackets + quotes // 2
