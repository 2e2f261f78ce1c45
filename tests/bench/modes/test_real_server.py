"""Every mode, on the real server and engine. Only counts are checked, never speeds."""

import numpy as np
import pytest

from manyslot.bench.limits import ModelCosts
from manyslot.bench.load.servers import Program
from manyslot.bench.main import main
from manyslot.bench.modes import evidence
from manyslot.bench.modes.overhead import STEP_RECORD, idle_seconds
from manyslot.bench.modes.threads import doubling_up_to
from tests.support.instruction_sets import REAL_ISAS
from tests.support.server import running_server


def test_a_sweep_with_the_machines_limit(bench, tiny_model):
    sweep = bench("-m", tiny_model, "--users", "1,5", "--lengths", "40/12")
    assert sweep.status == 0, sweep.err + sweep.out
    assert [run.measures.work.sampled_tokens for run in sweep.results.runs] == [12, 60]
    for run in sweep.results.runs:
        assert all(0 < share <= 1 for share in sweep.results.utilisation(run))
        assert sweep.results.measured_peaks.raised_to(run.peaks) == sweep.results.measured_peaks
        assert run.peak_memory_bytes > tiny_model.stat().st_size


def test_both_dialects_of_a_running_server(bench, tiny_model):
    with running_server("-m", tiny_model, "-c", 2048) as server:
        for route in ("", "/v1"):
            sweep = bench("--url", server.url + route, "--users", 3, "--lengths", "8/10", "--shared-prefix", 64)
            [run] = sweep.results.runs
            assert (run.measures.failures, run.measures.work.sampled_tokens) == ({}, 30)
            assert run.measures.cached_tokens >= 2 * 64


@pytest.mark.parametrize("style", ["generation", "prompt"])
def test_engine_steps_are_split(bench, tiny_model, style):
    options = "-p", "1,69,70", "-d", 40, "--steps", 9, "--rounds", 2, "--style", style
    steps = bench("engine", "-m", tiny_model, *options).results.steps
    assert sorted((step.tokens, step.depth_tokens) for step in steps[:3]) == [(1, 64), (69, 64), (70, 64)]
    assert len(steps) == 6 and all(step.peaks for step in steps)
    assert all(step.work.sampled_tokens == (step.tokens if style == "generation" else 1) for step in steps)
    assert all(step.split_seconds[label] > 0 for step in steps for label in ("product", "attention", "Python"))


def test_threads_are_doubled_up_to_the_most():
    assert [doubling_up_to(threads) for threads in (1, 2, 6)] == [[1], [1, 2], [1, 2, 4, 6]]


def test_threads_beside_a_peer_and_the_prediction(bench, tiny_model, mock_command):
    options = "--users", 2, "--lengths", "8/4", "--peer", mock_command, "--peer-settings", "default"
    swept = bench("threads", "-m", tiny_model, "-t", 1, *options)
    [finding] = swept.results.findings
    assert (finding.values["threads"], finding.values["users"]) == (1, 2)
    assert finding.values["peer_ratio"] > 0 and finding.values["predicted_tokens_per_second"] > 0
    assert "1.00x that of 1 thread" in swept.out
    assert "would use 1." in bench("threads", "-m", tiny_model, "-t", 1, "--counts", "1,2").err


def test_overhead_and_idle_time(bench, tiny_model):
    [overhead] = bench("overhead", "-m", tiny_model, "--users", 4, "--new-tokens", 20).results.findings
    assert overhead.values["tokens_per_second"] > 0
    [idle] = bench("idle", "-m", tiny_model, "--users", 1, "--new-tokens", 20).results.findings
    assert idle.values["steps"] == 18  # between 19 steps of generation


def test_idle_time_leaves_out_kernels_and_mixed_steps():
    steps = np.array([(0, 0, 2, 9), (10, 8, 2, 2), (20, 17, 2, 2), (30, 24, 2, 2), (50, 30, 1, 1)], STEP_RECORD)
    assert idle_seconds(steps, 2) == [1, 3]


def test_model_writes_a_real_shape(tmp_path):
    assert main(["model", "smollm2-135m", str(tmp_path / "model.gguf"), "--layers", "1"]) == 0
    assert ModelCosts.read(tmp_path / "model.gguf").head_weights == 49152 * 576


def test_a_counted_scenario_holds(bench, tiny_model):
    played = bench("scenarios", "-m", tiny_model, "--only", "long-chat,full-pool")
    assert [finding.holds for finding in played.results.findings] == [True, True], played.out


@pytest.mark.slow
def test_every_scenario_plays_and_the_counted_ones_hold(bench, tiny_model):
    played = bench("scenarios", "-m", tiny_model)
    assert all(finding.values for finding in played.results.findings), played.out
    holding = {finding.name for finding in played.results.findings if finding.holds}
    assert holding >= {"long-chat", "taking-turns", "shared-prompt", "full-pool", "same-answers"}, played.out


def test_evidence_of_one_instruction_set(bench, tiny_model, monkeypatch):
    monkeypatch.setattr(evidence, "provable_sets", lambda: REAL_ISAS[:-1][:1])
    results = bench("evidence", "-m", tiny_model, "-t", 1, "--users", "1", "--lengths", "8/4", "--no-limit").results
    assert [finding.name for finding in results.findings if finding.holds] == REAL_ISAS[:-1][:1]
    assert [(run.users, run.measures.failures) for run in results.runs] == [(1, {})]


def test_startup_times_two_starts(bench, tiny_model, monkeypatch):
    monkeypatch.setattr(Program, "with_environment", lambda self, **_: self)  # an empty cache would compile for long
    findings = bench("startup", "-m", tiny_model, "-t", 1).results.findings
    assert [finding.name for finding in findings] == ["cold-start", "warm-start"]
    assert all(min(finding.values.values()) > 0 for finding in findings)


@pytest.mark.slow
def test_evidence_holds_a_proof_of_each_instruction_set_and_the_sweep(bench, tiny_model):
    results = bench("evidence", "-m", tiny_model, "--users", "2", "--lengths", "8/4", "--no-limit").results
    assert [finding.name for finding in results.findings if finding.holds] == REAL_ISAS[:-1]
    assert [(run.users, run.measures.failures) for run in results.runs] == [(2, {})]


@pytest.mark.slow
def test_startup_leaves_the_users_cache_alone(bench, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("MANYSLOT_CACHE", str(tmp_path / "cache"))
    findings = bench("startup", "-m", tiny_model).results.findings
    assert [finding.name for finding in findings] == ["cold-start", "warm-start"]
    assert not (tmp_path / "cache").exists()
