"""The stages that lower the logits of tokens in the recent history: the penalties, and DRY."""

import math

import numpy as np

from manyslot.native.sampling.kernel.candidates import WHOLE_ROW, Workspace, set_logit, settled, sort
from manyslot.native.sampling.kernel.maths import exp, log
from manyslot.native.sampling.kernel.primitives import State, compiled, entry_of, int32s_at, logit_of, token_of
from manyslot.native.sampling.layout import PENALTIES

LARGEST_EXPONENT = 88.72283905206835  # the logarithm of the largest float32


@compiled
def remember(state: State, token: int) -> None:
    history = int32s_at(state.history)
    if state.history_tokens == 2 * state.window:
        for index in range(state.window):
            history[index] = history[state.window + index]
        state.history_tokens = state.window
    history[state.history_tokens] = ~token if state.proposed_breaker else token
    state.history_tokens += 1


@compiled
def _token_ago(state: State, distance: int) -> int:
    marked = int32s_at(state.history)[state.history_tokens - 1 - distance]
    return int(max(marked, ~marked))


@compiled
def _count_occurrences(work: Workspace, state: State, span: int) -> None:
    for distance in range(span):
        token = _token_ago(state, distance)
        if token < work.size:
            work.counts[token] += 1


@compiled
def _count_repeats(work: Workspace, state: State, span: int) -> None:
    """For each token, one more than the length of the longest repeat that it would extend.

    This is the Z algorithm on the history read backwards: `matched[d]` is how far the text that ends `d` tokens ago
    agrees with the text that ends now.
    """
    history, matched = int32s_at(state.history), int32s_at(state.history + 8 * state.window)
    last = state.history_tokens - 1
    box_start = box_end = 0
    for distance in range(1, span):
        length = min(box_end - distance, matched[distance - box_start]) if distance < box_end else 0
        while distance + length < span and history[last - length] == history[last - distance - length]:
            length += 1
        matched[distance] = length
        if distance + length > box_end:
            box_start, box_end = distance, distance + length
        length = min(length, state.dry_reach)
        follower = history[last - distance + 1]  # negative for a breaker, which is never penalised
        if length >= state.dry_allowed_length and 0 <= follower < work.size:
            work.counts[follower] = max(work.counts[follower], length + 1)


@compiled
def _penalised(state: State, stage: int, logit: np.float32, seen: int) -> np.float32:
    if stage == PENALTIES:
        scaled = logit / state.repeat_penalty if logit > 0 else logit * state.repeat_penalty
        return settled(scaled - seen * state.frequency_penalty - state.presence_penalty)
    exponent = min((seen - 1 - state.dry_allowed_length) * log(state.dry_base), LARGEST_EXPONENT)
    return settled(logit - state.dry_multiplier * exp(exponent))


@compiled
def penalise(work: Workspace, count: int, state: State, stage: int) -> None:
    span = min(state.history_tokens, state.repeat_last_n if stage == PENALTIES else state.dry_penalty_last_n)
    if stage == PENALTIES:
        _count_occurrences(work, state, span)
    elif span > state.dry_allowed_length:
        _count_repeats(work, state, span)
    for index in range(count):
        token = token_of(work.entries[index])
        if work.counts[token]:
            logit = _penalised(state, stage, logit_of(work.entries[index]), work.counts[token])
            work.entries[index] = entry_of(logit, token)
    for distance in range(span):
        token = _token_ago(state, distance)
        if token < work.size and work.counts[token]:
            if count == WHOLE_ROW and work.row[token] > -math.inf:
                set_logit(work, token, _penalised(state, stage, work.row[token], work.counts[token]))
            work.counts[token] = 0
    sort(work, work.entries, count)
