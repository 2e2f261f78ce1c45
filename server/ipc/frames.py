"""The messages between our two processes: pickles, each after its length, on a socket that only they hold.

The server sends the settings with the back end's name, then the model's path, then lists of commands.

`multiprocessing.connection` frames them alike, but it blocks: a long prompt would stop the event loop until the
engine's step ends. It also reads each message in two calls.
"""

import pickle
from collections.abc import Iterator, Mapping
from typing import Any, Final, NamedTuple

from manyslot.slots.events import Load, Report, StepCost, Token, token_of

_LENGTH_BYTES: Final = 8


class Ready(NamedTuple):
    """This is the engine's first message, unless that is a `StartupError`. Packed reports follow."""

    context_tokens: int
    load: Load
    backend: Mapping[str, Any]  # its description
    draft_types: tuple[str, ...]  # those in use, as --spec-type names them
    slots: int  # that can run at once
    spare_bytes: int  # of memory, once the KV pool is full
    cache_bytes: int  # what the KV pool, windows and states will take as they fill


def pack(report: Report, known: Load | None) -> list[Any]:
    """Plain tuples pickle several times faster than named ones. A load that the server knows is left out."""
    events, load, step, preempted, resumed = report
    plain = [event[:] if type(event) is Token else event for event in events]
    return [plain, None if load == known else load, step[:], preempted, resumed]


def unpack(packed: list[Any], known: Load) -> Report:
    plain, load, step, preempted, resumed = packed
    events = [token_of(event) if type(event) is tuple else event for event in plain]
    return Report(events, load or known, StepCost(*step), preempted, resumed)


def frame(message: object) -> bytes:
    content = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(content).to_bytes(_LENGTH_BYTES) + content


class Unframer:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[bytearray]:
        """Yields the pickles that are now whole."""
        buffer = self._buffer
        buffer += data
        while len(buffer) >= (end := _LENGTH_BYTES + int.from_bytes(buffer[:_LENGTH_BYTES])):
            content = buffer[_LENGTH_BYTES:end]
            del buffer[:end]
            yield content
