"""The saved form of everything that is measured: one JSON format, so that any files can be merged."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import reduce
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from manyslot.bench.errors import BenchError
from manyslot.bench.limits import ModelCosts, Rates
from manyslot.bench.load.measures import LeastWork, Measures
from manyslot.bench.load.workload import Workload
from manyslot.native.files.atomic import appearing_whole

FORMAT = "manyslot-bench"
VERSION = 1


@dataclass(frozen=True)
class Run:
    """One workload, at one number of users, on one server, once."""

    model: str  # a key of `Results.models`, or empty if the file is unknown
    workload: Workload
    users: int
    target: str
    is_peer: bool
    flags: list[str]
    seed: int
    measures: Measures
    peak_memory_bytes: int | None = None  # since that server started
    kv_tokens: int | None = None  # the most that its pool can have held by then
    kv_scale: float = 1.0  # the size of its KV type beside f16
    turn: str = ""  # the same for the runs of one point that were made back to back
    peaks: Rates | None = None  # the higher of the readings just before and just after it


@dataclass(frozen=True)
class Step:
    """An engine step of a given size, without HTTP: its median time, and its mean split."""

    model: str
    style: str
    tokens: int
    depth_tokens: int
    work: LeastWork
    median_seconds: float
    split_seconds: dict[str, float]
    isa: str = ""
    peaks: Rates | None = None  # the higher of the nearest readings before and after it

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.median_seconds

    @property
    def matmul_seconds(self) -> float:
        # "product" is the label in stored results.
        return sum(seconds for label, seconds in self.split_seconds.items() if "product" in label)


@dataclass(frozen=True)
class Finding:
    """A scenario's outcome, or a single measurement such as the start-up time."""

    model: str
    target: str
    name: str
    summary: str
    values: dict[str, float]
    holds: bool | None = None


@dataclass
class Results:
    cpu: str
    threads: int
    measured_peaks: Rates | None = None
    models: dict[str, ModelCosts] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def model_name(self, digest: str) -> str:
        return self.models[digest].name if digest in self.models else "unknown model"

    def shown_by(self, result: Run | Step) -> Rates:
        """Returns the rates that a result reached. For a step, they are those of its matmuls alone."""
        if (model := self.models.get(result.model)) is None:
            return Rates()
        if isinstance(result, Step):
            return model.rates(result.work, result.matmul_seconds)
        return model.rates(result.measures.work, result.measures.seconds, result.kv_scale)

    def peaks(self) -> Rates | None:
        """The peaks are never lower than anything that a run, ours or the peer's, has shown."""
        if self.measured_peaks is None:
            return None
        shown = [*map(self.shown_by, self.runs), *map(self.shown_by, self.steps)]
        return reduce(Rates.raised_to, shown, self.measured_peaks)

    def utilisation(self, result: Run | Step) -> tuple[float, float]:
        """Returns the fractions of the int8 rate and of the bandwidth, as read at its own moment if they were."""
        peaks, shown = result.peaks or self.peaks(), self.shown_by(result)
        return shown.shares_of(peaks.raised_to(shown)) if peaks else (0.0, 0.0)

    def absorb(self, other: "Results", source: Path) -> None:
        if (other.cpu, other.threads) != (self.cpu, self.threads):
            raise BenchError(
                f"{source} was measured with {other.threads} threads on {other.cpu}, not with {self.threads} on "
                f"{self.cpu}. Figures of different machines do not compare: measure again."
            )
        if other.measured_peaks:
            self.measured_peaks = other.measured_peaks.raised_to(self.measured_peaks or Rates())
        self.models |= other.models
        # A file that reused a peer's figures holds them too, and they must not count twice.
        self.runs += [run for run in other.runs if run not in self.runs]
        self.steps += [step for step in other.steps if step not in self.steps]
        self.findings += [finding for finding in other.findings if finding not in self.findings]

    def save(self, path: Path | None) -> None:
        if path is None:
            return
        with appearing_whole(path, only_writer=False) as partial:
            partial.write_text(json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=1) + "\n")


def load(path: Path) -> Results:
    try:
        document = json.loads(path.read_bytes())
    except ValueError:
        document = None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise BenchError(f"{path} is not a file of benchmark results. Give one that --json wrote.")
    if document.get("version") != VERSION:
        raise BenchError(
            f"{path} has format version {document.get('version')}, and this release reads {VERSION}. "
            "Use the release that wrote it, or measure again."
        )
    try:
        return TypeAdapter(Results).validate_python(document)
    except ValidationError as error:
        first = error.errors()[0]
        raise BenchError(f"{path} is damaged at {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None


def merge(paths: Sequence[Path]) -> Results:
    merged = load(paths[0])
    for path in paths[1:]:
        merged.absorb(load(path), path)
    return merged
