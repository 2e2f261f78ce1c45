"""How a request generates: llama.cpp's /completion fields, read into plain values."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Final

from manyslot.server.api.sampling import read_sampling
from manyslot.server.chat.formats.base import ReplySyntax
from manyslot.server.http.fields import INT32_MAX, Fields, bounded_strings
from manyslot.slots.request import Pooling, Sampling

if TYPE_CHECKING:
    from manyslot.native.tokeniser.vocabulary import Vocabulary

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
        reasoning_budget_end_tag reasoning_budget_end_tags reasoning_budget_message""",
    "Send the whole conversation with each request.": "session_params thread.previous_message_id compaction",
    "Run the tools in the client, and list them in 'tools'.": "web_search_options mcp_servers container.skills",
    "/completion gives ids with 'return_tokens', and odds with 'n_probs'.": """return_token_ids
        return_tokens_as_token_ids return_logprob logprob_token_ids""",
    "Leave it out.": """prompt_logprobs decoder_input_details return_hidden_states watermark watermarking
        repetition_detection moderation""",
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


RANDOM_SEED: Final = 2**32 - 1
MAX_STOP_TOKENS: Final = 4096
ENTRY_BYTES: Final = 32  # a logit bias, as a reply repeats it
_SWITCHES: Final = (
    *("stream", "ignore_eos", "cache_prompt", "verbose"),
    *("return_tokens", "return_progress", "timings_per_token"),
)


@dataclass(frozen=True)
class Settings:
    """Everything about a job but its prompt. Dialects adjust it with `dataclasses.replace`."""

    sampling: Sampling = Sampling()  # noqa: RUF009 (frozen). Its own seed is overwritten from `seed`.
    seed: int | None = None  # None is random; completion j uses seed + j
    max_new_tokens: int | None = None
    completions: int = 1
    stop: tuple[str, ...] = ()
    keep_stop_string: bool = False  # as TGI does; nothing is then held back
    stop_tokens: frozenset[int] = frozenset()  # besides the vocabulary's end tokens
    ignore_eos: bool = False
    cache_prompt: bool = True
    cache_salt: str = ""
    slot: int | None = None
    preserved_tokens: frozenset[int] = frozenset()  # control tokens to print
    newline_deadline_ms: float = -1
    least_indent: int = 0
    pooling: Pooling | None = None  # asks for an embedding instead of text
    stream: bool = False
    ping_interval_s: float = -1
    return_tokens: bool = False
    return_progress: bool = False
    timings_per_token: bool = False
    verbose: bool = False  # an OpenAI reply also holds /completion's
    reply_syntax: ReplySyntax | None = None  # of a chat
    drafts: bool = False  # the server's choice, only reported

    @property
    def size_bytes(self) -> int:
        """Roughly, and only of what a client can make large."""
        sampling = self.sampling
        texts = [self.cache_salt, *self.stop, *sampling.dry_sequence_breakers]
        if sampling.constraint:
            texts += [sampling.constraint.text, *sampling.constraint.trigger_patterns]
        entries = len(sampling.logit_bias) + len(self.stop_tokens) + len(self.preserved_tokens)
        return sum(map(len, texts)) + ENTRY_BYTES * entries


def read_settings(body: Fields, defaults: Settings, vocabulary: "Vocabulary") -> Settings:
    """Every /completion field but `prompt` and `response_fields`. Routes call it through `service.read_settings`."""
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
        preserved_tokens=defaults.preserved_tokens.union(_printed_controls(body, vocabulary, keeps_stop)),
        newline_deadline_ms=body.number("t_max_predict_ms", -1, -1),
        least_indent=body.integer("n_indent", 0, 0),
        ping_interval_s=body.number("sse_ping_interval", defaults.ping_interval_s, -1),
        **switches,
    )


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


def _stop_tokens(body: Fields, vocabulary: "Vocabulary") -> frozenset[int]:
    if len(tokens := body.array("stop_token_ids", ())) > MAX_STOP_TOKENS:
        raise body.error("stop_token_ids", f"may hold at most {MAX_STOP_TOKENS:,} ids.")
    return frozenset(body.token("stop_token_ids", token, vocabulary.size) for token in tokens)


def _printed_controls(body: Fields, vocabulary: "Vocabulary", keeps_stop: bool) -> Iterator[int]:
    if not body.boolean("skip_special_tokens", True):
        yield from set(vocabulary.special_spellings.values()).difference(() if keeps_stop else vocabulary.end_tokens)
    name = "preserved_tokens"
    if isinstance(ids := body.raw(name), list) and len(ids) <= vocabulary.size and set(map(type, ids)) == {int}:
        yield from (body.token(name, token, vocabulary.size) for token in ids)  # as `generation_settings` writes them
        return
    for spelling in bounded_strings(body, name):
        if len(tokens := vocabulary.encode(spelling, add_special=False, parse_special=True)) == 1:
            yield tokens[0]
