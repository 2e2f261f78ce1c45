"""Constraints are enforced on logits that know nothing of them."""

import gc
import json
import math
import re
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

from manyslot.native.grammar import parser
from manyslot.native.grammar.constraints import check_constraint
from manyslot.native.sampling import guide, side_threads
from manyslot.slots.errors import RequestError
from manyslot.slots.request import Constraint, GrammarKind, ThinkingBudget
from tests.native.sampling.harness import draw, draw_rows, encode, open_request, reply

GBNF, LARK, JSON_SCHEMA, REGEX = GrammarKind
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 8}, "age": {"type": "integer", "minimum": 1, "maximum": 99}},
    "required": ["name", "age"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    ("kind", "text", "pattern"),
    [
        (GBNF, 'root ::= ("yes" | "no") ws [0-9]{2,4}\nws ::= " "', r"(yes|no) \d{2,4}"),
        (GBNF, 'root ::= "(" root ")" | "日本"', r"\(*日本\)*"),
        (GBNF, "root ::= <|im_start|> <[3]> [0-9]", r"<\|im_start\|><repo_name>\d"),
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


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.0}, {"top_k": 0, "n_probs": 2}])
def test_min_tokens_holds_until_the_grammar_has_no_other_way(sampler, vocabulary, settings):
    assert len(reply(sampler, vocabulary, Constraint(REGEX, "[0-9]+"), min_tokens=6, **settings)) == 6
    assert len(reply(sampler, vocabulary, Constraint(REGEX, "[0-9]{1,3}"), min_tokens=6, **settings)) == 3


def test_the_end_of_a_finished_grammar_has_its_own_probabilities(sampler, vocabulary):
    settings = {"logit_bias": tuple((token, -math.inf) for token in vocabulary.end_tokens), "n_probs": 2}
    settings |= {"constraint": Constraint(REGEX, "[12]"), "post_sampling_probs": True}
    request = open_request(sampler, stop_tokens=vocabulary.end_tokens, **settings)
    first, end = (draw(sampler, np.zeros(vocabulary.size), request) for _ in range(2))
    assert (first.probabilities.drawn, end.probabilities) == (0.5, (1.0, ((end.token, 1.0),)))


@pytest.mark.parametrize("settings", [{}, {"top_k": 0}])
def test_an_end_token_may_come_where_the_grammar_names_it(sampler, vocabulary, settings):
    assert reply(sampler, vocabulary, Constraint(LARK, "start: /[a-z]+/ <|im_end|>"), "word", **settings) == "word"


@pytest.mark.parametrize("settings", [{}, {"top_k": 0}, {"temperature": 0.0}])
def test_a_grammar_may_demand_or_forbid_a_word_by_its_id(sampler, vocabulary, settings):
    word = vocabulary.piece(2382, special=True).decode()
    assert reply(sampler, vocabulary, Constraint(GBNF, "root ::= <[2382]>"), **settings) == word
    assert reply(sampler, vocabulary, Constraint(GBNF, "root ::= !<[2382]>"), [2382], **settings) not in (word, "")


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


def test_hung_threads_fail_their_own_requests_and_leave_threads_for_others(sampler, vocabulary, monkeypatch):
    release, compile_matcher = threading.Event(), parser.compile_matcher

    def hang(constraint, vocabulary):
        assert constraint.text != "hangs" or release.wait(60)
        return compile_matcher(constraint, vocabulary)

    monkeypatch.setattr(parser, "compile_matcher", hang)
    monkeypatch.setattr(side_threads, "REPLACED_AFTER_SECONDS", 0.05)
    count = 2 * side_threads.SIDE_THREADS
    hung = [open_request(sampler, constraint=Constraint(REGEX, "hangs")) for _ in range(count)]
    try:
        assert reply(sampler, vocabulary, Constraint(REGEX, "quick")) == "quick"
        assert not any(map(sampler.is_ready, hung))
        monkeypatch.setattr(guide, "HUNG_SECONDS", 0.01)
        *failed, drawn = draw_rows(sampler, [np.zeros(vocabulary.size)] * (count + 1), [*hung, open_request(sampler)])
    finally:
        release.set()
    assert all(isinstance(error, TimeoutError) for error in failed)
    assert drawn.token >= 0


def test_an_impossible_grammar_fails_only_its_own_request(sampler, vocabulary):
    impossible = open_request(sampler, constraint=Constraint(GBNF, 'root ::= root "a"'))
    failed, drawn = draw_rows(sampler, [np.arange(vocabulary.size)] * 2, [impossible, open_request(sampler, top_k=1)])
    assert isinstance(failed, RequestError)
    assert drawn.token == vocabulary.size - 1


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
    program = (
        "import sys, manyslot.native.grammar.constraints; print({'numba', 'llvmlite', 'llama_cpp'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_a_closed_request_frees_its_parser_without_the_collector(sampler, vocabulary, monkeypatch):
    """Python cannot see llguidance's megabytes, so they never make a collection due."""
    alive, make = weakref.WeakSet(), parser.compile_matcher

    def compile_matcher(*arguments):
        alive.add(matcher := make(*arguments))
        return matcher

    monkeypatch.setattr(parser, "compile_matcher", compile_matcher)
    constraint = check_constraint(Constraint(REGEX, "[a-z]+"), vocabulary)
    gc.disable()
    try:
        request = open_request(sampler, constraint=constraint, dry_multiplier=1.0)
        draw(sampler, np.zeros(vocabulary.size), request)
        assert len(alive) == 1
        sampler.close(request)
        assert not alive
    finally:
        gc.enable()
