"""The Prometheus page, under the names that llama.cpp's, vLLM's and MLC LLM's dashboards read."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from manyslot.server.generation.open_requests import Dispatcher
from manyslot.server.generation.statistics import Histogram, Tally
from manyslot.server.generation.updates import ratio
from manyslot.server.logs import dropped_lines


class Metrics(Collector):
    def __init__(self, dispatcher: Dispatcher, model_name: str) -> None:
        self._dispatcher = dispatcher
        self._model_name = model_name
        self._scraped = Tally()

    def page(self) -> bytes:
        # llama.cpp has one counter without `_total`, a suffix that the library insists on.
        return generate_latest(self).replace(b"llamacpp:n_tokens_max_total", b"llamacpp:n_tokens_max")

    def collect(self) -> Iterator[Metric]:
        yield from self._llamacpp()
        yield from self._vllm()
        yield from self._last_finished()
        yield from self._own()

    def _llamacpp(self) -> Iterator[Metric]:
        tally, before = self._dispatcher.tally, self._scraped
        self._scraped = replace(tally)
        for name, meaning, value in (
            ("prompt_tokens", "Prompt tokens computed.", tally.prompt_tokens),
            ("prompt_tokens_cached", "Prompt tokens found in the cache.", tally.cached_tokens),
            ("prompt_seconds", "Time from slot to first token, over all requests.", tally.prompt_seconds),
            ("tokens_predicted", "Tokens generated.", tally.generated_tokens),
            ("tokens_predicted_seconds", "Time from first token to last, over all requests.", tally.generating_seconds),
            ("n_decode", "Steps run.", tally.steps),
            ("n_tokens_max", "The longest sequence so far.", tally.longest_sequence),
            ("spec_decode_num_draft_tokens", "Tokens drafted.", tally.drafted_tokens),
            ("spec_decode_num_accepted_tokens", "Drafted tokens accepted.", tally.accepted_tokens),
            ("spec_decode_num_drafts", "Drafts checked.", tally.drafts),
        ):
            yield CounterMetricFamily(f"llamacpp:{name}", meaning, value)
        prompt_rate = ratio(
            tally.ended_prompt_tokens - before.ended_prompt_tokens, tally.prompt_seconds - before.prompt_seconds
        )
        token_rate = ratio(
            tally.ended_token_gaps - before.ended_token_gaps, tally.generating_seconds - before.generating_seconds
        )
        running, waiting = self._dispatcher.running_and_waiting()
        for name, meaning, value in (
            ("prompt_tokens_seconds", "Prompt tokens a second, in requests ended since the last scrape.", prompt_rate),
            ("predicted_tokens_seconds", "Generated tokens a second, in the same requests.", token_rate),
            ("requests_processing", "Requests running.", running),
            ("requests_deferred", "Requests queued or preempted.", waiting),
            ("n_busy_slots_per_decode", "Mean requests in a step.", ratio(tally.slot_steps, tally.steps)),
        ):
            yield GaugeMetricFamily(f"llamacpp:{name}", meaning, value)

    def _vllm(self) -> Iterator[Metric]:
        tally, load, labels = self._dispatcher.tally, self._dispatcher.load, [self._model_name]
        running, waiting = self._dispatcher.running_and_waiting()
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        held_share = ratio(load.held_pages, load.pool_pages)
        for kind, name, meaning, value in (
            (gauge, "num_requests_running", "Requests running.", running),
            (gauge, "num_requests_waiting", "Requests queued or preempted.", waiting),
            (gauge, "kv_cache_usage_perc", "Share of pages held by running requests, 0 to 1.", held_share),
            (counter, "prefix_cache_queries", "Prompt tokens looked up in the cache.", tally.asked_tokens),
            (counter, "prefix_cache_hits", "Prompt tokens found there.", tally.cached_tokens),
            (counter, "num_preemptions", "Times that a request gave up its pages.", tally.preemptions),
        ):
            family = kind(f"vllm:{name}", meaning, labels=["model_name"])
            family.add_metric(labels, value)
            yield family
        for name, meaning, histogram in (
            ("request_queue_time_seconds", "From arrival to a slot.", tally.queue_s),
            ("time_to_first_token_seconds", "From arrival to the first token.", tally.first_token_s),
            ("inter_token_latency_seconds", "Between two tokens of a request.", tally.token_gap_s),
            ("e2e_request_latency_seconds", "From arrival to the last token.", tally.end_to_end_s),
            ("iteration_tokens_total", "Tokens in a step's batch.", tally.batch_tokens),
        ):
            yield self._histogram(f"vllm:{name}", meaning, histogram)

    def _last_finished(self) -> Iterator[Metric]:
        last = self._dispatcher.tally.last_finished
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
        tally, load = self._dispatcher.tally, self._dispatcher.load
        yield CounterMetricFamily("manyslot:requests_refused", "Requests that met a full queue.", tally.refused)
        yield CounterMetricFamily("manyslot:log_lines_dropped", "Lines that a pipe or disk missed.", dropped_lines())
        yield GaugeMetricFamily("manyslot:pool_pages", "Pages in the KV pool.", load.pool_pages)
        yield GaugeMetricFamily("manyslot:cached_pages", "Pages that only the prefix cache holds.", load.cached_pages)
        yield self._histogram("manyslot:step_seconds", "The time of a step.", tally.step_s)

    def _histogram(self, name: str, meaning: str, histogram: Histogram) -> Metric:
        bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
        buckets = list(zip(bounds, itertools.accumulate(histogram.counts), strict=True))
        family = HistogramMetricFamily(name, meaning, labels=["model_name"])
        family.add_metric([self._model_name], buckets, histogram.total)
        return family
