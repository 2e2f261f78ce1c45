"""The renderer behind the page, and who may call it."""

import re
from html.parser import HTMLParser
from random import Random

import httpx
import pytest

from manyslot.server.api.page.markdown import MAX_CHARACTERS, render
from manyslot.server.errors import ApiError
from tests.server.page.user import KEY, MARKUP
from tests.server.talk import parrot_server

PIECES = (
    *(
        "\n",
        "\n",
        "\n\n",
        "\n\n",
        " ",
        "    ",
        "word",
        "1. ",
        "2",
        ". ",
        "- ",
        "> ",
        "# ",
        "```",
        "---",
        "===",
        "**",
        "`",
    ),
    *(
        "| a | b |\n",
        "|---|:-:|\n",
        "[a]",
        "(https://example.com)",
        "(javascript:x)",
        "(/health)",
        "!",
        ": ",
        '"',
        MARKUP,
    ),
)


def html(text):
    rendered = render(text)
    return rendered.settled_html + rendered.open_html


def random_text(seed):
    return "".join(Random(seed).choices(PIECES, k=60))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Use <div> and List<T>.", "<p>Use &lt;div&gt; and List&lt;T&gt;.</p>"),
        ("<script>\nx\n</script>", "<p>&lt;script&gt;<br>\nx<br>\n&lt;/script&gt;</p>"),
        (r"So \(a*b*c\) and $$\{x\}$$", r"<p>So \(a*b*c\) and $$\{x\}$$</p>"),
        (r"So $a*b*c \, \{x\}$", r"<p>So $a*b*c \, \{x\}$</p>"),
        ("From $5 to **$9**, or `$x`", "<p>From $5 to <strong>$9</strong>, or <code>$x</code></p>"),
        ("[1]: https://example.com", "<p>[1]: https://example.com</p>"),
        ("![a](data:image/png;base64,AA) [b](/slots)", "<p>![a](data:image/png;base64,AA) [b](/slots)</p>"),
    ],
)
def test_what_is_not_formatted_stays_as_it_was_written(text, expected):
    assert html(text).strip() == expected


@pytest.mark.parametrize(
    ("row", "cells"),
    [
        ("| `int | None` | b |", ["<code>int | None</code>", "b"]),
        ("| $|x|$ | b |", ["$|x|$", "b"]),
        (r"| a \| b | c | d |", ["a | b", "c | d"]),
        ("| `a | b | c` |", ["<code>a | b | c</code>", ""]),
    ],
)
def test_a_row_with_too_many_pipes_loses_no_text(row, cells):
    assert re.findall("<td>(.*)</td>", html(f"> Text\n> | A | B |\n> |---|---|\n> {row}")) == cells


def test_nothing_can_run_or_load():
    class Checker(HTMLParser):
        def handle_starttag(self, tag, attributes):
            found.update((tag, name) for name, _ in attributes)
            assert tag not in ("img", "b")
            assert dict(attributes).get("href", "https://").startswith("https://")

    found = set()
    for seed in range(300):
        Checker().feed(html(random_text(seed) + "\n\n![a](https://example.com/a.png)"))
    assert ("a", "href") in found
    assert {name for _, name in found} <= {"href", "target", "rel", "class", "start", "align"}


def test_a_text_that_arrives_in_pieces_looks_the_same_as_the_whole():
    settled_in_all = 0
    for seed in range(40):
        text, settled, lines = random_text(seed), "", 0
        for end in [*range(0, len(text), 3), len(text)]:
            rendered = render("\n".join(text[:end].split("\n")[lines:]))
            settled, lines = settled + rendered.settled_html, lines + rendered.settled_lines
        assert settled + rendered.open_html == html(text), seed
        settled_in_all += lines
    assert settled_in_all > 100


@pytest.mark.parametrize(
    "text",
    ["a" * (MAX_CHARACTERS + 1), ">" * 5000, ("|a" * 250 + "\n" + "|-" * 250 + "\n" + "a\n" * 250 + "\n") * 80],
    ids=["long", "deep", "sparse tables"],
)
def test_what_would_take_too_much_is_refused(text):
    with pytest.raises(ApiError, match="Show it as it is"):
        render(text)


def test_the_files_need_no_key_but_the_renderer_does(root):
    with httpx.Client(base_url=root, trust_env=False) as http:
        assert "unsafe" not in http.get("/").headers["content-security-policy"]
        assert http.get("/page/main.js").headers["content-type"].startswith("text/javascript")
        assert http.get("/page/nothing.js").status_code == 404
        assert http.post("/page/markdown", json={"text": "a"}).status_code == 401
        assert http.post("/page/markdown", json={}, headers={"X-Api-Key": KEY.encode()}).status_code == 400


def test_no_ui_switches_all_of_it_off(tiny_model):
    with parrot_server(tiny_model, "--no-ui") as server:
        replies = [server.http.get("/"), server.http.get("/page/main.js"), server.http.post("/page/markdown", json={})]
    assert [reply.status_code for reply in replies] == [404] * 3
