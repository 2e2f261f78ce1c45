"""Regular expressions for the ways in which JSON spells characters: as they are, or escaped."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import Final

Ranges = tuple[tuple[int, int], ...]  # of code points, both ends included, in order

EVERY: Final[Ranges] = ((0, 0xD7FF), (0xE000, 0x10FFFF))
_UNESCAPED: Final[Ranges] = ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0xD7FF), (0xE000, 0x10FFFF))
_SHORT_ESCAPES: Final = dict(zip(b'"\\/\b\f\n\r\t', '"\\/bfnrt', strict=True))
_FIRST_PAIRED: Final = 0x10000


def union(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return tuple(merged)


def complement(ranges: Ranges) -> Ranges:
    starts, ends = [0, *(high + 1 for _, high in ranges)], [*(low - 1 for low, _ in ranges), EVERY[-1][1]]
    return tuple((low, high) for low, high in zip(starts, ends, strict=True) if low <= high)


def _within(ranges: Ranges, *limits: tuple[int, int]) -> Ranges:
    cut = ((max(low, first), min(high, last)) for first, last in limits for low, high in ranges)
    return tuple((low, high) for low, high in cut if low <= high)


def verbatim(text: str) -> str:
    """Matches `text` and nothing else."""
    return re.sub(r"[^A-Za-z0-9_ ]", lambda found: rf"\x{{{ord(found[0]):x}}}", text)


def spellings(text: str) -> str:
    """Matches `text` inside a JSON string. No writer escapes letters or digits, so those are left as they are."""
    escapable = r"[^A-Za-z0-9_ .-]"
    return re.sub(rf"({escapable})|\.", lambda found: one_of(((ord(found[0]),) * 2,)) if found[1] else r"\.", text)


def quoted(text: str) -> str:
    """Writes a Lark terminal for the JSON string that holds `text`."""
    return f'/"{spellings(text)}"/'


def without(ranges: Ranges, letters: str) -> Ranges:
    return _within(ranges, *complement(union((ord(letter),) * 2 for letter in letters)))


def plain(ranges: Ranges) -> str:
    """Matches one character of `ranges` as it is."""
    ends = (dict.fromkeys(pair) for pair in _within(ranges, *EVERY))
    members = "".join("-".join(verbatim(chr(code)) for code in pair) for pair in ends)
    return f"[{members}]" if members else r"[^\s\S]"


@lru_cache(maxsize=256)
def one_of(ranges: Ranges) -> str:
    """Matches one character of `ranges` inside a JSON string."""
    ranges = _within(ranges, *EVERY)
    ways = [rf"\\{verbatim(letter)}" for code, letter in _SHORT_ESCAPES.items() if _within(ranges, (code, code))]
    if unescaped := _within(ranges, *_UNESCAPED):
        ways.append(plain(unescaped))
    if single := _within(ranges, (0, _FIRST_PAIRED - 1)):
        ways.append(rf"\\u{_hexadecimal(single, 4)}")
    paired = _within(ranges, (_FIRST_PAIRED, EVERY[-1][1]))
    for lows, highs in _by_leading_digit(paired, 1024).items():  # a surrogate holds ten bits
        leading = union((0xD7C0 + high, 0xD7C0 + high) for high in highs)
        trailing = tuple((0xDC00 + first, 0xDC00 + last) for first, last in lows)
        ways.append(rf"\\u{_hexadecimal(leading, 4)}\\u{_hexadecimal(trailing, 4)}")
    return f"(?:{'|'.join(ways)})" if ways else r"[^\s\S]"


def _by_leading_digit(ranges: Ranges, unit: int) -> dict[Ranges, list[int]]:
    """Divides the numbers by `unit`. For each set of remainders, gives the quotients that have just those."""
    remainders = defaultdict(list)
    for low, high in ranges:
        for digit in range(low // unit, high // unit + 1):
            remainders[digit].append((max(low - digit * unit, 0), min(high - digit * unit, unit - 1)))
    digits = defaultdict(list)
    for digit, rest in remainders.items():
        digits[tuple(rest)].append(digit)
    return digits


def _hexadecimal(ranges: Ranges, digits: int) -> str:
    if ranges == ((0, 16**digits - 1),):
        return f"[0-9a-fA-F]{{{digits}}}" if digits else ""
    ways = []
    for rest, leading in _by_leading_digit(ranges, 16 ** (digits - 1)).items():
        letters = "".join(f"{digit:x}{digit:X}" if digit > 9 else str(digit) for digit in leading)
        ways.append((f"[{letters}]" if len(letters) > 1 else letters) + _hexadecimal(rest, digits - 1))
    return ways[0] if len(ways) == 1 else f"(?:{'|'.join(ways)})"
