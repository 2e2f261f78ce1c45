"""A grammar may wait for the end of the thoughts, or for a trigger."""

import json
import re
from random import Random

import numpy as np
import pytest
import regex

from manyslot.native.grammar import triggers
from manyslot.native.grammar.triggers import Triggers
from manyslot.slots.errors import RequestError
from manyslot.slots.request import Constraint, GrammarKind, ThinkingBudget
from tests.native.sampling.harness import NEUTRAL, draw, encode, open_request, reply

GBNF, LARK, JSON_SCHEMA, REGEX = GrammarKind
BOOLEANS = {
    GBNF: 'root ::= "true" | "false"',
    LARK: 'start: "true" | "false"',
    JSON_SCHEMA: json.dumps({"type": "boolean"}),
    REGEX: "true|false",
}
TAGS = ("</think>", "<repo_name>")  # plain text, and a control token
CHAINS = ({}, {"temperature": 0.0}, NEUTRAL, {"n_probs": 2})


def spelt(vocabulary, *pieces):
    """One token for each piece."""
    tokens = [token for piece in pieces for token in encode(vocabulary, piece)]
    assert len(tokens) == len(pieces)
    return tokens


@pytest.mark.parametrize("tag", TAGS)
@pytest.mark.parametrize("kind", GrammarKind)
def test_thoughts_are_free_and_the_answer_is_bound(sampler, vocabulary, kind, tag):
    constraint, thoughts = Constraint(kind, BOOLEANS[kind], starts_after=tag), f"Is it true? </no>{tag}"
    for blank in ("", " ", "\n\n"):
        assert reply(sampler, vocabulary, constraint, f"{thoughts}{blank}false") == f"{thoughts}{blank}false"
    for wanted in (thoughts, f"{thoughts} perhaps", thoughts + " \n" * 40):
        answer = reply(sampler, vocabulary, constraint, wanted).removeprefix(thoughts)
        assert re.fullmatch(r"\s{0,8}(true|false)", answer)


def test_a_grammar_may_begin_with_blank_space_of_its_own(sampler, vocabulary):
    constraint = Constraint(GBNF, 'root ::= " yes"', starts_after="</think>")
    assert reply(sampler, vocabulary, constraint, "so</think>\n\n yes") == "so</think>\n\n yes"


@pytest.mark.parametrize("settings", CHAINS)
@pytest.mark.parametrize("tag", TAGS)
def test_a_reply_that_would_end_in_its_thoughts_gets_its_answer_when_the_budget_is_spent(
    sampler, vocabulary, tag, settings
):
    budget = ThinkingBudget(5, (), tuple(encode(vocabulary, tag)), already_open=True)
    constraint = Constraint(REGEX, BOOLEANS[REGEX], starts_after=tag)
    text = reply(sampler, vocabulary, constraint, "well", thinking_budget=budget, **settings)
    assert re.fullmatch(rf"(?s)well.+{tag}\s*(true|false)", text)


def test_a_tag_in_the_answer_is_only_text(sampler, vocabulary):
    opening, closing = (tuple(encode(vocabulary, tag)) for tag in ("<think>", "</think>"))
    budget, wanted = ThinkingBudget(6, opening, closing, already_open=True), "so</think> a <think> b c d e f g h"
    constraint = Constraint(REGEX, ".*", starts_after="</think>")
    assert reply(sampler, vocabulary, constraint, wanted, thinking_budget=budget) == wanted


@pytest.mark.parametrize("settings", CHAINS)
def test_a_tag_may_end_inside_a_token(sampler, vocabulary, settings):
    wanted = spelt(vocabulary, "so", "</", "think", '>"', "a", '"')
    string, number = (Constraint(REGEX, text, starts_after="</think>") for text in ('"[a-z]"', "[0-9]"))
    assert reply(sampler, vocabulary, string, wanted, **settings) == 'so</think>"a"'
    request = open_request(sampler, constraint=number, **settings)
    for favourite in wanted[:4]:
        logits = np.zeros(vocabulary.size)
        logits[[favourite, *spelt(vocabulary, ">")]] = 90, 45
        token = draw(sampler, logits, request).token
    assert [token] == spelt(vocabulary, ">")


def test_a_trigger_in_the_thoughts_starts_nothing(sampler, vocabulary):
    constraint = Constraint(REGEX, "<c>[0-9]", ("<c>",), starts_after="</think>")
    text = reply(sampler, vocabulary, constraint, "<c> no</think> so <c> no")
    assert re.fullmatch(r"<c> no</think> so <c>\d", text)


