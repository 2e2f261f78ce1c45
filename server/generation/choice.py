"""A request's answers in the making. The engine's events go in, and a dialect reads updates out."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from manyslot.server.errors import ApiError, client_gone
from manyslot.server.generation.api_key import NO_KEY, ApiKey
from manyslot.server.generation.detokeniser import Detokeniser, Pieces
from manyslot.server.generation.memory import Account
from manyslot.server.generation.options import Options
from manyslot.server.generation.scores import PromptScores
from manyslot.server.generation.updates import NewText, PromptProgress, Result, Stop, Timings, TokenLog, Update
from manyslot.slots.events import Finish, Progress, Started, Token
from manyslot.slots.request import Request

MAX_UNREAD_UPDATES: Final = 4096  # for each choice, beyond what the socket's buffers hold
TOKEN_BYTES: Final = 256  # of a drawn token or an alternative to it: as objects, and then in the reply
_TOKENS_HELD_AHEAD: Final = 16
_UNBOUNDED_SETTINGS: Final = ("stop", "stop_tokens", "cache_salt", "preserved_tokens")


def bytes_per_token(options: Options) -> int:
    return TOKEN_BYTES * (1 + (options.sampling.n_probs or 0))


class Generation:
    """`async for` gives the updates of all choices, interleaved; `results()` skips to the end.

    Either raises `ApiError` if any choice fails or the client leaves, and the other choices then stop too.
    `choices[index]` has `.prompt_tokens`, `.cached_tokens`, `.slot` and `.timings()`, as of now.
    """

    def __init__(
        self,
        cancel: Callable[["Choice"], None],
        account: Account,
        arrived_at: float,
        is_streamed: bool,
        key: ApiKey = NO_KEY,
    ) -> None:
        self.key = key
        self.choices: list[Choice] = []
        self.unsent: deque[Choice] = deque()  # each takes the place in the queue of one that finishes
        self.account = account
        self.arrived_at = arrived_at
        self.is_streamed = is_streamed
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
        self.is_streamed = False
        while len(self._results) < len(self.choices):
            await self._next_news()
        return sorted(self._results, key=lambda result: result.index)

    def timings_at(self, update: NewText | PromptProgress) -> Timings:
        """As of that update, since its reader may be behind."""
        choice = self.choices[update.index]
        if isinstance(update, NewText):
            return choice.timings(update.predicted_tokens)
        computed_tokens = update.processed_tokens - update.cached_tokens
        return choice.timings(0)._replace(computed_tokens=computed_tokens, prompt_ms=update.elapsed_ms)

    def summary(self) -> dict[str, object]:
        """For the log: counts and times, no text. A request that never got a slot has waited until now."""
        choices, arrived_at = self.choices, self.arrived_at
        started = [choice for choice in choices if choice.started_at > arrived_at]
        started_at = min((choice.started_at for choice in started), default=time.monotonic())
        first_token_at = min((choice.first_token_at for choice in choices if choice.tokens), default=None)
        return {
            "prompt_tokens": sum(choice.prompt_tokens for choice in choices),
            "cached_tokens": sum(choice.cached_tokens for choice in choices),
            "generated_tokens": sum(len(choice.tokens) for choice in choices),
            "slot": started[0].slot if started else -1,
            "queued_ms": round(1000 * (started_at - arrived_at), 1),
            "first_token_ms": first_token_at and round(1000 * (first_token_at - arrived_at), 1),
            "finish": "/".join(sorted({result.stop.value for result in self._results})),
        }

    def after_scores(self) -> AsyncIterator[Update]:
        """The updates, held back until their prompt is scored. In the engine, only its first answer waits for that."""
        return self._held_until_scored() if any(choice.prompt_scores for choice in self.choices) else self

    async def _held_until_scored(self) -> AsyncIterator[Update]:
        held: defaultdict[PromptScores | None, list[Update]] = defaultdict(list)
        async for update in self:
            if isinstance(update, PromptProgress):
                yield update
                continue
            held[scores := self.choices[update.index].prompt_scores].append(update)
            if not (scores and scores.missing_tokens):
                for released in held.pop(scores):
                    yield released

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


class SlotUse(NamedTuple):
    """What /slots shows of a request. It outlives the request, so it holds nothing that can be large."""

    request: int
    owner: int
    is_open: bool
    prompt_tokens: int
    cached_tokens: int
    processed_tokens: int
    generated_tokens: int
    has_new_line: bool
    options: Options


class Choice:
    """One answer: the engine's events for one `Request` become text, timings and a result."""

    def __init__(
        self, generation: Generation, options: Options, request: Request, shown: Pieces, spelled_out: Pieces
    ) -> None:
        self.generation = generation
        self.index = len(generation.choices)
        self.options = options
        self.request = request
        self.prompt_tokens = len(request.tokens)
        self.slot = -1
        self.cached_tokens = 0
        self.processed_tokens = 0
        self.preempted = False
        self._drafted_tokens = self._accepted_tokens = 0
        self.tokens = TokenLog()
        self.embedding: NDArray[np.float32] | None = None
        self.prompt_scores: PromptScores | None = None
        self.arrived_at = self.started_at = self.first_token_at = self.last_token_at = generation.arrived_at
        self._shown = shown
        self._spelled_out = spelled_out
        self._detokeniser = Detokeniser(options)
        self._texts: list[str] = []
        self._reported_tokens = self._held_tokens = 0

    def slot_use(self, *, is_open: bool) -> SlotUse:
        request, options = self.request, self.options
        sampling = replace(options.sampling, logit_bias=(), dry_sequence_breakers=(), constraint=None)
        emptied = {name: getattr(Options, name) for name in _UNBOUNDED_SETTINGS}
        counts = self.prompt_tokens, self.cached_tokens, self.processed_tokens, len(self.tokens)
        has_new_line = "\n" in "".join(self._texts)
        return SlotUse(
            request.id, request.owner, is_open, *counts, has_new_line, replace(options, sampling=sampling, **emptied)
        )

    def timings(self, predicted_tokens: int | None = None) -> Timings:
        """As of now, or as of an earlier token."""
        count = len(self.tokens) if predicted_tokens is None else predicted_tokens
        prompt_ms = 1000 * (self.first_token_at - self.started_at)
        predicted_ms = 1000 * (self.tokens[count - 1].at - self.first_token_at) if count else 0.0
        computed_tokens = self.prompt_tokens - self.cached_tokens
        return Timings(
            self.cached_tokens,
            computed_tokens,
            prompt_ms,
            count,
            predicted_ms,
            self._drafted_tokens,
            self._accepted_tokens,
        )

    def start(self, event: Started) -> None:
        self.slot, self.cached_tokens = event.slot, event.cached_tokens
        self.started_at = event.at
        self.generation.note_start()
        self.advance(Progress(event.request, event.cached_tokens, event.at))

    def advance(self, event: Progress) -> None:
        if self.tokens:  # a preempted request is computing its own past again
            return
        self.processed_tokens = event.computed_tokens
        self.first_token_at = self.last_token_at = event.at
        if self.options.return_progress:
            elapsed_ms = 1000 * (event.at - self.started_at)
            self.generation.publish(
                PromptProgress(self.index, self.prompt_tokens, self.cached_tokens, self.processed_tokens, elapsed_ms)
            )

    def add(self, event: Token) -> Stop | None:
        """Returns a reason if the text itself ends the answer, which the engine cannot know."""
        tokens, options, detokeniser = self.tokens.plain, self.options, self._detokeniser
        if len(tokens) == self._held_tokens:
            ahead = 1 if event.probabilities else _TOKENS_HELD_AHEAD
            self.generation.account.hold(ahead * bytes_per_token(options), "its answers so far", has_begun=True)
            self._held_tokens += ahead
        if not tokens:
            self.first_token_at = event.at
            self.processed_tokens = self.prompt_tokens
        self.last_token_at = event.at
        tokens.append(event[:])
        self._drafted_tokens += event.drafted_tokens
        self._accepted_tokens += event.was_drafted
        is_hidden = event.finish and event.token in options.stop_tokens and not options.keep_stop_string
        piece = b"" if is_hidden else self._piece(event.token)
        overdue = (
            options.newline_deadline_ms > 0
            and b"\n" in piece
            and 1000 * (event.at - self.first_token_at) > options.newline_deadline_ms
        )
        last = overdue or event.finish is not None
        text = detokeniser.add(piece, last)
        if text is None:
            return None
        self._texts.append(text)
        stop = Stop.STRING if detokeniser.stop_string else Stop.LIMIT if overdue or detokeniser.dedented else None
        if self.generation.is_streamed:
            first, self._reported_tokens = self._reported_tokens, len(tokens)
            unreported = (event,) if first + 1 == len(tokens) else self.tokens[first:]
            self.generation.publish(NewText(self.index, text, unreported, len(tokens), last or stop is not None))
        return stop

    def _piece(self, token: int) -> bytes:
        return (self._spelled_out if token in self.options.preserved_tokens else self._shown)[token]

    def result(self, stop: Stop, finish: Finish | None, at: float) -> Result:
        if not self.tokens:
            self.first_token_at = self.last_token_at = at
        text = "".join(self._texts)
        return Result(
            index=self.index,
            prompt=self.request.tokens,
            options=self.options,
            slot=self.slot,
            seed=self.request.sampling.seed,
            text=text,
            tokens=self.tokens,
            visible_tokens=self.tokens[: self._tokens_within(text)] if stop is Stop.STRING else self.tokens,
            stop=stop,
            stop_string=self._detokeniser.stop_string,
            truncated=finish is Finish.CONTEXT_FULL,
            timings=self.timings(),
            elapsed_s=at - self.arrived_at,
            embedding=self.embedding,
            prompt_scores=self.prompt_scores,
        )

    def _tokens_within(self, text: str) -> int:
        bytes_left = len(text.encode())
        for count, event in enumerate(self.tokens):
            if bytes_left <= 0:
                return min(count, len(self.tokens) - 1 + self.options.keep_stop_string)
            bytes_left -= len(self._piece(event.token))
        return len(self.tokens)
