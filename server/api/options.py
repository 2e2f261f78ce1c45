"""Reads a request's options from /completion's fields, which cover those of every dialect."""

import json
from collections.abc import Collection, Iterator
from dataclasses import replace
from hashlib import sha256
from typing import Any, Final

from manyslot.native.errors import StartupError
from manyslot.native.tokeniser.vocabulary import Vocabulary
from manyslot.server.api.sampling import WHOLE_CONTEXT, read_sampling
from manyslot.server.errors import ApiError
from manyslot.server.flags.config import Config
from manyslot.server.flags.parser import request_defaults
from manyslot.server.generation.admission import enforceable
from manyslot.server.generation.options import RANDOM_SEED, Options, Precedence
from manyslot.server.http.fields import INT32_MAX, Fields, bounded_strings
from manyslot.server.model.loading import LoadedModel
from manyslot.slots.errors import RequestError
from manyslot.slots.request import Constraint, Sampling

# TGI and SGLang start from this, whatever the flags say. Both apply the temperature before they cut the candidates.
_NEUTRAL: Final = Sampling(chain="edtskpymx", temperature=1, top_k=0, top_p=1, min_p=0, repeat_last_n=WHOLE_CONTEXT)
_RANGES: Final = {"temperature": (0,), "top_k": (-1,), "top_p": (0, 1), "min_p": (0, 1), "typical_p": (0, 1)}


_NAMES_BY_CURE: Final = {
    "This server takes and gives text only.": """audio modalities image_data audio_data video_data prompt_embeds
        input_embeds positional_embed_overrides""",
    "Start the server with --lora instead.": "lora lora_path adapter_id",
    "Start the server with --chat-template instead.": "chat_template",
    "Ask for several answers with 'n', and choose among them.": "use_beam_search beam_width",
    "Use 'logit_bias' or a grammar.": "allowed_token_ids logits_processors custom_logit_processor",
    "Use 'stop'.": "stop_regex",
    "Use a JSON Schema or a grammar.": "structural_tag guided_whitespace_pattern",
    "Use /v1/completions or /infill.": "suffix",
    "Use 'reasoning_budget_tokens' in a chat.": """max_thinking_tokens reasoning_budget_start_tag
        reasoning_budget_end_tag reasoning_budget_end_tags""",
    "Send the whole conversation with each request.": "session_params thread.previous_message_id compaction",
    "Run the tools in the client, and list them in 'tools'.": "web_search_options mcp_servers container.skills",
    "/completion gives ids with 'return_tokens', and odds with 'n_probs'.": """return_token_ids
        return_tokens_as_token_ids return_logprob logprob_token_ids token_ids_logprob""",
    "Use /v1/completions or /v1/chat/completions.": "prompt_logprobs",
    "Use TGI's /generate, without a stream.": "decoder_input_details",
    "Leave it out.": "return_hidden_states watermark watermarking repetition_detection moderation",
}
_CURES: Final = {name: cure for cure, names in _NAMES_BY_CURE.items() for name in names.split()}
_OFF: Final[tuple[Any, ...]] = (False, "", [], {})
_OWN_NEUTRALS: Final[dict[str, tuple[Any, ...]]] = {
    "modalities": (["text"], []),
    "beam_width": (0, 1),
    "web_search_options": (),
    "prompt_logprobs": (),
    "max_thinking_tokens": (),
}


def refuse_unoffered(body: Fields) -> None:
    """Clients send many of these with every request, switched off. Those pass."""
    for name, value in _given(body):
        is_off_for_each = isinstance(value, list) and all(item is None or item is False for item in value)
        if not is_off_for_each and value not in _OWN_NEUTRALS.get(name, _OFF):
            raise body.error(name, f"is not supported. {_CURES[name]}")


def _given(body: Fields) -> Iterator[tuple[str, Any]]:
    for name in _CURES:
        outer, _, inner = name.partition(".")
        value = body.raw(outer)
        if inner:
            value = value.get(inner) if isinstance(value, dict) else None
        if value is not None:
            yield name, value


MAX_STOP_TOKENS: Final = 4096
_SWITCHES: Final = (
    *("stream", "ignore_eos", "cache_prompt", "verbose"),
    *("return_tokens", "return_progress", "timings_per_token"),
)


def read_options(body: Fields, defaults: Options, vocabulary: Vocabulary) -> Options:
    """Every /completion field but `prompt` and `response_fields`."""
    refuse_unoffered(body)
    limit = read_limit(body)
    completions = body.integer(body.first("n_cmpl", "n"), 1, 1)
    if body.integer("best_of", 1) > completions:
        raise body.error("best_of", "may not exceed 'n': answers are not ranked. Ask for all, and choose among them.")
    slot = body.integer("id_slot", -1)
    keeps_stop = body.boolean(body.first("include_stop_str_in_output", "no_stop_trim"), defaults.keep_stop_string)
    switches: dict[str, Any] = {name: body.boolean(name, None) for name in _SWITCHES if name in body}
    return replace(
        defaults,
        sampling=read_sampling(body, defaults.sampling, vocabulary),
        seed=read_seed(body, defaults.seed),
        max_new_tokens=defaults.max_new_tokens if limit < 0 else min(limit, INT32_MAX),
        completions=completions,
        stop=bounded_strings(body, "stop_sequences") or bounded_strings(body, "stop") or defaults.stop,
        keep_stop_string=keeps_stop,
        stop_tokens=_stop_tokens(body, vocabulary),
        cache_salt=read_cache_salt(body),
        slot=slot if slot >= 0 else None,
        precedence=read_precedence(body),
        preserved_tokens=defaults.preserved_tokens.union(_printed_controls(body, vocabulary, keeps_stop)),
        newline_deadline_ms=body.number("t_max_predict_ms", -1, -1),
        least_indent=body.integer("n_indent", 0, 0),
        ping_interval_s=body.number("sse_ping_interval", defaults.ping_interval_s, -1),
        **switches,
    )


