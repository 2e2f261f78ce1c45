"""Finds a template's format by having it write replies whose parts are labels, and looking at what surrounds those."""

import json
import re
from dataclasses import replace
from typing import Any, Final, Protocol

from manyslot.native.grammar.schema.document import type_of
from manyslot.server.chat.conversation import Message, Tool
from manyslot.server.chat.formats.base import PROBE_CALLS, ChatFormat, ReplySyntax, ThinkingTags
from manyslot.server.chat.formats.elements import Elements
from manyslot.server.chat.formats.layout import Layout
from manyslot.server.chat.formats.literals import PYTHON_QUOTES, Literals
from manyslot.server.chat.formats.parameters import CDATA, Parameters, RawStrings
from manyslot.server.chat.formats.phrases import (
    ID,
    NAME,
    Phrase,
    common_end,
    common_start,
    fixed_start,
    is_tag,
    left_stripped,
    phrase_of,
    right_stripped,
    solid,
    stripped,
    without_end,
)
from manyslot.server.chat.parser import Part, whole_message

ANSWER: Final = "probe-answer"
THOUGHT: Final = "probe-thought"
_FIRST, _SECOND = (call.name for call in PROBE_CALLS)
_NUMBERS: Final = {"probe_key1": 4711, "probe_key2": 4712}
_NUMBERS_AS_JSON: Final = re.compile(r'\{\s*"probe_key1"\s*:\s*4711\s*,\s*"probe_key2"\s*:\s*4712\s*\}')
_NUMBERS_AS_ELEMENTS: Final = re.compile(
    r"<probe_key1>4711(?P<mark>\S+?)</probe_key1>(?P=mark)<probe_key2>4712(?P=mark)</probe_key2>(?P=mark)(</[^<>]+>)"
)
_SAMPLES: Final[dict[str, Any]] = {
    "string": "probe-value",
    "number": 4711,
    "boolean": True,
    "null": None,
    "array": ["probe-value", 1],
    "object": {"probe_inner": "probe-value"},
}
_TRIAL: Final[dict[str, Any]] = {  # no quotes or backslashes: some templates escape none, though their models do
    **{f"probe_{kind}": value for kind, value in _SAMPLES.items() if value is not None},
    "probe_text": "a < b && c > d,\n  é 雨: [e] (f) {g}",
    "probe_digits": "12",
    "probe_fraction": -0.5,
    "probe_false": False,
    "probe_nested": [{"probe_inner": [1, "two"]}, {"probe_inner": []}],
}
_MAX_TRAILER_PARTS: Final = 24  # some templates go on with instructions


class Render(Protocol):
    def __call__(self, reply: Message | None, *, thinking: bool = False) -> str:
        """Returns what follows a question: a reply, or without one the generation prompt. Nothing if it fails."""


class _Unreadable(Exception):
    pass


