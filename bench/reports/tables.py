"""Prints results as tables."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import median

from rich import box
from rich.console import Console
from rich.table import Table

from manyslot.bench.load.drift import steady_seconds
from manyslot.bench.load.measures import SERVED_WITHIN_SECONDS, Spread
from manyslot.bench.load.memory import MIB
from manyslot.bench.reports.comparison import TOLERATED_FALL, Curve, Point, curves, describe_worst_fall
from manyslot.bench.reports.results import Finding, Results, Run, Step
from manyslot.native.host.placement import counted

PEAKS_HEADING = "peaks then\nGOP/s / GB/s"


def print_results(results: Results) -> None:
    # Names and errors come from servers and files, so none of it is markup. No figure is cut to fit a terminal.
    console = Console(markup=False, highlight=False, emoji=False, width=240)
    console.print(f"{results.cpu}, {results.threads} threads")
    if peaks := results.peaks():
        raised = "" if peaks == results.measured_peaks else " (raised to what a run has shown)"
        rates = f"{peaks.int8_ops_per_second / 1e9:,.0f} GOP/s int8, {peaks.bytes_per_second / 1e9:,.1f} GB/s"
        console.print(f"Highest peaks: {rates}{raised}")
    for curve in curves(results):
        _print_curve(console, results, curve)
    series: dict[tuple[str, str, int, str], list[Step]] = defaultdict(list)
    for step in results.steps:
        series[step.model, step.style, step.depth_tokens, step.isa].append(step)
    for steps in series.values():
        _print_steps(console, results, steps)
    for model in dict.fromkeys(finding.model for finding in results.findings):
        console.print(f"\n{results.model_name(model)}", style="bold")
        for finding in results.findings:
            if finding.model == model:
                console.print(describe_finding(finding), soft_wrap=True)


def describe_finding(finding: Finding) -> str:
    verdict = {True: "holds  ", False: "FAILS  ", None: ""}[finding.holds]
    return f"{verdict}{finding.name} ({finding.target}): {finding.summary}"


def _table(headings: Iterable[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, padding=(0, 1, 0, 0))
    for heading in headings:
        table.add_column(heading, justify="left" if heading == "server" else "right", no_wrap=True)
    return table


def _number(value: float | None, form: str, suffix: str = "") -> str:
    return "" if value is None else f"{value:{form}}{suffix}"


def _milliseconds(spread: Spread | None) -> str:
    if spread is None:
        return ""
    return " / ".join(f"{seconds * 1e3:,.{int(seconds < 0.1)}f}" for seconds in (spread.median, spread.p99))


def _utilisation(results: Results, repeats: Sequence[Run] | Sequence[Step]) -> list[str]:
    return [_number(median(used) or None, ".0%") for used in zip(*map(results.utilisation, repeats), strict=True)]


def _peaks(repeats: Sequence[Run] | Sequence[Step]) -> str:
    if not (readings := [repeat.peaks for repeat in repeats if repeat.peaks]):
        return ""
    operations = median(peaks.int8_ops_per_second for peaks in readings)
    return f"{operations / 1e9:,.0f} / {median(peaks.bytes_per_second for peaks in readings) / 1e9:,.0f}"


def _run_cells(results: Results, point: Point, run: Run) -> dict[str, str]:
    measures, model = run.measures, results.models.get(run.model)
    repeats = point.repeats_of(run)
    int8_used, bandwidth_used = _utilisation(results, repeats)
    peak_bytes = max(repeat.peak_memory_bytes or 0 for repeat in repeats) or None
    extras = [
        repeat.peak_memory_bytes - model.file_bytes - repeat.kv_tokens * model.kv_bytes_per_token * repeat.kv_scale
        for repeat in repeats
        if model and repeat.peak_memory_bytes and repeat.kv_tokens and not repeat.is_peer
    ]
    extra_bytes = max(extras, default=None)
    ratio_suffix = "x?" if point.ran_apart(run) else "x"
    return {
        "users": str(run.users),
        "server": run.target + (" *" if run is point.best_peer and len(point.peers) > 1 else ""),
        "runs": str(len(repeats)),
        f"total\n{run.workload.unit}": f"{measures.tokens_per_second:,.1f}",
        "to\npeer": _number(point.speed_ratio(run), ".2f", ratio_suffix),
        "of int8\nrate": int8_used,
        "of band-\nwidth": bandwidth_used,
        PEAKS_HEADING: _peaks(repeats),
        "a user\ntokens/s": _number(measures.user_tokens_per_second, ",.1f"),
        "first token, ms\nmedian / p99": _milliseconds(measures.first_token_seconds),
        "median\nto peer": _number(point.first_token_ratio(run), ".2f", ratio_suffix),
        "inter-token, ms\nmedian / p99": _milliseconds(measures.inter_token_seconds),
        f"served\nin {SERVED_WITHIN_SECONDS:g} s": str(measures.served_users),
        "failed": str(sum(measures.failures.values())),
        "peak\nMiB": _number(peak_bytes and peak_bytes / MIB, ",.0f"),
        "less file\nand KV": _number(extra_bytes and extra_bytes / MIB, ",.0f"),
    }


def _print_curve(console: Console, results: Results, curve: Curve) -> None:
    runs = [(point, run) for point in curve.points for run in [*point.subjects, *point.peers]]
    rows = [_run_cells(results, point, run) for point, run in runs]
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    table = _table(headings)
    for (_, run), row in zip(runs, rows, strict=True):
        table.add_row(*(row[heading] for heading in headings), style="dim" if run.is_peer else None)
    console.print(f"\n{curve.model_name}: {curve.workload}", style="bold")
    console.print(table)
    if any(len(point.peers) > 1 for point in curve.points):
        console.print("* the peer's faster setting")
    if any(point.ran_apart(run) for point in curve.points for run in point.subjects):
        console.print("? not run back to back with the peer, so any change in the host's speed is in the ratio")
    for _, run in runs:
        for remark in _remarks(run):
            console.print(f"{run.target}, {counted(run.users, 'user')}: {remark}", style="yellow", soft_wrap=True)
    speeds: dict[str, dict[int, float]] = defaultdict(dict)
    for _, run in runs:
        if not run.is_peer:
            speeds[run.target][run.users] = run.measures.tokens_per_second
    for target, by_users in speeds.items():
        if len(by_users) > 1 and not curve.workload.arrivals_per_second:
            console.print(f"{target}: {describe_worst_fall(by_users, 'users')}")
    rates = [run.peaks.int8_ops_per_second for _, run in runs if run.peaks and not run.is_peer]
    if rates and (drift := 1 - min(rates) / max(rates)) > TOLERATED_FALL:
        console.print(f"The host's own speed differed by {drift:.0%} between points. The engine mode cancels that.")


def _remarks(run: Run) -> list[str]:
    workload, cached_tokens = run.workload, run.measures.cached_tokens
    remarks = [f"{count} failed: {reason}" for reason, count in run.measures.failures.items()]
    all_tokens = run.users * workload.depth_tokens
    # Random prompts may begin with the same token by chance.
    if workload.shared_tokens or (not workload.deep and cached_tokens > run.users):
        remarks.append(f"{cached_tokens:,} of {all_tokens:,} prompt tokens came from its cache")
    elif workload.deep and cached_tokens < all_tokens / 2 and not run.measures.failures:
        remarks.append("its cache did not keep the prompts, so it computed them again before the timed stretch")
    return remarks


def _print_steps(console: Console, results: Results, steps: Sequence[Step]) -> None:
    seconds = steady_seconds([(step.tokens, step.median_seconds) for step in steps])
    labels = list(dict.fromkeys(label for step in steps for label in step.split_seconds))
    peaks = ["products, of\nint8 rate", "products, of\nbandwidth", PEAKS_HEADING]
    table = _table(["tokens", "tokens/s", "step\nms", *(f"{label}\nms" for label in labels), *peaks])
    for tokens, step_seconds in seconds.items():
        repeats = [step for step in steps if step.tokens == tokens]
        parts = [
            median(step.split_seconds.get(label, 0.0) / step.median_seconds for step in repeats) for label in labels
        ]
        cells = [f"{tokens / step_seconds:,.1f}", *(f"{part * step_seconds * 1e3:,.2f}" for part in [1, *parts])]
        table.add_row(str(tokens), *cells, *_utilisation(results, repeats), _peaks(repeats))
    first = steps[0]
    title = f"{first.style} steps, {first.depth_tokens:,} deep, {first.isa}"
    console.print(f"\n{results.model_name(first.model)}: {title}", style="bold")
    console.print(table)
    if len(seconds) > 1:
        console.print(describe_worst_fall({tokens: tokens / time for tokens, time in seconds.items()}, "tokens"))
