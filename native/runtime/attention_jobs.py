"""Turns a pass's tokens into jobs of attention, for the layers of one size of window."""

import math
from itertools import chain

from manyslot.native.kernels.attention.paged import QueryChunk
from manyslot.native.kernels.attention.segment import SEGMENT_TOKENS
from manyslot.native.runtime.table import Count, Numbers

# How many (token, segment) results may wait to be folded. Jobs past it stay whole, with the same bits.
WAITING_RESULTS = 2048
TILES_A_WORKER = 4


class Jobs:
    def __init__(self, capacity: int) -> None:
        self._fields = Numbers(capacity * len(QueryChunk._fields))
        self.address, self.count = self._fields.address, Count()

    def set(self, jobs: list[QueryChunk[int]]) -> None:
        self._fields.set([*chain(*jobs)])
        self.count.set(len(jobs))


class AttentionJobs:
    def __init__(self, most_tokens: int, heads: int, workers: int, window_tokens: int) -> None:
        self._heads, self._workers, self._window_tokens = heads, workers, window_tokens
        self.jobs, self.folds = (Jobs(most_tokens + WAITING_RESULTS) for _ in range(2))

    def write(self, jobs: list[QueryChunk[int]]) -> None:
        """A tile that would keep one worker busy while the rest wait becomes one tile a segment."""
        if window := self._window_tokens:
            jobs = [
                QueryChunk(*job[:4], max(job.first_position + 1 - window, 0) // SEGMENT_TOKENS, *job[5:])
                for job in jobs
            ]
        costs = [job.tokens * (job.end_segment - job.first_segment) for job in jobs]
        fair_cost = sum(costs) * self._heads / (self._workers * TILES_A_WORKER) if self._workers > 1 else math.inf
        pieces, folds, waiting = [], [], 0
        for job, cost in zip(jobs, costs, strict=True):
            if cost > fair_cost and cost > job.tokens and waiting + cost <= WAITING_RESULTS:
                folds.append(job._replace(first_result=waiting))
                for segment in range(job.first_segment, job.end_segment):
                    pieces.append(QueryChunk(*job[:4], segment, segment + 1, waiting))
                    waiting += job.tokens
            else:
                pieces.append(job)
        self.jobs.set(pieces)
        self.folds.set(folds)
