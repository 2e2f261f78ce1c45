"""Seeded damage to a file. MANYSLOT_SEED=N replays one."""

import os
import struct
from contextlib import contextmanager

import pytest

EDGES = [0, 1, 2, 3, 31, 32, 255, 256, 2**16, 2**23, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**63 - 1, 2**63, 2**64 - 1]
runs = pytest.mark.parametrize("count", [120, pytest.param(4000, marks=pytest.mark.slow)])


def seeds(count):
    return [int(os.environ["MANYSLOT_SEED"])] if "MANYSLOT_SEED" in os.environ else range(count)


@contextmanager
def naming(seed):
    try:
        yield
    except Exception as error:
        raise AssertionError(f"MANYSLOT_SEED={seed} fails: {error!r}") from error


def damaged(content, places, random):
    content = bytearray(content)
    for at in random.choices(places, k=random.choice([1, 1, 2, 5])):
        edge, code = random.choice(EDGES), random.choice("BIQ")
        new = random.choice([random.randbytes(1), struct.pack(f"<{code}", edge % 256 ** struct.calcsize(code))])
        content[at : at + len(new)] = new
    return content
