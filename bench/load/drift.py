"""Compares times on a shared host, whose speed drifts by far more than the differences that are looked for."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import median
from typing import TypeVar

T = TypeVar("T")
NEIGHBOURS = 3  # on either side
REFINEMENTS = 8


def repeats(seconds: float, fewest: int, most: int) -> Iterator[int]:
    """Counts on for as long as one more repeat is likely to end within `seconds`."""
    began = time.monotonic()
    for done in range(most):
        if done >= fewest and (time.monotonic() - began) * (done + 1) / done >= seconds:
            return
        yield done


def speed_ratio(subject: T, twin: T, seconds_of: Callable[[T], float], turns: Iterable[int]) -> float:
    """Returns the subject's speed over the twin's: the median over pairs in alternating order."""
    ratios = []
    for turn in turns:
        seconds = {each: seconds_of(each) for each in ((twin, subject) if turn % 2 else (subject, twin))}
        ratios.append(seconds[twin] / seconds[subject])
    return median(ratios)


def steady_seconds(samples: Sequence[tuple[int, float]]) -> dict[int, float]:
    """Returns each size's time at the host's median speed. `samples` are (size, seconds), taken in shuffled order.

    The host's speed at a sample is read from how far its neighbours in time lie from their own sizes' times.
    """
    slowness = [1.0] * len(samples)
    for _ in range(REFINEMENTS):
        by_size = defaultdict(list)
        for (size, seconds), slow in zip(samples, slowness, strict=True):
            by_size[size].append(seconds / slow)
        steady = {size: median(times) for size, times in sorted(by_size.items())}
        excess = [seconds / steady[size] for size, seconds in samples]
        slowness = [median(excess[max(0, at - NEIGHBOURS) : at + NEIGHBOURS + 1]) for at in range(len(samples))]
        usual = median(slowness)
        slowness = [slow / usual for slow in slowness]
    return steady
