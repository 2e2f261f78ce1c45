"""One request's options and history, laid out for the kernel."""

import math
import mmap
import re
import sys
from collections.abc import Sequence

import numpy as np

from manyslot.native.sampling import layout
from manyslot.slots.errors import RequestError
from manyslot.slots.events import Probabilities
from manyslot.slots.request import Request, Sampling

MAX_WINDOW_TOKENS = 1 << 20  # larger windows and counts act as this one
MAX_ALLOCATED_WINDOW_TOKENS = 1 << 14
MAX_CHAIN_STAGES = 64
MAX_ADAPTIVE_DECAY = 0.99


def _active_chain(sampling: Sampling) -> str:
    """Returns the letters of the stages that can change the outcome."""
    if len(sampling.chain) > MAX_CHAIN_STAGES:
        raise RequestError(f"The sampler chain has {len(sampling.chain)} steps. Use at most {MAX_CHAIN_STAGES}.")
    dynamic = sampling.dynatemp_range > 0 and not sampling.mirostat
    penalties = (sampling.repeat_penalty, sampling.frequency_penalty, sampling.presence_penalty)
    acts = {
        "e": sampling.repeat_last_n != 0 and penalties != (1, 0, 0),
        "d": sampling.dry_multiplier != 0 and sampling.dry_base >= 1 and sampling.dry_penalty_last_n != 0,
        "s": sampling.top_n_sigma > 0,
        "k": sampling.top_k > 0,
        "y": sampling.typical_p < 1,
        "p": sampling.top_p < 1,
        "m": sampling.min_p > 0,
        "x": sampling.xtc_probability > 0 and sampling.xtc_threshold <= 0.5,
        "t": sampling.temperature != 1 or dynamic,
        "i": True,
    }
    chain = "".join(stage for stage in ("t" if sampling.mirostat else sampling.chain) if acts.get(stage))
    if sampling.temperature <= layout.GREEDY_TEMPERATURE and not dynamic:
        # Nothing matters after a greedy stage, nor do the stages just before it that never remove the best token.
        return re.sub("[skpm]*t.*", "g", chain, count=1)
    return chain


def _draw_kind(sampling: Sampling) -> tuple[int, float]:
    """Returns the kind of draw, and its first feedback."""
    if sampling.mirostat:
        return layout.MIROSTAT_1 if sampling.mirostat == 1 else layout.MIROSTAT_2, 2 * sampling.mirostat_tau
    if "a" in sampling.chain and sampling.adaptive_target >= 0:
        return layout.ADAPTIVE_DRAW, sampling.adaptive_target
    return layout.PLAIN_DRAW, 0.0


def _bounded(name: str, count: int) -> int:
    """A negative window is the whole context."""
    return MAX_WINDOW_TOKENS if count < 0 and name.endswith("last_n") else min(max(count, 0), MAX_WINDOW_TOKENS)


def _options(sampling: Sampling) -> tuple[float, ...]:
    """Returns a STATE with only the options filled in."""
    whole = [_bounded(name, getattr(sampling, name)) for name in layout.WHOLE_OPTIONS]
    real = [getattr(sampling, name) for name in layout.REAL_OPTIONS]
    for name, value in zip(layout.REAL_OPTIONS, real, strict=True):
        if not math.isfinite(value):
            raise RequestError(f"Field '{name}': {value} is not a finite number.")
    return (*whole, *real, *[0] * (len(layout.STATE.descr) - len(whole) - len(real)))


