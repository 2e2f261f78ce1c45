"""One HTTP request's answers, as a single asynchronous stream of updates."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Final

from manyslot.server.errors import CLIENT_GONE, ApiError, client_gone
from manyslot.server.generation.memory import Account
from manyslot.server.generation.updates import Piece, PromptProgress, Result, Timings, Update

if TYPE_CHECKING:
    from manyslot.server.generation.choice import Choice

MAX_UNREAD_UPDATES: Final = 4096  # for each choice, beyond what the socket's buffers hold


class Generation:
    """`async for` gives the updates of all choices, interleaved; `results()` skips to the end.

    Either raises `ApiError` if any choice fails or the client leaves, and the other choices then stop too.
    `choices[index]` has `.prompt_tokens`, `.cached_tokens`, `.slot` and `.timings()`, as of now.
    """

    def __init__(self, cancel: Callable[["Choice"], None], account: Account, *, wants_pieces: bool) -> None:
        self.choices: list[Choice] = []
        self.unsent: deque[Choice] = deque()  # each takes the place in the queue of one that finishes
        self.account = account
        self.wants_pieces = wants_pieces
        self._cancel = cancel
        self._loop = asyncio.get_running_loop()
        self._unread: deque[Update] = deque()
        self._results: list[Result] = []
        self._started = False
        self._error: ApiError | None = None
        self._reader: asyncio.Future[None] | None = None

    async def started(self) -> None:
        """Returns once a choice has its slot."""
        while not self._started:
            await self._next_news()

    async def results(self) -> list[Result]:
        """In `index` order."""
        self.wants_pieces = False
        while len(self._results) < len(self.choices):
            await self._next_news()
        return sorted(self._results, key=lambda result: result.index)

    def timings_at(self, update: Piece | PromptProgress) -> Timings:
        """As of that update, since its reader may be behind."""
        choice = self.choices[update.index]
        if isinstance(update, Piece):
            return choice.timings(update.predicted_tokens)
        computed_tokens = update.processed_tokens - update.cached_tokens
        return choice.timings(0)._replace(computed_tokens=computed_tokens, prompt_ms=update.elapsed_ms)

    def summary(self) -> str:
        """For the log: counts and times, no text."""
        choices, first = self.choices, self.choices[0]
        ending = "/".join(sorted({result.stop.value for result in self._results}))
        if self._error or not ending:
            ending = f"error {self._error.status}" if self._error and self._error.status != CLIENT_GONE else "hang-up"
        return (
            f"{sum(choice.prompt_tokens for choice in choices)} prompt tokens "
            f"({sum(choice.cached_tokens for choice in choices)} cached), "
            f"{sum(len(choice.tokens) for choice in choices)} generated, slot {first.slot}, "
            f"queued {1000 * (first.started_at - first.arrived_at):.0f} ms, "
            f"first token at {1000 * (first.first_token_at - first.arrived_at):.0f} ms, ended by {ending}"
        )

    def __aiter__(self) -> "Generation":
        return self

    async def __anext__(self) -> Update:
        while not self._unread:
            if len(self._results) == len(self.choices):
                raise StopAsyncIteration
            await self._next_news()
        return self._unread.popleft()

    def _next_news(self) -> asyncio.Future[None]:
        if self._error:
            raise self._error
        self._reader = self._loop.create_future()
        return self._reader

    def _wake_reader(self) -> None:
        if (reader := self._reader) and not reader.done():
            reader.set_result(None)

    def note_start(self) -> None:
        self._started = True
        self._wake_reader()

    def publish(self, update: Update) -> None:
        if self._error:
            return
        if type(update) is Result:
            self._results.append(update)
        self._unread.append(update)
        if len(self._unread) > MAX_UNREAD_UPDATES * len(self.choices):
            self.fail(ApiError(408, f"The stream ends here: {len(self._unread):,} of its events lay unread."))
        self._wake_reader()

    def fail(self, error: ApiError) -> None:
        """Stops whatever still runs. The reader gets the updates so far, then the error."""
        if self._error or len(self._results) == len(self.choices):
            return
        self._error = error
        self.unsent.clear()
        for choice in self.choices:
            self._cancel(choice)
        self._wake_reader()

    def close(self) -> None:
        """Also undoes the cycles through its choices and its error, which only a rare full collection would free."""
        self.fail(client_gone())
        self._error = client_gone()
        self.choices, self._results, self.unsent, self._unread = [], [], deque(), deque()
