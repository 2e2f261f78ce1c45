"""A format that is described by its phrases, which `learning.py` finds in what the template writes."""

from dataclasses import dataclass
from functools import cached_property

from manyslot.native.grammar.schema.characters import verbatim
from manyslot.server.chat.conversation import Tool
from manyslot.server.chat.formats.base import CONTENT_ONLY, ChatFormat, ReplySyntax, ThinkingTags, parse_thoughts
from manyslot.server.chat.formats.elements import Elements
from manyslot.server.chat.formats.parameters import Parameters
from manyslot.server.chat.formats.phrases import (
    NAME,
    Phrase,
    common_start,
    fixed_start,
    is_tag,
    parse_phrase,
    phrase_of,
    phrase_rule,
    skip_start_of,
    solid,
    start_of_rule,
)
from manyslot.server.chat.grammar import ReplyGrammar, literal
from manyslot.server.chat.parser import ReplyParser
from manyslot.server.chat.scanner import Reading


@dataclass(eq=False)
class Layout(ChatFormat):
    """After its thoughts, a reply is `heading TEXT ending`, `heading TEXT opening CALLS` or `first_opening CALLS`.

    CALLS is `NAME after_name ARGUMENTS`, again after each `separator`, and then `trailer`.
    """

    headings: tuple[Phrase, ...]  # most formats have none
    ending: Phrase
    first_opening: Phrase
    openings: tuple[Phrase, ...]  # none if nothing marks a call, so that only a reply's start can be one
    after_name: Phrase
    parameters: Parameters | Elements | None  # None: the arguments are a JSON object
    without_arguments: Phrase | None  # stands for `after_name ARGUMENTS` if they are empty. None: they are written too
    separator: Phrase | None  # None: a reply has one call
    trailer: Phrase
    has_text_after_calls: bool
    stray_thinking: ThinkingTags | None  # are looked for within the text too
    example: str  # of a call, as the template writes it

    name = "learned"

    def __post_init__(self) -> None:
        phrases = (*self.headings, self.ending, self.first_opening, *self.openings, self.after_name, self.trailer)
        self.markers = tuple(map("".join, (*phrases, self.separator or (), self.without_arguments or ())))
        if self.parameters:
            self.markers += self.parameters.markers
            self.notation = self.parameters.notation()
        if self.stray_thinking:
            self.markers += self.stray_thinking[:2]
        if self.headings:
            self.heading = "".join(self.headings[0])
        elif self.openings:
            self.call_in_thoughts = "".join(fixed_start(self.first_opening))

    def without_tools(self) -> ChatFormat:
        return self if self.headings or self.stray_thinking else CONTENT_ONLY

    def parse_reply(self, parser: ReplyParser, syntax: ReplySyntax) -> Reading[None]:
        yield from parse_thoughts(parser, syntax)
        while self.headings and syntax.thinking and (yield from parser.accept(syntax.thinking.opening)):
            parser.add_reasoning("" if syntax.thoughts_in_content else "\n\n")  # a further message of thoughts
            yield from parse_thoughts(parser, syntax._replace(thinking_open=True))
        if not syntax.text_open and not (yield from parser.attempt(self._parse_calls(parser, self.first_opening))):
            # A model may leave out to whom its text is addressed, and write only the tag that ends the heading.
            last_tags = [(tag,) for heading in self.headings for tag in filter(is_tag, solid(heading)[-1:])]
            for heading in (*self.headings, *last_tags):
                if (yield from parse_phrase(parser, heading)):
                    break
        markers = (*map(self._trigger, self.openings if parser.tools else ()), *filter(is_tag, solid(self.ending)[:1]))
        stray_tags = self.stray_thinking[:2] if self.stray_thinking and not syntax.thoughts_in_content else ()
        while marker := (yield from parser.until(markers + stray_tags, parser.add_content)):
            if marker in stray_tags:
                yield from parser.skip_blank(parser.add_content)
                if not (yield from parser.accept(*stray_tags[1:])):
                    yield from parse_thoughts(parser, syntax._replace(thinking=self.stray_thinking))
                continue
            for opening in self.openings:
                if (yield from parser.attempt(self._parse_calls(parser, opening))):
                    break
            else:
                if not (yield from parser.attempt(self._parse_ending(parser))):
                    yield from parser.until((marker,), parser.add_content, trim=False)
                    parser.add_content(parser.take(len(marker)))

    def _trigger(self, opening: Phrase) -> str:
        """Text ends at this start of an opening: up to its first tag or bracket that no answer ends with."""
        parts, shared = fixed_start(opening), len(common_start(opening, self.ending))
        brackets = ("[", "{") if parts[0].isalpha() else ()  # one after a code fence would be too common
        ends = (at + 1 for at, part in enumerate(parts) if at >= shared and (is_tag(part) or part in brackets))
        return "".join(parts[: next(ends, None)])

    def _parse_ending(self, parser: ReplyParser) -> Reading[bool]:
        yield from skip_start_of(parser, self.ending)
        yield from parser.skip_blank()
        return not (yield from parser.peek())

    def _parse_calls(self, parser: ReplyParser, opening: Phrase) -> Reading[bool]:
        if not (yield from self._parse_call(parser, opening)):
            return False
        while self.separator is not None and (yield from parser.attempt(self._parse_call(parser, self.separator))):
            pass
        yield from skip_start_of(parser, self.trailer)
        yield from parser.skip_blank()
        return True

    def _parse_call(self, parser: ReplyParser, before_name: Phrase) -> Reading[bool]:
        if not (yield from parse_phrase(parser, before_name)) or not (
            name := (yield from parser.accept(*parser.tools))
        ):
            return False
        if (yield from parser.attempt(self._parse_no_arguments(parser, parser.tools[name]))):
            parser.open_call(name)
            parser.add_arguments("{}")
            return True
        if not (yield from parse_phrase(parser, self.after_name)):
            return False
        yield from parser.skip_blank()
        if not (yield from parser.ahead(*self._argument_starts)) and self._argument_starts:
            return False
        parser.open_call(name)
        if self.parameters is None:
            yield from parser.json_value(parser.add_arguments)
        elif not (yield from self.parameters.parse(parser, parser.tools[name])) and parser.ended:
            yield from parser.rest(str)  # a tag that was cut short
        return True

    def _parse_no_arguments(self, parser: ReplyParser, tool: Tool) -> Reading[bool]:
        """Only what follows a call, or the reply's end, shows that no arguments do."""
        if self.without_arguments is None or not (yield from parse_phrase(parser, self.without_arguments)):
            return False
        yield from parser.skip_blank()
        if not (yield from parser.peek()):
            return _needs_no_arguments(tool)
        return bool((yield from parser.ahead(*solid(self.separator or ())[:1], *solid(self.trailer)[:1])))

    @cached_property
    def _argument_starts(self) -> tuple[str, ...]:
        """One of these must follow the name, or it may be the start of another. None if a bare key may."""
        if self.parameters is None:
            return ("{",)
        first = solid(self.parameters.before_key)[:1]
        return first and (*first, self.parameters.closing)

    def reply_rule(self, grammar: ReplyGrammar, syntax: ReplySyntax) -> str:
        """The lexer never goes back, so whatever may begin like free text is a single lexeme with that text."""
        tags, names = syntax.thinking, [tool.name for tool in grammar.tools]
        calls = self._calls_rule(grammar, names) if names else ""
        headings = "(" + " | ".join(f"BLANK? {phrase_rule(heading)}" for heading in self.headings) + ")"
        heading = headings if self.headings and not syntax.text_open else ""
        ways = []
        if grammar.answer:
            ending = start_of_rule(self.ending if self.headings else (), names)
            ways.append(f"{heading and heading + '?'} BLANK? {grammar.answer} {ending}")
        not_text = [verbatim(tags.opening)] if tags and not self.headings else []
        if calls and not self.openings:
            ways.append(self._unmarked_calls_rule(grammar, names))
            not_text.append(self._unmarked_start(names))
        if calls and grammar.allows_text:
            text = grammar.text_not_starting(not_text)
            ways.append(f"{heading} {text}?")
            for index, opening in enumerate(self.openings):
                lead = grammar.up_to(f"lead{index}", text, trigger := self._trigger(opening))
                ways.append(f"{heading} {lead} {self._after(trigger, opening)} {calls}")
        if calls and self.openings and heading:
            ways.append(f"BLANK? {phrase_rule(self.first_opening)} {calls}")
        elif calls and not grammar.allows_text:
            for index, opening in enumerate(self.openings):
                lead = grammar.define(f"LEAD{index}", f"BLANK? {literal(trigger := self._trigger(opening))}")
                ways.append(f"{lead} {self._after(trigger, opening)} {calls}")
        answer = grammar.define("answer", " | ".join(ways))
        if tags is None:
            return answer
        rest = f"{grammar.up_to('thoughts', 'ANY', tags.closing)} {answer}"
        if calls and (cut := self.call_in_thoughts):
            rest += f" | {grammar.up_to('cut_thoughts', 'ANY', cut)} {self._after(cut, self.first_opening)} {calls}"
        if syntax.thinking_open:
            return rest
        if self.headings:
            return f"{answer} | BLANK? {phrase_rule(phrase_of(tags.opening))} ({rest})"
        return f"{answer} | {grammar.define('THINKING', f'BLANK? {literal(tags.opening)}')} ({rest})"

    @staticmethod
    def _after(trigger: str, opening: Phrase) -> str:
        count = next(count for count in range(len(opening) + 1) if "".join(opening[:count]) == trigger)
        return ("BLANK? " if is_tag(opening[count - 1]) else "") + phrase_rule(opening[count:])

    def _calls_rule(self, grammar: ReplyGrammar, names: list[str]) -> str:
        def call(label: str, alike: list[str], arguments: str) -> str:
            heads = " | ".join(phrase_rule((NAME, *self.after_name), [name]) for name in alike)
            rule = f"({heads}) BLANK? {arguments}"
            if self.without_arguments is not None and (bare := [name for name in alike if name in undemanding]):
                rule += " | " + phrase_rule((NAME, *self.without_arguments), bare)
            return rule

        undemanding = {tool.name for tool in grammar.tools if _needs_no_arguments(tool)}
        more = ""
        if self.separator is not None and grammar.allows_parallel_calls:
            more = f"(BLANK? {phrase_rule(self.separator, names)} call)*"
        text = "BLANK?"
        if self.has_text_after_calls and grammar.allows_text:
            text = grammar.text_without("LATER_TEXT", map(self._trigger, self.openings)) + "?"
        grammar.define("later_calls", f"{more} BLANK? {start_of_rule(self.trailer, names, text)}")
        return f"{grammar.any_call(call)} later_calls"

    def _unmarked_calls_rule(self, grammar: ReplyGrammar, names: list[str]) -> str:
        def call(label: str, alike: list[str], arguments: str) -> str:
            start = grammar.define(label, f"BLANK? {phrase_rule((*self.first_opening, NAME, *self.after_name), alike)}")
            return f"{start} BLANK? {arguments}"

        return f"{grammar.any_call(call, 'first_call')} later_calls"

    def _unmarked_start(self, names: list[str]) -> str:
        parts = solid((*self.first_opening, NAME, *self.after_name))
        return r"\s*".join(f"({'|'.join(map(verbatim, names))})" if part == NAME else verbatim(part) for part in parts)


def _needs_no_arguments(tool: Tool) -> bool:
    return not any(map(tool.parameters.get, ("required", "minProperties", "$ref", "allOf", "anyOf", "oneOf", "if")))
