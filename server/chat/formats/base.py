"""What a chat format supplies, with defaults for the usual reply: thoughts in tags, text, then calls after a marker."""

import re
from collections.abc import Callable, Mapping
from typing import Any, Final, NamedTuple

from manyslot.native.grammar.schema.characters import verbatim
from manyslot.native.grammar.schema.notation import JSON, Notation
from manyslot.server.chat.conversation import Conversation, Tool, ToolCall
from manyslot.server.chat.grammar import ReplyGrammar, literal, reply_constraint, schema_constraint
from manyslot.server.chat.parser import ReplyParser
from manyslot.server.chat.scanner import Reading
from manyslot.slots.request import Constraint

PROBE_CALLS: Final = tuple(ToolCall(f"probe000{n}", f"probe_called{n}", '{"key": "probe-value"}') for n in (1, 2))


class ThinkingTags(NamedTuple):
    opening: str
    closing: str
    padding: str  # between a tag and the thoughts; twice before the answer

    @property
    def ending(self) -> str:
        return self.padding + self.closing + 2 * self.padding


class ChatFormat:
    """A format sets `name`, `pattern` and `markers`, and writes `parse_calls` and `calls_rule`.

    One whose replies are laid out in another way overrides `parse_reply` and `reply_rule` instead.
    """

    name = "Content-only"  # clients see it as `chat_format`
    pattern = "(?!)"  # matches the first of PROBE_CALLS, as the format's templates write it
    markers: tuple[str, ...] = ()  # the one that opens a call comes first
    thinking: ThinkingTags | None = None  # looked for in every model, since families borrow one another's tags
    own_thinking: ThinkingTags | None = None  # tags that no other format has
    call_id_length = 32
    notation: Notation = JSON  # of the arguments
    heading = ""  # opens the text of a reply
    after_thoughts = ""  # stands between the thoughts' closing tag and the heading
    call_in_thoughts = ""  # an opening that ends the thoughts without their closing tag

    def detect(self, render: Callable[[tuple[ToolCall, ...]], str]) -> "ChatFormat | None":
        """Returns the template's format, if it is this one. `render` writes a chat that holds the given calls."""
        return self if re.search(self.pattern, render(PROBE_CALLS[:1])) else None

    def without_tools(self) -> "ChatFormat":
        """Returns the format of a reply that may call nothing."""
        return CONTENT_ONLY

    def adapt_message(self, message: dict[str, Any]) -> None:
        """Changes a message, in OpenAI's JSON, to what the format's templates read."""

    def parse_reply(self, parser: ReplyParser, syntax: "ReplySyntax") -> Reading[None]:
        yield from parse_thoughts(parser, syntax)
        if self.markers:
            yield from self.parse_text_and_calls(parser)
        yield from parser.rest(parser.add_content)

    def parse_text_and_calls(self, parser: ReplyParser) -> Reading[None]:
        """What only looks like a call at first, and turns out to be none, comes out as text: nothing is lost."""
        opening = self.markers[0]
        while (yield from parser.until((opening,), parser.add_content)):
            lead: list[str] = []
            yield from parser.skip_blank(lead.append)
            lead.append((yield from parser.accept(opening)))
            if (yield from parser.attempt(self.parse_calls(parser))):
                yield from parser.skip_blank()
            else:
                parser.add_content("".join(lead))

    def parse_calls(self, parser: ReplyParser) -> Reading[bool]:
        """Reads what follows one opening marker, and returns whether it opened a call."""
        raise NotImplementedError

    def reply_rule(self, grammar: ReplyGrammar, syntax: "ReplySyntax") -> str:
        ways = []
        if syntax.tools:
            calls = grammar.define("opened", self.calls_rule(grammar))
            thoughts_start = [verbatim(syntax.thinking.opening)] if syntax.thinking else []
            ways = self.text_and_calls_rules(grammar, calls, thoughts_start)
        if grammar.answer:
            ways.append(f"BLANK? {grammar.answer}")
        thoughts = _thoughts_rule(grammar, syntax.thinking, syntax) if syntax.thinking else ""
        return f"{thoughts} {grammar.define('answer', ' | '.join(ways))}"

    def text_and_calls_rules(self, grammar: ReplyGrammar, calls: str, not_text: list[str]) -> list[str]:
        """Returns the alternatives for what follows the thoughts. Text does not begin with a pattern in `not_text`."""
        if not grammar.allows_text:
            return [f"{grammar.define('LEAD', f'BLANK? {literal(self.markers[0])}')} {calls}"]
        text = grammar.text_not_starting(not_text)
        return [f"{text}?", f"{grammar.up_to('lead', text, self.markers[0])} {calls}"]

    def calls_rule(self, grammar: ReplyGrammar) -> str:
        """Returns the Lark rule for all that follows the first opening marker."""
        raise NotImplementedError


