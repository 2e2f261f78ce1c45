"""Splits a model's reply, as it streams, into thoughts, text and tool calls."""

import json
import secrets
import string
from collections.abc import Iterable
from enum import Enum, auto
from typing import Final, NamedTuple

import orjson

from manyslot.server.chat import conventions
from manyslot.server.chat.conventions import CallStyle, ReplyShape, ThinkingTags
from manyslot.server.chat.conversation import Message, ToolCall
from manyslot.server.chat.scanner import Reading, Scanner, Sink

_ID_CHARACTERS: Final = string.ascii_letters + string.digits


class Part(Enum):
    REASONING = auto()
    CONTENT = auto()
    CALL = auto()  # its text is the function's name
    ARGUMENTS = auto()  # of the latest call


class Delta(NamedTuple):
    part: Part
    text: str  # never empty
    call_id: str = ""


def random_id(length: int = 32) -> str:
    return "".join(_ID_CHARACTERS[byte % len(_ID_CHARACTERS)] for byte in secrets.token_bytes(length))


def whole_message(deltas: Iterable[Delta]) -> Message:
    texts: dict[Part, list[str]] = {Part.REASONING: [], Part.CONTENT: []}
    calls: list[tuple[Delta, list[str]]] = []
    for delta in deltas:
        if delta.part is Part.CALL:
            texts[Part.ARGUMENTS] = []
            calls.append((delta, texts[Part.ARGUMENTS]))
        else:
            texts[delta.part].append(delta.text)
    made = tuple(ToolCall(call.call_id, call.text, "".join(arguments)) for call, arguments in calls)
    return Message("assistant", "".join(texts[Part.CONTENT]), "".join(texts[Part.REASONING]), made)


def _is_json_object(text: str) -> bool:
    try:
        return isinstance(orjson.loads(text), dict)
    except orjson.JSONDecodeError:
        return False


def read_whole(shape: ReplyShape, text: str) -> Message:
    return whole_message(ReplyReader(shape).read(text, last=True))


