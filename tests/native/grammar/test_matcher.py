"""Our binding of llguidance's C interface."""

import sys
import threading

import numpy as np
import pytest
from llguidance import LLParserLimits

from manyslot.native.grammar.constraints import compile_matcher
from manyslot.native.grammar.matcher import Limits, TokenIndex
from manyslot.slots.request import Constraint, GrammarKind

BYTES = [bytes([value]) for value in range(255)] + [b"\xff<end>"]


def test_the_layout_is_the_installed_releases():
    index = TokenIndex(BYTES, [255], sliced=False)
    settings, theirs = index.default_init(), LLParserLimits()
    assert settings.tokenizer == index.address
    assert all(getattr(settings.limits, name) == getattr(theirs, name) for name, _ in Limits._fields_)


def lets_others_run(work):
    """Python itself never takes the GIL away here, so only `work` can let go of it."""
    go, ran, usual = threading.Event(), [], sys.getswitchinterval()
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    other.start()
    sys.setswitchinterval(1000)
    try:
        go.set()
        while not ran and work():
            pass
        return bool(ran)
    finally:
        sys.setswitchinterval(usual)
        other.join()


def test_indexing_and_parsing_let_other_requests_run(vocabulary):
    matcher = compile_matcher(Constraint(GrammarKind.GBNF, 'root ::= root root | "a"'), vocabulary)
    (token,) = vocabulary.encode("a", add_special=False, parse_special=False)
    for work in (lambda: TokenIndex(BYTES, [255], sliced=True), lambda: matcher.consume(token)):
        tries = iter(range(200, 0, -1))
        assert lets_others_run(lambda work=work, tries=tries: (work(), next(tries, 0))[1])
    assert not lets_others_run(lambda: sum(range(100_000)) < 0)


@pytest.mark.parametrize(
    ("kind", "text", "said"),
    [
        (GrammarKind.GBNF, 'root ::= "forced words" [0-9]', "for"),
        (GrammarKind.JSON_SCHEMA, '{"properties": {"name": {"type": "string"}}, "required": ["name"]}', '{"name": "a'),
        (GrammarKind.LARK, 'start: "a" <[1]> "b"', "a"),
    ],
)
def test_the_mask_holds_exactly_the_tokens_that_fit(vocabulary, kind, text, said):
    matcher = compile_matcher(Constraint(kind, text), vocabulary)
    for token in vocabulary.encode(said, add_special=False, parse_special=False):
        matcher.consume(token)
    mask = np.zeros(matcher.index.mask_bytes, np.uint8)
    matcher.write_mask(mask.ctypes.data)
    masked = set(np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist())
    assert masked
    assert masked == set(filter(matcher.allows, range(vocabulary.size)))
