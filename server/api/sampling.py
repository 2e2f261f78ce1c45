"""Reads the sampler's options, under llama.cpp's names and vLLM's."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, Final

import orjson

from manyslot.native.tokeniser.vocabulary import Vocabulary
from manyslot.server.api.constraints import read_constraint
from manyslot.server.http.fields import FLOAT32_MAX, INT32_MAX, MAX_LISTED_CHARACTERS, Fields, bounded_strings, describe
from manyslot.slots.request import Sampling

WHOLE_CONTEXT: Final = INT32_MAX  # a penalty's window, which clients write as -1
MAX_CHAIN_STEPS: Final = 32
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
    "i": "infill",
}
_RETIRED_STEP: Final = "f"  # tail-free sampling: llama.cpp has dropped it, but saved chains still name it
_LETTERS: Final = {name.replace("_", ""): letter for letter, name in SAMPLER_NAMES.items()} | {
    "nucleus": "p",
    "temp": "t",
    "typ": "y",
    "typical": "y",
    "typicalp": "y",
    "tfs": _RETIRED_STEP,
    "tfsz": _RETIRED_STEP,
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
_COUNTS: Final = ("min_keep", "dry_allowed_length")
_CLAMPED_COUNTS: Final = {"top_k": INT32_MAX, "mirostat": 2}
WINDOWS: Final = ("repeat_last_n", "dry_penalty_last_n")
SAMPLING_NUMBERS: Final = (*_ANY_NUMBERS, *_CLAMPED_NUMBERS, *_COUNTS, *WINDOWS, *_CLAMPED_COUNTS)

Biases = tuple[tuple[int, float], ...]


def read_sampling(body: Fields, defaults: Sampling, vocabulary: Vocabulary) -> Sampling:
    given: dict[str, Any] = _repetition_penalty(body)
    given |= {name: body.number(name, None) for name in _ANY_NUMBERS if name in body}
    given |= {
        name: body.number(name, None, *span, clamp=True) for name, span in _CLAMPED_NUMBERS.items() if name in body
    }
    given |= {name: body.integer(name, None, 0) for name in _COUNTS if name in body}
    given |= {name: body.integer(name, 0, 0, top, clamp=True) for name, top in _CLAMPED_COUNTS.items() if name in body}
    given |= {name: _window(body, name) for name in WINDOWS if name in body}
    if given.get("dry_base", 1) < 1:
        del given["dry_base"]
    if "dry_sequence_breakers" in body:
        given["dry_sequence_breakers"] = _breakers(body)
    if "samplers" in body:
        given["chain"] = _chain(body)
    if constraint := read_constraint(body, vocabulary):
        given["constraint"] = constraint
    given["logit_bias"] = _biases(body, defaults.logit_bias, vocabulary)
    given["min_tokens"] = body.integer(body.first("min_tokens", "min_new_tokens"), defaults.min_tokens, 0)
    # In chat, `logprobs` is a switch that its dialect reads.
    count_name = "n_probs" if isinstance(body.raw("logprobs"), bool) else body.first("n_probs", "logprobs")
    given["n_probs"] = body.integer(count_name, 0, 0, vocabulary.size, clamp=True) or None
    given["post_sampling_probs"] = body.boolean("post_sampling_probs", False)
    return replace(defaults, **given)


def _repetition_penalty(body: Fields) -> dict[str, Any]:
    """vLLM's name for `repeat_penalty`, which there counts the whole prompt and answer."""
    if "repeat_penalty" in body or (penalty := body.number("repetition_penalty", None)) is None:
        return {}
    if penalty <= 0:
        raise body.error("repetition_penalty", f"must be above 0, but is {penalty}.")
    return {"repeat_penalty": penalty} | ({} if penalty == 1 else {"repeat_last_n": WHOLE_CONTEXT})


def _window(body: Fields, name: str) -> int:
    tokens = body.integer(name, 0, -1)
    return WHOLE_CONTEXT if tokens < 0 else tokens


