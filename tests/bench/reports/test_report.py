"""Saved results: comparing, merging, printing and plotting them."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from matplotlib.image import imread

from manyslot.bench.limits import ModelCosts, Rates
from manyslot.bench.load.measures import LeastWork, Measures, Spread
from manyslot.bench.load.workload import Workload
from manyslot.bench.reports.comparison import curves, describe_worst_fall
from manyslot.bench.reports.results import Results, Run, Step

MODEL = ModelCosts(
    "a$b_{.gguf$", "digest", 1000, 100, layer_weights=4, head_weights=1, weight_bytes=10, kv_bytes_per_token=0
)


def run(target, speed, users=10, first_token_seconds=1.0, failures=None):
    work = LeastWork(speed, speed, speed / users)
    measures = Measures(1.0, speed, None, Spread(first_token_seconds, 9), failures=failures or {}, work=work)
    return Run("digest", Workload(32, 256), users, target, target.startswith("peer"), [], 0, measures)


def results_of(*runs, cpu="a CPU", peaks=(4000, 1000)):
    return Results(cpu, 2, Rates(*peaks), {"digest": MODEL}, list(runs))


def test_each_ratio_is_to_the_peers_best_at_that_measure():
    ours = run("ours", 200, first_token_seconds=1)
    peers = run("peer a", 50, 10, 2), run("peer b", 100, 10, 4), run("peer c", 900, 10, 0.1, {"cut": 1})
    [point] = curves(results_of(ours, *peers))[0].points
    assert (point.speed_ratio(ours), point.first_token_ratio(ours)) == (2, 0.5)


def test_ratios_come_from_runs_made_back_to_back():
    turns = {"a": (100, 50), "b": (200, 100), "c": (100, 100)}  # the host doubles its speed in the middle of the last
    runs = [
        replace(run(target, speed), turn=turn)
        for turn, speeds in turns.items()
        for target, speed in zip(("ours", "peer"), speeds, strict=True)
    ]
    [point] = curves(results_of(*runs))[0].points
    assert (point.speed_ratio(runs[0]), point.ran_apart(runs[0])) == (2, False)


def test_a_share_is_of_the_peak_of_its_moment_and_never_over_it():
    slow_moment = replace(run("ours", 100), peaks=Rates(2000, 50))
    assert results_of(slow_moment).utilisation(slow_moment) == (0.5, 1.0)


def test_a_lucky_round_does_not_speak_for_a_step(bench, tmp_path):
    results = results_of()
    results.steps = [
        Step("digest", "generation", 1, 0, LeastWork(1, 1, 1), s, {"product": s}) for s in (0.1, 0.02, 0.1)
    ]
    results.save(tmp_path / "steps.json")
    row = bench("report", tmp_path / "steps.json").out.strip().splitlines()[-1]
    assert row.split() == ["1", "10.0", "100.00", "100.00", "2%", "10%"]


def test_the_middle_round_counts_unless_one_failed():
    rounds = [run("ours", 300), run("ours", 100), run("ours", 200)]
    assert curves(results_of(*rounds))[0].points[0].subjects == [rounds[2]]
    failed = run("ours", 10, failures={"cut": 1})
    assert curves(results_of(*rounds, failed))[0].points[0].subjects == [failed]


def test_the_limit_is_the_tighter_of_bandwidth_and_arithmetic():
    points = curves(results_of(run("ours", 50, users=1), run("ours", 200, users=10)))[0].points
    assert [point.limit_tokens_per_second for point in points] == [100, 400]


def test_peaks_rise_to_what_any_run_or_kernel_has_shown():
    results = results_of(run("peer", 500))
    assert results.peaks() == Rates(5000, 1000)
    results.steps.append(
        Step("digest", "generation", 1, 0, LeastWork(1, 1, 1), 1, {"product": 0.005, "attention": 0.9})
    )
    assert results.peaks() == Rates(5000, 2000)


def test_a_slow_slide_is_a_fall():
    assert describe_worst_fall({1: 100, 2: 97, 3: 94, 4: 120}, "users").endswith("1 to 3 users (5% allowed): fails.")
    assert describe_worst_fall({1: 100, 2: 96, 3: 120}, "users").endswith("holds.")


def test_report_merges_prints_and_plots(bench, tmp_path):
    peer = run("peer [red]", 100)
    results_of(peer, run("peer [red]", 40, users=1)).save(tmp_path / "peer.json")
    results_of(peer, run("ours", 250), run("ours", 50, users=1)).save(tmp_path / "ours.json")
    report = bench("report", tmp_path / "peer.json", tmp_path / "ours.json", "--plot", tmp_path / "plot.png")
    assert (report.status, len(report.results.runs)) == (0, 4)
    assert all(text in report.out for text in ("2.50x", "1.25x", "peer [red]"))
    pixels = (imread(tmp_path / "plot.png")[..., :3] * 255).round().reshape(-1, 3)
    assert all((pixels == colour).all(axis=1).any() for colour in ((0x1F, 0x6F, 0xEB), (0xD9, 0x73, 0x0D)))


def test_stored_results_of_version_1_still_open(bench):
    """Never write this file again: it stands for those that users have."""
    report = bench("report", Path(__file__).with_name("version1.json"))
    assert report.status == 0
    assert all(text in report.out for text in ("tiny.gguf", "2.50x", "first token after 1.50 s"))
    # Its step did 10 operations and read 10 bytes in 0.08 s of matmuls.
    assert report.results.utilisation(report.results.steps[0]) == pytest.approx((125 / 4000, 125 / 1000))


def test_results_of_two_machines_do_not_merge(bench, tmp_path):
    results_of().save(tmp_path / "a.json")
    results_of(cpu="another CPU").save(tmp_path / "b.json")
    report = bench("report", tmp_path / "a.json", tmp_path / "b.json")
    assert report.status == 1 and "another CPU" in report.err


@pytest.mark.parametrize(
    ("change", "complaint"),
    [({"version": 2}, "format version 2"), ({"format": "x"}, "not a file of"), ({"runs": [{}]}, "damaged at runs.0")],
)
def test_an_unusable_file_is_named(bench, tmp_path, change, complaint):
    path = tmp_path / "a.json"
    results_of().save(path)
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    report = bench("report", path)
    assert report.status == 1 and complaint in report.err
