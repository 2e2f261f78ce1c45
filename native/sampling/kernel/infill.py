"""llama.cpp's stage for filling a gap: it ends the text readily, and goes on only with what the model is sure of."""

import math

from manyslot.native.sampling.kernel.candidates import Workspace, keep_all, top_logit, weigh
from manyslot.native.sampling.kernel.primitives import State, bytes_at, compiled, entry_of, int64s_at, token_of

END_PREFERENCE = 3  # the text ends once an end is a third as likely as the mean candidate
LEAST_PROBABILITY = 0.2
MOST_COMPARED = 512  # candidates, each with every other
DROPPED = -1.0  # in place of a weight


@compiled
def _is_end(work: Workspace, state: State, index: int) -> bool:
    return bool(bytes_at(state.end_flags)[token_of(work.entries[index])])


@compiled
def _begins(state: State, short: int, long: int) -> bool:
    """Whether one token's text is the start of the other's."""
    starts, text = int64s_at(state.piece_starts), bytes_at(state.piece_bytes)
    length = starts[short + 1] - starts[short]
    if not 0 < length <= starts[long + 1] - starts[long]:
        return False
    same = 0
    while same < length and text[starts[short] + same] == text[starts[long] + same]:
        same += 1
    return bool(same == length)


@compiled
def _merge_beginnings(work: Workspace, count: int, state: State) -> None:
    """Tokens that begin alike vote for the same text, so the likelier takes the other's weight."""
    weights = work.weights
    for short in range(count):
        for long in range(count):
            if weights[short] == DROPPED:
                break
            if long == short or weights[long] == DROPPED:
                continue
            if _begins(state, token_of(work.entries[short]), token_of(work.entries[long])):
                winner, loser = (long, short) if weights[long] > weights[short] else (short, long)
                weights[winner] += weights[loser]
                weights[loser] = DROPPED


@compiled
def _keep_ends_and_from(work: Workspace, count: int, state: State, least_weight: float) -> tuple[int, int, float]:
    """Returns how many candidates are left, how many of them are text, and their weight."""
    kept, texts, total = 0, 0, 0.0
    for index in range(count):
        weight, is_end = work.weights[index], _is_end(work, state, index)
        if weight >= (0.0 if is_end else least_weight):
            work.entries[kept], work.weights[kept] = work.entries[index], weight
            kept, texts, total = kept + 1, texts + (not is_end), total + weight
    return kept, texts, total


@compiled
def infill(work: Workspace, count: int, state: State) -> int:
    count = keep_all(work, count)
    best = work.entries[0]
    total = weigh(work, count, top_logit(work, count))
    end_weight = 0.0
    for index in range(count):
        end_weight += work.weights[index] * _is_end(work, state, index)
    if END_PREFERENCE * end_weight * count > total - end_weight:
        return _keep_ends_and_from(work, count, state, math.inf)[0]
    _merge_beginnings(work, min(count, MOST_COMPARED), state)
    count, texts, total = _keep_ends_and_from(work, count, state, LEAST_PROBABILITY * total)
    if texts:
        return _keep_ends_and_from(work, count, state, total / (texts + 1))[0]
    may_end = state.infill_end >= 0 and work.row[state.infill_end] > -math.inf  # llama.cpp would overrule a ban
    work.entries[0] = entry_of(0.0, state.infill_end) if may_end else best
    return 1
