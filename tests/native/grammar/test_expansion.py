"""Short grammars that would take llguidance all the memory there is."""

import pytest

from manyslot.native.grammar.constraints import check_constraint
from manyslot.native.grammar.gbnf import lark_from_gbnf
from manyslot.slots.errors import RequestError
from manyslot.slots.request import Constraint, GrammarKind
from tests.native.grammar.spelling import Speller

# Just over the limit, so that a lapse fails the test and not the machine.
DOUBLING = "%llguidance {}\nstart: A0\n" + "".join(f"A{n}: A{n + 1} A{n + 1}\n" for n in range(13))


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (GrammarKind.REGEX, "a?" * 5000),
        (GrammarKind.REGEX, "(a|)" * 5000),
        (GrammarKind.REGEX, r"\pL" * 5000),
        (GrammarKind.REGEX, "(?i)" + "[a-z]" * 300),
        (GrammarKind.GBNF, DOUBLING + 'A13: "a"?'),
        (GrammarKind.GBNF, DOUBLING + 'A13: "a"\n  | ""'),
        (GrammarKind.GBNF, '%llguidance {}\nstart: %json {"pattern": "' + r"a\u003f" * 5000 + '"}'),
    ],
    ids=range(7),
)
def test_a_long_row_of_costly_parts_is_refused(vocabulary, kind, text):
    with pytest.raises(RequestError, match="repeats, groups and classes"):
        check_constraint(Constraint(kind, text), vocabulary)


def test_many_choices_are_no_such_row(vocabulary):
    choices = Constraint(GrammarKind.REGEX, "|".join(rf"why \({number}\)\?" for number in range(5000)))
    assert check_constraint(choices, vocabulary) == choices


def test_in_gbnf_the_parser_follows_it():
    gbnf = "root ::= r0\n" + "".join(f"r{n} ::= r{n + 1} r{n + 1}\n" for n in range(13)) + 'r13 ::= "a"?'
    speller = Speller(lark_from_gbnf(gbnf))
    assert speller.allows("aaaaa")
    assert not speller.allows("ab")
