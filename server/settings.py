"""How a request generates: llama.cpp's /completion fields, read into plain values."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Final

from manyslot.server.chat.conventions import ReplyShape
from manyslot.server.constraints import read_constraint
from manyslot.server.errors import ApiError
from manyslot.server.fields import FLOAT32_MAX, INT32_MAX, Fields
from manyslot.slots.request import Pooling, Sampling

if TYPE_CHECKING:
    from manyslot.native.vocabulary import Vocabulary

RANDOM_SEED: Final = 2**32 - 1
MAX_STOP_STRINGS: Final = 256
MAX_LISTED_CHARACTERS: Final = 1 << 16  # text in one field that is tokenised or searched on the event loop
ENTRY_BYTES: Final = 32  # a logit bias, as a reply repeats it
SAMPLER_NAMES: Final = {
    "e": "penalties",
    "d": "dry",
    "s": "top_n_sigma",
    "k": "top_k",
    "y": "typ_p",
    "p": "top_p",
    "m": "min_p",
    "x": "xtc",
    "t": "temperature",
    "a": "adaptive_p",
}
_LETTERS: Final = {name.replace("_", ""): letter for letter, name in SAMPLER_NAMES.items()} | {
    "nucleus": "p",
    "temp": "t",
    "typ": "y",
    "typical": "y",
    "typicalp": "y",
}
_ANY_NUMBERS: Final = (
    *("repeat_penalty", "frequency_penalty", "presence_penalty", "dry_multiplier", "dry_base", "top_n_sigma"),
    *("typical_p", "dynatemp_range", "dynatemp_exponent", "adaptive_decay", "mirostat_tau", "mirostat_eta"),
)
_CLAMPED_NUMBERS: Final = {
    "top_p": (0.0, 1.0),
    "min_p": (0.0, 1.0),
    "xtc_probability": (0.0, 1.0),
    "xtc_threshold": (0.0, 1.0),
    "temperature": (0.0, FLOAT32_MAX),
    "adaptive_target": (-FLOAT32_MAX, 1.0),
}
_COUNTS: Final = ("min_keep", "repeat_last_n", "dry_allowed_length", "dry_penalty_last_n")
_CLAMPED_COUNTS: Final = {"top_k": INT32_MAX, "mirostat": 2}
SAMPLING_NUMBERS: Final = (*_ANY_NUMBERS, *_CLAMPED_NUMBERS, *_COUNTS, *_CLAMPED_COUNTS)
_SWITCHES: Final = ("stream", "ignore_eos", "cache_prompt", "return_tokens", "return_progress", "timings_per_token")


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
    reply_shape: ReplyShape | None = None  # of a chat
    drafts: bool = False  # the server's choice, only reported

    @property
    def size_bytes(self) -> int:
        """Roughly, and only of what a client can make large."""
        sampling = self.sampling
        texts = [self.cache_salt, *self.stop, *sampling.dry_sequence_breakers]
        if sampling.constraint:
            texts += [sampling.constraint.text, *sampling.constraint.trigger_patterns]
        return sum(map(len, texts)) + ENTRY_BYTES * (len(sampling.logit_bias) + len(self.stop_tokens))


def read_settings(body: Fields, defaults: Settings, vocabulary: "Vocabulary") -> Settings:
    """Every /completion field but `prompt` and `response_fields`. Routes call it through `service.read_settings`."""
    if body.array("lora", None):
        raise ApiError(501, "A request cannot choose its LoRA adapters. Start the server with --lora.")
    limit = body.integer(body.first("n_predict", "max_completion_tokens", "max_tokens"), -1, -1, 2**64)
    seed = body.integer("seed", None, -(2**63), 2**64)
    slot = body.integer("id_slot", -1)
    preserved = frozenset(_single_tokens(bounded_strings(body, "preserved_tokens"), vocabulary))
    switches: dict[str, Any] = {name: body.boolean(name, None) for name in _SWITCHES if name in body}
    return replace(
        defaults,
        sampling=_read_sampling(body, defaults.sampling, vocabulary),
        seed=defaults.seed if seed is None else None if seed % 2**32 == RANDOM_SEED else seed % 2**32,
        max_new_tokens=defaults.max_new_tokens if limit < 0 else min(limit, INT32_MAX),
        completions=body.integer(body.first("n_cmpl", "n"), 1, 1),
        stop=bounded_strings(body, "stop") or defaults.stop,
        cache_salt=read_cache_salt(body),
        slot=slot if slot >= 0 else None,
        preserved_tokens=defaults.preserved_tokens | preserved,
        newline_deadline_ms=body.number("t_max_predict_ms", -1, -1),
        least_indent=body.integer("n_indent", 0, 0),
        ping_interval_s=body.number("sse_ping_interval", defaults.ping_interval_s, -1),
        **switches,
    )


def read_cache_salt(*holders: Fields) -> str:
    """Every `cache_salt` and `extra_key` (SGLang's) counts: requests share pages only if they agree in all of them."""
    salts = [salt for holder in holders if (salt := holder.string("cache_salt", ""))]
    keys = [key for holder in holders if (key := holder.string("extra_key", ""))]
    return json.dumps([salts, keys]) if keys or len(salts) > 1 else "".join(salts)


def bounded_strings(body: Fields, name: str) -> tuple[str, ...]:
    strings = tuple(filter(None, body.strings(name, ())))
    if len(strings) > MAX_STOP_STRINGS or sum(map(len, strings)) > MAX_LISTED_CHARACTERS:
        raise body.error(name, f"may hold at most {MAX_STOP_STRINGS} strings and {MAX_LISTED_CHARACTERS:,} characters.")
    return strings


def _single_tokens(spellings: tuple[str, ...], vocabulary: "Vocabulary") -> Iterator[int]:
    for spelling in spellings:
        if len(tokens := vocabulary.encode(spelling, add_special=False, parse_special=True)) == 1:
            yield tokens[0]


def _read_sampling(body: Fields, defaults: Sampling, vocabulary: "Vocabulary") -> Sampling:
    given: dict[str, Any] = {name: body.number(name, None) for name in _ANY_NUMBERS if name in body}
    given |= {
        name: body.number(name, None, *span, clamp=True) for name, span in _CLAMPED_NUMBERS.items() if name in body
    }
    given |= {name: body.integer(name, None, 0) for name in _COUNTS if name in body}
    given |= {name: body.integer(name, 0, 0, top, clamp=True) for name, top in _CLAMPED_COUNTS.items() if name in body}
    if given.get("dry_base", 1) < 1:
        del given["dry_base"]
    if "dry_sequence_breakers" in body:
        given["dry_sequence_breakers"] = bounded_strings(body, "dry_sequence_breakers")
        if not given["dry_sequence_breakers"]:
            raise body.error("dry_sequence_breakers", "must hold at least one string.")
    if "samplers" in body:
        given["chain"] = _read_chain(body)
    if "logit_bias" in body:
        given["logit_bias"] = _read_logit_bias(body, vocabulary)
    if constraint := read_constraint(body, vocabulary):
        given["constraint"] = constraint
    # In chat, `logprobs` is a switch that its dialect reads.
    count_name = "n_probs" if isinstance(body.raw("logprobs"), bool) else body.first("n_probs", "logprobs")
    given["n_probs"] = body.integer(count_name, 0, 0, vocabulary.size, clamp=True) or None
    given["post_sampling_probs"] = body.boolean("post_sampling_probs", False)
    return replace(defaults, **given)


def _read_chain(body: Fields) -> str:
    names = body.strings("samplers", ())
    if isinstance(body.raw("samplers"), str):
        letters = "".join(letter for letter in names[0][:256] if letter in SAMPLER_NAMES)
    else:
        letters = "".join(_LETTERS.get(name.lower().replace("-", "").replace("_", ""), "") for name in names[:256])
    if len(letters) > 32:
        raise body.error("samplers", "may name at most 32 steps.")
    return letters


def _read_logit_bias(body: Fields, vocabulary: "Vocabulary") -> tuple[tuple[int, float], ...]:
    value = body.raw("logit_bias")
    if not isinstance(value, dict | list):
        raise body.error("logit_bias", "must be a list of [token, bias] pairs, or an object of token: bias.")
    if len(value) > max(vocabulary.size, MAX_LISTED_CHARACTERS):
        raise body.error("logit_bias", "has more entries than the vocabulary has tokens.")
    entries: list[Any]
    if isinstance(value, dict):
        entries = [(int(key) if _is_id(key) else key, bias) for key, bias in value.items()]
    else:
        entries = [entry for entry in value if isinstance(entry, list) and len(entry) == 2]
    if sum(len(target) for target, _ in entries if isinstance(target, str)) > MAX_LISTED_CHARACTERS:
        raise body.error("logit_bias", f"may hold at most {MAX_LISTED_CHARACTERS:,} characters. Use token ids.")
    biases: list[tuple[int, float]] = []
    for target, bias in entries:
        if bias is not False and type(bias) not in (int, float):
            continue
        amount = -math.inf if bias is False else float(min(max(bias, -FLOAT32_MAX), FLOAT32_MAX))
        if isinstance(target, str):
            biases += [(token, amount) for token in vocabulary.encode(target, add_special=False, parse_special=False)]
        elif type(target) is int and 0 <= target < vocabulary.size:
            biases.append((target, amount))
    return tuple(biases)


def _is_id(key: str) -> bool:
    return len(key) < 20 and key.isascii() and key.removeprefix("-").isdecimal()