class ReplyReader:
    """What only looks like a call at first, and turns out to be none, comes out as text: nothing is lost."""

    def __init__(self, shape: ReplyShape) -> None:
        self._call_deltas: list[Delta] = []
        self._shape = shape
        self._plain = shape.calls is None and shape.thinking is None
        self._scanner = Scanner()
        self._deltas: list[Delta] = []
        self._reading = self._reply()

    @property
    def calls(self) -> int:
        """The count is 0 if any arguments are not JSON, as when a stop string cuts them: no client may run those."""
        calls = whole_message(self._call_deltas).tool_calls
        return len(calls) if all(_is_json_object(call.arguments) for call in calls) else 0

    def read(self, text: str, *, last: bool = False) -> list[Delta]:
        if self._plain:
            return [Delta(Part.CONTENT, text)] if text else []
        self._scanner.unread += text
        self._scanner.ended = last
        next(self._reading, None)
        deltas, self._deltas = self._deltas, []
        self._call_deltas += [delta for delta in deltas if delta.part in (Part.CALL, Part.ARGUMENTS)]
        return deltas

    def _add(self, part: Part, text: str) -> None:
        if text and self._deltas and self._deltas[-1].part is part:
            text = self._deltas.pop().text + text
        if text:
            self._deltas.append(Delta(part, text))

    def _content(self, text: str) -> None:
        self._add(Part.CONTENT, text)

    def _arguments(self, text: str) -> None:
        self._add(Part.ARGUMENTS, text)

    def _open_call(self, name: str) -> None:
        mistral = self._shape.calls is not None and self._shape.calls.is_mistral
        self._scanner.commit()
        self._deltas.append(Delta(Part.CALL, name, random_id(conventions.MISTRAL_ID_LENGTH if mistral else 32)))

    def _reply(self) -> Reading[None]:
        if self._shape.thinking:
            yield from self._thoughts(self._shape.thinking)
        if self._shape.calls is CallStyle.LLAMA:
            yield from self._leading_calls()
        elif self._shape.calls:
            yield from self._marked_calls(self._shape.calls)
        yield from self._scanner.rest(self._content)

    def _thoughts(self, tags: ThinkingTags) -> Reading[None]:
        scanner = self._scanner
        if not (yield from scanner.accept(tags.opening)) and not self._shape.thinking_open:
            return
        if self._shape.thoughts_in_content:
            self._content(tags.opening)
            yield from scanner.until(tags.closing, self._content, trim=False)
            if (yield from scanner.accept(tags.closing)):
                self._content(tags.closing)
            return
        yield from scanner.skip_blank()
        yield from scanner.until(tags.closing, lambda text: self._add(Part.REASONING, text))
        yield from scanner.accept(tags.closing)
        yield from scanner.skip_blank()

    def _leading_calls(self) -> Reading[None]:
        scanner = self._scanner
        yield from scanner.accept(conventions.LLAMA_OPENING)
        while True:
            scanner.remember()
            if not (yield from self._call_object()):
                scanner.put_back()
                return
            yield from scanner.accept(";")
            yield from scanner.skip_blank()

    def _marked_calls(self, style: CallStyle) -> Reading[None]:
        scanner, opening = self._scanner, style.markers[0]
        while (yield from scanner.until(opening, self._content)):
            scanner.remember()
            yield from scanner.accept(opening)
            if (yield from self._after_marker(style)):
                yield from scanner.skip_blank()
            else:
                scanner.put_back()
                self._content(scanner.take(scanner.unread.index(opening) + len(opening)))

    def _after_marker(self, style: CallStyle) -> Reading[bool]:
        scanner = self._scanner
        if style is CallStyle.MISTRAL_NAMED:
            return (yield from self._named_call())
        if style is CallStyle.HERMES:
            if called := (yield from self._call_object()):
                yield from self._closing(conventions.HERMES_CLOSING)
            return called
        if not (yield from scanner.accept("[")) or not (yield from self._call_object()):
            return False
        while (yield from scanner.accept(",")):
            scanner.remember()
            if not (yield from self._call_object()):
                scanner.put_back()
                break
        yield from scanner.accept("]")
        return True

    def _closing(self, marker: str) -> Reading[None]:
        """A marker that a token limit cut short is no text either."""
        scanner = self._scanner
        if not (yield from scanner.accept(marker)) and scanner.ended and marker.startswith(scanner.unread.lstrip()):
            scanner.take(len(scanner.unread))

    def _named_call(self) -> Reading[bool]:
        scanner = self._scanner
        head: list[str] = []
        if not (yield from scanner.until(conventions.MISTRAL_ARGUMENTS, head.append)):
            return False
        name = "".join(head).partition(conventions.MISTRAL_ID)[0].strip()
        if name not in self._shape.tool_names:
            return False
        yield from scanner.accept(conventions.MISTRAL_ARGUMENTS)
        self._open_call(name)
        yield from scanner.json_value(self._arguments)
        return True

    def _call_object(self) -> Reading[bool]:
        """Reads `{"name": ..., "arguments": ...}` in any order. It is a call once a known name meets arguments."""
        scanner = self._scanner
        is_marked = self._shape.calls is not CallStyle.LLAMA  # if not, any other JSON is an answer
        name, opened = None, False
        early: list[str] = []  # arguments that came before the name
        more = yield from scanner.accept("{")
        while more and (key := (yield from self._string())) is not None and (yield from scanner.accept(":")):
            sink: Sink = str
            if not (is_marked or opened or key in ("name", "type", *conventions.ARGUMENT_KEYS)):
                return False
            if key == "name" and name is None:
                if (name := (yield from self._string())) not in self._shape.tool_names:
                    return False
            else:
                if key in conventions.ARGUMENT_KEYS and not opened:
                    sink, opened = (early.append, False) if name is None else (self._arguments, True)
                    if name is not None:
                        self._open_call(name)
                if not (yield from scanner.json_value(sink)):
                    break
            if name is not None and early and not opened:
                if not _is_json_object("".join(early)):
                    return False
                self._open_call(name)
                self._arguments("".join(early))
                opened = True
            more = yield from scanner.accept(",")
        if (yield from scanner.accept("}")) and name is not None and is_marked and not opened:
            self._open_call(name)
            self._arguments("{}")
            return True
        return opened

    def _string(self) -> Reading[str | None]:
        pieces: list[str] = []
        yield from self._scanner.json_value(pieces.append)
        try:
            value = json.loads("".join(pieces))
        except (ValueError, RecursionError):
            return None
        return value if isinstance(value, str) else None
