"""One answer in the making: the engine's events for one `Request` become text, timings and a result."""

from dataclasses import replace
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from manyslot.server.api.options import Settings
from manyslot.server.generation.detokeniser import Spellings, TextCutter
from manyslot.server.generation.generation import Generation
from manyslot.server.generation.updates import Job, Piece, PromptProgress, Result, Stop, Timings
from manyslot.slots.events import Finish, Progress, Started, Token
from manyslot.slots.request import Request

TOKEN_BYTES: Final = 256  # of a drawn token or an alternative to it: as objects, and then in the reply
_TOKENS_HELD_AHEAD: Final = 16
_UNBOUNDED_SETTINGS: Final = ("stop", "stop_tokens", "cache_salt", "preserved_tokens")


def bytes_per_token(settings: Settings) -> int:
    return TOKEN_BYTES * (1 + (settings.sampling.n_probs or 0))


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
    settings: Settings


class Choice:
    def __init__(
        self,
        generation: Generation,
        job: Job,
        request: Request,
        shown: Spellings,
        spelled_out: Spellings,
        arrived_at: float,
    ) -> None:
        self.generation = generation
        self.index = len(generation.choices)
        self.job = job
        self.request = request
        self.prompt_tokens = len(request.tokens)
        self.slot = -1
        self.cached_tokens = 0
        self.processed_tokens = 0
        self.preempted = False
        self._drafted_tokens = self._accepted_tokens = 0
        self.tokens: list[Token] = []
        self.embedding: NDArray[np.float32] | None = None
        self.arrived_at = self.started_at = self.first_token_at = self.last_token_at = arrived_at
        self._shown = shown
        self._spelled_out = spelled_out
        self._cutter = TextCutter(job.settings)
        self._texts: list[str] = []
        self._reported_tokens = self._held_tokens = 0

    def slot_use(self, *, is_open: bool) -> SlotUse:
        request, settings = self.request, self.job.settings
        sampling = replace(settings.sampling, logit_bias=(), dry_sequence_breakers=(), constraint=None)
        emptied = {name: getattr(Settings, name) for name in _UNBOUNDED_SETTINGS}
        counts = self.prompt_tokens, self.cached_tokens, self.processed_tokens, len(self.tokens)
        has_new_line = "\n" in "".join(self._texts)
        return SlotUse(
            request.id, request.owner, is_open, *counts, has_new_line, replace(settings, sampling=sampling, **emptied)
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
        if self.job.settings.return_progress:
            elapsed_ms = 1000 * (event.at - self.started_at)
            self.generation.publish(
                PromptProgress(self.index, self.prompt_tokens, self.cached_tokens, self.processed_tokens, elapsed_ms)
            )

    def add(self, event: Token) -> Stop | None:
        """Returns a reason if the text itself ends the answer, which the engine cannot know."""
        tokens, settings, cutter = self.tokens, self.job.settings, self._cutter
        if len(tokens) == self._held_tokens:
            ahead = 1 if event.probabilities else _TOKENS_HELD_AHEAD
            self.generation.account.hold(ahead * bytes_per_token(settings), "its answers so far")
            self._held_tokens += ahead
        if not tokens:
            self.first_token_at = event.at
            self.processed_tokens = self.prompt_tokens
        self.last_token_at = event.at
        tokens.append(event)
        self._drafted_tokens += event.drafted_tokens
        self._accepted_tokens += event.was_drafted
        is_hidden = event.finish and event.token in settings.stop_tokens and not settings.keep_stop_string
        piece = "" if is_hidden else self._spelling(event.token)
        overdue = (
            settings.newline_deadline_ms > 0
            and b"\n" in self._shown.exact(event.token)
            and 1000 * (event.at - self.first_token_at) > settings.newline_deadline_ms
        )
        last = overdue or event.finish is not None
        text = cutter.add(piece, last)
        if text is None:
            return None
        self._texts.append(text)
        stop = Stop.STRING if cutter.stop_string else Stop.LIMIT if overdue or cutter.dedented else None
        if self.generation.wants_pieces:
            unreported, self._reported_tokens = tokens[self._reported_tokens :], len(tokens)
            self.generation.publish(Piece(self.index, text, unreported, len(tokens), last or stop is not None))
        return stop

    def _spelling(self, token: int) -> str | bytes:
        return (self._spelled_out if token in self.job.settings.preserved_tokens else self._shown)[token]

    def result(self, stop: Stop, finish: Finish | None, at: float) -> Result:
        if not self.tokens:
            self.first_token_at = self.last_token_at = at
        text = "".join(self._texts)
        return Result(
            index=self.index,
            job=self.job,
            slot=self.slot,
            seed=self.request.sampling.seed,
            text=text,
            tokens=self.tokens,
            visible_tokens=self.tokens[: self._tokens_within(text)] if stop is Stop.STRING else self.tokens,
            stop=stop,
            stop_string=self._cutter.stop_string,
            truncated=finish is Finish.CONTEXT_FULL,
            timings=self.timings(),
            elapsed_s=at - self.arrived_at,
            embedding=self.embedding,
        )

    def _tokens_within(self, text: str) -> int:
        bytes_left = len(text.encode())
        for count, event in enumerate(self.tokens):
            if bytes_left <= 0:
                return min(count, len(self.tokens) - 1 + self.job.settings.keep_stop_string)
            piece = self._spelling(event.token)
            bytes_left -= len(piece.encode() if isinstance(piece, str) else piece)
        return len(self.tokens)