class Learner:
    """`tags` are those of the thoughts, if they are known. Otherwise they are learned too."""

    def __init__(self, render: Render, tags: ThinkingTags | None) -> None:
        self._render, self.tags = render, tags
        answer = Message("assistant", ANSWER)
        prompts = [phrase_of(render(None, thinking=thinking)) for thinking in (True, False)]
        thoughtful = render(replace(answer, reasoning=THOUGHT), thinking=True)
        replies = [render(answer), thoughtful, render(_calling(_NUMBERS))]
        self._header = common_start(*filter(None, [*prompts, *map(phrase_of, replies)]))
        if (unwritten := _overlap(prompts, phrase_of(self._written(answer)))) and not tags:
            self._header += unwritten  # Command R+ puts instructions between the question and the reply's header
        heading, _, ending = self._written(answer).partition(ANSWER)
        self._heading, self._ending = phrase_of(heading), self._last_words(ending)
        if tags is None and THOUGHT in thoughtful.partition(ANSWER)[0]:
            opening, _, closing = thoughtful.partition(ANSWER)[0].partition(THOUGHT)
            opening = "".join(stripped(phrase_of(opening)[len(self._header) :] or prompts[0][len(self._header) :]))
            closing = "".join(stripped(without_end(phrase_of(closing), self._heading)))
            self.tags = ThinkingTags(opening, closing, "") if opening and closing else None

    def layout(self) -> Layout | None:
        try:
            layout = self._layout()
        except _Unreadable:
            return None
        trials: list[list[dict[str, Any]]] = [[_TRIAL], [{}]]
        trials += [[_TRIAL, {}], [{}, _TRIAL]] if layout.separator is not None else []
        return layout if all(self.reads_back(layout, *arguments) for arguments in trials) else None

    def reads_back(self, chat_format: ChatFormat, *arguments: dict[str, Any]) -> bool:
        """Says whether the template's calls with these arguments are read as they were, with no text before them."""
        reply = _calling(*arguments or [_TRIAL])
        schema = _schema_of(_TRIAL)
        parser = ReplySyntax(format=chat_format, tools=(Tool(_FIRST, "", schema), Tool(_SECOND, "", schema))).parser()
        deltas = parser.read(self._written(reply), last=True)
        found, given = (
            [(call.name, call.parsed_arguments()) for call in message.tool_calls]
            for message in (whole_message(deltas), reply)
        )
        return found == given and deltas[0].part is Part.CALL

    def _written(self, reply: Message) -> str:
        """Returns what the model would write of a reply, after any thoughts."""
        text, header = self._render(reply), "".join(self._header)
        text = text.removeprefix(header)
        start = min((text.find(label) for label in (ANSWER, _FIRST) if label in text), default=0)
        if self.tags and (at := text.rfind(self.tags.closing, 0, start)) >= 0:
            return text[at + len(self.tags.closing) :]
        return text.removeprefix(self.tags.opening) if self.tags else text

    def _last_words(self, text: str) -> Phrase:
        """Leaves out the next turn's header, which some templates write unasked."""
        if len(header := stripped(self._header)) > 1 and "".join(header) in text:
            text = text.partition("".join(header))[0] + header[0]
        return stripped(phrase_of(text)[:_MAX_TRAILER_PARTS])

    def _layout(self) -> Layout:
        opening, rest = _cut(self._written(_calling(_NUMBERS)), _FIRST)
        first_opening = left_stripped(phrase_of(opening))
        parameters: Parameters | Elements | None
        if found := _NUMBERS_AS_JSON.search(rest):
            parameters, after_name, tail = None, phrase_of(rest[: found.start()]), rest[found.end() :]
        elif found := _NUMBERS_AS_ELEMENTS.search(rest):
            item = _cut(self._after_key(_SAMPLES["array"]), ">probe-value")[0].rpartition("<")[2]
            parameters = Elements(found["mark"], item, closing=found[2])
            after_name, tail = phrase_of(rest[: found.start()]), rest[found.end() :]
        else:
            parameters, after_name, tail = self._parameters(rest)
        without_arguments = self._without_arguments(after_name, parameters, tail)
        arguments_end = rest[rest.rindex("4712") : len(rest) - len(tail)]
        between, has_second, _ = (two := self._written(_calling(_NUMBERS, _NUMBERS))).partition(_SECOND)
        separator = phrase_of(between.partition(arguments_end)[2]) if has_second else None
        with_text = self._written(replace(_calling(_NUMBERS), content=ANSWER))
        before_text, has_text, _ = with_text.partition(ANSWER)
        _, has_call, last_words = before_text.partition(arguments_end)
        has_text_after_calls = bool(has_text and has_call) and solid(phrase_of(tail)) == solid(
            phrase_of(last_words) + self._ending
        )
        tail = last_words if has_text_after_calls else two.rpartition(arguments_end)[2] if has_second else tail
        headings, openings = self._around_text(phrase_of(opening), with_text.partition(_FIRST)[0])
        tags, trailer = self.tags, self._last_words(tail)
        if ID in first_opening and not openings:
            raise _Unreadable
        example = self._written(_calling({"PARAMETER": "VALUE"})).replace(_FIRST, "NAME").strip()
        # Gemma 4 does. Unlike `<think>`, such tags are not what an answer may quote.
        thinks_anywhere = tags and tags.opening.startswith("<|") and is_tag(tags.closing) and not headings
        return Layout(
            headings=headings,
            ending=self._ending,
            first_opening=first_opening,
            openings=openings,
            after_name=after_name,
            parameters=parameters,
            without_arguments=without_arguments,
            separator=separator,
            trailer=trailer,
            has_text_after_calls=has_text_after_calls,
            stray_thinking=tags if thinks_anywhere else None,
            example=example.partition("".join(self._ending[:1]) or "\0")[0],
        )

    def _without_arguments(
        self, after_name: Phrase, parameters: Parameters | Elements | None, tail: str
    ) -> Phrase | None:
        """Returns what follows the name, if the template leaves out the whole section of empty arguments."""
        written = phrase_of(_cut(self._written(_calling({})), _FIRST)[1])
        usual = (*solid(after_name), parameters.closing if parameters else "{")
        if solid(written)[: len(usual)] == usual:
            return None
        return stripped(without_end(written, phrase_of(tail)))

    def _around_text(self, without_text: Phrase, before_name: str) -> tuple[tuple[Phrase, ...], tuple[Phrase, ...]]:
        """Returns the headings of text, and the openings of calls that follow it."""
        first_opening = left_stripped(without_text)
        if solid(self._heading):
            heading, has_text, between = before_name.partition(ANSWER)
            headings = (self._heading, *([phrase_of(heading)] if has_text and solid(phrase_of(heading)) else []))
            opening = left_stripped(phrase_of(between) if has_text else (*self._end_of_text(), *without_text))
            return tuple(dict.fromkeys(headings)), (opening,) if fixed_start(opening) else ()
        if not any(map(str.isalpha, "".join(fixed_start(first_opening)))) or "".join(solid(first_opening)).startswith(
            ("{", "[{")
        ):
            return (), ()
        if first_opening[-1] == "<function=" != first_opening[0]:  # Qwen3-Coder may leave `<tool_call>` out
            return (), (first_opening, first_opening[-1:])
        return (), (first_opening,)

    def _end_of_text(self) -> Phrase:
        """Guesses what precedes calls, for a template that drops the text beside them."""
        if self.tags and len(closing := phrase_of(self.tags.closing)) > 1:
            return closing  # it ends any message, and begins the next
        return self._ending[:1] if len(solid(self._ending)) > 1 else ()

    def _parameters(self, after_name: str) -> tuple[Parameters, Phrase, str]:
        """`after_name` holds _NUMBERS. Also returns what precedes the parameters, and what follows them."""
        head, lead, between, _, tail = _cut(after_name, "probe_key1", "4711", "probe_key2", "4712")
        after_value = common_start(phrase_of(between), phrase_of(tail))
        to_next_key, ending = phrase_of(between)[len(after_value) :], stripped(phrase_of(tail)[len(after_value) :])
        before_key = common_end(phrase_of(head), to_next_key)
        number_lead = right_stripped(phrase_of(lead))
        if not (ending and number_lead) or {NAME, ID} & {*to_next_key, *after_value, *number_lead, ending[0]}:
            raise _Unreadable
        written = {kind: self._after_key(value) for kind, value in _SAMPLES.items()}
        before_string, after_string = _cut(written["string"], "probe-value")
        quote = before_string.removeprefix(lead)
        is_quoted = bool(quote.strip()) and after_string.startswith(quote)
        leads = dict.fromkeys(_SAMPLES, number_lead)
        raw = None
        quotes: tuple[str, ...]
        if is_quoted:
            quotes = PYTHON_QUOTES if quote in PYTHON_QUOTES else (quote,)
        else:
            quotes = PYTHON_QUOTES if "'probe-value'" in written["object"] + written["array"] else ()
            leads |= {kind: phrase_of(text)[: len(number_lead)] for kind, text in written.items() if text}
            if not (closing := "".join(stripped(after_value))):
                raise _Unreadable
            blank_before = before_string[len(before_string.rstrip()) :]
            blank_after = after_string[: len(after_string) - len(after_string.lstrip())]
            raw = RawStrings(closing, blank_before, blank_after, CDATA[0] in self._after_key("<\n&"))
        parameters = Parameters(
            before_key=before_key,
            leads=leads,
            after_value=after_value,
            separator=without_end(to_next_key, before_key),
            closing=ending[0],
            literals=Literals(quotes, has_bare_keys="probe_inner:" in written["object"]),
            raw=raw,
        )
        rest = tail.removeprefix("".join(after_value)).partition(ending[0])[2]
        return parameters, without_end(phrase_of(head), before_key), rest

    def _after_key(self, value: Any) -> str:
        return self._written(_calling({"probe_key1": value})).partition("probe_key1")[2]


def _overlap(prompts: list[Phrase], reply: Phrase) -> Phrase:
    """Returns the start of the reply, if every prompt ends with it."""
    end = common_end(*prompts)
    return next((end[at:] for at in range(len(end)) if reply[: len(end) - at] == end[at:]), ())


def _schema_of(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return {"type": "object", "properties": {key: _schema_of(member) for key, member in value.items()}}
    items = {"prefixItems": list(map(_schema_of, value))} if isinstance(value, list) else {}
    return {"type": type_of(value), **items}


def _calling(*arguments: dict[str, Any]) -> Message:
    calls = (replace(call, arguments=json.dumps(given)) for call, given in zip(PROBE_CALLS, arguments, strict=False))
    return Message("assistant", tool_calls=tuple(calls))


def _cut(text: str, *labels: str) -> list[str]:
    """Returns the texts before, between and after the labels."""
    pieces = []
    for label in labels:
        piece, found, text = text.partition(label)
        if not found:
            raise _Unreadable
        pieces.append(piece)
    return [*pieces, text]
