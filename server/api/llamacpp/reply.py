"""llama-server's reply objects: a result, its options and its probabilities. OpenAI's routes use them too."""

from collections.abc import Iterable, Sequence
from typing import Any

import orjson

from manyslot.server.api.sampling import SAMPLER_NAMES, SAMPLING_NUMBERS, WHOLE_CONTEXT, WINDOWS
from manyslot.server.api.service import Service
from manyslot.server.generation.detokeniser import Pieces
from manyslot.server.generation.options import RANDOM_SEED, Options
from manyslot.server.generation.scores import ScoredToken
from manyslot.server.generation.updates import Result, Stop
from manyslot.server.http.fields import FLOAT32_MAX
from manyslot.server.http.responses import json_list
from manyslot.slots.events import Token


def probabilities_json(tokens: Iterable[Token | ScoredToken], pieces: Pieces, post_sampling: bool) -> orjson.Fragment:
    """`pieces` is usually `service.shown`. JSON has no infinity, so log 0 is the lowest float32."""
    key, top_key = ("prob", "top_probs") if post_sampling else ("logprob", "top_logprobs")

    def entry(token: int, value: float) -> dict[str, Any]:
        text, exact = pieces.whole_characters(token), list(pieces[token])
        return {"id": token, "token": text, "bytes": exact, key: max(-FLOAT32_MAX, float(value))}

    entries = (
        entry(event.token, scores.drawn) | {top_key: [entry(*candidate) for candidate in scores.top]}
        if (scores := event.probabilities)
        else entry(event.token, 0) | {key: None, top_key: []}  # nothing predicts a prompt's first token
        for event in tokens
    )
    return json_list(entries, at_a_time=16)


def numeric_settings(options: Options) -> dict[str, Any]:
    """Nothing that holds a user's text: /props and /slots show this to everyone."""
    sampling, syntax = options.sampling, options.reply_syntax
    limit = -1 if options.max_new_tokens is None else options.max_new_tokens
    return {
        "seed": RANDOM_SEED if options.seed is None else options.seed,
        **{name: getattr(sampling, name) for name in SAMPLING_NUMBERS},
        **{name: -1 for name in WINDOWS if getattr(sampling, name) == WHOLE_CONTEXT},
        "samplers": [SAMPLER_NAMES[letter] for letter in sampling.chain],
        "max_tokens": limit,
        "n_predict": limit,
        "ignore_eos": options.ignore_eos,
        "stream": options.stream,
        "n_probs": sampling.n_probs or 0,
        "timings_per_token": options.timings_per_token,
        "post_sampling_probs": sampling.post_sampling_probs,
        "speculative.types": ",".join(options.draft_types) or "none",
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


def generation_settings(options: Options, index: int) -> dict[str, Any]:
    sampling, constraint = options.sampling, options.sampling.constraint
    triggers: list[dict[str, Any]] = []
    if constraint:
        triggers += [{"type": 0, "value": "", "token": token} for token in constraint.trigger_tokens]
        triggers += [{"type": 2, "value": pattern} for pattern in constraint.trigger_patterns]
    return numeric_settings(options) | {
        "seed": RANDOM_SEED if options.seed is None else (options.seed + index % options.completions) % 2**64,
        "stop": options.stop,
        "dry_sequence_breakers": sampling.dry_sequence_breakers,
        "logit_bias": json_list({"bias": bias, "token": token} for token, bias in sampling.logit_bias),
        "grammar": constraint.text if constraint else "",
        "grammar_lazy": bool(triggers),
        "grammar_triggers": triggers,
        "preserved_tokens": sorted(options.preserved_tokens),
    }


def final_size(result: Result) -> int:
    prompt, options = result.prompt, result.options
    return len(prompt) + len(options.sampling.logit_bias) + result.token_entries


def final_object(service: Service, result: Result, kept_fields: Sequence[str] = ()) -> dict[str, Any]:
    prompt, options = result.prompt, result.options
    final = {
        "index": result.index,
        "content": "" if options.stream else result.text,
        "tokens": [event.token for event in result.tokens] if options.return_tokens and not options.stream else [],
        "id_slot": result.slot,
        "stop": True,
        "model": service.model.name,
        "tokens_predicted": len(result.tokens),
        "tokens_evaluated": len(prompt),
        "generation_settings": generation_settings(options, result.index),
        "prompt": service.spelled_out.text(prompt),
        "has_new_line": "\n" in result.text,
        "truncated": result.truncated,
        "stop_type": result.stop.value,
        "stopping_word": result.stop_string if result.stop is Stop.STRING else "",
        "tokens_cached": len(prompt) + max(len(result.tokens) - 1, 0),
        "timings": result.timings.as_json(),
    }
    if options.sampling.n_probs and not options.stream:
        final["completion_probabilities"] = probabilities_json(
            result.visible_tokens, service.shown, options.sampling.post_sampling_probs
        )
    if not kept_fields:
        return final
    return {path: value for path in kept_fields if (value := _reach(final, path)) is not None}


def _reach(value: Any, path: str) -> Any:
    for key in path.split("/"):
        value = value.get(key) if isinstance(value, dict) else None
    return value
