"""Constraints are enforced on logits that know nothing of them."""

import json
import math
import re
import subprocess
import sys
import threading

import numpy as np
import pytest

from manyslot.native.sampling import guide, parser
from manyslot.native.sampling.grammar import check_constraint
from manyslot.slots.errors import RequestError
from manyslot.slots.request import Constraint, GrammarKind, ThinkingBudget
from tests.native.sampling.harness import draw, draw_rows, open_request, random_logits

GBNF, LARK, JSON_SCHEMA, REGEX = GrammarKind
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 8}, "age": {"type": "integer", "minimum": 1, "maximum": 99}},
    "required": ["name", "age"],
    "additionalProperties": False,
}


def encode(vocabulary, text):
    return vocabulary.encode(text, add_special=False, parse_special=True)


def reply(sampler, vocabulary, constraint, wanted="", **settings):
    """The text up to the end token. The logits push for `wanted`, and after that for the end."""
    check_constraint(constraint, vocabulary)
    request = open_request(sampler, stop_tokens=vocabulary.end_tokens, constraint=constraint, **settings)
    favourites, text = encode(vocabulary, wanted), b""
    for step in range(400):
        logits = random_logits(step, vocabulary.size)
        logits[favourites[step] if step < len(favourites) else vocabulary.eos] = 40
        token = draw(sampler, logits, request).token
        if token in vocabulary.end_tokens:
            return text.decode()
        text += vocabulary.piece(token, special=True)
    raise AssertionError(f"No end after {text!r}")


@pytest.mark.parametrize(
    ("kind", "text", "pattern"),
    [
        (GBNF, 'root ::= ("yes" | "no") ws [0-9]{2,4}\nws ::= " "', r"(yes|no) \d{2,4}"),
        (GBNF, 'root ::= "(" root ")" | "日本"', r"\(*日本\)*"),
        (REGEX, r"[A-F]{3}-[0-9]{3}", r"[A-F]{3}-\d{3}"),
        (LARK, 'start: <|im_start|> "a" <[3]> %json {"type": "boolean"}', r"<\|im_start\|>a<repo_name>\s*(true|false)"),
    ],
)
def test_replies_follow_the_grammar(sampler, vocabulary, kind, text, pattern):
    for seed in range(3):
        assert re.fullmatch(pattern, reply(sampler, vocabulary, Constraint(kind, text), seed=seed))


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ('root ::= word "s"\nword ::= [a-z]+', "cats"),
        ('root ::= "a" . "b"', "a\nb"),
        ('root ::= "(" root ")" | [a-z]+ "s" ("!" | "!?") "?."', "((cats!?.))"),
        ('root ::= start aB a-b\nstart ::= ("a"+)?\naB ::= "b"{2,} "x"{0}\na-b ::= "" | "c" # comment', "aabbc"),
        (r'root ::= "\[\u00e9\x21" [&&\u00e0-\u00e8]{2} [^\]^-]', "[é!&áx"),
    ],
)
def test_gbnf_keeps_its_own_meaning(sampler, vocabulary, text, wanted):
    assert reply(sampler, vocabulary, Constraint(GBNF, text), wanted) == wanted


@pytest.mark.parametrize("indent", [None, 2, "\t"])
def test_a_legal_reply_is_left_alone(sampler, vocabulary, indent):
    wanted = json.dumps({"a": [1, {"b": "x y"}], "c": None}, indent=indent)
    assert reply(sampler, vocabulary, Constraint(JSON_SCHEMA, "{}"), wanted) == wanted


@pytest.mark.parametrize("blank", [" ", "\n", "\t"])
def test_blank_space_is_bounded(sampler, vocabulary, blank):
    bias = tuple((token, 100.0) for token in encode(vocabulary, blank))
    text = reply(sampler, vocabulary, Constraint(JSON_SCHEMA, json.dumps(PERSON)), logit_bias=bias)
    assert json.loads(text).keys() == {"name", "age"}
    assert text.endswith("}")


def test_a_finished_grammar_ends_the_reply_although_the_end_is_banned(sampler, vocabulary):
    bans = tuple((token, -math.inf) for token in vocabulary.end_tokens)
    assert reply(sampler, vocabulary, Constraint(REGEX, "ok"), logit_bias=bans) == "ok"


def test_a_grammar_outranks_the_thinking_budget(sampler, vocabulary):
    budget = ThinkingBudget(0, (), tuple(encode(vocabulary, "</think>")), already_open=True)
    assert reply(sampler, vocabulary, Constraint(REGEX, "ok"), thinking_budget=budget) == "ok"


def test_a_redraw_leaves_no_trace_of_the_refused_token(sampler, vocabulary):
    digits = {encode(vocabulary, digit)[0] for digit in "0123456789"}
    bans = tuple((token, -math.inf) for token in range(vocabulary.size) if token not in digits)
    settings = {"seed": 3, "frequency_penalty": 0.5, "n_probs": 4}
    masked = open_request(sampler, constraint=Constraint(REGEX, "[0-9]{50}"), **settings)
    banned = open_request(sampler, logit_bias=bans, **settings)
    for step in range(20):
        logits = random_logits(step, vocabulary.size, 1.0)
        logits[1000] = 60
        first, second = draw_rows(sampler, [logits, logits], [masked, banned])
        assert first == second