def neutral_options(
    parameters: Fields, defaults: Options, vocabulary: Vocabulary, constraint: Constraint | None, limit: int
) -> Options:
    """For TGI and SGLang. The caller leaves out of `parameters` the fields that it made `constraint` from."""
    for name, span in _RANGES.items():  # refused here, where /completion clamps
        parameters.number(name, None, *span)
    defaults = replace(defaults, sampling=_NEUTRAL, max_new_tokens=limit, stop=())
    options = read_options(parameters, defaults, vocabulary)
    return replace(
        options,
        sampling=replace(options.sampling, constraint=constraint or options.sampling.constraint),
        seed=read_seed(parameters, defaults.seed, random_seeds=(-1,)),
    )


def default_options(config: Config, model: LoadedModel) -> Options:
    """From the flags, else the fields that the model's file recommends, else llama.cpp's."""
    body, vocabulary = Fields(model.facts.request_defaults() | request_defaults(config)), model.vocabulary
    try:
        defaults = read_options(body, Options(ping_interval_s=config.ping_interval_s), vocabulary)
        if constraint := defaults.sampling.constraint:
            enforceable(constraint, vocabulary)
    except (ApiError, RequestError) as error:
        raise StartupError(f"A default for requests, from a flag or the model file, is unusable. {error}") from None
    if (given := config.dry_sequence_breakers) is None:
        return defaults
    breakers = tuple(breaker for breaker in given if breaker not in ("none", ""))
    return replace(defaults, sampling=replace(defaults.sampling, dry_sequence_breakers=breakers))


def read_limit(body: Fields) -> int:
    """The most new tokens, or -1."""
    name = body.first("n_predict", "max_new_tokens", "max_completion_tokens", "max_tokens")
    return body.integer(name, -1, -1, 2**64)


def read_seed(body: Fields, default: int | None, random_seeds: Collection[int] = (-1, RANDOM_SEED)) -> int | None:
    """None is random. Any other negative seed stands for its 64 bits."""
    seed = body.integer(body.first("sampling_seed", "seed"), None, -(2**63), 2**64)
    return default if seed is None else None if seed in random_seeds else seed % 2**64


def read_cache_salt(*holders: Fields) -> str:
    """Every `cache_salt` and `extra_key` (SGLang's) counts: requests share pages only if they agree in all of them."""
    salts = [salt for holder in holders if (salt := holder.string("cache_salt", ""))]
    keys = [key for holder in holders if (key := holder.string("extra_key", ""))]
    return json.dumps([salts, keys]) if keys or len(salts) > 1 else "".join(salts)


def read_precedence(body: Fields) -> Precedence:
    """OpenAI's newer name for `user` is `safety_identifier`, and Anthropic's is `metadata.user_id`."""
    metadata = body.raw("metadata")
    names = body.raw("user"), body.raw("safety_identifier"), isinstance(metadata, dict) and metadata.get("user_id")
    name = next((str(name) for name in names if type(name) in (str, int) and name != ""), None)
    return Precedence(
        user=sha256(name.encode(errors="surrogatepass")).hexdigest()[:32] if name else "",
        priority=body.integer("priority", 0, -(2**63), 2**63),
        is_flex=body.string("service_tier", "").strip().lower() == "flex",
    )


def _stop_tokens(body: Fields, vocabulary: Vocabulary) -> frozenset[int]:
    if len(tokens := body.array("stop_token_ids", ())) > MAX_STOP_TOKENS:
        raise body.error("stop_token_ids", f"may hold at most {MAX_STOP_TOKENS:,} ids.")
    return frozenset(body.token("stop_token_ids", token, vocabulary.size) for token in tokens)


def _printed_controls(body: Fields, vocabulary: Vocabulary, keeps_stop: bool) -> Iterator[int]:
    if not body.boolean("skip_special_tokens", True):
        yield from set(vocabulary.special_spellings.values()).difference(() if keeps_stop else vocabulary.end_tokens)
    name = "preserved_tokens"
    if isinstance(ids := body.raw(name), list) and len(ids) <= vocabulary.size and set(map(type, ids)) == {int}:
        yield from (body.token(name, token, vocabulary.size) for token in ids)  # as `generation_settings` writes them
        return
    for spelling in bounded_strings(body, name):
        if len(tokens := vocabulary.encode(spelling, add_special=False, parse_special=True)) == 1:
            yield tokens[0]
