"""Splits a model's reply, as it streams, into thoughts, text and tool calls."""

import secrets
import string
from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import Final, NamedTuple

import orjson

from manyslot.server.chat.conversation import Message, Tool, ToolCall
from manyslot.server.chat.scanner import Reading, Scanner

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


def is_json_object(text: str) -> bool:
    try:
        return isinstance(orjson.loads(text), dict)
    except orjson.JSONDecodeError:
        return False


class ReplyParser(Scanner):
    """Runs a format's `parse`, which scans the text and adds what it finds. Without one, all text is content."""

    def __init__(
        self, parse: Callable[["ReplyParser"], Reading[None]] | None, tools: Iterable[Tool], call_id_length: int
    ) -> None:
        super().__init__()
        self.tools = {tool.name: tool for tool in tools}
        self._call_id_length = call_id_length
        self._unsent: list[tuple[Delta, list[str]]] = []  # each with the pieces of its text
        self._call_deltas: list[Delta] = []
        self._reading = parse(self) if parse else None

    @property
    def calls(self) -> int:
        """The count is 0 if any arguments are not JSON, as when a stop string cuts them: no client may run those."""
        calls = whole_message(self._call_deltas).tool_calls
        return len(calls) if all(is_json_object(call.arguments) for call in calls) else 0

    def read(self, text: str, *, last: bool = False) -> list[Delta]:
        if self._reading is None:
            return [Delta(Part.CONTENT, text)] if text else []
        self.feed(text)
        self.ended = last
        next(self._reading, None)
        deltas = [Delta(delta.part, "".join(pieces), delta.call_id) for delta, pieces in self._unsent]
        self._unsent = []
        self._call_deltas += [delta for delta in deltas if delta.part in (Part.CALL, Part.ARGUMENTS)]
        return deltas

    def add_reasoning(self, text: str) -> None:
        self._add(Part.REASONING, text)

    def add_content(self, text: str) -> None:
        self._add(Part.CONTENT, text)

    def open_call(self, name: str) -> None:
        """A client may see the call at once, so what has been read can no longer be put back."""
        self.commit()
        self._unsent.append((Delta(Part.CALL, name, random_id(self._call_id_length)), [name]))

    def add_arguments(self, text: str) -> None:
        self._add(Part.ARGUMENTS, text)

    def _add(self, part: Part, text: str) -> None:
        if text and self._unsent and self._unsent[-1][0].part is part:
            self._unsent[-1][1].append(text)
        elif text:
            self._unsent.append((Delta(part, text), [text]))
