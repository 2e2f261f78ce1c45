"""What a dialect hears about each answer: new text, perhaps progress, then one result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from manyslot.server.generation.options import Options
from manyslot.server.generation.scores import PromptScores
from manyslot.slots.events import Token, token_of


class Stop(StrEnum):
    TOKEN = "eos"  # an end token, or one of `stop_tokens`
    STRING = "word"
    LIMIT = "limit"


class Timings(NamedTuple):
    cached_tokens: int
    computed_tokens: int
    prompt_ms: float
    predicted_tokens: int
    predicted_ms: float
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    def as_json(self) -> dict[str, float]:
        """llama.cpp's `timings`. The first token's time belongs to the prompt."""
        gaps = max(self.predicted_tokens - 1, 0)
        drafts = {"draft_n": self.drafted_tokens, "draft_n_accepted": self.accepted_tokens}
        return {
            "cache_n": self.cached_tokens,
            "prompt_n": self.computed_tokens,
            "prompt_ms": self.prompt_ms,
            "prompt_per_token_ms": ratio(self.prompt_ms, self.computed_tokens),
            "prompt_per_second": ratio(1000 * self.computed_tokens, self.prompt_ms),
            "predicted_n": self.predicted_tokens,
            "predicted_ms": self.predicted_ms,
            "predicted_per_token_ms": ratio(self.predicted_ms, gaps),
            "predicted_per_second": ratio(1000 * gaps, self.predicted_ms),
            **(drafts if self.drafted_tokens else {}),
        }


def ratio(amount: float, divisor: float) -> float:
    return amount / divisor if divisor else 0.0


class TokenLog(Sequence[Token]):
    """Keeps an answer's tokens as plain tuples. Named ones would stay in every full garbage collection's walk."""

    def __init__(self) -> None:
        self.plain: list[tuple[Any, ...]] = []

    def __len__(self) -> int:
        return len(self.plain)

    def __iter__(self) -> Iterator[Token]:
        return map(token_of, self.plain)

    @overload
    def __getitem__(self, index: int) -> Token: ...
    @overload
    def __getitem__(self, index: slice) -> list[Token]: ...
    def __getitem__(self, index: int | slice) -> Token | list[Token]:
        return list(map(token_of, self.plain[index])) if isinstance(index, slice) else token_of(self.plain[index])


@dataclass(slots=True)
class NewText:
    """New text, in whole characters and perhaps empty. Joined, an index's pieces equal its result's text."""

    index: int
    text: str
    tokens: Sequence[Token]  # one, unless those before it ended inside a character
    predicted_tokens: int  # so far
    last: bool  # the next update is this index's result


@dataclass(slots=True)
class PromptProgress:
    """Only with `return_progress`."""

    index: int
    total_tokens: int
    cached_tokens: int
    processed_tokens: int
    elapsed_ms: float

    def as_json(self) -> dict[str, int]:
        """llama.cpp's `prompt_progress`."""
        amounts = (self.total_tokens, self.cached_tokens, self.processed_tokens, round(self.elapsed_ms))
        return dict(zip(("total", "cache", "processed", "time_ms"), amounts, strict=True))


@dataclass(slots=True)
class Result:
    index: int
    prompt: Sequence[int]
    options: Options
    slot: int
    seed: int  # the one really used
    text: str
    tokens: Sequence[Token]  # all that were sampled, the end token and the stop string's included
    visible_tokens: Sequence[Token]  # those that begin before the stop string
    stop: Stop
    stop_string: str
    truncated: bool  # the context is full
    timings: Timings
    elapsed_s: float  # since arrival
    embedding: NDArray[np.float32] | None  # rows, not normalised; only with `options.pooling`
    prompt_scores: PromptScores | None  # only with `options.scoring`

    @property
    def token_entries(self) -> int:
        """The drawn and scored tokens and their listed alternatives: a measure of the work of writing the reply."""
        scored = self.prompt_scores.entries if self.prompt_scores else 0
        return scored + len(self.tokens) * (1 + (self.options.sampling.n_probs or 0))


Update = NewText | PromptProgress | Result