class RequestState:
    """Owns the record that the kernel reads and writes, with all that the record points to."""

    def __init__(self, request: Request) -> None:
        sampling = request.sampling
        self._records = np.array([_options(sampling)], layout.STATE)
        self.address: int = self._records.ctypes.data
        self.record = record = self._records[0]
        self.chain = _active_chain(sampling)
        self._stages = np.frombuffer(self.chain.encode() + b"\0", np.uint8)
        record["chain"] = self._stages.ctypes.data
        record["seed"] = sampling.seed % 2**64
        record["position"] = len(request.tokens)
        record["draw"], record["feedback"] = _draw_kind(sampling)
        record["adaptive_decay"] = min(max(sampling.adaptive_decay, 0), MAX_ADAPTIVE_DECAY)
        record["proposed_token"] = record["forced_token"] = layout.NO_TOKEN
        record["keeps_row"] = sampling.constraint is not None
        if sampling.mirostat:
            record["dynatemp_range"] = 0
        if sampling.logit_bias:
            self._lay_out_bias(sampling.logit_bias)
        if sampling.min_tokens > 0:
            self._lay_out_stops(request)
        if "e" in self.chain or "d" in self.chain:
            self._lay_out_history(request.tokens)
        if sampling.n_probs is not None:
            self._lay_out_report(min(max(sampling.n_probs, 0), MAX_WINDOW_TOKENS), sampling.post_sampling_probs)

    def _lay_out_bias(self, bias: tuple[tuple[int, float], ...]) -> None:
        self._bias_tokens = np.array([token for token, _ in bias], np.int64)
        self._bias_values = np.array([value for _, value in bias], np.float64)
        if np.isnan(self._bias_values).any():
            raise RequestError("Field 'logit_bias': a bias is not a number.")
        self.record["bias_tokens"] = self._bias_tokens.ctypes.data
        self.record["bias_values"] = self._bias_values.ctypes.data
        self.record["bias_count"] = len(bias)

    def _lay_out_stops(self, request: Request) -> None:
        self._stop_tokens = np.array(sorted(request.stop_tokens), np.int64)
        self.record["stop_tokens"], self.record["stop_count"] = self._stop_tokens.ctypes.data, len(self._stop_tokens)
        self.record["first_stop_position"] = len(request.tokens) + min(request.sampling.min_tokens, sys.maxsize // 2)

    def _lay_out_history(self, prompt: Sequence[int]) -> None:
        windows = {"e": self.record["repeat_last_n"], "d": self.record["dry_penalty_last_n"]}
        window = max(int(tokens) for stage, tokens in windows.items() if stage in self.chain)
        recent = prompt[-window:]
        if window <= MAX_ALLOCATED_WINDOW_TOKENS:
            self._history = np.empty(3 * window, np.int32)
        else:  # numpy would ask for huge pages, and most of this is never touched
            self._history = np.frombuffer(mmap.mmap(-1, 3 * window * 4, flags=mmap.MAP_PRIVATE), np.int32)
        self.prompt_history = self._history[: len(recent)]
        self.prompt_history[:] = recent
        self.record["history"] = self._history.ctypes.data
        self.record["history_tokens"], self.record["window"] = len(recent), window

    def _lay_out_report(self, wanted: int, after_chain: bool) -> None:
        self._report_tokens, self._report_scores = np.empty(wanted, np.int64), np.empty(wanted, np.float64)
        self.record["report"] = layout.FINAL_REPORT if after_chain else layout.RAW_REPORT
        self.record["report_wanted"] = wanted
        self.record["report_tokens"] = self._report_tokens.ctypes.data
        self.record["report_scores"] = self._report_scores.ctypes.data
        self.record["keeps_row"] |= not after_chain

    def probabilities(self) -> Probabilities | None:
        """Returns those of the last draw."""
        if self.record["report"] == layout.NO_REPORT:
            return None
        count, drawn = self.record["report_count"], float(self.record["drawn_score"])
        tokens, scores = self._report_tokens[:count], self._report_scores[:count]
        if self.record["report"] == layout.RAW_REPORT:
            return Probabilities(drawn, tuple(zip(tokens.tolist(), scores.tolist(), strict=True)))
        top = zip(tokens.tolist(), scores.astype(np.float32).tolist(), strict=True)
        return Probabilities(float(np.float32(drawn)), tuple(pair for pair in top if pair[1] > 0))
