"""Draws speed against users, with the peer and the machine's limit."""

from collections import defaultdict
from itertools import cycle
from pathlib import Path

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from manyslot.bench.errors import BenchError
from manyslot.bench.reports.comparison import Curve, curves
from manyslot.bench.reports.results import Results

SUBJECT_COLOURS = ("#1f6feb", "#1a7f5a", "#8250df")
PEER_COLOUR, LIMIT_COLOUR, GRID_COLOUR = "#d9730d", "#6e7781", "#e6e9ed"
MOST_COLUMNS = 3
MOST_LABELLED_POINTS = 12


def plot(results: Results, path: Path) -> None:
    """Draws a panel per model and workload. Those with a single point are left out, unless there is nothing else."""
    every = curves(results)
    if not (panels := [curve for curve in every if len(curve.points) > 1] or every):
        raise BenchError("These results hold no sweep, so there is nothing to plot.")
    rows = -(-len(panels) // MOST_COLUMNS)
    columns = -(-len(panels) // rows)
    figure = Figure(figsize=(max(5.2 * columns, 7), 3.9 * rows + 0.8), dpi=130, layout="constrained")
    legend: dict[str, Artist] = {}
    for index, curve in enumerate(panels):
        axes = figure.add_subplot(rows, columns, index + 1)
        _draw(axes, curve)
        handles, labels = axes.get_legend_handles_labels()
        legend |= dict(zip(labels, handles, strict=True))
    figure.legend(legend.values(), map(_plain, legend), loc="outside upper center", ncols=4, frameon=False)
    figure.supxlabel(_plain(f"{results.cpu}, {results.threads} threads"), fontsize=9, color=LIMIT_COLOUR)
    figure.savefig(path)


def _plain(text: str) -> str:
    return text.replace("$", r"\$")  # matplotlib would read a formula


def _draw(axes: Axes, curve: Curve) -> None:
    sparse = len(curve.points) <= MOST_LABELLED_POINTS
    subjects = defaultdict(list)
    for point in curve.points:
        for run in point.subjects:
            subjects[run.target].append((point.users, run.measures.tokens_per_second, point.speed_ratio(run)))
    for (target, marks), colour in zip(subjects.items(), cycle(SUBJECT_COLOURS)):
        users, speeds, _ = zip(*marks, strict=True)
        axes.plot(users, speeds, "o-" if sparse else "-", color=colour, linewidth=2.2, label=target, zorder=3)
        for count, speed, ratio in marks:
            if ratio and sparse:
                axes.annotate(
                    f"{ratio:.2f}\N{MULTIPLICATION SIGN}", (count, speed), (0, 8), textcoords="offset points",
                    ha="center", color=colour, weight="bold", fontsize=9,
                    bbox={"facecolor": "white", "edgecolor": "none", "pad": 0.6, "alpha": 0.8},
                )  # fmt: skip
    if peers := [point.best_peer for point in curve.points if point.best_peer]:
        label = f"{peers[0].target.split(' --')[0]}, best setting"
        peer_speeds = [run.measures.tokens_per_second for run in peers]
        axes.plot([run.users for run in peers], peer_speeds, "s-", color=PEER_COLOUR, linewidth=1.8, label=label)
    if limits := {point.users: limit for point in curve.points if (limit := point.limit_tokens_per_second)}:
        style = "--" if len(limits) > 1 else "_"
        axes.plot(list(limits), list(limits.values()), style, color=LIMIT_COLOUR, ms=24, label="the machine's limit")
    counts = [point.users for point in curve.points]
    ticks = counts if sparse else [1 << power for power in range(counts[-1].bit_length())]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [str(count) for count in ticks])
    axes.minorticks_off()
    axes.set_ylim(0, axes.get_ylim()[1] * 1.08)
    axes.set_xlabel("users")
    axes.set_ylabel(f"total {curve.workload.unit}")
    axes.set_title(_plain(f"{curve.model_name}\n{curve.workload}"), loc="left", fontsize=10.5)
    axes.grid(axis="y", color=GRID_COLOUR)
    axes.spines[["top", "right"]].set_visible(False)
