"""Gathers the log-probabilities of a prompt's own tokens, as the engine computes them chunk by chunk."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from manyslot.slots.events import Probabilities, Scores
from manyslot.slots.request import Scoring


class ScoredToken(NamedTuple):
    token: int
    probabilities: Probabilities | None = None
    rank: int = 0


class PromptScores:
    """The answers to one prompt share this. It holds arrays, which become objects only while a reply is written."""

    def __init__(self, tokens: Sequence[int], scoring: Scoring) -> None:
        self._tokens, self._first_position = tokens, scoring.first_position
        self._chunks: list[Scores] = []
        self.missing_tokens = max(len(tokens) - scoring.first_position, 0)
        self.entries = self.missing_tokens * (1 + scoring.alternatives)

    def add(self, chunk: Scores) -> None:
        self._chunks.append(chunk)
        self.missing_tokens -= len(chunk.logprobs)

    def tokens(self, alternatives: int) -> Iterator[ScoredToken]:
        """Every dialect begins with the token before the first scored one, which has no probabilities."""
        yield from map(ScoredToken, self._tokens[self._first_position - 1 : self._first_position])
        position = self._first_position
        for chunk in self._chunks:
            columns = (
                chunk.logprobs,
                chunk.ranks,
                chunk.top_tokens[:, :alternatives],
                chunk.top_logprobs[:, :alternatives],
            )
            for logprob, rank, top_tokens, top_logprobs in zip(*columns, strict=True):
                top = tuple(zip(top_tokens.tolist(), top_logprobs.tolist(), strict=True))
                yield ScoredToken(self._tokens[position], Probabilities(float(logprob), top), int(rank))
                position += 1
