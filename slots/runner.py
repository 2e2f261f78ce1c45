"""The slot manager's view of a model: a plan of integers goes in, logits come out, a sampler draws from them."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from manyslot.slots.events import Probabilities, Scores
from manyslot.slots.request import Request

PAGE_TOKENS = 32
DUMMY_PAGE = 0  # stands for every window page that has been released, and is never written
NO_STATE = -1


class Span(NamedTuple):
    """Consecutive tokens of one sequence. `pages` covers at least every position up to the last of them."""

    sequence: int
    first_position: int
    tokens: Sequence[int]
    pages: Sequence[int]
    logit_rows: int = 0  # the last so many tokens need logits
    wants_hidden: bool = False  # every token's final hidden state is wanted
    window_pages: Sequence[int] = ()  # like `pages`, but those that no token of the span can see may be DUMMY_PAGE
    state: int = NO_STATE  # the recurrent state that it continues in place, or starts from zero at position 0
    snapshots: Sequence[tuple[int, int]] = ()  # (tokens, state): also gets the state after so many tokens in all
    tentative_tokens: int = 0  # the last so many are drafted; see `StatePool`


BatchPlan = Sequence[Span]


class Outputs(NamedTuple):
    """Rows in the order of the plan. They are valid until the next run, and a sampler may overwrite them."""

    logits: NDArray[np.float32]  # rows are contiguous, but may be padded apart
    hidden: NDArray[np.float32]
    embeddings: Sequence[NDArray[np.float32]] = ()  # an encoder's: the rows of each span, pooled already


class WindowPool(Protocol):
    """The pages of the layers that see only a sliding window. They are numbered apart from the other layers' pages."""

    @property
    def pages(self) -> int:
        """The dummy page is one of them."""

    @property
    def window_tokens(self) -> int:
        """A token sees so many positions, its own included."""

    @property
    def page_bytes(self) -> int: ...

    def read(self, page: int) -> bytes: ...

    def write(self, page: int, content: bytes) -> None: ...


class StatePool(Protocol):
    """Numbered recurrent states, which serve both running sequences and snapshots.

    A state cannot rewind, so a span's tentative tokens stay out of it, and the runner keeps their inputs. The state's
    next span starts after those that were accepted, and applies them first, unless it is all tentative itself. No
    state is copied or read while tokens are pending.
    """

    @property
    def count(self) -> int: ...

    @property
    def layers(self) -> int: ...

    @property
    def layer_bytes(self) -> int: ...

    def copy(self, source: int, target: int) -> None: ...

    def read(self, state: int, layer: int) -> bytes: ...

    def write(self, state: int, layer: int, content: bytes) -> None: ...


class Runner(Protocol):
    """A paged runner needs only `run`. One that caches by sequence, as llama.cpp does, also follows the notices."""

    @property
    def pool_pages(self) -> int: ...

    @property
    def fingerprint(self) -> str:
        """Equal fingerprints promise equal KV for equal tokens."""

    @property
    def page_bytes(self) -> int:
        """0 if single pages cannot be read and written. Slot files then hold tokens alone."""

    @property
    def windows(self) -> WindowPool | None: ...

    @property
    def states(self) -> StatePool | None: ...

    def run(self, plan: BatchPlan) -> Outputs:
        """After an exception, each sequence is truncated to where its span began, and the plan's states count as lost.

        The notices must not fail.
        """

    def fork(self, sequence: int, source: int | None, tokens: int) -> int:
        """`sequence` starts with a cached prefix that `source` holds. Returns how much of it can be reused.

        Every sequence starts here (`source` is None without a hit), and ids are never used again. A sequence outlives
        its request while it has cached pages; a runner short of ids may forget one, and return 0 when it is asked for.
        """

    def truncate(self, sequence: int, tokens: int) -> None: ...

    def drop(self, sequence: int) -> None: ...

    def read_page(self, page: int) -> bytes: ...

    def write_page(self, page: int, content: bytes) -> None: ...


class Drawn(NamedTuple):
    token: int
    probabilities: Probabilities | None = None


class Sampler(Protocol):
    """Holds each request's history and state from `open` to `close`, through any preemption."""

    def open(self, request: Request) -> None:
        """Returns at once, or raises `RequestError`."""

    def is_ready(self, request: int) -> bool:
        """False while slow work, such as a grammar's, goes on beside the steps. The request then sits them out."""

    def draw(self, logits: NDArray[np.float32], requests: Sequence[int]) -> Sequence[Drawn | Exception]:
        """Row i is `requests[i]`'s. Each drawn token joins its history; an exception fails that request alone."""

    def close(self, request: int) -> None: ...


@runtime_checkable
class Scorer(Protocol):
    """A `Sampler` that is sent requests with `scoring` is also this."""

    def score(self, logits: NDArray[np.float32], tokens: Sequence[int], alternatives: int) -> Scores:
        """Row i predicts `tokens[i]`. The values are those that a draw of that token would report."""
