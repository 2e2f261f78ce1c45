"""What a schema's grammar allows, and what it says that it leaves out."""

import json
import subprocess
import sys
from datetime import datetime, timedelta
from decimal import Decimal
from itertools import product
from pathlib import Path
from random import Random
from typing import Literal
from uuid import UUID

import pytest
from pydantic import BaseModel, Field, PositiveInt

from manyslot.native.grammar.constraints import check_constraint, compile_matcher
from manyslot.slots.errors import RequestError
from manyslot.slots.request import Constraint, GrammarKind
from tests.native.grammar.spelling import compiled

A, B = ({"type": "object", "properties": {name: {"type": "integer"}}} for name in "ab")
ONE, TWO = {"a": 1}, {"a": 1, "b": 2}


def fits(vocabulary, schema, value):
    matcher = compile_matcher(Constraint(GrammarKind.JSON_SCHEMA, json.dumps(schema)), vocabulary)
    for token in vocabulary.encode(json.dumps(value), add_special=False, parse_special=False):
        matcher.consume(token)
    return matcher.is_accepting()


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (A, ONE, TWO),
        ({"type": "array", "items": {"anyOf": [A, {"type": "null"}]}}, [ONE, None], [TWO]),
        ({"properties": {"x": {"allOf": [{"$ref": "#/$defs/A"}]}}, "$defs": {"A": A}}, {"x": ONE}, {"x": TWO}),
        ({"properties": {"properties": A}}, {"properties": ONE}, {"properties": TWO}),
        ({"const": A}, A, A | {"additionalProperties": False}),
    ],
)
def test_an_object_holds_only_what_is_listed(vocabulary, schema, good, bad):
    assert fits(vocabulary, schema, good)
    assert not fits(vocabulary, schema, bad)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        A | {"additionalProperties": True},
        A | {"required": ["a", "b"]},
        {"allOf": [A, B]},
        A | {"anyOf": [B]},
    ],
)
def test_unless_its_schema_asks_for_more(vocabulary, schema):
    assert fits(vocabulary, schema, TWO)


def holding(schema):
    return {"type": "object", "properties": {"v": schema}, "required": ["v"]}


def strings(**keywords):
    return {"type": "string", **keywords}