CONTENT_ONLY: Final = ChatFormat()


class ReplySyntax(NamedTuple):
    """Says what one reply may hold. Its grammar and its parser are both made from this."""

    thinking: ThinkingTags | None = None  # None: it cannot think, or the prompt has closed its thoughts
    thinking_open: bool = False  # the prompt ends inside the thoughts
    thoughts_in_content: bool = False
    format: ChatFormat = CONTENT_ONLY
    tools: tuple[Tool, ...] = ()  # those that may be called
    text_open: bool = False  # the prompt holds the heading of the text, or some of the text

    @property
    def markers(self) -> tuple[str, ...]:
        return (*(self.thinking[:2] if self.thinking else ()), *self.format.markers)

    @property
    def call_in_thoughts(self) -> str:
        return self.format.call_in_thoughts if self.tools else ""

    @property
    def is_plain(self) -> bool:
        return self.format is CONTENT_ONLY and self.thinking is None

    def parser(self) -> ReplyParser:
        parse = None if self.is_plain else lambda parser: self.format.parse_reply(parser, self)
        return ReplyParser(parse, self.tools, self.format.call_id_length)

    def constraint(self, chat: Conversation, control_tokens: Mapping[str, int]) -> Constraint | None:
        """The grammar takes `control_tokens` as their text, as the parser does."""
        if self.is_plain or not (self.tools or chat.answer_schema is not None):
            return None if chat.answer_schema is None else schema_constraint(chat.answer_schema)
        return reply_constraint(
            chat, self.format.notation, control_tokens, lambda grammar: self.format.reply_rule(grammar, self)
        )


def parse_thoughts(parser: ReplyParser, syntax: ReplySyntax) -> Reading[None]:
    if (tags := syntax.thinking) is None:
        return
    if not ((yield from parser.accept(tags.opening)) or syntax.thinking_open):
        # MiniMax M3 writes the closing tag alone when it does not think.
        if not syntax.thoughts_in_content and (yield from parser.accept(tags.closing)):
            yield from parser.skip_blank()
        return
    endings = tuple(filter(None, (tags.closing, syntax.call_in_thoughts)))
    if syntax.thoughts_in_content:
        parser.add_content(tags.opening)
        yield from parser.until(endings, parser.add_content, trim=False)
        parser.add_content((yield from parser.accept(tags.closing)))
        return
    yield from parser.skip_blank()
    yield from parser.until(endings, parser.add_reasoning)
    yield from parser.accept(tags.closing)
    yield from parser.skip_blank()


def _thoughts_rule(grammar: ReplyGrammar, tags: ThinkingTags, syntax: ReplySyntax) -> str:
    """A control token that opens a call waits for the thoughts' end, since the call would otherwise be lost in them."""
    waiting = [marker for marker in syntax.format.markers[:1] if marker in grammar.control_tokens]
    thoughts = grammar.up_to("thoughts", grammar.text_without("THOUGHTS", waiting), tags.closing)
    if syntax.thinking_open:
        return thoughts
    return f"({grammar.define('THINKING', f'BLANK? {literal(tags.opening)}')} {thoughts})?"
