"""Times engine steps of chosen sizes without HTTP, and splits their time by kernel, waiting and Python."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import median

from manyslot.bench.errors import BenchError
from manyslot.bench.gauge import Gauge
from manyslot.bench.limits import ModelCosts
from manyslot.bench.load.measures import LeastWork
from manyslot.bench.load.workload import Prompts, rounded_up
from manyslot.bench.reports.results import Step
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.runner import NativeRunner
from manyslot.native.sampling.sampler import NativeSampler
from manyslot.native.settings import NativeSettings
from manyslot.native.tokeniser.vocabulary import Vocabulary
from manyslot.slots.engine import Engine, EngineSettings
from manyslot.slots.events import Failed, StepCost
from manyslot.slots.request import Cancel, Request, Sampling
from manyslot.slots.runner import PAGE_TOKENS

NO_BUDGET_MS = 1e9
MOST_WARM_UPS = 8
READING_INTERVAL_SECONDS = 1.0


@dataclass(frozen=True)
class Series:
    """The steps that are to be timed."""

    style: str
    sizes: Sequence[int]  # tokens in a step
    depth_tokens: int  # computed once for each sequence, and taken from the prefix cache after that
    steps: int  # in a row at each size

    @property
    def sequences(self) -> int:
        return 1 if self.style == "prompt" else max(self.sizes)

    @property
    def new_tokens(self) -> int:
        """This is more than any sequence gains in a round."""
        if self.style == "prompt":
            return max(self.sizes) + 1
        return self.steps * sum(self.sizes) // self.sequences + MOST_WARM_UPS + 2

    @property
    def pool_tokens(self) -> int:
        return self.sequences * rounded_up(self.depth_tokens + self.new_tokens + 2, PAGE_TOKENS)


class GatedSampler(NativeSampler):
    """Lets only some sequences into a step, so that its size can change without starting any anew."""

    admitted: frozenset[int] | None = None  # None is all

    def is_ready(self, request: int) -> bool:
        return self.admitted is None or request in self.admitted


class EngineBench:
    def __init__(self, file: GgufFile, model: ModelCosts, settings: NativeSettings, series: Series) -> None:
        self._model, self._series = model, series
        self._prompts = Prompts("engine", model.vocabulary_size)
        self._contexts = [self._prompts.take(series.depth_tokens) for _ in range(series.sequences)]
        self._decoding: deque[int] = deque()
        self._ids = itertools.count()
        self._runner = NativeRunner(file, settings)
        self._sampler = GatedSampler(self._runner.workers, Vocabulary(file.path))
        most_tokens = settings.pool_tokens
        engine_settings = EngineSettings(settings.slots, most_tokens, model.vocabulary_size, most_tokens, NO_BUDGET_MS)
        self._engine = Engine(self._runner, self._sampler, engine_settings)
        if series.depth_tokens:
            for context in self._contexts:
                self._submit(context + self._prompts.take(1), 0)
            self._drain()
        if series.style == "prompt":  # the engine trusts a large step only after smaller ones
            self._warm_up(lambda: self._prefill(max(series.sizes)) == 1)

    def close(self) -> None:
        self._runner.close()

    def one_round(self, gauge: Gauge) -> list[Step]:
        """Runs every size once, in a new order, so that no size keeps meeting the same moment or depth."""
        if self._series.style == "generation":
            self._start_sequences()
        sizes = self._prompts.random.sample(self._series.sizes, len(self._series.sizes))
        steps: list[Step] = []
        before = gauge.read()
        while sizes:
            stretch, until = [self._measure(sizes.pop())], time.monotonic() + READING_INTERVAL_SECONDS
            while sizes and time.monotonic() < until:
                stretch.append(self._measure(sizes.pop()))
            after = gauge.read()
            steps += [replace(step, peaks=before.raised_to(after)) for step in stretch]
            before = after
        return steps

    def _measure(self, tokens: int) -> Step:
        if self._series.style == "prompt":
            return self._timed(tokens, LeastWork(tokens, 1, 1), lambda: self._prefill(tokens))
        return self._timed(tokens, LeastWork(tokens, tokens, 1), lambda: self._decode(tokens))

    def _start_sequences(self) -> None:
        while self._decoding:
            self._engine.accept(Cancel(self._decoding.pop()))
        self._sampler.admitted = None
        self._drain()
        for context in self._contexts:
            self._decoding.append(self._submit(context + self._prompts.take(1), self._series.new_tokens))
        self._warm_up(lambda: self._step().slots == len(self._decoding))

    def _decode(self, tokens: int) -> None:
        """The sequences take turns, so they stay equally deep."""
        self._sampler.admitted = frozenset(itertools.islice(self._decoding, tokens))
        self._decoding.rotate(-tokens)
        cost = self._step()
        assert cost.generated_tokens == tokens, "the pool and the limit are sized so that nobody drops out"

    def _prefill(self, tokens: int) -> int:
        self._submit(self._contexts[0] + self._prompts.take(tokens), 1)
        return self._drain()

    def _timed(self, tokens: int, work: LeastWork, action: Callable[[], object]) -> Step:
        series = self._series
        self._runner.profile()
        busy_before, times = self._runner.workers.busy_seconds, [time.perf_counter()]
        for _ in range(series.steps):
            action()
            times.append(time.perf_counter())
        split = dict(self._runner.profile())
        split["Python"] = times[-1] - times[0] - (self._runner.workers.busy_seconds - busy_before)
        means = {label: seconds / series.steps for label, seconds in split.items()}
        middle = median(b - a for a, b in itertools.pairwise(times))
        isa = self._runner.library.isa.name
        return Step(self._model.digest, series.style, tokens, series.depth_tokens, work, middle, means, isa)

    def _warm_up(self, is_full_step: Callable[[], bool]) -> None:
        if not any(is_full_step() for _ in range(MOST_WARM_UPS)):
            raise BenchError("The engine would not run so many tokens in one step. Give -p smaller counts.")

    def _submit(self, tokens: list[int], new_tokens: int) -> int:
        request = next(self._ids)
        self._engine.accept(Request(request, tuple(tokens), Sampling(seed=request), new_tokens))
        return request

    def _step(self) -> StepCost:
        report = self._engine.step()
        for event in report.events:
            if isinstance(event, Failed):
                raise BenchError(f"A request failed in the engine: {event.message}")
        return report.step

    def _drain(self) -> int:
        """Returns how many steps it took."""
        steps = 0
        while self._engine.busy:
            self._step()
            steps += 1
        return steps
