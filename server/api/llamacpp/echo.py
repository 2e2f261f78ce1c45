"""A request's settings, written back under llama.cpp's names."""

from typing import Any

from manyslot.server.api.options import RANDOM_SEED, Settings
from manyslot.server.api.sampling import SAMPLER_NAMES, SAMPLING_NUMBERS, WHOLE_CONTEXT, WINDOWS
from manyslot.server.chat.formats.base import ReplySyntax
from manyslot.server.flags.config import NGRAM_DRAFTS
from manyslot.server.http.responses import json_list


def numeric_settings(settings: Settings) -> dict[str, Any]:
    """Nothing that holds a user's text: /props and /slots show this to everyone."""
    sampling, syntax = settings.sampling, settings.reply_syntax or ReplySyntax()
    limit = -1 if settings.max_new_tokens is None else settings.max_new_tokens
    return {
        "seed": RANDOM_SEED if settings.seed is None else settings.seed,
        **{name: getattr(sampling, name) for name in SAMPLING_NUMBERS},
        **{name: -1 for name in WINDOWS if getattr(sampling, name) == WHOLE_CONTEXT},
        "samplers": [SAMPLER_NAMES[letter] for letter in sampling.chain],
        "max_tokens": limit,
        "n_predict": limit,
        "ignore_eos": settings.ignore_eos,
        "stream": settings.stream,
        "n_probs": sampling.n_probs or 0,
        "timings_per_token": settings.timings_per_token,
        "post_sampling_probs": sampling.post_sampling_probs,
        "speculative.types": NGRAM_DRAFTS if settings.drafts else "none",
        "chat_format": syntax.format.name,
        "reasoning_format": "deepseek" if syntax.thinking and not syntax.thoughts_in_content else "none",
        # Features that have no counterpart here, as llama-server reports them when they are off.
        "n_keep": 0,
        "n_discard": 0,
        "reasoning_in_content": False,
        "generation_prompt": "",
        "backend_sampling": False,
        "lora": [],
    }


def generation_settings(settings: Settings, index: int) -> dict[str, Any]:
    sampling, constraint = settings.sampling, settings.sampling.constraint
    triggers: list[dict[str, Any]] = []
    if constraint:
        triggers += [{"type": 0, "value": "", "token": token} for token in constraint.trigger_tokens]
        triggers += [{"type": 2, "value": pattern} for pattern in constraint.trigger_patterns]
    return numeric_settings(settings) | {
        "seed": RANDOM_SEED if settings.seed is None else (settings.seed + index % settings.completions) % 2**64,
        "stop": settings.stop,
        "dry_sequence_breakers": sampling.dry_sequence_breakers,
        "logit_bias": json_list({"bias": bias, "token": token} for token, bias in sampling.logit_bias),
        "grammar": constraint.text if constraint else "",
        "grammar_lazy": bool(triggers),
        "grammar_triggers": triggers,
        "preserved_tokens": sorted(settings.preserved_tokens),
    }
