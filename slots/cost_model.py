"""Predicts how long a step takes on this machine, from the steps that it has just run."""

from collections import deque
from statistics import median_high
from typing import NamedTuple

import numpy as np

_REMEMBERED_STEPS = 8  # of each kind
_RECENT_STEPS = 5
_DEEP_POSITION = 1024


class StepWork(NamedTuple):
    """What a step's time is made of. Depths are summed over its tokens: each attends to all before it."""

    steps: float = 1.0
    generated_tokens: float = 0.0
    generated_depth: float = 0.0
    prompt_tokens: float = 0.0
    prompt_depth: float = 0.0


# Rough proportions on a CPU, in prompt tokens. They decide only what the measurements leave open.
_USUAL_PRICES = np.array(
    StepWork(steps=6, generated_tokens=1.2, generated_depth=1e-3, prompt_tokens=1, prompt_depth=3e-4)
)
_TRUST_IN_USUAL_PRICES = 0.005
_LEAST_SHARE_OF_USUAL_PRICE = 0.02


def depth_of(first_position: int, tokens: int) -> float:
    return tokens * (first_position + tokens / 2)


class CostModel:
    def __init__(self) -> None:
        # Kept apart, so that a long stretch of one kind of step does not push out all that is known of the others.
        self._generation: deque[tuple[float, ...]] = deque(maxlen=_REMEMBERED_STEPS)
        self._deep_prompts: deque[tuple[float, ...]] = deque(maxlen=_REMEMBERED_STEPS)
        self._prompts: deque[tuple[float, ...]] = deque(maxlen=2 * _REMEMBERED_STEPS)
        self.most_prompt_tokens = 0

    def record(self, work: StepWork, seconds: float) -> None:
        if seconds <= 0:
            return
        (self._prompts if work.prompt_tokens else self._generation).append((*work, seconds))
        if work.prompt_depth > work.prompt_tokens * _DEEP_POSITION:
            self._deep_prompts.append((*work, seconds))
        self.most_prompt_tokens = max(self.most_prompt_tokens, int(work.prompt_tokens))

    def prices(self) -> StepWork | None:
        """Seconds for one of each kind of work, or None before the first step."""
        if not self._prompts:
            return None
        measured = np.array([*self._generation, *self._deep_prompts, *self._prompts])
        # Fitting relative errors leaves a step that was held up (a page fault, a lost core) almost no weight.
        shares = measured[:, :-1] * _USUAL_PRICES / measured[:, -1:]
        scale = 1 / median_high(shares.sum(axis=1).tolist())
        shares *= scale
        pull = _TRUST_IN_USUAL_PRICES
        factors = np.linalg.solve(shares.T @ shares + pull * np.eye(len(_USUAL_PRICES)), shares.sum(axis=0) + pull)
        factors = np.maximum(factors, _LEAST_SHARE_OF_USUAL_PRICE)
        # Older steps give the proportions, but only the latest know how fast the machine is now.
        factors /= median_high((shares[-min(_RECENT_STEPS, len(self._prompts)) :] @ factors).tolist())
        return StepWork(*(factors * _USUAL_PRICES * scale).tolist())
