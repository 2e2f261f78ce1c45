"""Turns the replies of one run into its figures."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean

import numpy as np

from manyslot.bench.load.replies import Reply
from manyslot.bench.load.workload import Workload

SERVED_WITHIN_SECONDS = 2.0


@dataclass(frozen=True)
class Spread:
    median: float
    p99: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread | None":
        return cls(float(np.median(values)), float(np.percentile(values, 99))) if values else None


@dataclass(frozen=True)
class LeastWork:
    """The least that a server must have done in the timed stretch, whatever the model."""

    tokens: float = 0  # through the layers
    sampled_tokens: float = 0  # through the output head as well
    steps: float = 0  # passes over the weights
    kv_reads: float = 0  # positions read by generated tokens, as a mean over the layers


@dataclass(frozen=True)
class Measures:
    seconds: float = 0.0
    tokens_per_second: float = 0.0
    user_tokens_per_second: float | None = None
    first_token_seconds: Spread | None = None
    inter_token_seconds: Spread | None = None
    served_users: int = 0
    cached_tokens: int = 0
    failures: dict[str, int] = field(default_factory=dict)  # how many for each reason
    work: LeastWork = LeastWork()


def measure(workload: Workload, replies: Sequence[Reply], layer_windows: Sequence[int] = ()) -> Measures:
    """Failed requests count for their time, but not for their tokens."""
    failures = dict(Counter(reply.failure for reply in replies if reply.failure))
    whole = [reply for reply in replies if not reply.failure]
    if not whole:
        return Measures(failures=failures)
    if workload.deep:
        start, end = max(reply.token_times[0] for reply in whole), min(reply.token_times[-1] for reply in whole)
        if end <= start:
            return Measures(failures=failures | {"the users never all generated at once": len(whole)})
    else:
        start = min(reply.sent_at for reply in replies)
        end = max(reply.token_times[-1] for reply in replies if reply.token_times)
    work = _least_work(workload, whole, start, end, layer_windows)
    counted = sum(reply.prompt_tokens for reply in whole) if workload.times_prompts else work.sampled_tokens
    speeds = [_stream_speed(reply) for reply in whole]
    known_speeds = [speed for speed in speeds if speed is not None]
    return Measures(
        seconds=end - start,
        tokens_per_second=counted / (end - start),
        user_tokens_per_second=float(np.median(known_speeds)) if known_speeds else None,
        first_token_seconds=Spread.of([reply.first_token_seconds for reply in whole]),
        inter_token_seconds=Spread.of([b - a for reply in whole for a, b in pairwise(reply.token_times)]),
        served_users=sum(
            reply.first_token_seconds <= SERVED_WITHIN_SECONDS
            and (speed is None or speed >= workload.served_tokens_per_second)
            for reply, speed in zip(whole, speeds, strict=True)
        ),
        cached_tokens=sum(reply.cached_tokens for reply in whole),
        failures=failures,
        work=work,
    )


def _stream_speed(reply: Reply) -> float | None:
    seconds = reply.token_times[-1] - reply.token_times[0]
    return (len(reply.token_times) - 1) / seconds if seconds > 0 else None


def _least_work(
    workload: Workload, replies: Sequence[Reply], start: float, end: float, layer_windows: Sequence[int]
) -> LeastWork:
    """A token whose step lies partly inside the stretch counts by that part."""
    spans = [np.interp([start, end], reply.token_times, range(len(reply.token_times))).tolist() for reply in replies]
    generated, steps = sum(last - first for first, last in spans), max(last - first for first, last in spans)
    layers = Counter(layer_windows or [0])
    kv_reads = fmean([_kv_reads(workload, spans, window) for window in layers], list(layers.values()))
    if workload.deep:
        return LeastWork(generated, generated, steps, kv_reads)
    # A shared prefix need only be computed once, whatever this server did. Each prompt's pass gives a first token.
    least = workload.shared_tokens + len(replies) * workload.prompt_tokens
    prompt_tokens = min(least, sum(reply.computed_tokens for reply in replies))
    return LeastWork(generated + prompt_tokens, generated + len(replies), steps + 1, kv_reads)


def _kv_reads(workload: Workload, spans: Sequence[Sequence[float]], window_tokens: int) -> float:
    """Counts for one layer. A step need read a shared prefix only once, and only as far as the window reaches."""

    def reads_up_to(tokens: float) -> float:
        widest = min(tokens, window_tokens or tokens)
        return widest * (widest + 1) / 2 + (tokens - widest) * widest

    def reads_after(depth_tokens: int) -> list[float]:
        return [reads_up_to(depth_tokens + last) - reads_up_to(depth_tokens + first) for first, last in spans]

    own_reads, all_reads = reads_after(workload.prompt_tokens), reads_after(workload.depth_tokens)
    return sum(own_reads) + max(whole - own for whole, own in zip(all_reads, own_reads, strict=True))