def test_the_side_thread_changes_no_token(sampler, vocabulary, monkeypatch):
    replies = []
    for slow_seconds in (math.inf, -1):
        monkeypatch.setattr(guide, "SLOW_SECONDS", slow_seconds)
        constraint = Constraint(JSON_SCHEMA, json.dumps(PERSON))
        replies.append([reply(sampler, vocabulary, constraint, '{"na', seed=seed) for seed in range(4)])
    assert replies[0] == replies[1]


def test_a_slow_grammar_holds_up_only_its_own_request(sampler, vocabulary, monkeypatch):
    release, compile_matcher = threading.Event(), parser.compile_matcher

    def compile_slowly(constraint, vocabulary):
        assert constraint.text != "slow" or release.wait(60)
        return compile_matcher(constraint, vocabulary)

    monkeypatch.setattr(parser, "compile_matcher", compile_slowly)
    slow = open_request(sampler, constraint=Constraint(REGEX, "slow"))
    try:
        assert reply(sampler, vocabulary, Constraint(REGEX, "quick")) == "quick"
        assert not sampler.is_ready(slow)
    finally:
        release.set()
    assert b"slow".startswith(vocabulary.piece(draw(sampler, np.zeros(vocabulary.size), slow).token, special=True))


def test_an_impossible_grammar_fails_only_its_own_request(sampler, vocabulary):
    impossible = open_request(sampler, constraint=Constraint(GBNF, 'root ::= root "a"'))
    failed, drawn = draw_rows(sampler, [np.arange(vocabulary.size)] * 2, [impossible, open_request(sampler, top_k=1)])
    assert isinstance(failed, RequestError)
    assert drawn.token == vocabulary.size - 1


@pytest.mark.parametrize(
    ("constraint", "wanted", "pattern"),
    [
        (Constraint(REGEX, "<c>[0-9]", ("<c>",)), "free text", "free text"),
        (Constraint(REGEX, "<c>[0-9]", ("<c>",)), "so <c> no", r"so <c>\d"),
        (Constraint(REGEX, "ing[0-9]", ("th(ing)",)), "sing a thing now", r"sing a thing\d"),
        (Constraint(LARK, "start: <[1]> /[0-9]/", (), (1,)), "so<|im_start|> no", r"so<\|im_start\|>\d"),
        (Constraint(GBNF, 'root ::= "<repo_name>" [0-9]', (), (3,)), "so<repo_name> no", r"so<repo_name>\d"),
    ],
)
def test_a_lazy_grammar_starts_at_its_trigger(sampler, vocabulary, constraint, wanted, pattern):
    assert re.fullmatch(pattern, reply(sampler, vocabulary, constraint, wanted))


def test_a_trigger_that_backtracks_without_end_fails_its_request(sampler, vocabulary):
    with pytest.raises(RequestError, match="too long"):
        reply(sampler, vocabulary, Constraint(REGEX, "x", (r"(a|aa|a )+\1\d",)), "a" * 300)


@pytest.mark.parametrize(
    ("constraint", "reason"),
    [
        (Constraint(GBNF, 'root ::= ("a"'), r"Expected '\)'"),
        (Constraint(GBNF, 'other ::= "a"'), "root"),
        (Constraint(GBNF, 'root ::= root "a"'), "no first token"),
        (Constraint(GBNF, "root ::= missing"), "missing"),
        (Constraint(GBNF, "root ::= " + "(" * 5000), "nested too deeply"),
        (Constraint(GBNF, "#" * 10**6), "characters"),
        (Constraint(LARK, "start: <|no_such_token|>"), "no_such_token"),
        (Constraint(REGEX, "(a"), "unclosed group"),
        (Constraint(REGEX, "\ud800"), "surrogate"),
        (Constraint(JSON_SCHEMA, "{"), "Schema is invalid"),
        (Constraint(JSON_SCHEMA, '{"type": "string", "pattern": "["}'), "unclosed character class"),
        (Constraint(JSON_SCHEMA, '{"type": "integer", "minimum": 2, "maximum": 1}'), "minimum"),
        (Constraint(REGEX, "a", ("(",)), "trigger"),
        (Constraint(REGEX, "a", ("(a{999}){999}",)), "too large"),
        (Constraint(REGEX, "a", (), (10**6,)), "outside the vocabulary"),
    ],
)
def test_an_invalid_constraint_is_refused_with_the_reason(vocabulary, constraint, reason):
    with pytest.raises(RequestError, match=reason):
        check_constraint(constraint, vocabulary)


def test_a_long_chain_of_rules_does_not_overflow_the_stack(sampler, vocabulary):
    chain = "".join(f"a{link}: a{link + 1}\n" for link in range(16_000))
    assert reply(sampler, vocabulary, Constraint(LARK, f'start: a0\n{chain}a16000: "end"')) == "end"


def test_checking_needs_no_compiler():
    program = "import sys, manyslot.native.sampling.grammar; print({'numba', 'llvmlite', 'llama_cpp'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
