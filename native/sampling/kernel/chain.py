"""llama.cpp's sampler chain. Each stage cuts or reshapes the candidates and leaves at least one; the last draws."""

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
from manyslot.native.sampling.kernel.infill import infill
from manyslot.native.sampling.kernel.maths import exp, log, power
from manyslot.native.sampling.kernel.primitives import (
    LN_2,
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
MIROSTAT_FIT_TOKENS = 100
ADAPTIVE_WIDTH, ADAPTIVE_PEAK, ADAPTIVE_SHARPNESS = 0.3, 5.0, 10.0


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
        elif stage == layout.INFILL:
            count = infill(work, count, state)
        else:
            count = _temperature(work, count, state)
        index += 1
    return count


@compiled
def _mirostat_1(work: Workspace, count: int, state: State) -> int:
    """Fits Zipf's law to the best tokens, and keeps as many as give the wanted surprise under it."""
    products = squares = 0.0
    for index in range(keep_best(work, count, MIROSTAT_FIT_TOKENS) - 1):
        rank_step = log((index + 2) / (index + 1))
        products += rank_step * (logit_of(work.entries[index]) - logit_of(work.entries[index + 1]))
        squares += rank_step * rank_step
    slope = products / squares
    wanted = power((slope - 1) * power(2.0, state.feedback) / (1 - power(work.size, 1 - slope)), 1 / slope)
    return keep_best(work, count, int(min(wanted, work.size)) if wanted >= 1 else 1)


@compiled
def _mirostat_2(work: Workspace, count: int, state: State) -> int:
    top = top_logit(work, count)
    lowest = top + log(weigh(work, count, top)) - state.feedback * LN_2
    return keep_from(work, count, lowest) if lowest <= top else keep_best(work, count, 1)


@compiled
def _favour_the_target(work: Workspace, count: int, state: State) -> int:
    """Adaptive-p. Leaves each token's former probability in the row, which a list no longer needs."""
    count = keep_all(work, count)
    total = weigh(work, count, top_logit(work, count))
    target = min(max(2 * state.adaptive_target - state.feedback, 0.0), 1.0)
    for index in range(count):
        token, probability = token_of(work.entries[index]), work.weights[index] / total
        distance = abs(probability - target) / ADAPTIVE_WIDTH
        work.row[token] = probability
        work.entries[index] = entry_of(ADAPTIVE_PEAK - ADAPTIVE_SHARPNESS * distance * distance / (1 + distance), token)
    sort(work, work.entries, count)
    return count


@compiled
def prepare_draw(work: Workspace, count: int, state: State) -> int:
    if state.draw == layout.MIROSTAT_1:
        return _mirostat_1(work, count, state)
    if state.draw == layout.MIROSTAT_2:
        return _mirostat_2(work, count, state)
    if state.draw == layout.ADAPTIVE_DRAW:
        return _favour_the_target(work, count, state)
    return count


@compiled
def _index_at(work: Workspace, count: int, mass: float) -> tuple[int, float]:
    """Which weight lies `mass` along them all, and how far into it. Rounding never selects a weight of zero."""
    chosen, within = 0, 0.0
    for index in range(count):
        if work.weights[index] > 0:
            chosen, within = index, mass
            mass -= work.weights[index]
            if mass < 0:
                break
    return chosen, within


@compiled
def draw_entry(work: Workspace, count: int, state: State, top: float, total: float) -> int:
    """Needs the candidates weighed."""
    mass = chance(state, -state.redraws) * total  # a stage's purpose is its letter, which is positive
    index, within = _index_at(work, work.buckets if count == WHOLE_ROW else count, mass)
    if count != WHOLE_ROW:
        return int(work.entries[index])
    for lane in range(layout.BUCKET):
        work.weights[lane] = exp(work.row[index * layout.BUCKET + lane] - top)
    token = index * layout.BUCKET + _index_at(work, layout.BUCKET, within)[0]
    return int(entry_of(work.row[token], token))


@compiled
def feedback_after(work: Workspace, state: State, token: int, logprob: float) -> float:
    if state.draw == layout.ADAPTIVE_DRAW:
        return float(state.adaptive_decay * state.feedback + (1 - state.adaptive_decay) * work.row[token])
    surprise_bits = -logprob / LN_2
    return float(state.feedback - state.mirostat_eta * (surprise_bits - state.mirostat_tau))
