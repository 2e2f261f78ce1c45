"""The memory that the sampler's Python and its kernel share."""

import numpy as np

BUCKET = 64  # logits under one maximum; a bucket's comparison with a threshold is one 64-bit mask

# The kernel's arguments. One address of a STATE follows for each row, or 0 to leave the row out.
LOGITS, ROW_BYTES, VOCABULARY_SIZE, SCRATCH, RESULTS, STATES = range(6)

# A row's result is its token, or one of these.
NOT_FINITE, NOTHING_LEFT = -1, -2

# A chain is a zero-ended string of llama.cpp's letters, with one of ours for a temperature of zero.
PENALTIES, DRY, TOP_N_SIGMA, TOP_K, TYPICAL, TOP_P, MIN_P, XTC, TEMPERATURE, INFILL, GREEDY = b"edskypmxtig"

PLAIN_DRAW, MIROSTAT_1, MIROSTAT_2, ADAPTIVE_DRAW = range(4)
NO_REPORT, RAW_REPORT, FINAL_REPORT = range(3)
NO_TOKEN = -1
GREEDY_TEMPERATURE = 1e-20  # dividing by less would saturate the logits, and so tie them

# Copied from `Sampling` under the same names.
WHOLE_OPTIONS = ("min_keep", "top_k", "repeat_last_n", "dry_allowed_length", "dry_penalty_last_n")
REAL_OPTIONS = (
    *("repeat_penalty", "frequency_penalty", "presence_penalty", "dry_multiplier", "dry_base", "top_n_sigma"),
    *("typical_p", "top_p", "min_p", "xtc_probability", "xtc_threshold", "temperature", "dynatemp_range"),
    *("dynatemp_exponent", "adaptive_target", "adaptive_decay", "mirostat_tau", "mirostat_eta"),
)

STATE = np.dtype(
    [
        *((name, np.int64) for name in WHOLE_OPTIONS),
        *((name, np.float64) for name in REAL_OPTIONS),
        ("seed", np.uint64),
        ("chain", np.int64),  # address
        ("draw", np.int64),
        ("bias_tokens", np.int64),  # address of int64s
        ("bias_values", np.int64),  # address of float64s
        ("bias_count", np.int64),
        ("position", np.int64),  # of the token being drawn
        ("redraws", np.int64),  # at this position, each of which takes a new random number
        ("stop_tokens", np.int64),  # address of int64s, which are banned before `first_stop_position`
        ("stop_count", np.int64),
        ("first_stop_position", np.int64),
        # What the draw has learnt: Mirostat's mu, or adaptive-p's mean probability.
        ("feedback", np.float64),
        # A draw is only proposed. The next draw accepts it, unless a grammar has withdrawn it meanwhile.
        ("proposed_token", np.int64),
        ("proposed_feedback", np.float64),
        ("proposed_breaker", np.int64),
        # Address of int32s: 2 * window of history, where a DRY breaker is ~token, then window of DRY's scratch.
        ("history", np.int64),
        ("history_tokens", np.int64),
        ("window", np.int64),
        ("dry_reach", np.int64),  # tokens since the last breaker
        ("keeps_row", np.int64),  # the logits will be needed again, so the chain works on a copy
        ("mask", np.int64),  # address of a bit for each token that a grammar allows, or 0
        ("shortlist", np.int64),  # address of int64s: the best tokens before the chain's first cut
        ("shortlist_wanted", np.int64),
        ("shortlist_count", np.int64),
        ("piece_bytes", np.int64),  # for the infill stage: address of all tokens' texts, end to end
        ("piece_starts", np.int64),  # address of int64s: where each token's begins, and the last one's ends
        ("end_flags", np.int64),  # address of a byte for each token: whether it ends generation
        ("infill_end", np.int64),  # the token that it gives when it is sure of no text
        ("forced_token", np.int64),
        ("report", np.int64),
        ("report_wanted", np.int64),
        ("report_count", np.int64),
        ("report_tokens", np.int64),  # address of int64s
        ("report_scores", np.int64),  # address of float64s: logarithms in a raw report, else probabilities
        ("drawn_score", np.float64),
        ("wants_rank", np.int64),  # of a forced token, in a raw report
        ("rank", np.int64),
    ],
    align=True,
)

# A worker's scratch is this many arrays of 8 bytes per token. Only the pages that a chain touches are committed.
SCRATCH_ARRAYS = 7
ARRAY_SPARE_TOKENS = 1024  # covers a last partial bucket, and the sort's histogram when the vocabulary is tiny
