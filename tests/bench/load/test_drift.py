"""Times taken on a simulated host whose speed swings by a factor of two."""

import time
from random import Random

import pytest

from manyslot.bench.load.drift import repeats, steady_seconds


def drifting_samples(true_seconds, rounds, random):
    samples, slowness = [], 1.0
    for _ in range(rounds):
        for size in random.sample(list(true_seconds), len(true_seconds)):
            if random.random() < 0.03:
                slowness = random.uniform(1, 2)
            stall = 3 if random.random() < 0.03 else 1
            samples.append((size, true_seconds[size] * slowness * stall * random.gauss(1, 0.01)))
    return samples


@pytest.mark.parametrize("seed", range(10))
def test_drift_cancels_and_a_real_bump_stays(seed):
    true_seconds = {size: size * (1.08 if size == 17 else 1) for size in range(1, 65)}
    steady = steady_seconds(drifting_samples(true_seconds, 8, Random(seed)))
    scales = [steady[size] / seconds for size, seconds in true_seconds.items()]
    assert max(scales) / min(scales) < 1.04


@pytest.mark.parametrize(("each_seconds", "expected"), [(0.1, 8), (3, 3), (60, 2)])
def test_cheap_things_are_repeated_more_often(monkeypatch, each_seconds, expected):
    done = []
    monkeypatch.setattr(time, "monotonic", lambda: len(done) * each_seconds)
    for index in repeats(10, 2, 8):
        done.append(index)
    assert done == list(range(expected))
