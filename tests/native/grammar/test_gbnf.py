"""A GBNF grammar allows the tokens that llama.cpp's own grammar sampler allows."""

import ctypes

import llama_cpp as llama
import numpy as np
import pytest

from manyslot.native.grammar.gbnf import lark_from_gbnf
from manyslot.native.grammar.parser import Parser
from manyslot.slots.request import Constraint, GrammarKind

CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


def their_masks(text, tokens, vocabulary):
    words = ctypes.cast(vocabulary.address, llama.llama_vocab_p_ctypes)
    grammar = llama.llama_sampler_init_grammar(words, text.encode(), b"root")
    assert grammar
    for token in (*tokens, None):
        candidates = np.zeros(vocabulary.size, CANDIDATE)
        candidates["id"] = np.arange(vocabulary.size)
        data = candidates.ctypes.data_as(llama.llama_token_data_p)
        llama.llama_sampler_apply(grammar, ctypes.byref(llama.llama_token_data_array(data, vocabulary.size, -1, False)))
        yield candidates["logit"] == 0
        if token is not None:
            assert candidates["logit"][token] == 0
            llama.llama_sampler_accept(grammar, token)
    llama.llama_sampler_free(grammar)


def our_masks(text, tokens, vocabulary):
    parser = Parser(Constraint(GrammarKind.LARK, lark_from_gbnf(text, vocabulary)), vocabulary)
    for token in (*tokens, None):
        asked = [*range(20), *range(895, 910), 2382, *tokens]
        answers = [parser.allows(one) for one in asked]
        mask = np.unpackbits(parser.mask(), bitorder="little")[: vocabulary.size].astype(bool)
        assert answers == mask[asked].tolist()
        yield mask
        if token is not None:
            parser.accept(token)


@pytest.fixture(scope="module")
def differences(vocabulary):
    # llama.cpp refuses a token that begins with a NUL or in the middle of a character, whatever the grammar says.
    pieces = (vocabulary.piece(token, special=True) for token in range(vocabulary.size))
    compared = np.array([piece.isascii() and piece >= b"\1" for piece in pieces])

    def find(text, said):
        tokens = vocabulary.encode(said, add_special=False, parse_special=True)
        pairs = zip(our_masks(text, tokens, vocabulary), their_masks(text, tokens, vocabulary), strict=True)
        return [token for ours, theirs in pairs for token in np.flatnonzero((ours != theirs) & compared).tolist()]

    return find


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('root ::= | "a" | ( | "b" ) "c" |', "bc"),
        ('root ::=\n  "a" |\n  # why\n  "b" ( "c"\n  | "d"\n  )\n', "bd"),
        ('root ::= "a"{ 1 , 2 } "b" {2} "c"{1,} "d"{0} "e"{0,0}', "abbcc"),
        ('root ::= "ab"+? "c"+* "d"{2}{2} ()', "ababdddd"),
        ('root ::= 1st -x\n1st ::= "a"\n-x ::= "b"', "ab"),
        ('root ::= "a"\nroot ::= "b"', "b"),
        ('root ::= "a" # one\rb ::= "b"\r', "a"),
        ('root ::= "#" [#|] "@0" # "c"', "#|@0"),
        (r"root ::= [a-] [-b] [] [z-ac] [\x41-\x43\-] [a-c-e]", "-bcBe"),
        (r'root ::= "a" | [\ud800-\udfff] "b" | "\U00110000"', "a"),
        ('root ::= "a\nb\t" [\r\n]', "a\nb\t\n"),
    ],
)
def test_syntax_is_read_alike(differences, text, said):
    assert differences(text, said) == []


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('root ::= <|im_start|> "a" <[3]>', "<|im_start|>a<repo_name>"),
        ("root ::= <[2382,900-905,49000-99999]>{0,2}", ""),
        ("root ::= !<[2382]> !<[5-700,9]>", "hello world"),
        ('root ::= !<repo_name>* <repo_name> "ok"', "well then<repo_name>ok"),
        ('root ::= <[3]> "a" | !<[4]> "b"', "<repo_name>b"),
        ('root ::= <[1-3]> "a" | <[3-5]> "b"', "<repo_name>b"),
    ],
)
def test_tokens_are_named_alike(differences, text, said):
    assert differences(text, said) == []


@pytest.mark.parametrize("clean", ['# a\nroot ::= "a" |\n  b # c\n\nb ::= (\n"b"\n)\n', '%llguidance {}\nstart: "a"'])
def test_a_byte_order_mark_changes_nothing(clean):
    assert lark_from_gbnf("\ufeff" + clean) == lark_from_gbnf(clean)


def test_windows_line_ends_change_nothing():
    clean = '# a\nroot ::=\n "a" |\n  b # c\n\nb ::= (\n"b"\n)\n'
    assert lark_from_gbnf(clean.replace("\n", "\r\n")) == lark_from_gbnf(clean)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("root ::= <not one token>", "not one token"),
        ("root ::= <[9-3]>", "run upwards"),
        ("root ::= <[49152]>", "between 0 and 49151"),
        ("root ::= <[a]>", "Expected a token"),
        ("root ::= " + "".join(f"<[{token}]>" for token in range(2000)), "the most is 1,024"),
        ('root ::= "a"{3,2}', "from 3 down to 2"),
        ('root ::= "a"\nb = "c"', "Expected '::=', in line 2"),
        ('root ::= "a" )', "end of the rule"),
        ("root ::= *", "end of the rule"),
        (r'root ::= "\q"', "known escapes"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named(vocabulary, text, reason):
    with pytest.raises(ValueError, match=reason):
        lark_from_gbnf(text, vocabulary)
