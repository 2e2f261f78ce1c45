"""Decides how many prefill tokens a step may add to its decoding, from the times of the steps before it."""

import math
from collections import deque
from statistics import median_high
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_REMEMBERED_STEPS = 8  # of each kind
_RECENT_STEPS = 5
_DEEP_POSITION = 1024


class StepWork(NamedTuple):
    """What a step's time is made of. Depths are summed over its tokens: each attends to all before it."""

    steps: float = 1.0
    decode_tokens: float = 0.0
    decode_depth: float = 0.0
    prefill_tokens: float = 0.0
    prefill_depth: float = 0.0
    scored_tokens: float = 0.0  # of the prefill's: each also goes through the output head and a softmax

    def seconds_of(self, work: "StepWork") -> float:
        """Takes this one's fields as prices."""
        return sum(price * amount for price, amount in zip(self, work, strict=True))


# Rough proportions on a CPU, in prefill tokens. They decide only what the measurements leave open.
_USUAL_PRICES = np.array(
    StepWork(steps=6, decode_tokens=1.2, decode_depth=1e-3, prefill_tokens=1, prefill_depth=3e-4, scored_tokens=0.5)
)
_PRIOR_WEIGHT = 0.005
_LEAST_FACTOR = 0.02


def depth_of(first_position: int, tokens: int) -> float:
    return tokens * (first_position + tokens / 2)


def _ridge_towards_one(relative_times: NDArray[np.float64], ridge: float) -> NDArray[np.floating]:
    """Returns the factors, one per column, that bring each row's sum closest to 1."""
    normal_matrix = relative_times.T @ relative_times + ridge * np.eye(relative_times.shape[1])
    return np.linalg.solve(normal_matrix, relative_times.sum(axis=0) + ridge)


class CostModel:
    """Predicts how long a step takes on this machine."""

    def __init__(self) -> None:
        # Kept apart, so that a long stretch of one kind of step does not push out all that is known of the others.
        self._decodes: deque[tuple[float, ...]] = deque(maxlen=_REMEMBERED_STEPS)
        self._deep_prefills: deque[tuple[float, ...]] = deque(maxlen=_REMEMBERED_STEPS)
        self._prefills: deque[tuple[float, ...]] = deque(maxlen=2 * _REMEMBERED_STEPS)
        self.most_prefill_tokens = 0

    def record(self, work: StepWork, seconds: float) -> None:
        if seconds <= 0:
            return
        (self._prefills if work.prefill_tokens else self._decodes).append((*work, seconds))
        if work.prefill_depth > work.prefill_tokens * _DEEP_POSITION:
            self._deep_prefills.append((*work, seconds))
        self.most_prefill_tokens = max(self.most_prefill_tokens, int(work.prefill_tokens))

    def prices(self) -> StepWork | None:
        """Returns the seconds for one of each kind of work, or None before the first prefill."""
        if not self._prefills:
            return None
        measured = np.array([*self._decodes, *self._deep_prefills, *self._prefills])
        # Fitting relative errors leaves a step that was held up (a page fault, a lost core) almost no weight.
        relative_times = measured[:, :-1] * _USUAL_PRICES / measured[:, -1:]
        scale = 1 / median_high(relative_times.sum(axis=1).tolist())
        relative_times *= scale
        # Ridge regression towards 1: with few measured steps, each kind of work keeps its usual price.
        factors = _ridge_towards_one(relative_times, ridge=_PRIOR_WEIGHT)
        factors = np.maximum(factors, _LEAST_FACTOR)
        # Older steps give the proportions, but only the latest know how fast the machine is now.
        factors /= median_high((relative_times[-min(_RECENT_STEPS, len(self._prefills)) :] @ factors).tolist())
        return StepWork(*(factors * _USUAL_PRICES * scale).tolist())


# Smaller chunks spend their time reading weights, so a slow model overruns the budget rather than waste the machine.
_EFFICIENT_CHUNK_TOKENS = 64
LEAST_CHUNK_TOKENS = 32  # deep in a context, where attention is most of the work

