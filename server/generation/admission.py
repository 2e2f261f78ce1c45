"""Refuses jobs that can never be served, before any stream begins."""

from collections.abc import Sequence
from typing import Final

from manyslot.server.errors import ApiError, field_error
from manyslot.server.generation.choice import bytes_per_token
from manyslot.server.generation.memory import Account
from manyslot.server.generation.updates import Job
from manyslot.server.model.facts import ModelFacts
from manyslot.slots.request import Pooling

FREE_N_PROBS: Final = 128
MAX_PROBABILITIES: Final = 1 << 18
MAX_COPIED_BYTES: Final = 32 << 20  # each result has its own copy of the settings, in the engine and in the reply
MAX_SALT_CHARACTERS: Final = 1 << 16  # a slot keeps its last one
PROMPT_TOKEN_BYTES: Final = 16  # in both processes, and on the way between them
RESULT_BYTES: Final = 8192
EMBEDDING_VALUE_BYTES: Final = 24  # as a float and as text


def check_jobs(jobs: Sequence[Job], context_tokens: int, model: ModelFacts, slots: int, account: Account) -> None:
    """Also sets aside the memory that they are sure to need."""
    held_bytes = copied_bytes = sure_bytes = probabilities = results = 0
    for index, job in enumerate(jobs):
        try:
            _check_job(job, context_tokens, model.trained_tokens, slots)
        except ApiError as error:
            raise about_input(error, index, len(jobs)) from None
        settings, prompt_tokens = job.settings, len(job.tokens)
        results += settings.completions
        copied_bytes += settings.size_bytes * settings.completions
        held_bytes += prompt_tokens * PROMPT_TOKEN_BYTES + RESULT_BYTES * settings.completions
        if settings.pooling is not None:
            rows = prompt_tokens if settings.pooling is Pooling.NONE else 1
            held_bytes += rows * model.embedding_width * EMBEDDING_VALUE_BYTES
        limit = context_tokens if settings.max_new_tokens is None else settings.max_new_tokens
        most_tokens = min(limit, context_tokens - prompt_tokens) * settings.completions
        if (n_probs := settings.sampling.n_probs or 0) > FREE_N_PROBS:
            probabilities += n_probs * most_tokens
        if settings.ignore_eos and not settings.stop:
            sure_bytes += most_tokens * bytes_per_token(settings)
    if probabilities > MAX_PROBABILITIES:
        raise field_error(
            "n_probs",
            f"over {FREE_N_PROBS}, n_probs times n_predict may be at most {MAX_PROBABILITIES:,}, over all results.",
        )
    if results > 1 and copied_bytes > MAX_COPIED_BYTES:
        raise ApiError(
            400,
            f"Repeated for each of {results:,} results, the logit biases, grammar and other settings come to over "
            f"{MAX_COPIED_BYTES >> 20} MiB. Ask for fewer results at a time.",
        )
    account.hold(held_bytes + copied_bytes, "its prompts and results")
    account.check(sure_bytes, "its answers")


def about_input(error: ApiError, index: int, inputs: int) -> ApiError:
    """Names the one at fault among several."""
    prefix = f"Input {index}: " if inputs > 1 else ""
    return ApiError(error.status, prefix + error.message, kind=error.kind, details=error.details)


def _check_job(job: Job, context_tokens: int, trained_tokens: int, slots: int) -> None:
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
    if len(settings.cache_salt) > MAX_SALT_CHARACTERS:
        raise field_error("cache_salt", f"may have at most {MAX_SALT_CHARACTERS:,} characters.")
