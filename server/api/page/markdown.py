"""Renders a model's Markdown as HTML that runs nothing and loads nothing."""

import re
import time
from collections.abc import Sequence
from html import escape
from itertools import groupby, pairwise, zip_longest
from typing import Final, NamedTuple

import nh3
from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.rules_block import StateBlock
from markdown_it.rules_block.table import escapedSplit, getLine, table
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from markdown_it.utils import EnvType, OptionsDict

from manyslot.server.errors import ApiError

MAX_CHARACTERS: Final = 1 << 17
MAX_TOKENS: Final = 1 << 16  # a table's missing cells are filled in, so a short text can make millions
MAX_CPU_S: Final = 2.0
# More text can change the last block and join it to the one before, as when "2" becomes "2." after a list.
_OPEN_BLOCKS: Final = 2
_LINK: Final = re.compile(r"https?://|mailto:", re.IGNORECASE)
_FORMULA: Final = re.compile(
    r"\\\(.{1,2000}?\\\)|\\\[.{1,2000}?\\\]|\$\$.{1,2000}?\$\$"
    r"|\$(?![\s*])[^$`\n]{1,2000}(?<![\s*])\$(?!\d)",  # what borders the signs tells it from two prices
    re.DOTALL,
)
_PIPE_OR_QUOTED: Final = re.compile(r"\||\\.|`[^`]*`|" + _FORMULA.pattern)


class Rendered(NamedTuple):
    """A text that grows needs rendering again only after its first `settled_lines`."""

    settled_html: str
    settled_lines: int
    open_html: str


def _too_much() -> ApiError:
    return ApiError(413, "This text is too long or too intricate to format. Show it as it is.")


def _check_bounds(state: StateBlock | StateInline, *_: object) -> bool:
    """A rule that matches nothing: the parser tries it first at every step."""
    if len(state.tokens) > MAX_TOKENS or time.thread_time() > state.env["deadline"]:
        raise _too_much()
    return False


def _formula(state: StateInline, silent: bool) -> bool:
    """Keeps LaTeX as it was written. Markdown would take its backslashes and asterisks."""
    if not (found := _FORMULA.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.pending += found[0]
    state.pos = found.end()
    return True


def _whole_table(state: StateBlock, first_line: int, end_line: int, silent: bool) -> bool:
    """A table drops the cells beyond its header's, and models seldom escape a pipe, as in `int | None`."""
    first_token = len(state.tokens)
    if not table(state, first_line, end_line, silent):
        return False
    cells = [(token.map[0], token) for token in state.tokens[first_token:] if token.type == "inline" and token.map]
    for line, group in groupby(cells, key=lambda cell: cell[0]):
        row = [token for _, token in group]
        text = re.sub(r"^\||(?<!\\)\|$", "", getLine(state, line).strip())
        if len(escapedSplit(text)) > len(row):
            _check_bounds(state)
            pipes = [found.start() for found in _PIPE_OR_QUOTED.finditer(text) if found[0] == "|"]
            parts = [text[start + 1 : end] for start, end in pairwise([-1, *pipes[: len(row) - 1], len(text)])]
            for token, part in zip_longest(row, parts):
                token.content = (part or "").replace("\\|", "|").strip()
    return True


def _image_as_link(_: RendererHTML, tokens: Sequence[Token], index: int, options: OptionsDict, env: EnvType) -> str:
    """Loading an image would tell its host whatever the model put in its address."""
    address = str(tokens[index].attrs["src"])
    return f'<a href="{escape(address)}">Image: {escape(tokens[index].content or address)}</a>'


class _Parser(MarkdownIt):
    def __init__(self) -> None:
        # The parser drops what nests deeper than its limit, so the limit on time has to come first.
        super().__init__("commonmark", {"html": False, "breaks": True, "maxNesting": MAX_CHARACTERS})
        # A link's definition would vanish from the answer, and reach into blocks that are settled.
        self.enable(["table", "strikethrough"]).disable("reference")
        self.block.ruler.at("table", _whole_table, {"alt": ["paragraph"]})
        self.block.ruler.before("table", "bounds", _check_bounds)
        self.inline.ruler.before("text", "bounds", _check_bounds)
        self.inline.ruler.before("escape", "formula", _formula)
        self.add_render_rule("image", _image_as_link)

    def validateLink(self, url: str) -> bool:
        return _LINK.match(url) is not None


_PARSER: Final = _Parser()
_SANITISER: Final = nh3.Cleaner(
    tags={
        *("p", "br", "hr", "h1", "h2", "h3", "h4", "h5", "h6", "blockquote", "ul", "ol", "li", "pre", "code"),
        *("em", "strong", "s", "a", "table", "thead", "tbody", "tr", "th", "td"),
    },
    attributes={
        "*": set(),
        "a": {"href", "title"},
        "ol": {"start"},
        "code": {"class"},
        "th": {"align"},
        "td": {"align"},
    },
    url_schemes={"http", "https", "mailto"},
    set_tag_attribute_values={"a": {"target": "_blank"}},
)


def _html(tokens: Sequence[Token]) -> str:
    for token in tokens:
        if style := token.attrs.pop("style", None):  # a column's alignment; the page allows no inline style
            token.attrs["align"] = str(style).removeprefix("text-align:")
    return _SANITISER.clean(_PARSER.renderer.render(tokens, _PARSER.options, {}))


def render(text: str) -> Rendered:
    if len(text) > MAX_CHARACTERS:
        raise _too_much()
    try:
        tokens = _PARSER.parse(text, {"deadline": time.thread_time() + MAX_CPU_S})
    except RecursionError:
        raise _too_much() from None
    starts = [(index, token.map[0]) for index, token in enumerate(tokens) if token.level == 0 and token.map]
    first_open, line = starts[-_OPEN_BLOCKS] if len(starts) > _OPEN_BLOCKS else (0, 0)
    return Rendered(_html(tokens[:first_open]), line, _html(tokens[first_open:]))