_BUDGETS_WITH_NOBODY_DECODING = 2
# Prefill is owed a multiple of the time of its step's decoding, which grows with the line of prompts.
_PROMPTS_PER_MULTIPLE = 4
_LEAST_MULTIPLE = 1.2  # equal time, with room for a wrong estimate
_MOST_MULTIPLE = 6  # with more, steps grow so long that first tokens come later again
_STRETCH_TO_FINISH = 1.2


class PrefillBudget:
    def __init__(
        self, costs: CostModel, budget_ms: float, least_tokens: int, most_tokens: int, decoding: StepWork, prompts: int
    ) -> None:
        self._tokens_left = most_tokens
        self._spent_seconds = 0.0
        self._spent_tokens = 0
        self._least_tokens = least_tokens
        prices = costs.prices()
        # A prediction is trusted only a little way beyond what was measured.
        self._trusted_tokens = max(_EFFICIENT_CHUNK_TOKENS, 4 * costs.most_prefill_tokens)
        self._prices = prices or StepWork(steps=0, prefill_tokens=1)
        self.decode_seconds = self._prices.seconds_of(decoding) if decoding.decode_tokens else 0.0
        if not decoding.decode_tokens:
            budget_ms *= _BUDGETS_WITH_NOBODY_DECODING
        # The longer the line of prompts, the more first tokens every pause for decoding delays.
        multiple = min(max(prompts / _PROMPTS_PER_MULTIPLE, _LEAST_MULTIPLE), _MOST_MULTIPLE)
        self._fair_seconds = self.decode_seconds * multiple
        self._seconds = max(budget_ms / 1000, self._fair_seconds, _EFFICIENT_CHUNK_TOKENS * self._prices.prefill_tokens)

    @property
    def owed_seconds(self) -> float:
        """The time that is left because the step was full, if it is worth a step of its own."""
        left = self._seconds - self._spent_seconds
        return left if not self._tokens_left and left >= _EFFICIENT_CHUNK_TOKENS * self._prices.prefill_tokens else 0.0

    def hurry(self) -> None:
        """From here on, prompts get only the time that they are owed against decoding."""
        self.limit(self._fair_seconds)

    def limit(self, seconds: float) -> None:
        self._seconds = min(self._seconds, seconds)

    def go_on_with(self, owed_seconds: float) -> None:
        self._seconds = self._fair_seconds = owed_seconds

    def only_within(self, step_seconds: float) -> None:
        """From here on, prompts get only the time that leaves the whole step so short."""
        self.limit(step_seconds - self.decode_seconds)
        self._least_tokens = 0

    def end_with_a_pass(self, pass_tokens: int, decode_tokens: int, least_seconds: float) -> None:
        """Ends the step with the first pass over the weights that is full and ends after `least_seconds`."""
        least_tokens = (least_seconds - self.decode_seconds) / self._prices.prefill_tokens
        passes = math.ceil((decode_tokens + max(least_tokens, self._least_tokens)) / pass_tokens)
        self._tokens_left = min(self._tokens_left, passes * pass_tokens - decode_tokens)

    def take(self, first_position: int, wanted_tokens: int, *, scored: bool = False) -> int:
        """Spends what fits of a prompt's next `wanted_tokens`."""
        token_seconds = self._prices.prefill_tokens + scored * self._prices.scored_tokens
        tokens = self._tokens_within(self._seconds - self._spent_seconds, first_position, token_seconds)
        if not self._spent_tokens:
            tokens = max(tokens, self._least_tokens)
        tokens = min(tokens, self._trusted_tokens - self._spent_tokens)
        if wanted_tokens <= tokens * _STRETCH_TO_FINISH:  # a short tail would cost its request a whole step
            tokens = wanted_tokens
        tokens = max(0, min(tokens, self._tokens_left))
        self._tokens_left -= tokens
        self._spent_tokens += tokens
        depth = depth_of(first_position, tokens)
        self._spent_seconds += token_seconds * tokens + self._prices.prefill_depth * depth
        return tokens

    def _tokens_within(self, seconds: float, first_position: int, token_seconds: float) -> int:
        if seconds <= 0:
            return 0
        # Each token costs a little more than the one before, so this is the root of a quadratic.
        first = token_seconds + self._prices.prefill_depth * first_position
        return math.ceil(2 * seconds / (first + math.sqrt(first * first + 2 * self._prices.prefill_depth * seconds)))
