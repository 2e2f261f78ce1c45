"""gpt-oss writes a series of messages. Each one's header names a channel, and that of a call its function too."""

import re
from collections.abc import Callable
from typing import Any, Final

from manyslot.native.grammar.schema.characters import verbatim
from manyslot.server.chat.formats.base import ChatFormat, ReplySyntax, ThinkingTags
from manyslot.server.chat.grammar import ReplyGrammar, literal
from manyslot.server.chat.parser import ReplyParser
from manyslot.server.chat.scanner import Reading, Sink

START: Final = "<|start|>"
CHANNEL: Final = "<|channel|>"
CONSTRAIN: Final = "<|constrain|>"
MESSAGE: Final = "<|message|>"
END: Final = "<|end|>"
_RECIPIENT: Final = re.compile(r"to=functions\.(.*)", re.DOTALL)


class Harmony(ChatFormat):
    name = "harmony"
    pattern = r"to=functions\.probe_called1.{0,64}<\|message\|>\s*\{"
    markers = (START, CHANNEL, CONSTRAIN, MESSAGE, END)
    own_thinking = ThinkingTags(f"{CHANNEL}analysis{MESSAGE}", END, "")
    heading = f"{CHANNEL}final{MESSAGE}"
    after_thoughts = f"{START}assistant"

    def without_tools(self) -> ChatFormat:
        return self

    def adapt_message(self, message: dict[str, Any]) -> None:
        """Its templates take either text or thoughts beside a call, and write both as thoughts."""
        if message.get("tool_calls") and message.get("thinking") and message["content"]:
            message["thinking"] += "\n\n" + message["content"]
            message["content"] = ""

    def parse_reply(self, parser: ReplyParser, syntax: ReplySyntax) -> Reading[None]:
        thoughts, content = _Paragraphs(parser.add_reasoning), _Paragraphs(parser.add_content)
        header = self.heading if syntax.text_open else f"{CHANNEL}analysis" if syntax.thinking_open else None
        while header is not None or (yield from parser.peek()):
            header = (yield from _parse_header(parser)) if header is None else header
            if (name := _called(header, parser)) is not None:
                yield from parser.skip_blank()
                if (yield from parser.ahead("{")):
                    parser.open_call(name)
                    yield from parser.json_value(parser.add_arguments)
            is_thought = header.rpartition(CHANNEL)[2].lstrip().startswith("analysis")
            if is_thought and syntax.thoughts_in_content and name is None:
                parser.add_content(self.own_thinking.opening)
                if (yield from parser.until((END,), parser.add_content, trim=False)):
                    parser.add_content(END)
            else:
                if is_thought or name is not None:
                    yield from parser.skip_blank()
                yield from parser.until((END,), (thoughts if is_thought else content).new())
            yield from parser.accept(END)
            header = None

    def reply_rule(self, grammar: ReplyGrammar, syntax: ReplySyntax) -> str:
        """LLM-jp's models put a space after each tag. gpt-oss may name a channel twice."""
        start, channel, constrain, message, end = (f"BLANK? {literal(marker)} BLANK?" for marker in self.markers)
        start, message = f'{start} "assistant"', message.removesuffix(" BLANK?")
        stray = f'({channel} "commentary" (BLANK "to=assistant")?)?'
        kind = grammar.define("kind", f"(({constrain} | BLANK) /[a-z]{{1,16}}/)?")
        body = grammar.up_to("body", "ANY", END)
        aside = f'{stray} {channel} "analysis" {message} {body}'
        ways = []
        if grammar.tools:
            aside += f' | {channel} "commentary" {message} {body}'
            either = f'{channel} ("commentary" | "analysis")'

            def call(label: str, names: list[str], arguments: str) -> str:
                name = grammar.define(label, f"/{'|'.join(map(verbatim, names))}/")
                recipient = f'BLANK? "to=functions." {name}'
                return f"({recipient} {either} | {either} {recipient}) {kind} {message} BLANK? {arguments}"

            ways.append(grammar.one_or_more(grammar.any_call(call), f"{end} {start}") + " BLANK?")
        text = grammar.text_without("TEXT", [END]) + "?" if grammar.allows_text else ""
        if answer := f"BLANK? {grammar.answer}" if grammar.answer else text:
            ways.append(f'{stray} {channel} "final" {kind} {message} {answer}')
        messages = grammar.define("messages", f"(({aside}) {start})* ({' | '.join(ways)})")
        if syntax.text_open:
            return answer or f"{body} {start} {messages}"
        return f"{body} {start} {messages}" if syntax.thinking_open else messages


class _Paragraphs:
    """Puts an empty line between the messages of one kind."""

    def __init__(self, sink: Sink) -> None:
        self._sink, self._has_text, self._gap = sink, False, ""

    def new(self) -> Callable[[str], None]:
        self._gap = "\n\n" * self._has_text
        return self._add

    def _add(self, text: str) -> None:
        if text:
            self._sink(self._gap + text)
            self._has_text, self._gap = True, ""


def _parse_header(parser: ReplyParser) -> Reading[str]:
    """A reply that a client's own grammar shapes has none."""
    if not (first := (yield from parser.accept(START, CHANNEL, "to="))):
        return ""
    pieces = [first]
    parser.take(len((yield from parser.until((MESSAGE,), pieces.append, trim=False))))
    return "".join(pieces)


def _called(header: str, parser: ReplyParser) -> str | None:
    found = _RECIPIENT.search(header)
    rest = found[1] if found else ""
    names = (name for name in parser.tools if rest.startswith(name) and re.match(r"\s|<|$", rest[len(name) :]))
    return max(names, key=len, default=None)
