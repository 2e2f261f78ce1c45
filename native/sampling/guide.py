"""The part of sampling that needs the tokens' text: grammars, the thinking budget, DRY's breakers and infill.

Work that may be slow runs on a side thread while the request sits the steps out. Where it runs never changes a token.
"""

import time
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from manyslot.native.grammar.thinking import Thinking
from manyslot.native.sampling.layout import NO_TOKEN
from manyslot.native.sampling.side_threads import SideThreads
from manyslot.native.sampling.state import RequestState
from manyslot.native.tokeniser.vocabulary import Vocabulary
from manyslot.slots.request import Request

if TYPE_CHECKING:
    from manyslot.native.grammar.parser import Parser
    from manyslot.native.sampling.masker import Masker

MAX_BREAKER_BYTES = 40  # as in llama.cpp, a longer one is cut
SLOW_SECONDS = 0.002  # of CPU time for one token: more is taken out of the step
SLOW_SPELL_TOKENS = 8  # a grammar stays on the side until it has been quick so many times running
HUNG_SECONDS = 60.0  # llguidance's own limits end the largest grammar's work within a few seconds
POLL_SECONDS = 0.1


class Guide:
    """For each token, the sampler calls `wait`, draws again while it `refuses`, and calls `accept`."""

    def __init__(
        self, request: Request, state: RequestState, vocabulary: Vocabulary, side_threads: SideThreads
    ) -> None:
        self.error: Exception | None = None  # no method raises
        self._vocabulary_size = vocabulary.size
        self._request, self._state, self._record, self._side_threads = request, state, state.record, side_threads
        self._parser: Parser | None = None
        self._masker: Masker | None = None
        self._thinking: Thinking | None = None
        self._breakers: Breakers | None = None
        self._slow_tokens_left = 0
        self._side_work = side_threads.submit(lambda: self._start(vocabulary))

    def is_ready(self) -> bool:
        if self._side_work.done.is_set():
            return True
        self._side_threads.start_waiting()
        if self._side_work.running_seconds > HUNG_SECONDS:
            self.error = TimeoutError(f"The grammar took over {HUNG_SECONDS:g} s for one token. Use a simpler one.")
        return self.error is not None

    def wait(self, row_tokens: int) -> bool:
        """Returns False if the request has failed. One that is ready does not wait."""
        while not self.is_ready():
            self._side_work.done.wait(POLL_SECONDS)
        if self.error is None and row_tokens != self._vocabulary_size:
            self.error = ValueError(f"The model has {row_tokens:,} logits for {self._vocabulary_size:,} tokens.")
        return self.error is None

    def cancel(self) -> None:
        self._side_threads.cancel(self._side_work)
        self.error = None  # its traceback would keep the parser

    def refuses(self, token: int) -> bool:
        """If the grammar does not let the draw stand, withdraws it and masks the next."""
        return self._masker is not None and bool(self._attempt(self._masker.refuses, token)) and self.error is None

    def accept(self, token: int) -> None:
        """Prepares the next draw. A failure is that draw's, so that it does not matter which thread met it."""
        if token in self._request.stop_tokens:
            return
        if self._slow_tokens_left:
            self._slow_tokens_left -= 1
            self._side_work = self._side_threads.submit(lambda: self._attempt(self._advance, token, ahead=True))
        else:
            self._attempt(self._advance, token, ahead=False)

    def _start(self, vocabulary: Vocabulary) -> None:
        self._attempt(self._prepare, vocabulary)
        self._slow_tokens_left = 0  # the first mask tells what tokens will cost; compiling does not
        if self.error is None:
            self._attempt(self._begin_draw, ahead=True)

    def _attempt(self, work: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        started, result = time.thread_time(), None
        try:
            result = work(*arguments, **named)
        except Exception as error:
            self.error = error
        if time.thread_time() - started > SLOW_SECONDS:
            self._slow_tokens_left = SLOW_SPELL_TOKENS
        return result

    def _prepare(self, vocabulary: Vocabulary) -> None:
        sampling = self._request.sampling
        if "d" in self._state.chain:
            self._breakers = Breakers(sampling.dry_sequence_breakers, vocabulary, self._state)
        if "i" in self._state.chain:
            self._infill_tables = _infill_tables(vocabulary)  # the record holds only their addresses
            for name, table in self._infill_tables.items():
                self._record[name] = table.ctypes.data
            self._record["infill_end"] = vocabulary.eot if vocabulary.eot >= 0 else vocabulary.eos
        if sampling.thinking_budget:
            self._thinking = Thinking(sampling.thinking_budget, vocabulary)
        if sampling.constraint:
            from manyslot.native.grammar.parser import Parser
            from manyslot.native.sampling.masker import Masker  # most engines never need llguidance

            self._parser = Parser(sampling.constraint, vocabulary)
            self._masker = Masker(self._parser, self._state, self._request.stop_tokens)

    def _advance(self, token: int, *, ahead: bool) -> None:
        if self._breakers is not None:
            self._breakers.accept(token)
        if self._thinking is not None:
            self._thinking.accept(token)
        if self._parser is not None:
            was_in_thoughts = self._parser.is_in_thoughts
            self._parser.accept(token)
            if was_in_thoughts and not self._parser.is_in_thoughts:
                self._thinking = None  # a tag in the answer is only text
        self._begin_draw(ahead=ahead)

    def _begin_draw(self, *, ahead: bool) -> None:
        forced = self._thinking.forced_token() if self._thinking else None
        self._record["forced_token"] = NO_TOKEN if forced is None else forced
        if self._parser is not None and self._masker is not None:
            self._parser.may_trigger = self._thinking is None or not self._thinking.is_open
            self._masker.begin(ahead=ahead)


@lru_cache(maxsize=1)
def _infill_tables(vocabulary: Vocabulary) -> dict[str, NDArray[np.integer]]:
    pieces = [vocabulary.piece(token, special=False) for token in range(vocabulary.size)]
    return {
        "piece_bytes": np.frombuffer(b"".join(pieces), np.uint8),
        "piece_starts": np.cumsum([0, *map(len, pieces)], dtype=np.int64),
        "end_flags": np.isin(np.arange(vocabulary.size), list(vocabulary.end_tokens)).view(np.uint8),
    }


class Breakers:
    """DRY's sequence breakers are strings that end a repeat, wherever the tokens' edges fall."""

    def __init__(self, breakers: tuple[str, ...], vocabulary: Vocabulary, state: RequestState) -> None:
        self._breakers = {breaker.encode(errors="replace")[:MAX_BREAKER_BYTES] for breaker in breakers if breaker}
        self._vocabulary, self._record = vocabulary, state.record
        self._tail = b""
        for index, token in enumerate(state.prompt_history.tolist()):
            if self._follow(token):
                state.prompt_history[index] = ~token

    def accept(self, token: int) -> None:
        self._record["proposed_breaker"] = self._follow(token)

    def _follow(self, token: int) -> bool:
        """Updates the distance to the last breaker, and says whether the token holds a whole one."""
        piece = self._vocabulary.piece(token, special=True)
        text = self._tail + piece
        ending = [
            breaker for breaker in self._breakers if breaker in text[max(len(self._tail) - len(breaker) + 1, 0) :]
        ]
        self._record["dry_reach"] = 0 if ending else self._record["dry_reach"] + 1
        self._tail = text[-MAX_BREAKER_BYTES:]
        return any(breaker in piece for breaker in ending)
