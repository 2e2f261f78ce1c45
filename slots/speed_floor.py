"""Keeps streams above --min-tokens-per-second, from the times of their steps."""

from collections import deque
from collections.abc import Sequence
from statistics import median_high

_MARGIN = 1.1  # for wrong estimates, and the time between steps
_DECODE_SHARE = 0.8  # of the time between two tokens; prompts get the rest
_REMEMBERED_STEPS = 5
_POSITIONS_PER_STREAM = 1000  # attending to so many takes roughly as long as the rest of a stream's token


def _work(streams: int, depth: float) -> float:
    return streams + depth / _POSITIONS_PER_STREAM


class SpeedFloor:
    def __init__(self, tokens_per_second: float) -> None:
        self._gap_seconds = 1 / (_MARGIN * tokens_per_second)
        self._capacities: deque[float] = deque(maxlen=_REMEMBERED_STEPS)
        self._decode_seconds = self._slack_seconds = 0.0
        self._most_work = 0.0

    def has_room_beside(self, lengths: Sequence[int]) -> bool:
        """Takes the newcomer to be like the mean of these streams. One always runs, however slowly."""
        streams = len(lengths)
        return not streams or _work(streams, sum(lengths)) * (streams + 1) / streams <= self._most_work

    @property
    def prefill_seconds(self) -> float:
        """So long may the next step spend on prompts. After a chunk that took longer, it is negative for a while."""
        return self._slack_seconds + max(self._gap_seconds - self._decode_seconds, 0)

    def record_decoding(self, streams: int, depth: float, seconds: float) -> None:
        """Twice the streams take at most twice the time, so this approaches the true limit from below."""
        self._decode_seconds = seconds
        self._capacities.append(_work(streams, depth) * _DECODE_SHARE * self._gap_seconds / max(seconds, 1e-9))
        self._most_work = median_high(self._capacities)

    def record_step(self, seconds: float, *, decoded_all: bool, had_prompts: bool) -> None:
        saved = self._gap_seconds * decoded_all - seconds
        if not had_prompts:  # prompts advance even if the streams are too slow by themselves
            saved = max(saved, self._gap_seconds * (1 - _DECODE_SHARE) / 2)
        self._slack_seconds = min(self._slack_seconds + saved, self._gap_seconds)
