"""The stages of llama.cpp's chain that cut the candidates down or reshape them. Each leaves at least one."""

import math

import numpy as np

from manyslot.native.sampling import layout
from manyslot.native.sampling.kernel.candidates import (
    LOGIT_LIMIT,
    WHOLE_ROW,
    Workspace,
    keep_all,
    keep_best,
    keep_from,
    scan,
    settled,
    sort,
    top_logit,
    weigh,
)
from manyslot.native.sampling.kernel.maths import log, power
from manyslot.native.sampling.kernel.primitives import (
    State,
    bytes_at,
    compiled,
    entry_of,
    int64s_at,
    logit_of,
    token_of,
)
from manyslot.native.sampling.kernel.repetition import penalise

FIRST_NUCLEUS_GUESS = 64
CHANCE_STEP = 1 / 2**53


@compiled
def _mixed(bits: np.uint64) -> np.uint64:
    """SplitMix64's step."""
    bits += np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@compiled
def chance(state: State, purpose: int) -> float:
    """A number in [0, 1) that depends only on the seed, the position and what it is for."""
    bits = _mixed(_mixed(_mixed(np.uint64(state.seed)) + np.uint64(state.position)) + np.uint64(purpose))
    return float(np.float64(bits >> np.uint64(11)) * CHANCE_STEP)


@compiled
def _entropy(work: Workspace, count: int, top: float, total: float) -> float:
    weighted_depth = 0.0
    for index in range(count):
        weighted_depth += work.weights[index] * (top - logit_of(work.entries[index]))
    return log(total) + weighted_depth / total


@compiled
def _top_n_sigma(work: Workspace, count: int, state: State) -> int:
    top = top_logit(work, count)
    tokens, depths, squares = 0, 0.0, 0.0
    for index in range(work.size if count == WHOLE_ROW else count):
        depth = top - (work.row[index] if count == WHOLE_ROW else logit_of(work.entries[index]))
        if depth < math.inf:
            tokens, depths, squares = tokens + 1, depths + depth, squares + depth * depth
    mean = depths / tokens
    return keep_from(work, count, top - state.top_n_sigma * math.sqrt(max(squares / tokens - mean * mean, 0.0)))


@compiled
def _typical(work: Workspace, count: int, state: State) -> int:
    count = keep_all(work, count)
    top = top_logit(work, count)
    total = weigh(work, count, top)
    typical_logit = top + log(total) - _entropy(work, count, top, total)
    for index in range(count):
        work.ranks[index] = entry_of(-abs(logit_of(work.entries[index]) - typical_logit), index)
    sort(work, work.ranks, count)
    kept, mass = 0, 0.0
    while kept < count and (kept < max(state.min_keep, 1) or mass <= state.typical_p * total):
        index = token_of(work.ranks[kept])
        mass += work.weights[index]
        work.ranks[kept] = work.entries[index]
        kept += 1
    for index in range(kept):
        work.entries[index] = work.ranks[index]
    sort(work, work.entries, kept)
    return kept


@compiled
def _top_p(work: Workspace, count: int, state: State) -> int:
    top = top_logit(work, count)
    wanted_mass = state.top_p * weigh(work, count, top)
    guess = FIRST_NUCLEUS_GUESS if count == WHOLE_ROW else count + 1
    while True:
        listed = keep_best(work, count, guess)
        if count == WHOLE_ROW:
            weigh(work, listed, top)
        mass = 0.0
        for index in range(listed):
            mass += work.weights[index]
            if mass >= wanted_mass and index + 1 >= state.min_keep:
                return index + 1
        if listed < guess:
            return listed
        guess = 8 * guess if 8 * guess <= work.buckets else work.size + 1


@compiled
def _min_p(work: Workspace, count: int, state: State) -> int:
    kept = keep_from(work, count, top_logit(work, count) + log(state.min_p))
    fewest = max(state.min_keep, 1)
    return kept if kept >= fewest else keep_best(work, count, fewest)


@compiled
def _xtc(work: Workspace, count: int, state: State) -> int:
    """Sometimes removes all the likely tokens but the least likely of them."""
    if chance(state, layout.XTC) >= state.xtc_probability:
        return count
    count = keep_all(work, count)
    least_weight = state.xtc_threshold * weigh(work, count, top_logit(work, count))
    removed = 0
    while removed + 1 < count and work.weights[removed + 1] >= least_weight:
        removed += 1
    if count - removed < state.min_keep:
        return count
    for index in range(count - removed):
        work.entries[index] = work.entries[index + removed]
    return count - removed


@compiled
def _temperature(work: Workspace, count: int, state: State) -> int:
    temperature = state.temperature
    if state.dynatemp_range > 0:
        count = keep_all(work, count)
        if count == 1:
            return count
        top = top_logit(work, count)
        spread = _entropy(work, count, top, weigh(work, count, top)) / log(count)
        coldest, hottest = max(temperature - state.dynatemp_range, 0.0), temperature + state.dynatemp_range
        temperature = coldest + (hottest - coldest) * power(spread, state.dynatemp_exponent)
    if not temperature > layout.GREEDY_TEMPERATURE:
        return keep_best(work, count, 1)
    for index in range(count):
        entry = work.entries[index]
        work.entries[index] = entry_of(settled(logit_of(entry) / temperature), token_of(entry))
    if count == WHOLE_ROW:
        scale, limit, row = np.float32(1 / temperature), np.float32(LOGIT_LIMIT), work.row
        for token in range(work.size):
            row[token] = min(max(row[token] * scale, -limit), limit) if row[token] > -math.inf else row[token]
        scan(work)
    return count


@compiled
def _shortlist(work: Workspace, state: State) -> None:
    state.shortlist_count = keep_best(work, WHOLE_ROW, state.shortlist_wanted)
    for index in range(state.shortlist_count):
        int64s_at(state.shortlist)[index] = token_of(work.entries[index])


@compiled
def run_chain(work: Workspace, state: State) -> int:
    stages = bytes_at(state.chain)
    count, index = WHOLE_ROW, 0
    while stages[index] == layout.PENALTIES or stages[index] == layout.DRY:
        penalise(work, count, state, stages[index])
        index += 1
    if state.shortlist_wanted:
        _shortlist(work, state)
    while stages[index]:
        stage = stages[index]
        if stage == layout.PENALTIES or stage == layout.DRY:
            penalise(work, count, state, stage)
        elif stage == layout.TOP_N_SIGMA:
            count = _top_n_sigma(work, count, state)
        elif stage == layout.TOP_K or stage == layout.GREEDY:
            count = keep_best(work, count, state.top_k if stage == layout.TOP_K else 1)
        elif stage == layout.TYPICAL:
            count = _typical(work, count, state)
        elif stage == layout.TOP_P:
            count = _top_p(work, count, state)
        elif stage == layout.MIN_P:
            count = _min_p(work, count, state)
        elif stage == layout.XTC:
            count = _xtc(work, count, state)
        else:
            count = _temperature(work, count, state)
        index += 1
    return count
