"""llama.cpp's log. It has no other way to say why a call failed."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from manyslot.native.tokeniser.llama_library import LogCallback, llama_library

log = logging.getLogger("manyslot.llama.cpp")
ERROR_LEVEL = 4  # of ggml_log_level

_thread = threading.local()


class Line(NamedTuple):
    level: int
    text: str


class Transcript(list[Line]):
    @property
    def reason(self) -> str:
        """The first error is the cause; later ones only pass it on."""
        text = next((text for level, text in self if level == ERROR_LEVEL), "llama.cpp gave no reason")
        text = text.split(": ", 1)[-1].removeprefix("error loading model: ")
        return text.removeprefix("error loading model vocabulary: ")


@LogCallback  # type: ignore[untyped-decorator]
def _hear(level: int, text: bytes, _: object) -> None:
    line = Line(level, text.decode(errors="replace").strip())
    if (transcript := getattr(_thread, "transcript", None)) is not None:
        transcript.append(line)
    # An error outside a transcript is often the last word before an abort.
    log.log(logging.ERROR if level == ERROR_LEVEL and transcript is None else logging.DEBUG, "%s", line.text)


@contextmanager
def transcribed() -> Iterator[Transcript]:
    """Collects what llama.cpp says on this thread."""
    llama_library().set_log(_hear, None)
    _thread.transcript = Transcript()
    try:
        yield _thread.transcript
    finally:
        del _thread.transcript
