"""Refuses jobs that can never be served, before any stream begins."""

from collections.abc import Sequence
from typing import Final

from manyslot.server.errors import ApiError, field_error
from manyslot.server.updates import Job

FREE_N_PROBS: Final = 128
MAX_PROBABILITIES: Final = 1 << 18
MAX_COPIED_BYTES: Final = 32 << 20  # each result has its own copy of the settings, in the engine and in the reply


def check_job(job: Job, context_tokens: int, trained_tokens: int, slots: int) -> None:
    settings, prompt_tokens = job.settings, len(job.tokens)
    if not prompt_tokens:
        raise ApiError(400, "The prompt has no tokens. Send some text.")
    if prompt_tokens >= context_tokens:
        cure = "" if context_tokens >= trained_tokens else ", or start the server with a larger -c"
        raise ApiError(
            400,
            f"The prompt ({prompt_tokens} tokens) exceeds the available context size ({context_tokens} "
            f"tokens for prompt and answer together). Shorten the prompt{cure}.",
            kind="exceed_context_size_error",
            details={"n_prompt_tokens": prompt_tokens, "n_ctx": context_tokens},
        )
    if not 1 <= settings.completions <= slots:
        raise field_error("n", f"this, or n_cmpl, must be from 1 to {slots} (-np), but is {settings.completions}.")
    n_probs = settings.sampling.n_probs or 0
    most_tokens = context_tokens if settings.max_new_tokens is None else settings.max_new_tokens
    if n_probs > FREE_N_PROBS and n_probs * most_tokens * settings.completions > MAX_PROBABILITIES:
        raise field_error(
            "n_probs", f"over {FREE_N_PROBS}, n_probs times n_predict may be at most {MAX_PROBABILITIES:,}."
        )


def check_copies(jobs: Sequence[Job], results: int) -> None:
    if results > 1 and sum(job.settings.size_bytes * job.settings.completions for job in jobs) > MAX_COPIED_BYTES:
        raise ApiError(
            400,
            f"Repeated for each of {results:,} results, the logit biases, grammar and other settings come to over "
            f"{MAX_COPIED_BYTES >> 20} MiB. Ask for fewer results at a time.",
        )