@pytest.mark.parametrize(
    ("constraint", "wanted", "pattern"),
    [
        (Constraint(REGEX, "<c>[0-9]", ("<c>",)), "free text", "free text"),
        (Constraint(REGEX, "<c>[0-9]", ("<c>",)), "so <c> no", r"so <c>\d"),
        (Constraint(REGEX, "<c>[0-9]", (r"^(?:[\s\S]*?(<c>)[\s\S]*)$",)), "so <c> no", r"so <c>\d"),
        (Constraint(REGEX, "ing[0-9]", ("th(ing)",)), "sing a thing now", r"sing a thing\d"),
        (Constraint(REGEX, "axe[0-9]", ("a",)), "the axe", r"the axe\d"),
        (Constraint(LARK, "start: <[1]> /[0-9]/", (), (1,)), "so<|im_start|> no", r"so<\|im_start\|>\d"),
        (Constraint(GBNF, 'root ::= "<repo_name>" [0-9]', (), (3,)), "so<repo_name> no", r"so<repo_name>\d"),
    ],
)
def test_a_lazy_grammar_starts_at_its_trigger(sampler, vocabulary, constraint, wanted, pattern):
    assert re.fullmatch(pattern, reply(sampler, vocabulary, constraint, wanted))


@pytest.mark.parametrize("settings", CHAINS)
@pytest.mark.parametrize("trigger", ["a", r"(a)[\s\S]*"])
def test_a_token_may_not_run_past_a_trigger_into_what_the_grammar_forbids(sampler, vocabulary, trigger, settings):
    request = open_request(sampler, constraint=Constraint(REGEX, "a[0-9]", (trigger,)), **settings)
    logits = np.zeros(vocabulary.size)
    logits[spelt(vocabulary, "ax", "a", "7")] = 120, 80, 40
    assert [draw(sampler, logits, request).token for _ in range(2)] == spelt(vocabulary, "a", "7")


def test_a_draw_ends_although_thousands_of_likelier_tokens_run_past_the_trigger(sampler, vocabulary):
    request = open_request(sampler, constraint=Constraint(REGEX, " [0-9]", (" ",)), temperature=0.0)
    pieces = (vocabulary.piece(token, special=True) for token in range(vocabulary.size))
    logits = np.array([len(piece) if re.fullmatch(b" [a-z]*", piece) else 0 for piece in pieces])
    assert [draw(sampler, logits, request).token] == spelt(vocabulary, " ")


def test_a_grammar_that_forbids_its_own_trigger_is_an_error(sampler, vocabulary):
    with pytest.raises(RequestError, match="cannot be followed"):
        reply(sampler, vocabulary, Constraint(REGEX, "[0-9]", ("call",)), "so call me")


def test_a_trigger_that_backtracks_without_end_fails_its_request(sampler, vocabulary, monkeypatch):
    monkeypatch.setattr(triggers, "SEARCH_SECONDS", 0.02)
    with pytest.raises(RequestError, match="too long"):
        reply(sampler, vocabulary, Constraint(REGEX, "x", (r"(a|aa|a )+\1\d",)), "a" * 300)


def test_a_long_reply_is_not_searched_again_for_each_token(vocabulary):
    waiting = Triggers(Constraint(REGEX, "x", ("([a-z ]+)[({]",)), vocabulary)
    for _ in range(5000):
        assert waiting.opening(b" several words") is None
        waiting.read(b" several words")
    assert len(waiting.opening(b"(")) == 5001


def test_tokens_that_would_fire_a_trigger_do_not_search_a_long_reply_again(vocabulary):
    words = tuple(f"<call {number}>" for number in range(triggers.MAX_PATTERNS - 1))
    waiting = Triggers(Constraint(REGEX, "x", ("([a-z ]+)[({]", *words)), vocabulary)
    for _ in range(50):
        waiting.read(b"several words " * 2000 + b".")
        assert waiting.opening(b" (") == [b" ("]


def test_other_threads_do_not_use_up_a_search(vocabulary):
    """The stand-in is stopped as `regex` is when 100 threads are busy: after a hundredth of the time that it has."""

    def search(timeout):
        if timeout < 100 * triggers.SEARCH_SECONDS / 2:
            raise TimeoutError
        return "found"

    assert Triggers(Constraint(REGEX, "x", ("x",)), vocabulary)._in_time(search) == "found"


@pytest.mark.parametrize("seed", range(4))
def test_a_trigger_fires_where_a_search_of_the_whole_text_first_finds_it(vocabulary, seed):
    random = Random(seed)
    atoms = r"a b c \x20 [ab]+ (a|bc) c* b{2} (?:ab)+? . \w ^ $ \b (?=ab) |".split()  # noqa: SIM905
    for _ in range(50):
        patterns = tuple("".join(random.choices(atoms, k=random.randint(2, 5))) for _ in range(random.randint(1, 2)))
        waiting, text = Triggers(Constraint(REGEX, "x", patterns), vocabulary), b""
        for _ in range(40):
            piece = bytes(random.choices(b"abc \n", k=random.choice((1, 1, 2, 3, 40))))
            matches = [match for pattern in patterns if (match := regex.search(pattern.encode(), text + piece))]
            starts = [next((m.start(group) for group in range(1, len(m)) if m[group]), m.start()) for m in matches]
            opening = waiting.opening(piece)
            if matches:  # as a token that was only considered
                assert b"".join(opening) == (text + piece)[min(starts) :], (patterns, text, piece)
            else:
                assert opening is None, (patterns, text, piece)
                waiting.read(piece)
                text += piece
