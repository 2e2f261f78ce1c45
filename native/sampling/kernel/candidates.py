"""The tokens still in the running, in one of two forms.

At first they are the whole row, with the maximum of each bucket beside it: a few logits can be changed cheaply, and
the best can be found by looking into a few buckets. The first stage that cuts them down leaves a list, best first.
Functions take and return the list's length, or WHOLE_ROW. A banned token is minus infinity in the row, and in no list.
"""

import math
from typing import NamedTuple

import numpy as np

from manyslot.native.sampling.kernel.maths import exp
from manyslot.native.sampling.kernel.primitives import (
    Float32s,
    Float64s,
    Int32s,
    Int64s,
    bucket_is_finite,
    bucket_mass,
    bucket_peak,
    compiled,
    entry_of,
    lanes_at_least,
    logit_of,
    lowest_bit,
)
from manyslot.native.sampling.layout import BUCKET

WHOLE_ROW = -1
LOWEST = float(np.finfo(np.float32).min)
LOGIT_LIMIT = 1e37  # two logits within it have a finite difference
INSERTION_SORT_ENTRIES = 96


class Workspace(NamedTuple):
    size: int
    buckets: int
    row: Float32s  # in whole buckets
    peaks: Float32s  # one per bucket
    entries: Int64s  # the list
    spare: Int64s
    ranks: Int64s
    weights: Float64s  # exp(logit - top) of each entry, or of each bucket
    counts: Int32s  # one per token, all zero between uses


@compiled
def settled(logit: float) -> np.float32:
    """Extreme options saturate, so that the chain makes no infinity or NaN of its own."""
    if logit > LOGIT_LIMIT:
        return np.float32(LOGIT_LIMIT)
    return np.float32(logit if logit > -LOGIT_LIMIT else -LOGIT_LIMIT)


@compiled
def scan(work: Workspace) -> bool:
    """The one pass over the row. Finds each bucket's peak, and says whether every logit is finite."""
    finite = True
    for bucket in range(work.buckets):
        work.peaks[bucket] = bucket_peak(work.row, bucket)
        finite &= bucket_is_finite(work.row, bucket)
    return finite


@compiled
def set_logit(work: Workspace, token: int, logit: np.float32) -> None:
    bucket = token // BUCKET
    peak_moves = logit > work.peaks[bucket] or work.row[token] == work.peaks[bucket]
    work.row[token] = logit
    if peak_moves:
        work.peaks[bucket] = bucket_peak(work.row, bucket)


@compiled
def top_logit(work: Workspace, count: int) -> float:
    if count != WHOLE_ROW:
        return float(logit_of(work.entries[0]))
    top = np.float32(-math.inf)
    for bucket in range(work.buckets):
        if work.peaks[bucket] > top:
            top = work.peaks[bucket]
    return float(top)


@compiled
def weigh(work: Workspace, count: int, top: float) -> float:
    """Fills `weights` and returns their sum."""
    total = 0.0
    if count == WHOLE_ROW:
        for bucket in range(work.buckets):
            work.weights[bucket] = bucket_mass(work.row, bucket, top)
            total += work.weights[bucket]
    for index in range(count):
        work.weights[index] = exp(logit_of(work.entries[index]) - top)
    for index in range(count):  # apart, so that the loop above becomes vector code
        total += work.weights[index]
    return total


@compiled
def rank_of(work: Workspace, token: int) -> int:
    """The token's place in the whole row, from 1, as `sort` would order it."""
    logit, rank = work.row[token], 1
    for bucket in range(work.buckets):
        if work.peaks[bucket] >= logit:
            for other in range(bucket * BUCKET, (bucket + 1) * BUCKET):
                rank += (work.row[other] > logit) | ((work.row[other] == logit) & (other < token))
    return rank


@compiled
def _digit(entry: int, shift: int) -> int:
    """A byte of a key that rises as the logit falls."""
    return ((entry ^ (~(entry >> 63) & 0x7FFFFFFF00000000)) >> shift) & 255


@compiled
def sort(work: Workspace, entries: Int64s, count: int) -> None:
    """Best first, ties in their order. Uses `spare` and `counts`."""
    if count <= INSERTION_SORT_ENTRIES:
        for index in range(1, count):
            entry, place = entries[index], index
            while place > 0 and logit_of(entries[place - 1]) < logit_of(entry):
                entries[place] = entries[place - 1]
                place -= 1
            entries[place] = entry
        return
    source, target, places = entries, work.spare, work.counts
    for shift in range(32, 64, 8):
        for index in range(count):
            places[_digit(source[index], shift)] += 1
        before = 0
        for digit in range(256):
            before, places[digit] = before + places[digit], before
        for index in range(count):
            digit = _digit(source[index], shift)
            target[places[digit]] = source[index]
            places[digit] += 1
        for digit in range(256):
            places[digit] = 0
        source, target = target, source


@compiled
def keep_from(work: Workspace, count: int, lowest: float) -> int:
    """Lists the candidates whose logit is at least `lowest`."""
    threshold = np.float32(lowest if lowest > LOWEST else LOWEST)
    kept = 0
    if count != WHOLE_ROW:
        while kept < count and logit_of(work.entries[kept]) >= threshold:
            kept += 1
        return kept
    for bucket in range(work.buckets):
        if work.peaks[bucket] >= threshold:
            lanes = lanes_at_least(work.row, bucket, threshold)
            while lanes:
                token = bucket * BUCKET + lowest_bit(lanes)
                work.entries[kept] = entry_of(work.row[token], token)
                kept += 1
                lanes &= lanes - 1
    sort(work, work.entries, kept)
    return kept


@compiled
def _nth_peak(work: Workspace, rank: int) -> float:
    """Keeps the highest peaks so far in a heap whose root is the lowest of them."""
    heap = work.weights
    for index in range(rank):
        heap[index] = -math.inf
    for bucket in range(work.buckets):
        peak = work.peaks[bucket]
        if peak > heap[0]:
            parent, child = 0, 1
            while child < rank:
                if child + 1 < rank:
                    child += heap[child + 1] < heap[child]
                if heap[child] >= peak:
                    break
                heap[parent] = heap[child]
                parent, child = child, 2 * child + 1
            heap[parent] = peak
    return float(heap[0])


@compiled
def keep_best(work: Workspace, count: int, wanted: int) -> int:
    """Lists the `wanted` best candidates, or all if there are fewer. `wanted` is positive. Overwrites `weights`."""
    if count == WHOLE_ROW:
        # So many buckets reach the `wanted`th highest peak, so nothing below it is among the best.
        count = keep_from(work, count, _nth_peak(work, wanted) if wanted <= work.buckets else -math.inf)
    return min(count, wanted)


@compiled
def keep_all(work: Workspace, count: int) -> int:
    return keep_from(work, count, -math.inf) if count == WHOLE_ROW else count
