"""A back end is what computes for the engine: our own kernels, or llama.cpp's. This module has what they share.

The server names a back end as `module:function`. Only the engine's process imports it, and calls
`function(model_path, config)` for a `Backend`. So a benchmark or a test can serve over a runner of its own.
"""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Final, NamedTuple

from manyslot.native.errors import StartupError
from manyslot.native.tokeniser.vocabulary import Vocabulary
from manyslot.server.flags.config import Config
from manyslot.slots.drafts import MOST_DRAFT_TOKENS
from manyslot.slots.drafts.drafter import Drafter, DraftModel
from manyslot.slots.engine import EngineSettings
from manyslot.slots.runner import PAGE_TOKENS, Runner, Sampler

MOST_SCORED_LOGIT_BYTES: Final = 64 << 20
LEAST_SCORED_ROWS: Final = 4


class Backend(NamedTuple):
    runner: Runner
    sampler: Sampler
    vocabulary_size: int
    trained_tokens: int
    most_running: int | None = None
    description: Mapping[str, Any] = {"name": "native"}  # the `engine` of /props
    draft_types: tuple[str, ...] = ()  # none unless a token's logits are the same however many tokens follow it
    pulse: Callable[[], bytes] = bytes  # changes while a step makes progress, since one may take minutes
    drafter: Drafter | None = None
    draft_cache_bytes: int = 0  # what its KV and states take once they are full
    encodes: bool = False  # its runner takes only whole inputs, and gives only their embeddings
    pass_tokens: int | None = None  # in one pass over the weights, if not -ub
    least_chunk_tokens: int = EngineSettings.least_chunk_tokens
    during_next_run: Callable[[Callable[[], None]], None] | None = None  # does a chore while other threads compute


def engine_settings(config: Config, backend: Backend) -> EngineSettings:
    """Sizes a request's context, now that the back end has sized its pool."""
    reserved_tokens = backend.runner.pool_pages * PAGE_TOKENS  # -c, rounded up to whole pages
    pool_tokens = min(reserved_tokens, config.pool_tokens or reserved_tokens)
    context_tokens = min(pool_tokens, backend.trained_tokens, *config.request_limits(pool_tokens))
    if context_tokens < 2:
        raise StartupError(f"A request would have room for {context_tokens} tokens. Raise -c, or lower -np.")
    draft_limits = min(config.most_draft_tokens, MOST_DRAFT_TOKENS), config.least_draft_confidence
    return EngineSettings(
        config.slots,
        context_tokens,
        backend.vocabulary_size,
        config.batch_tokens,
        step_budget_ms=config.step_budget_ms or EngineSettings.step_budget_ms,
        most_running=backend.most_running,
        drafts=bool(backend.draft_types),
        draft_model=DraftModel(backend.drafter, *draft_limits) if backend.drafter else None,
        snapshot_bytes=config.snapshot_bytes,
        snapshots_per_request=config.checkpoints,
        encodes=backend.encodes,
        pass_tokens=None if backend.encodes else backend.pass_tokens or config.pass_tokens,
        min_tokens_per_second=config.min_tokens_per_second,
        least_chunk_tokens=backend.least_chunk_tokens,
    )


def scored_rows(spare_bytes: int, vocabulary_size: int) -> int:
    """Open requests get half of the spare memory. Scoring's logits get a quarter, as llama.cpp's are copied twice."""
    return max(min(spare_bytes // 4, MOST_SCORED_LOGIT_BYTES) // (4 * vocabulary_size), LEAST_SCORED_ROWS)


def rope_overrides(config: Config) -> dict[str, Any]:
    """Gives the fields of `Rope` that the flags replace. As in llama.cpp, 0 or a negative value keeps the model's."""
    nonzero = {
        "base": config.rope_base,
        "frequency_scale": config.rope_frequency_scale,
        "scaling": config.rope_scaling,
        "original_tokens": config.yarn_original_tokens,
    }
    nonnegative = {
        "yarn_extrapolation": config.yarn_extrapolation,
        "yarn_attention": config.yarn_attention,
        "yarn_fast_turns": config.yarn_beta_fast,
        "yarn_slow_turns": config.yarn_beta_slow,
    }
    given = {name: value for name, value in nonzero.items() if value}
    return given | {name: value for name, value in nonnegative.items() if value is not None and value >= 0}


def start_loading_vocabulary(path: Path, config: Config) -> Future[Vocabulary]:
    """Reads the sampler's vocabulary beside the weights: the file may be gone when a grammar first needs it.

    Call this before the workers start, or its thread inherits worker 0's one CPU.
    """
    thread = ThreadPoolExecutor(1, "vocabulary")
    loading = thread.submit(Vocabulary, path, config.overrides)
    thread.shutdown(wait=False)
    return loading
