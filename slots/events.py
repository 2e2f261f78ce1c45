"""What the engine reports after each step.

A request has a start, perhaps scores, tokens, then exactly one `Finished` or `Failed`.
Times are `time.monotonic()`, which both processes share.
"""

import logging
from collections.abc import Callable, Mapping
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from manyslot.slots.errors import RequestError

_log = logging.getLogger(__name__)


class Probabilities(NamedTuple):
    """Log-probabilities, or plain ones with `post_sampling_probs`."""

    drawn: float
    top: tuple[tuple[int, float], ...]


class Scores(NamedTuple):
    """The log-probabilities of consecutive prompt tokens, with a row for each."""

    logprobs: NDArray[np.float64]
    ranks: NDArray[np.int64]  # the likeliest token has 1; of two equally likely, the lower id comes first
    top_tokens: NDArray[np.int64]
    top_logprobs: NDArray[np.float64]


class Finish(Enum):
    STOP_TOKEN = auto()
    TOKEN_LIMIT = auto()
    CONTEXT_FULL = auto()
    CANCELLED = auto()


class Fault(Enum):
    BAD_REQUEST = auto()
    FORBIDDEN = auto()
    INTERNAL = auto()
    UNAVAILABLE = auto()


class Started(NamedTuple):
    """Sent once, when the request has its slot and its cache hit is known."""

    request: int
    slot: int
    cached_tokens: int
    at: float


class Moved(NamedTuple):
    """A started request that had to give up its slot has one again."""

    request: int
    slot: int


class Progress(NamedTuple):
    request: int
    computed_tokens: int  # cached ones included
    at: float


class Scored(NamedTuple):
    """Goes on where the request's last one ended. Every position is scored once, before the first `Token`."""

    request: int
    scores: Scores


class Token(NamedTuple):
    request: int
    token: int
    at: float
    probabilities: Probabilities | None = None
    finish: Finish | None = None  # set on the last token, whose `Finished` follows in the same report
    drafted_tokens: int = 0  # that its step checked; set on the step's first token
    was_drafted: bool = False


# Takes all the fields as one tuple. `Token(...)` and `Token._make` run Python code, which doubles their time.
token_of: Callable[[tuple[Any, ...]], Token] = partial(tuple.__new__, Token)


class Embedded(NamedTuple):
    request: int
    rows: NDArray[np.float32]  # one row if pooled, else one per token; not normalised


class Finished(NamedTuple):
    request: int
    reason: Finish
    at: float


class Failed(NamedTuple):
    request: int
    fault: Fault
    message: str


class SlotDone(NamedTuple):
    """Ends a save, restore or erase."""

    request: int
    slot: int
    tokens: int
    file_bytes: int


def failure(request: int, error: Exception) -> Failed:
    if isinstance(error, RequestError):
        return Failed(request, Fault.BAD_REQUEST, str(error))
    _log.error("Request %d failed.", request, exc_info=error)
    return Failed(request, Fault.INTERNAL, f"The engine could not compute this request: {str(error) or repr(error)}")


Ending = Finished | Failed | SlotDone
Event = Started | Moved | Progress | Scored | Token | Embedded | Ending


class Shortage(Enum):
    """What a request waits for."""

    KV_PAGES = auto()
    WINDOW_PAGES = auto()
    STATES = auto()
    BATCH = auto()  # -b, or the runner's count of sequences, allows no more
    SHARED_PREFIX = auto()  # another request is computing it
    SLOTS = auto()
    ID_SLOT = auto()
    KEY_LIMIT = auto()
    SPEED_FLOOR = auto()
    FLEX = auto()  # spare capacity


class Usage(NamedTuple):
    """Counts window pages or recurrent states."""

    total: int = 0
    held: int = 0  # by running requests
    cached: int = 0  # by snapshots alone


class Load(NamedTuple):
    """The engine's state after a step."""

    running: int = 0
    waiting: int = 0  # queued or preempted
    pool_pages: int = 0
    held_pages: int = 0  # by running requests
    cached_pages: int = 0  # by the prefix cache alone
    shortage: Shortage | None = None  # keeps the next request that has a slot from running
    window_pages: Usage = Usage()
    states: Usage = Usage()
    snapshots: int = 0
    snapshot_bytes: int = 0  # that they alone hold
    waiting_for: Mapping[Shortage, int] = {}  # counts each waiting request once


class StepCost(NamedTuple):
    seconds: float = 0.0
    slots: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0  # one per decoding slot
    drafted_tokens: int = 0  # checked beside those


class Report(NamedTuple):
    events: list[Event]
    load: Load
    step: StepCost  # all zero when nothing ran
    preempted: tuple[int, ...] = ()  # requests that lost their pages in this step
    resumed: tuple[int, ...] = ()
