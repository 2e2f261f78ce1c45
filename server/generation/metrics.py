"""Totals, and their Prometheus page under the names that llama.cpp's, vLLM's and MLC LLM's dashboards read."""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Final, NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from manyslot.server.generation.choice import Choice
from manyslot.server.generation.updates import ratio
from manyslot.server.logs import dropped_lines
from manyslot.slots.events import Load, Report, Shortage, StepCost, Token

_MILLISECONDS: Final = (1, 2.5, 5, 10, 25, 50, 75, 100, 150, 250, 500)
_SECONDS: Final = (*(bound / 1000 for bound in _MILLISECONDS), 1, 2.5, 5, 10, 30, 60, 180, 600)
_TOKENS: Final = tuple(2**power for power in range(14))
_WITHOUT_KEYS: Final = "anonymous"


class _Histogram:
    """The library's own takes two locks and walks its bounds, which is too slow to do for every token."""

    def __init__(self, bounds: Sequence[float] = _SECONDS) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


def _histograms(name: str, meaning: str, label: str, by_label: Mapping[str, _Histogram]) -> Metric:
    family = HistogramMetricFamily(name, meaning, labels=[label])
    for value, histogram in by_label.items():
        bounds = [*map(floatToGoString, histogram.bounds), "+Inf"]
        family.add_metric([value], list(zip(bounds, accumulate(histogram.counts), strict=True)), histogram.total)
    return family


class _Page(NamedTuple):
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


@dataclass
class _KeyTotals:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    queue_s: _Histogram = field(default_factory=_Histogram)
    first_token_s: _Histogram = field(default_factory=_Histogram)


@dataclass(frozen=True)
class FinishedRequest:
    prompt_tokens: int = 0
    computed_tokens: int = 0
    generated_tokens: int = 0
    first_token_s: float = 0.0  # from arrival, as the next
    end_to_end_s: float = 0.0


@dataclass
class Totals:
    prompt_tokens: int = 0  # computed, again too after a preemption
    cached_tokens: int = 0
    asked_tokens: int = 0  # of prompts, however they were met
    generated_tokens: int = 0
    drafts: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    prompt_seconds: float = 0.0  # summed over requests, as the next
    generating_seconds: float = 0.0
    ended_prompt_tokens: int = 0  # the work done in those two times
    ended_token_gaps: int = 0
    steps: int = 0
    slot_steps: int = 0
    longest_sequence: int = 0
    preemptions: int = 0
    finished: int = 0
    refused: int = 0
    last_step: StepCost = field(default_factory=StepCost)
    last_finished: FinishedRequest = field(default_factory=FinishedRequest)