def _breakers(body: Fields) -> tuple[str, ...]:
    """Front ends keep this list in a text box, and some send that text."""
    name = "dry_sequence_breakers"
    if isinstance(text := body.raw(name), str) and text.startswith("[") and len(text) <= MAX_LISTED_CHARACTERS:
        with suppress(orjson.JSONDecodeError):
            body = Fields({name: orjson.loads(text)})
    return bounded_strings(body, name)


def _chain(body: Fields) -> str:
    """A list of names, or one string: of letters, or of names with semicolons between them."""
    names = bounded_strings(body, "samplers")
    if not isinstance(text := body.raw("samplers"), str):
        letters = "".join(_letter(body, name) for name in names)
    elif set(text) <= set(_LETTERS.values()):
        letters = text
    else:
        letters = "".join(_letter(body, name) for name in text.split(";") if name.strip())
    if len(letters) > MAX_CHAIN_STEPS:
        raise body.error("samplers", f"may name at most {MAX_CHAIN_STEPS} steps.")
    return letters.replace(_RETIRED_STEP, "")


def _letter(body: Fields, name: str) -> str:
    if letter := _LETTERS.get(name.strip().lower().replace("-", "").replace("_", "")):
        return letter
    steps = ", ".join(f"{known} ({letter})" for letter, known in SAMPLER_NAMES.items())
    raise body.error("samplers", f"{name[:40]!r} is not a step. These are: {steps}.")


def _biases(body: Fields, defaults: Biases, vocabulary: Vocabulary) -> Biases:
    biases = tuple(_logit_bias(body, vocabulary)) if "logit_bias" in body else defaults
    return biases + tuple((token, -math.inf) for token in _bad_tokens(body, vocabulary))


def _logit_bias(body: Fields, vocabulary: Vocabulary) -> Iterator[tuple[int, float]]:
    value = body.raw("logit_bias")
    if not isinstance(value, dict | list):
        raise body.error("logit_bias", "must be a list of [token, bias] pairs, or an object of token: bias.")
    if len(value) > max(vocabulary.size, MAX_LISTED_CHARACTERS):
        raise body.error("logit_bias", "has more entries than the vocabulary has tokens.")
    entries: list[tuple[Any, Any]]
    if isinstance(value, dict):
        entries = [(int(key) if _is_id(key) else key, bias) for key, bias in value.items() if bias is not None]
    else:
        entries = [_pair(body, index, entry) for index, entry in enumerate(value)]
    if sum(len(target) for target, _ in entries if isinstance(target, str)) > MAX_LISTED_CHARACTERS:
        raise body.error("logit_bias", f"may hold at most {MAX_LISTED_CHARACTERS:,} characters. Use token ids.")
    for target, bias in entries:
        if bias is not False and type(bias) not in (int, float):
            raise body.error("logit_bias", f"a bias must be a number, or false for a ban, but one is {describe(bias)}.")
        amount = -math.inf if bias is False else float(min(max(bias, -FLOAT32_MAX), FLOAT32_MAX))
        if isinstance(target, str):
            yield from ((token, amount) for token in vocabulary.encode(target, add_special=False, parse_special=False))
        else:
            yield body.token("logit_bias", target, vocabulary.size), amount


def _is_id(key: str) -> bool:
    return len(key) < 20 and key.isascii() and key.removeprefix("-").isdecimal()


def _pair(body: Fields, index: int, entry: Any) -> tuple[Any, Any]:
    if isinstance(entry, list) and len(entry) == 2:
        return entry[0], entry[1]
    if isinstance(entry, dict) and entry.keys() == {"token", "bias"}:  # as `generation_settings` writes it
        return entry["token"], False if entry["bias"] is None else entry["bias"]
    raise body.error(f"logit_bias[{index}]", "must be a pair: [token, bias].")


def _bad_tokens(body: Fields, vocabulary: Vocabulary) -> Iterator[int]:
    """As in vLLM, a word is banned with and without a space before it."""
    for index, word in enumerate(bounded_strings(body, "bad_words")):
        bare, spaced = (
            vocabulary.encode(space + word.lstrip(), add_special=False, parse_special=True) for space in ("", " ")
        )
        if len(bare) != 1:
            raise body.error(f"bad_words[{index}]", f"has {len(bare)} tokens, but only single tokens can be banned.")
        yield from {*bare, *(spaced if len(spaced) == 1 else ())}
