"""Runs the benchmark's burst of users through the real slot manager, on a clock that the cost model advances."""

from collections.abc import Callable, Sequence
from statistics import median
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from manyslot.slots.engine import Engine, EngineSettings
from manyslot.slots.events import Failed, Token
from manyslot.slots.request import Request
from manyslot.slots.runner import BatchPlan, Drawn, Outputs


class Prediction(NamedTuple):
    tokens_per_second: float  # prompts cost time and earn nothing
    user_tokens_per_second: float  # of the median stream
    first_token_seconds: float  # the median
    last_first_token_seconds: float


class CountedWindows(NamedTuple):
    """A `WindowPool` without memory, so that users wait for its pages as they would for real ones."""

    pages: int
    window_tokens: int
    page_bytes: int = 0

    def read(self, page: int) -> bytes:
        return b""

    def write(self, page: int, content: bytes) -> None:
        pass


class Stopwatch:
    """A `Runner` and a `Sampler` that compute nothing, and add up the time that they would have taken."""

    fingerprint, page_bytes, states = "", 0, None

    def __init__(
        self, pool_pages: int, step_seconds: Callable[[BatchPlan], float], windows: CountedWindows | None = None
    ) -> None:
        self.pool_pages, self.windows, self.seconds, self._step_seconds = pool_pages, windows, 0.0, step_seconds

    def run(self, plan: BatchPlan) -> Outputs:
        self.seconds += self._step_seconds(plan)
        rows = np.empty((sum(span.logit_rows for span in plan), 0), np.float32)
        return Outputs(rows, rows[:0])

    def draw(self, logits: NDArray[np.float32], requests: Sequence[int]) -> list[Drawn]:
        return [Drawn(0)] * len(requests)

    def fork(self, sequence: int, source: int | None, tokens: int) -> int:
        return tokens

    def is_ready(self, request: int) -> bool:
        return True

    def read_page(self, page: int) -> bytes:
        return b""

    def _ignore(self, *_: object, **__: object) -> None:
        pass

    open = close = truncate = drop = write_page = _ignore


def predict_burst(
    users: int, prompt_tokens: int, new_tokens: int, settings: EngineSettings, stopwatch: Stopwatch
) -> Prediction:
    engine = Engine(stopwatch, stopwatch, settings, clock=lambda: stopwatch.seconds)
    for user in range(users):  # a salt each, so that nobody finds another's pages
        engine.accept(Request(user, (0,) * prompt_tokens, max_new_tokens=new_tokens, cache_salt=str(user)))
    firsts: dict[int, float] = {}
    lasts: dict[int, float] = {}
    while engine.busy:
        for event in engine.step().events:
            assert not isinstance(event, Failed), event.message
            if isinstance(event, Token):
                firsts.setdefault(event.request, event.at)
                lasts[event.request] = event.at
    return Prediction(
        users * new_tokens / stopwatch.seconds,
        median((new_tokens - 1) / (lasts[user] - firsts[user]) for user in firsts),
        median(firsts.values()),
        max(firsts.values()),
    )
