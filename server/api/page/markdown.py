"""Renders a model's Markdown as HTML that runs nothing and loads nothing."""

import re
import time
from collections.abc import Sequence
from html import escape
from typing import Final, NamedTuple

import nh3
from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.rules_block import StateBlock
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
_FORMULA: Final = re.compile(r"\\\(.{1,2000}?\\\)|\\\[.{1,2000}?\\\]|\$\$.{1,2000}?\$\$", re.DOTALL)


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
