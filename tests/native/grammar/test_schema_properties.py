"""Random schemas against the jsonschema package: what is valid can be written, and what is written is valid."""

import json
import re
from fractions import Fraction
from random import Random

import pytest
from jsonschema import Draft202012Validator, validators

from manyslot.slots.errors import RequestError
from tests.native.grammar.spelling import compiled

NAMES = ["a", "b", "ab", "c/é", ""]
TEXTS = [*NAMES, "abc", "ba", "-a", "a b", "a\nb", "München", "😀", '"\\', "12", "aaaa", "\x7f\0"]
NUMBERS = [0, 1, -1, 2, 3, 6, 10, 19, 100, -100, 0.5, -0.5, 0.25, 1.5, 99.99, 1e-7, -2.5e-5, 2**63 - 1, -(2**63)]
PATTERNS = [
    "^a",
    "b$",
    "^[a-c]+$",
    "a|^b",
    "^(a|b){1,2}$",
    "^[^a]*$",
    "ü|😀",
    "^(?!-)[a-z-]+$",
    r"^(a)\1",
    "[0-9]{2}",
    "",
]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def random_value(random, depth=2):
    kind = random.randrange(5 if depth else 3)
    if kind < 3:
        return random.choice([[None, True, False], NUMBERS, TEXTS][kind])
    items = [random_value(random, depth - 1) for _ in range(random.randrange(4))]
    return items if kind == 3 else dict(zip(random.sample(NAMES, len(items)), items, strict=True))


def random_schema(random, depth=2, is_inside=False):
    """`is_inside` a property or an item, where it may refer to the root."""

    def same():
        return random_schema(random, depth - 1, is_inside)

    def inner():
        return random_schema(random, depth - 1, True)

    def some(make):
        return [make() for _ in range(random.randint(1, 3))]

    def count():
        return random.randrange(4)

    def names():
        return random.sample(NAMES, random.randrange(3))

    if depth < 0 or (depth < 2 and random.random() < 0.1):
        return random.choice([True, False, {"type": random.choice(TYPES)}, {"$ref": "#"} if is_inside else {}])
    bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
    numbers = dict.fromkeys(bounds, lambda: random.choice([*NUMBERS, 1.7976931348623157e308, -1e19])) | {
        "multipleOf": lambda: random.choice([2, 3, 0.5, 0.01])
    }
    makers = {
        "integer": numbers,
        "number": numbers,
        "string": {"minLength": count, "maxLength": count, "pattern": lambda: random.choice(PATTERNS)},
        "array": {
            **dict.fromkeys(["minItems", "maxItems"], count),
            **dict.fromkeys(["items", "contains", "unevaluatedItems"], inner),
            "prefixItems": lambda: some(inner),
            "uniqueItems": lambda: True,
        },
        "object": {
            **dict.fromkeys(["minProperties", "maxProperties"], count),
            **dict.fromkeys(["additionalProperties", "propertyNames", "unevaluatedProperties"], inner),
            "properties": lambda: {name: inner() for name in names()},
            "patternProperties": lambda: {pattern: inner() for pattern in random.sample(PATTERNS, count())},
            "required": names,
            "dependentRequired": lambda: {"a": names()},
        },
        "any": {
            **dict.fromkeys(["allOf", "anyOf", "oneOf"], lambda: some(same)),
            **dict.fromkeys(["not", "if", "then"], same),
            "enum": lambda: some(lambda: random_value(random)),
            "const": lambda: random_value(random),
            "type": lambda: random.sample(TYPES, 3),
        },
    }
    kind = random.choice([*makers, "object", "any"])
    schema = {"type": kind} if kind != "any" and random.random() < 0.8 else {}
    schema |= {keyword: make() for keyword, make in makers[kind].items() if random.random() < 0.3}
    schema |= {keyword: make() for keyword, make in makers["any"].items() if random.random() < 0.04}
    if "properties" in schema:
        schema.setdefault("additionalProperties", True)  # our default differs, on purpose
    return schema or True  # the empty one asks for any object


def exactly(text):
    """Binary fractions would make 0.07 no multiple of 0.01."""
    return json.loads(text, parse_float=lambda digits: int(n) if (n := Fraction(digits)).denominator == 1 else n)


def validator(schema, unenforced=()):
    lenient = dict.fromkeys(unenforced, lambda *_: ())
    if "oneOf" in lenient:
        lenient["oneOf"] = Draft202012Validator.VALIDATORS["anyOf"]
    return validators.extend(Draft202012Validator, lenient)(exactly(json.dumps(schema)))


def spellings(value):
    yield json.dumps(value)
    yield json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
    yield json.dumps(value, indent=2).replace("/", r"\/")


def check_both_ways(schema, values, random, walks=4):
    strict = validator(schema)
    valid = [value for value in values if strict.is_valid(exactly(json.dumps(value)))]
    try:
        speller, unenforced = compiled(schema)
    except RequestError as error:
        assert "no value fits" in str(error)
        assert not valid, schema
        return
    for text in (text for value in valid for text in spellings(value)):
        assert speller.allows(text), (schema, text)
    lenient = validator(schema, unenforced)
    written = [*filter(speller.allows, map(json.dumps, values)), *(speller.random_text(random) for _ in range(walks))]
    for text in filter(None, written):
        # Python cannot hold a huge power, and its `$` also matches before a last line break.
        if not re.search(r'[eE][+-]?\d{4}|\\(n|u000[aA])"', text):
            assert lenient.is_valid(exactly(text)), (schema, text, unenforced)


@pytest.mark.parametrize("seed", range(4))
def test_random_schemas(seed):
    random = Random(seed)
    values = [*NUMBERS, *TEXTS, *(random_value(random) for _ in range(80))]
    for _ in range(25):
        check_both_ways(random_schema(random), values, random)
