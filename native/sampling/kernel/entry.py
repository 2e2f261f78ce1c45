"""The kernel itself: one row of logits in, one token out."""

import math

import llvmlite.binding as llvm
import numba
import numpy as np

from manyslot.native.sampling import layout
from manyslot.native.sampling.kernel.candidates import (
    WHOLE_ROW,
    Workspace,
    keep_best,
    rank_of,
    scan,
    set_logit,
    settled,
    top_logit,
    weigh,
)
from manyslot.native.sampling.kernel.chain import draw_entry, feedback_after, prepare_draw, run_chain
from manyslot.native.sampling.kernel.maths import exp, log
from manyslot.native.sampling.kernel.primitives import (
    OPTIONS,
    Float32s,
    Int64s,
    State,
    bytes_at,
    compiled,
    entry_of,
    float32s_at,
    float64s_at,
    int32s_at,
    int64s_at,
    logit_of,
    signature_of,
    state_at,
    token_of,
)
from manyslot.native.sampling.kernel.repetition import remember


@compiled
def _accept_proposal(state: State) -> None:
    if state.proposed_token != layout.NO_TOKEN:
        if state.window:
            remember(state, state.proposed_token)
        state.feedback = state.proposed_feedback
        state.position += 1
        state.proposed_token = layout.NO_TOKEN


@compiled
def _lay_out(logits: Float32s, size: int, scratch: int, worker: int, copies: bool) -> Workspace:
    array_bytes = 8 * (size + layout.ARRAY_SPARE_TOKENS)
    first = scratch + worker * layout.SCRATCH_ARRAYS * array_bytes
    buckets = (size + layout.BUCKET - 1) // layout.BUCKET
    row = logits
    if copies or size % layout.BUCKET:
        row = float32s_at(first)
        for token in range(size):
            row[token] = logits[token]
        for token in range(size, buckets * layout.BUCKET):
            row[token] = 0  # finite for the scan, and banned after it
    return Workspace(
        size,
        buckets,
        row,
        float32s_at(first + array_bytes),
        int64s_at(first + 2 * array_bytes),
        int64s_at(first + 3 * array_bytes),
        int64s_at(first + 4 * array_bytes),
        float64s_at(first + 5 * array_bytes),
        int32s_at(first + 6 * array_bytes),
    )


@compiled
def _apply_bias(work: Workspace, state: State) -> None:
    tokens, values = int64s_at(state.bias_tokens), float64s_at(state.bias_values)
    for index in range(state.bias_count):
        token, bias = tokens[index], values[index]
        if 0 <= token < work.size and work.row[token] > -math.inf:
            set_logit(work, token, settled(work.row[token] + bias) if bias > -math.inf else np.float32(bias))


@compiled
def _ban_stops(work: Workspace, state: State) -> None:
    """Unless nothing else is left, as at the end of a grammar."""
    tokens = int64s_at(state.stop_tokens)
    banned = 0
    for index in range(state.stop_count):
        token = tokens[index]
        if 0 <= token < work.size:
            work.entries[banned] = entry_of(work.row[token], token)
            banned += 1
            set_logit(work, token, np.float32(-math.inf))
    if top_logit(work, WHOLE_ROW) == -math.inf:
        for index in range(banned):
            set_logit(work, token_of(work.entries[index]), logit_of(work.entries[index]))


