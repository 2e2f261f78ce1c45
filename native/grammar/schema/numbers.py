"""Terminals for the JSON numbers between two bounds. Those of llguidance have no exponents, and end at int64."""

import math
from decimal import Decimal
from typing import Final, NamedTuple

_WHOLE: Final = "(0|[1-9][0-9]*)"
_FRACTION: Final = r"(\.[0-9]+)?"
# With one digit before the point, the exponents alone tell which of two numbers is larger, unless they are equal.
_COMPARABLE: Final = f"/-?({_WHOLE}{_FRACTION}|[1-9]{_FRACTION}[eE][+-]?[0-9]{{1,3}})/"


class Bound(NamedTuple):
    value: Decimal
    is_exclusive: bool

    def __neg__(self) -> "Bound":
        return Bound(self.value.copy_negate(), self.is_exclusive)

    def is_below(self, number: Decimal) -> bool:
        return self.value < number if self.is_exclusive else self.value <= number


def exact(number: float) -> Decimal:
    """Returns the number that was written, not the nearest binary fraction."""
    return Decimal(repr(number))


def number_spellings(number: float) -> str:
    """Returns a regular expression for the usual ways to write it."""
    ways = {repr(number), f"{exact(number):f}", *([str(int(exact(number)))] if number == int(number) else [])}
    return "|".join(sorted(ways)).replace(".", r"\.").replace("+", r"\+?").replace("e-0", "e-0?")


def whole_bound(low: Bound) -> Bound:
    """Returns the lower bound that admits the same integers, and is one of them if it is not huge."""
    if abs(low.value) > 2**64:
        return low
    return Bound(Decimal(math.floor(low.value) + 1 if low.is_exclusive else math.ceil(low.value)), False)


def between(low: Bound | None, high: Bound | None, *, whole: bool) -> str:
    if low is None and high is None:
        return "INTEGER" if whole else "NUMBER"
    terms = ["INTEGER" if whole else _COMPARABLE]
    if low is not None:
        terms.append("~/-.*/" if low == Bound(Decimal(0), is_exclusive=False) else _from(low, "", '"-" ', whole))
    if high is not None:
        terms.append(_from(-high, '"-" ', "", whole))
    return " & ".join(terms)


def _from(bound: Bound, plus: str, minus: str, whole: bool) -> str:
    """Matches the numbers from `bound` upwards. With the signs swapped, it gives their negatives."""
    size = bound.value.copy_abs()
    if bound.is_below(Decimal(0)):
        return f"~({minus}{_size_from(Bound(size, not bound.is_exclusive), whole)})"
    return f"({plus}{_size_from(Bound(size, bound.is_exclusive), whole)})"


def _size_from(bound: Bound, whole: bool) -> str:
    """Numbers without a sign."""
    if not bound.value:
        return r"/(0\.0*)?[1-9].*/"
    at_least, equal = f"/{_at_least(bound.value)}/", f"/{_equal(bound.value)}/"
    if not whole:
        power = bound.value.adjusted()
        mantissa = bound.value.scaleb(-power)
        same_power = rf"[eE]{'-' if power < 0 else '[+]?' if power else '[+-]?'}0*{abs(power)}"
        if power >= 0:
            higher_power = rf"/\+?0*{_whole_at_least(power + 1)}/"
        else:
            higher_power = rf"(/[+-]?[0-9]+/ & ~/-0*{_whole_at_least(-power)}/)"
        at_least += f" | /{_at_least(mantissa)}{same_power}/ | /[1-9]{_FRACTION}[eE]/ {higher_power}"
        equal += f" | /{_equal(mantissa)}{same_power}/"
    return f"(({at_least}) & ~({equal}))" if bound.is_exclusive else f"({at_least})"


def _digits(number: Decimal) -> tuple[str, str]:
    whole, _, fraction = f"{number:f}".partition(".")
    return whole, fraction.rstrip("0")


def _equal(number: Decimal) -> str:
    whole, fraction = _digits(number)
    return rf"{whole}\.{fraction}0*" if fraction else rf"{whole}(\.0+)?"


def _at_least(number: Decimal) -> str:
    whole, fraction = _digits(number)
    if not fraction:
        return _whole_at_least(int(whole)) + _FRACTION
    digits = fraction.lstrip("0")
    zeros = len(fraction) - len(digits)
    sooner = f"0{{0,{zeros - 1}}}[1-9]|" if zeros else ""
    larger = rf"({sooner}0{{{zeros}}}({'|'.join(start for start, _ in _starts(digits))}))[0-9]*"
    return rf"({_whole_at_least(int(whole) + 1)}{_FRACTION}|{whole}\.{larger})"


def _whole_at_least(number: int) -> str:
    count = len(str(number))
    as_long = (f"{start}[0-9]{{{count - used}}}" for start, used in _starts(str(number).rstrip("0")))
    return f"({'|'.join(as_long)}|[1-9][0-9]{{{count},}})"


def _starts(digits: str) -> list[tuple[str, int]]:
    """Gives the beginnings, with their lengths, that make a row of digits sort no earlier than `digits`."""
    larger = [(f"{digits[:at]}[{int(digit) + 1}-9]", at + 1) for at, digit in enumerate(digits) if digit != "9"]
    return [*larger, (digits, len(digits))]