class Metrics:
    def __init__(self, model_name: str, load: Load, running_and_waiting: Callable[[], tuple[int, int]]) -> None:
        self.totals, self._scraped = Totals(), Totals()
        self.load = load
        self._model_name = model_name
        self._running_and_waiting = running_and_waiting
        self._queue_s, self._first_token_s, self._token_gap_s = _Histogram(), _Histogram(), _Histogram()
        self._end_to_end_s, self._step_s, self._batch_tokens = _Histogram(), _Histogram(), _Histogram(_TOKENS)
        self._by_key: defaultdict[str, _KeyTotals] = defaultdict(_KeyTotals)

    def count_step(self, report: Report) -> None:
        totals = self.totals
        self.load = report.load
        totals.preemptions += len(report.preempted)
        if (step := report.step).slots:
            totals.last_step = step
            totals.steps += 1
            totals.slot_steps += step.slots
            totals.prompt_tokens += step.prompt_tokens
            self._step_s.observe(step.seconds)
            self._batch_tokens.observe(step.prompt_tokens + step.generated_tokens + step.drafted_tokens)

    def count_start(self, choice: Choice) -> None:
        totals, of_key = self.totals, self._by_key[choice.generation.key.name]
        totals.asked_tokens += choice.prompt_tokens
        totals.cached_tokens += choice.cached_tokens
        of_key.prompt_tokens += choice.prompt_tokens
        of_key.cached_tokens += choice.cached_tokens
        for histogram in (self._queue_s, of_key.queue_s):
            histogram.observe(choice.started_at - choice.arrived_at)

    def count_token(self, choice: Choice, token: Token) -> None:
        """Before the choice takes it."""
        totals, of_key = self.totals, self._by_key[choice.generation.key.name]
        totals.generated_tokens += 1
        of_key.generated_tokens += 1
        if token.drafted_tokens or token.was_drafted:
            totals.drafts += token.drafted_tokens > 0
            totals.drafted_tokens += token.drafted_tokens
            totals.accepted_tokens += token.was_drafted
        if choice.tokens:
            self._token_gap_s.observe(token.at - choice.last_token_at)
        else:
            for histogram in (self._first_token_s, of_key.first_token_s):
                histogram.observe(token.at - choice.arrived_at)

    def count_end(self, choice: Choice, *, finished: bool) -> None:
        totals = self.totals
        timings = choice.timings()
        totals.prompt_seconds += timings.prompt_ms / 1000
        totals.generating_seconds += timings.predicted_ms / 1000
        gaps = max(timings.predicted_tokens - 1, 0)
        totals.ended_prompt_tokens += choice.processed_tokens - choice.cached_tokens
        totals.ended_token_gaps += gaps
        totals.longest_sequence = max(totals.longest_sequence, choice.processed_tokens + gaps)
        if choice.slot < 0:  # or a key whose clients all time out in the queue would seem not to wait
            self._by_key[choice.generation.key.name].queue_s.observe(time.monotonic() - choice.arrived_at)
        if finished:
            first_s, last_s = choice.first_token_at - choice.arrived_at, choice.last_token_at - choice.arrived_at
            totals.finished += 1
            self._end_to_end_s.observe(last_s)
            totals.last_finished = FinishedRequest(
                choice.prompt_tokens, timings.computed_tokens, timings.predicted_tokens, first_s, last_s
            )

    def page(self, *others: Metric) -> bytes:
        groups = self._llamacpp(), self._vllm(), self._last_finished(), self._own(), self._times(), self._keys(), others
        page = generate_latest(_Page([family for group in groups for family in group]))
        # llama.cpp has one counter without `_total`, a suffix that the library insists on.
        return page.replace(b"llamacpp:n_tokens_max_total", b"llamacpp:n_tokens_max")

    def _times(self) -> Iterator[Metric]:
        for name, meaning, histogram in (
            ("vllm:request_queue_time_seconds", "From arrival to a slot.", self._queue_s),
            ("vllm:time_to_first_token_seconds", "From arrival to the first token.", self._first_token_s),
            ("vllm:inter_token_latency_seconds", "Between two tokens of a request.", self._token_gap_s),
            ("vllm:e2e_request_latency_seconds", "From arrival to the last token.", self._end_to_end_s),
            ("vllm:iteration_tokens_total", "Tokens in a step's batch.", self._batch_tokens),
            ("manyslot:step_seconds", "The time of a step.", self._step_s),
        ):
            yield _histograms(name, meaning, "model_name", {self._model_name: histogram})

    def _keys(self) -> Iterator[Metric]:
        by_key = {name or _WITHOUT_KEYS: totals for name, totals in self._by_key.items()}
        for name, meaning in (
            ("prompt_tokens", "Tokens in the prompts of a key's requests, cached or not."),
            ("cached_tokens", "Those of them found in the cache."),
            ("generated_tokens", "Tokens generated for a key."),
        ):
            family = CounterMetricFamily(f"manyslot:key_{name}", meaning, labels=["key"])
            for key, totals in by_key.items():
                family.add_metric([key], getattr(totals, name))
            yield family
        waits = {key: totals.queue_s for key, totals in by_key.items()}
        yield _histograms("manyslot:key_queue_seconds", "From arrival to a slot, or to giving up.", "key", waits)
        waits = {key: totals.first_token_s for key, totals in by_key.items()}
        yield _histograms("manyslot:key_first_token_seconds", "From arrival to the first token.", "key", waits)

    def _llamacpp(self) -> Iterator[Metric]:
        totals, before = self.totals, self._scraped
        self._scraped = replace(totals)
        for name, meaning, value in (
            ("prompt_tokens", "Prompt tokens computed.", totals.prompt_tokens),
            ("prompt_tokens_cached", "Prompt tokens found in the cache.", totals.cached_tokens),
            ("prompt_seconds", "Time from slot to first token, over all requests.", totals.prompt_seconds),
            ("tokens_predicted", "Tokens generated.", totals.generated_tokens),
            (
                "tokens_predicted_seconds",
                "Time from first token to last, over all requests.",
                totals.generating_seconds,
            ),
            ("n_decode", "Steps run.", totals.steps),
            ("n_tokens_max", "The longest sequence so far.", totals.longest_sequence),
            ("spec_decode_num_draft_tokens", "Tokens drafted.", totals.drafted_tokens),
            ("spec_decode_num_accepted_tokens", "Drafted tokens accepted.", totals.accepted_tokens),
            ("spec_decode_num_drafts", "Drafts checked.", totals.drafts),
        ):
            yield CounterMetricFamily(f"llamacpp:{name}", meaning, value)
        prompt_rate = ratio(
            totals.ended_prompt_tokens - before.ended_prompt_tokens, totals.prompt_seconds - before.prompt_seconds
        )
        token_rate = ratio(
            totals.ended_token_gaps - before.ended_token_gaps, totals.generating_seconds - before.generating_seconds
        )
        running, waiting = self._running_and_waiting()
        for name, meaning, value in (
            ("prompt_tokens_seconds", "Prompt tokens a second, in requests ended since the last scrape.", prompt_rate),
            ("predicted_tokens_seconds", "Generated tokens a second, in the same requests.", token_rate),
            ("requests_processing", "Requests running.", running),
            ("requests_deferred", "Requests queued or preempted.", waiting),
            ("n_busy_slots_per_decode", "Mean requests in a step.", ratio(totals.slot_steps, totals.steps)),
        ):
            yield GaugeMetricFamily(f"llamacpp:{name}", meaning, value)

    def _vllm(self) -> Iterator[Metric]:
        totals, load, labels = self.totals, self.load, [self._model_name]
        running, waiting = self._running_and_waiting()
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        held_fraction = ratio(load.held_pages, load.pool_pages)
        for kind, name, meaning, value in (
            (gauge, "num_requests_running", "Requests running.", running),
            (gauge, "num_requests_waiting", "Requests queued or preempted.", waiting),
            (gauge, "kv_cache_usage_perc", "Share of pages held by running requests, 0 to 1.", held_fraction),
            (counter, "prefix_cache_queries", "Prompt tokens looked up in the cache.", totals.asked_tokens),
            (counter, "prefix_cache_hits", "Prompt tokens found there.", totals.cached_tokens),
            (counter, "num_preemptions", "Times that a request gave up its pages.", totals.preemptions),
        ):
            family = kind(f"vllm:{name}", meaning, labels=["model_name"])
            family.add_metric(labels, value)
            yield family

    def _last_finished(self) -> Iterator[Metric]:
        last = self.totals.last_finished
        decoded, decoding_s = max(last.generated_tokens - 1, 0), last.end_to_end_s - last.first_token_s
        for name, meaning, value in (
            ("prompt_tokens", "Tokens in the prompt", last.prompt_tokens),
            ("completion_tokens", "Tokens generated", last.generated_tokens),
            ("prefill_tokens", "Prompt tokens computed", last.computed_tokens),
            ("decode_tokens", "Tokens after the first", decoded),
            ("jump_forward_tokens", "Tokens that a grammar gave without a step (it never does)", 0),
            ("ttft_s", "Seconds from arrival to the first token", last.first_token_s),
            ("end_to_end_latency_s", "Seconds from arrival to the last token", last.end_to_end_s),
            ("prefill_tokens_per_s", "Prompt tokens a second", ratio(last.computed_tokens, last.first_token_s)),
            ("decode_tokens_per_s", "Generated tokens a second", ratio(decoded, decoding_s)),
            ("inter_token_latency_s", "Seconds in all, a token", ratio(last.end_to_end_s, last.generated_tokens)),
        ):
            yield GaugeMetricFamily(f"last_finished_request_{name}", f"{meaning}, for the last request.", value)

    def _own(self) -> Iterator[Metric]:
        totals, load = self.totals, self.load
        yield CounterMetricFamily("manyslot:requests_refused", "Requests that met a full queue.", totals.refused)
        yield CounterMetricFamily("manyslot:log_lines_dropped", "Lines that a pipe or disk missed.", dropped_lines())
        yield GaugeMetricFamily("manyslot:pool_pages", "Pages in the KV pool.", load.pool_pages)
        yield GaugeMetricFamily("manyslot:cached_pages", "Pages that only the prefix cache holds.", load.cached_pages)
        windows, states = load.window_pages, load.states
        for name, meaning, value in (
            ("window_pages", "Pages in the pool of the layers with a sliding window.", windows.total),
            ("held_window_pages", "Window pages that running requests hold.", windows.held),
            ("cached_window_pages", "Window pages that only snapshots hold.", windows.cached),
            ("states", "Recurrent states, for running requests and snapshots.", states.total),
            ("held_states", "States that running requests hold.", states.held),
            ("cached_states", "States that only snapshots hold.", states.cached),
            ("snapshots", "Snapshots in the cache.", load.snapshots),
            ("snapshot_bytes", "Memory that only snapshots hold, which --cache-ram bounds.", load.snapshot_bytes),
        ):
            yield GaugeMetricFamily(f"manyslot:{name}", meaning, value)
        shortage = GaugeMetricFamily("manyslot:shortage", "1 while a request waits for want of this.", labels=["of"])
        for kind in Shortage:
            shortage.add_metric([kind.name.lower()], kind in load.waiting_for)
        yield shortage