@pytest.mark.parametrize(
    ("schema", "good", "bad", "unenforced"),
    [
        (strings(), ['"M\\u00fcnchen"', '"\\u00DC\\/\\ud83d\\ude00"'], ['"\\ud83d"', '"\\x"', '"\n"'], ""),
        (strings(maxLength=2), ['"\\u00fc\\ud83d\\ude00"', '"ü😀"'], ['"abc"'], ""),
        ({"enum": ["München", 1e-7]}, ['"M\\u00FCnchen"', "1e-07", "0.0000001"], ['"Munchen"', "1"], ""),
        (strings(pattern=r"^\p{Lu}\P{Lu}+$"), ['"\\u00dcber"', '"Über"'], ['"über"', '"ÜB"'], ""),
        (strings(pattern="^(?!-)[a-z]+$"), ['"abc"'], ['"A"'], "pattern"),
        (strings(pattern=r"\bfoo\b"), ['"a foo."'], ['"bar"'], "pattern"),
        (strings(pattern="(?i)^a$"), ['"A"'], ["1"], "pattern"),
        (strings(maxLength=100_000), ['"a"'], ["1"], "maxLength"),
        (strings(format="date"), ['"2024-02-29"', '"2000-02-29"'], ['"2100-02-29"', '"2023-04-31"'], ""),
        (strings(format="ipv6"), ['"::1"', '"1::"', '"::ffff:1.2.3.4"'], ['"1::2::3"', '"12345::"'], ""),
        (
            {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
            [str(-(2**63)), str(2**63 - 1)],
            [str(-(2**63) - 1), str(2**63)],
            "",
        ),
        ({"minimum": -sys.float_info.max, "maximum": sys.float_info.max}, ["-1.5e308", "0.1"], ["1.8e308"], ""),
        ({"minimum": 0, "exclusiveMinimum": True, "maximum": 1}, ["1e-5", "1.0"], ["0", "0.0", "1e1"], ""),
        ({"type": "integer", "nullable": True}, ["null", "1"], ['"1"'], ""),
        ({"type": "object", "propertyNames": {"type": "string"}}, ['{"a": 1}'], ["[]"], ""),
        ({"$ref": "other.json"}, ["1"], ["{"], "$ref"),
        # As zod-to-json-schema writes a tuple and an optional value.
        ({"type": "array", "items": [strings()], "maxItems": 1}, ['["a"]'], ["[1]", '["a", "b"]'], ""),
        ({"anyOf": [{"not": {}}, strings()]}, ['"a"'], ["1"], ""),
        # As zod 4 writes z.int().multipleOf(5) and z.email().
        ({"type": "integer", "minimum": 1 - 2**53, "maximum": 2**53 - 1, "multipleOf": 5}, ["-15"], ["7"], ""),
        (strings(format="email", pattern=r"^(?!\.)(?!.*\.\.)[\w'+\-\.]*@[a-z.]+$"), ['"a.b@c.de"'], ['"a"'], "pattern"),
    ],
)
def test_a_keyword_is_enforced_or_named(schema, good, bad, unenforced):
    speller, names = compiled(holding(schema))
    assert [text for text in good + bad if speller.allows(f'{{"v": {text}}}')] == good
    assert " ".join(names) == unenforced


def test_properties_come_in_any_order_and_once():
    names = ["body", "owner", "repo", "title"]
    speller, _ = compiled({"properties": dict.fromkeys(names, True), "required": names[1:]})
    for chosen in (chosen for count in range(6) for chosen in product(names, repeat=count)):
        text = "{" + ", ".join(f'"{name}": 1' for name in chosen) + "}"
        assert speller.allows(text) == (len(set(chosen)) == len(chosen) and set(names[1:]) <= set(chosen)), text


@pytest.mark.parametrize("required", [0, 3, 64])
def test_hundreds_of_properties(required):
    names = [f"p{index}" for index in range(501)]
    schema = {"properties": {name: {"const": name} for name in names}, "required": names[:required]}
    speller, unenforced = compiled(schema)
    assert not unenforced
    assert speller.allows(json.dumps({name: name for name in Random(0).sample(names, len(names))}))
    assert speller.allows(json.dumps({name: name for name in names[1:]})) == (not required)
    assert not speller.allows(json.dumps({name: name for name in names} | {"p500": "p1"}))


def test_many_long_strings_do_not_exhaust_the_lexer():
    names = [f"p{index}" for index in range(8)]
    speller, unenforced = compiled({"properties": {name: strings(maxLength=2000 + int(name[1])) for name in names}})
    assert unenforced == ("maxLength",)
    assert not speller.allows(json.dumps({"p0": "a" * 2001}))
    assert speller.allows(json.dumps(dict.fromkeys(names, "😀" * 2000)))


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(9, ge=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    friends: list["Dog"] = []


class Home(BaseModel):
    pet: Cat | Dog = Field(discriminator="kind")
    tags: set[str]
    path: Path
    rent: Decimal
    place: tuple[float, float]
    rooms: dict[Literal["hall", "bath"], PositiveInt]
    since: datetime
    stay: timedelta
    key: UUID | None = None


def test_what_pydantic_writes():
    speller, unenforced = compiled(Home.model_json_schema())
    assert {"format", "uniqueItems"} <= set(unenforced) <= {"format", "uniqueItems", "pattern"}
    dog = Dog(kind="dog", friends=[Dog(kind="dog")])
    home = Home(
        pet=dog,
        tags={"é"},
        path="/a",
        rent="1.50",
        place=(1e-9, -2),
        rooms={"hall": 1},
        since=0,
        stay=90061.5,
        key=UUID(int=7),
    )
    assert speller.allows(home.model_dump_json(indent=2))
    value = home.model_dump(mode="json")
    assert speller.allows(json.dumps(value, sort_keys=True))
    for wrong in ({"pet": {"kind": "cat", "lives": 10}}, {"rooms": {"roof": 1}}, {"place": [1]}, {"key": "7"}):
        assert not speller.allows(json.dumps(value | wrong))


def test_a_schema_beyond_all_limits_keeps_its_outer_levels():
    links = {str(link): {"type": "array", "items": {"$ref": f"#/$defs/{link + 1}"}} for link in range(2000)}
    speller, unenforced = compiled({"$ref": "#/$defs/0", "$defs": links | {"2000": True}})
    assert unenforced == ("items",)
    assert speller.allows("[[[]]]")
    assert not speller.allows("[[[1]]]")


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"type": "text"}, "'type' must be"),
        ({"properties": {"a": 5}}, "'properties' must hold"),
        ({"$ref": "#/$defs/Missing"}, "no schema"),
        ({"pattern": "(a"}, "unclosed group"),
        ({"required": "a"}, "'required' must be"),
    ],
)
def test_an_invalid_schema_is_refused(schema, reason):
    with pytest.raises(RequestError, match=reason):
        compiled(schema)


def test_the_check_names_what_the_engine_will_not_enforce(vocabulary):
    constraint = Constraint(GrammarKind.JSON_SCHEMA, '{"uniqueItems": true, "not": {"const": 1}}')
    assert check_constraint(constraint, vocabulary).unenforced == ("not", "uniqueItems")


SHORT_OF_ADDRESS_SPACE = """
import pathlib, resource, sys, psutil
from manyslot.native.grammar.constraints import check_constraint
from manyslot.native.tokeniser.vocabulary import Vocabulary
from manyslot.slots.request import Constraint, GrammarKind

vocabulary = Vocabulary(pathlib.Path(sys.argv[1]))
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (900 << 20),) * 2)
for text in ("a", "a" * 250_000):
    try:
        print(type(check_constraint(Constraint(GrammarKind.REGEX, text), vocabulary)).__name__)
    except Exception as error:
        print(type(error).__name__)
"""


def test_a_lack_of_address_space_is_not_blamed_on_the_grammar(smollm_q4_0):
    said = subprocess.check_output([sys.executable, "-c", SHORT_OF_ADDRESS_SPACE, smollm_q4_0], text=True)
    assert said.split() == ["Constraint", "RuntimeError"]  # the second has no room for its stack
