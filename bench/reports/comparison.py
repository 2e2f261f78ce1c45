"""Sets each point of a sweep beside the peer's best and the machine's limit."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from manyslot.bench.load.workload import Workload
from manyslot.bench.reports.results import Results, Run

TOLERATED_FALL = 0.05


@dataclass(frozen=True)
class Point:
    """The middle run of each target, at one number of users."""

    users: int
    subjects: list[Run]
    peers: list[Run]
    limit_tokens_per_second: float | None
    every_run: Sequence[Run]

    def repeats_of(self, run: Run) -> list[Run]:
        return [other for other in self.every_run if (other.target, other.is_peer) == (run.target, run.is_peer)]

    @property
    def best_peer(self) -> Run | None:
        """A run with failures did other work than was asked, so it sets no baseline."""
        return max(self._whole_peers, key=lambda run: run.measures.tokens_per_second, default=None)

    def speed_ratio(self, run: Run) -> float | None:
        return min(self._ratios(run, lambda run: run.measures.tokens_per_second), default=None)

    def first_token_ratio(self, run: Run) -> float | None:
        """The ratio is to the peer's quickest setting, which need not be its fastest."""
        return None if run.workload.deep else max(self._ratios(run, _first_token_seconds), default=None)

    def ran_apart(self, run: Run) -> bool:
        """A run that was not next to the peer's has any change of the host's speed in its ratios."""
        return any(not self._neighbours(run, peer) for peer in self._whole_peers)

    def _ratios(self, run: Run, figure: Callable[[Run], float]) -> list[float]:
        """Returns one ratio for each setting of the peer."""
        if run.is_peer or run.measures.failures:
            return []
        return [
            median(figure(ours) / figure(theirs) for ours, theirs in self._neighbours(run, peer) or [(run, peer)])
            for peer in self._whole_peers
        ]

    def _neighbours(self, run: Run, peer: Run) -> list[tuple[Run, Run]]:
        theirs = {other.turn: other for other in self.repeats_of(peer) if other.turn}
        return [(ours, theirs[ours.turn]) for ours in self.repeats_of(run) if ours.turn in theirs]

    @property
    def _whole_peers(self) -> list[Run]:
        return [run for run in self.peers if not run.measures.failures]


def _first_token_seconds(run: Run) -> float:
    assert run.measures.first_token_seconds
    return run.measures.first_token_seconds.median


@dataclass(frozen=True)
class Curve:
    model_name: str
    workload: Workload
    points: list[Point]


def curves(results: Results) -> list[Curve]:
    grouped: dict[tuple[str, Workload], dict[int, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in results.runs:
        grouped[run.model, run.workload][run.users].append(run)
    return [
        Curve(results.model_name(model), workload, [_point(results, by_users[users]) for users in sorted(by_users)])
        for (model, workload), by_users in grouped.items()
    ]


def _point(results: Results, runs: Sequence[Run]) -> Point:
    targets = dict.fromkeys((run.target, run.is_peer) for run in runs)
    middles = [_middle([run for run in runs if (run.target, run.is_peer) == target]) for target in targets]
    limits = [
        run.measures.tokens_per_second / used
        for run in runs
        if not run.measures.failures and (used := max(results.utilisation(run)))
    ]
    subjects, peers = [run for run in middles if not run.is_peer], [run for run in middles if run.is_peer]
    return Point(runs[0].users, subjects, peers, median(limits) if limits else None, runs)


def _middle(rounds: Sequence[Run]) -> Run:
    """Returns the round of median speed. One with failures stands for all, so that repeating never hides one."""
    if failed := [run for run in rounds if run.measures.failures]:
        return failed[0]
    return sorted(rounds, key=lambda run: run.measures.tokens_per_second)[(len(rounds) - 1) // 2]


def describe_worst_fall(speeds: Mapping[int, float], noun: str) -> str:
    """Each count is held against the best of all smaller ones, so a slow slide shows as well as a step down."""
    falls = [(1 - speeds[b] / speeds[a], a, b) for a in speeds for b in speeds if a < b and speeds[a] > 0]
    fall, before, after = max(falls, default=(0.0, 0, 0))
    if fall <= 0:
        return f"Speed never falls as {noun} are added: holds."
    verdict = "holds" if fall <= TOLERATED_FALL else "fails"
    return f"The largest fall is {fall:.1%}, from {before} to {after} {noun} ({TOLERATED_FALL:.0%} allowed): {verdict}."
