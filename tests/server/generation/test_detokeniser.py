from itertools import pairwise
from random import Random

import pytest

from manyslot.server.chat.formats import THINKING_TAGS
from manyslot.server.chat.formats.base import ReplySyntax
from manyslot.server.generation.detokeniser import Detokeniser
from manyslot.server.generation.options import Options
from manyslot.slots.request import Sampling


def cut(pieces, **settings):
    detokeniser, sent = Detokeniser(Options(**settings)), []
    for number, piece in enumerate(pieces, 1):
        sent.append(detokeniser.add(piece.encode() if isinstance(piece, str) else piece, number == len(pieces)))
        if detokeniser.stop_string or detokeniser.dedented:
            break
    return sent


@pytest.mark.parametrize("keep", [False, True])
def test_any_split_of_any_bytes_gives_the_text_up_to_the_stop_string(keep):
    alphabet = [b"a", b"b", b" ", "中".encode(), "🙂".encode(), b"\xff", b"\xe4"]
    for seed in range(2000):
        random = Random(seed)
        data = b"".join(random.choices(alphabet, k=random.randint(2, 30)))
        stop = "".join(random.choices("ab中", k=random.randint(1, 3)))
        edges = sorted({0, len(data), *random.choices(range(len(data)), k=len(data) // 2)})
        sent = cut([data[start:end] for start, end in pairwise(edges)], stop=(stop,), keep_stop_string=keep)
        before, found, _ = data.decode(errors="replace").partition(stop)
        assert "".join(filter(None, sent)) == before + found * keep, seed


def test_what_may_begin_a_stop_string_waits_until_it_does_not():
    assert cut(["x<", "en", "ough", "<e"], stop=("<end>",)) == ["", "", "x<enough", "<e"]


def test_the_earliest_stop_string_wins():
    assert cut(["one two three"], stop=("three", "two")) == ["one "]


def test_a_line_indented_too_little_ends_the_text():
    assert cut(["if x:\n ", " a\n  b\n", " c", "d"], least_indent=2) == ["if x:\n ", " a\n  b\n", " "]


def in_chat(pieces, stop, **syntax):
    reply_syntax = ReplySyntax(THINKING_TAGS[0], **syntax)
    return "".join(filter(None, cut(pieces, stop=(stop,), reply_syntax=reply_syntax)))


@pytest.mark.parametrize("stop", ["sea", "\n", "<", "k>"])
@pytest.mark.parametrize("opening", ["", "\n<think>"])
def test_a_stop_string_applies_to_the_answer_and_not_to_the_thoughts(stop, opening):
    kept = f"{opening}\nthe sea <is> blue\n</think>\n\nBlue "
    reply = f"{kept}{stop} water"
    for seed in range(50):
        edges = sorted({0, len(reply), *Random(seed).choices(range(len(reply)), k=seed)})
        assert in_chat([reply[start:end] for start, end in pairwise(edges)], stop, thinking_open=not opening) == kept


def test_a_reply_without_thoughts_is_all_answer():
    assert [in_chat([*reply], "<") for reply in ("a < b", " <thing>", " <thi")] == ["a ", " ", " "]


def test_a_stop_string_reaches_thoughts_that_are_content_or_whose_tag_it_names():
    assert in_chat([*"<think>the sea</think>a"], "sea", thoughts_in_content=True) == "<think>the "
    assert in_chat([*"<think>the sea</think>a"], "</think>") == "<think>the sea"


def test_no_stop_string_ends_an_answer_within_its_min_tokens():
    assert "".join(cut([*"a.b.c.d"], stop=(".",), sampling=Sampling(min_tokens=4))) == "a.b.c"
