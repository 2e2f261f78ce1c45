"""Terminals for the strings and numbers that fit all of some schemas. None where none does."""

import json
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any, Final

from manyslot.native.grammar.schema.builder import CHARACTERS_PER_WORK, RuleBuilder
from manyslot.native.grammar.schema.document import Keywords
from manyslot.native.grammar.schema.numbers import Bound, between, exact, number_spellings, whole_bound
from manyslot.native.grammar.schema.patterns import FORMATS, MAX_REPEAT, BrokenPattern, Translation, translate
from manyslot.native.grammar.schema.quoting import JSON_QUOTING, Quoting

OUT_OF_REACH: Final = 1 << 24  # no reply has so many characters or items
MAX_ENUM_CHARACTERS: Final = 1 << 18
MAX_DIVISOR_DIGITS: Final = 4  # the lexer has a state for each remainder
MAX_BOUND_OF_MULTIPLES: Final = 2**53  # llguidance reads bounds as floats


def size_limits(parts: list[Keywords], noun: str) -> tuple[int, int | None]:
    """Returns the tightest of `minLength` and `maxLength`, or of another noun's pair."""
    least = max((int(part.get(f"min{noun}", 0)) for part in parts), default=0)
    most = min((int(part.get(f"max{noun}", OUT_OF_REACH)) for part in parts), default=OUT_OF_REACH)
    return least, most if most < OUT_OF_REACH else None


def pattern_of(builder: RuleBuilder, keyword: str, pattern: str, quoting: Quoting = JSON_QUOTING) -> Translation | None:
    builder.spend(len(pattern) // CHARACTERS_PER_WORK)
    try:
        return translate(pattern, quoting)
    except BrokenPattern as error:
        builder.document.malformed(keyword, f"holds {pattern[:200]!r}, but {error}")
        return None


def _patterns(builder: RuleBuilder, parts: list[Keywords], quoting: Quoting) -> Iterator[tuple[str, str]]:
    for part in parts:
        for keyword in ("pattern", "format"):
            if keyword in part:
                pattern = FORMATS.get(part[keyword]) if keyword == "format" else part[keyword]
                translation = None if pattern is None else pattern_of(builder, keyword, pattern, quoting)
                if translation is None or not translation.is_exact:
                    builder.unenforced.add(keyword)
                if translation is not None:
                    yield keyword, translation.terminal


def string_body(builder: RuleBuilder, parts: list[Keywords], listed: list[str] | None, quoting: Quoting) -> str | None:
    """`listed` is what an `enum` allows."""
    least, most = size_limits(parts, "Length")
    if most is not None and most < least:
        return None
    terms = []
    if listed is not None:
        if not (listed := [text for text in listed if least <= len(text) and (most is None or len(text) <= most)]):
            return None
        terms.append(quoting.around(f"({'|'.join(map(quoting.spelled, sorted(listed)))})"))
        is_small = len(terms[0]) < MAX_REPEAT
        if not is_small and (len(terms[0]) > MAX_ENUM_CHARACTERS or not builder.can_match(terms[0])):
            builder.unenforced.add("enum")
            terms.clear()
    wanted = list(_patterns(builder, parts, quoting))
    if not terms:
        if quoting.is_lazy and least > 1:
            builder.unenforced.add("minLength")
            least = 1
        if most is not None and not (most <= MAX_REPEAT and builder.may_count((least, most, *wanted), most)):
            builder.unenforced.add("maxLength")
            most = None
        if most is None and not (least <= MAX_REPEAT and builder.may_count((least, *wanted), least)):
            builder.unenforced.add("minLength")
            least = 0
        if least or most is not None:
            length = quoting.counted(least, most) if most != 0 else quoting.around("")
            if not wanted:
                return length
            wanted.append((" ".join(["minLength"] * bool(least) + ["maxLength"] * (most is not None)), length))
    for keywords, term in wanted:
        if builder.can_match(" & ".join([*terms, term])):
            terms.append(term)
        else:
            builder.unenforced.update(keywords.split())
    return " & ".join(terms) or quoting.any()


def _lower_bound(parts: list[Keywords], name: str, sign: int) -> Bound | None:
    keywords = {name: False, f"exclusive{name.title()}": True}
    bounds = (Bound(exact(sign * part[key]), keywords[key]) for part in parts for key in keywords if key in part)
    return max(bounds, default=None)


def number_rule(builder: RuleBuilder, parts: list[Keywords], listed: list[float] | None, *, whole: bool) -> str | None:
    low, negated_high = _lower_bound(parts, "minimum", 1), _lower_bound(parts, "maximum", -1)
    divisors = sorted({exact(part["multipleOf"]) for part in parts if "multipleOf" in part})

    def fits(number: Decimal) -> bool:
        is_within = (not low or low.is_below(number)) and (not negated_high or negated_high.is_below(-number))
        return is_within and not any(Fraction(number) % Fraction(divisor) for divisor in divisors + [1] * whole)

    if listed is not None:
        body = "|".join(number_spellings(number) for number in listed if fits(exact(number)))
        if len(body) <= MAX_ENUM_CHARACTERS:
            return builder.terminal(f"/{body}/") if body else None
        builder.unenforced.add("enum")
    if whole:
        low, negated_high = low and whole_bound(low), negated_high and whole_bound(negated_high)
        divisors = [divisor for divisor in divisors if 1 % Fraction(divisor)]
    high = negated_high and -negated_high
    if low and high and not (low.is_below(high.value) and (-high).is_below(-low.value)):
        return None
    if divisors:
        if len(divisors) == 1 and (multiples := _multiples(builder, parts, divisors[0], low, high, whole)):
            return multiples
        builder.unenforced.add("multipleOf")
    return builder.terminal(between(low, high, whole=whole))


def _multiples(
    builder: RuleBuilder, parts: list[Keywords], divisor: Decimal, low: Bound | None, high: Bound | None, whole: bool
) -> str | None:
    """Only llguidance's own compiler can write remainders."""
    if len(f"{divisor.normalize():f}".replace("0.", "", 1).replace(".", "")) > MAX_DIVISOR_DIGITS:
        return None
    schema: dict[str, Any] = {"type": "integer" if whole else "number", "multipleOf": float(divisor)}
    for name, bound in (("minimum", low), ("maximum", high)):
        if bound and abs(bound.value) > MAX_BOUND_OF_MULTIPLES:
            builder.unenforced.update(key for part in parts for key in part if key.lower().endswith(name))
        elif bound:
            schema[f"exclusive{name.title()}" if bound.is_exclusive else name] = float(bound.value)
    body = "%json " + json.dumps(schema | {"x-guidance": {"whitespace_flexible": False}})
    return builder.rule(body) if builder.can_match(body) else None
