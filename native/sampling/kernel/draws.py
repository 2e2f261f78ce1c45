"""The end of the chain: one candidate is drawn, plainly or by a rule that learns from its draws."""

from manyslot.native.sampling import layout
from manyslot.native.sampling.kernel.candidates import (
    WHOLE_ROW,
    Workspace,
    keep_all,
    keep_best,
    keep_from,
    sort,
    top_logit,
    weigh,
)
from manyslot.native.sampling.kernel.chain import chance
from manyslot.native.sampling.kernel.maths import exp, log, power
from manyslot.native.sampling.kernel.primitives import LN_2, State, compiled, entry_of, logit_of, token_of

MIROSTAT_FIT_TOKENS = 100
ADAPTIVE_WIDTH, ADAPTIVE_PEAK, ADAPTIVE_SHARPNESS = 0.3, 5.0, 10.0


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