@compiled
def _apply_mask(work: Workspace, state: State) -> None:
    allowed = bytes_at(state.mask)
    for first in range(0, work.buckets * layout.BUCKET, 8):
        bits = allowed[first // 8]
        for lane in range(8):
            work.row[first + lane] = work.row[first + lane] if (bits >> lane) & 1 else np.float32(-math.inf)
    scan(work)


@compiled
def _score(state: State, logprob: float) -> float:
    return exp(logprob) if state.report == layout.FINAL_REPORT else logprob


@compiled
def _report_best(work: Workspace, count: int, state: State, top: float, log_total: float) -> None:
    state.report_count = keep_best(work, count, state.report_wanted) if state.report_wanted else 0
    for index in range(state.report_count):
        int64s_at(state.report_tokens)[index] = token_of(work.entries[index])
        float64s_at(state.report_scores)[index] = _score(state, logit_of(work.entries[index]) - top - log_total)


@compiled
def _choose(work: Workspace, state: State) -> int:
    state.proposed_feedback = state.feedback
    if state.forced_token != layout.NO_TOKEN:
        if state.report == layout.FINAL_REPORT:
            work.entries[0] = entry_of(0.0, state.forced_token)
            _report_best(work, 1, state, 0.0, 0.0)
        state.drawn_score = _score(state, 0.0)
        return int(state.forced_token)
    _apply_bias(work, state)
    if (state.mask or state.bias_count >= work.size) and top_logit(work, WHOLE_ROW) == -math.inf:
        return layout.NOTHING_LEFT
    if state.position < state.first_stop_position:
        _ban_stops(work, state)
    count = prepare_draw(work, run_chain(work, state), state)
    top = top_logit(work, count)
    total = weigh(work, count, top)
    entry = draw_entry(work, count, state, top, total)
    log_total = log(total)
    logprob = logit_of(entry) - top - log_total
    state.drawn_score = _score(state, logprob)
    state.proposed_feedback = feedback_after(work, state, token_of(entry), logprob)
    if state.report == layout.FINAL_REPORT:
        _report_best(work, count, state, top, log_total)
    return int(token_of(entry))


@compiled
def _sample(work: Workspace, state: State, logits: Float32s) -> int:
    if not scan(work):
        return layout.NOT_FINITE
    for token in range(work.size, work.buckets * layout.BUCKET):
        set_logit(work, token, np.float32(-math.inf))
    if state.mask:
        _apply_mask(work, state)
    top = log_total = 0.0
    if state.report == layout.RAW_REPORT:
        top = top_logit(work, WHOLE_ROW)
        log_total = log(weigh(work, WHOLE_ROW, top))
        _report_best(work, WHOLE_ROW, state, top, log_total)
        if state.wants_rank:
            state.rank = rank_of(work, state.forced_token)
    token = _choose(work, state)
    if token >= 0:
        state.proposed_token = token
        if state.report == layout.RAW_REPORT:
            state.drawn_score = logits[token] - top - log_total
    return token


def _sample_row(arguments: Int64s, tile: int, worker: int) -> None:
    if not arguments[layout.STATES + tile]:
        return
    state = state_at(arguments[layout.STATES + tile])
    logits = float32s_at(arguments[layout.LOGITS] + tile * arguments[layout.ROW_BYTES])
    _accept_proposal(state)
    work = _lay_out(logits, arguments[layout.VOCABULARY_SIZE], arguments[layout.SCRATCH], worker, state.keeps_row != 0)
    int64s_at(arguments[layout.RESULTS])[tile] = _sample(work, state, logits)


def build_ir(name: str) -> str:
    """LLVM IR that exports only `void name(int64 *arguments, int64 tile, int64 worker)`, and needs only libc."""
    kernel = numba.cfunc(signature_of(_sample_row), **OPTIONS)(_sample_row)
    module = llvm.parse_assembly(kernel.inspect_llvm())
    for value in (*module.functions, *module.global_variables):
        if value.name == kernel.native_name:
            value.name = name
        elif not value.is_declaration:
            value.linkage = "internal"
    # Once the functions are internal, LLVM sees that none fails, and drops the wrapper's calls into Python.
    builder = llvm.create_pass_builder(
        llvm.Target.from_default_triple().create_target_machine(), llvm.create_pipeline_tuning_options()
    )
    passes = llvm.create_new_module_pass_manager()
    passes.add_ipsccp_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, builder)
    return str(module)
