"""The sweep and the scenarios, on a server whose counts and faults are known."""

import json
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import psutil
import pytest

from manyslot.bench.load.memory import MIB, MemoryWatch
from manyslot.bench.load.servers import Program
from manyslot.bench.modes.sweep import MOST_REPEATS, SERVER_OVERHEAD_BYTES, USABLE_MEMORY_FRACTION
from manyslot.bench.random_model import write_random_model
from tests.bench.mock_server import VOCABULARY_SIZE, serving


@pytest.fixture
def peer_sweep(bench, tiny_model, mock_command, tmp_path):
    journal = tmp_path / "journal"

    def run(*arguments):
        peer = "--peer", mock_command, "--peer-flags", f"--journal {journal}", "--only-peer"
        outcome = bench("-m", tiny_model, "-t", 1, "--no-limit", "--lengths", "250/8", *peer, *arguments)
        outcome.starts = [json.loads(line) for line in journal.read_text().splitlines()]
        journal.write_text("")
        return outcome

    return run


def test_no_prompt_is_ever_sent_twice(bench, mock):
    for _ in range(2):
        sweep = bench("--url", mock.url, "--users", "1,3-4", "--lengths", "16/5,16/2", "--rounds", 2)
    assert [run.measures.work.sampled_tokens for run in sweep.results.runs] == [5, 15, 20, 2, 6, 8] * 2
    measured = [tuple(body["prompt"]) for body in mock.bodies if body["n_predict"] != 4]
    assert len(set(measured)) == len(measured) == 2 * 2 * 2 * 8
    assert max(map(max, measured)) < VOCABULARY_SIZE


def test_a_prefix_is_shared_and_fields_are_sent(bench, mock):
    options = "--shared-prefix", 50, "--rate", 1000, "--fields", '{"repeat_penalty": 1.1}'
    [run] = bench("--url", mock.url, "--users", 4, "--lengths", "6/2", "--seed", 1, *options).results.runs
    assert run.measures.cached_tokens == 3 * 50
    assert [(len(body["prompt"]), body["repeat_penalty"]) for body in mock.bodies[-4:]] == [(56, 1.1)] * 4


def test_deep_prompts_are_paid_for_once(bench, mock):
    bench("--url", mock.url, "--users", 2, "--lengths", "300/9", "--deep", "--point-seconds", 1000)
    filled, timed = mock.bodies[2:4], mock.bodies[4:]
    assert [body["n_predict"] for body in filled + timed] == [1, 1] + [9, 9] * MOST_REPEATS
    assert {tuple(body["prompt"]) for body in filled} == {tuple(body["prompt"]) for body in timed}


def test_failures_are_shown_and_fail_the_command(bench):
    with serving(context_tokens=100) as server:
        sweep = bench("--url", server.url, "--users", 3, "--lengths", "100/2")
    assert sweep.status == 1 and "3 failed: status 400" in sweep.out and "[bold]too long" in sweep.out


def test_the_key_is_sent_and_never_saved(bench):
    with serving(api_key="sesame") as server:
        refused = bench("--url", server.url)
        sweep = bench("--url", server.url, "--users", 1, "--api-key", "sesame")
    assert refused.status == 1 and "status 401" in refused.err
    assert sweep.status == 0 and "sesame" not in sweep.path.read_text() + sweep.out + sweep.err


def test_peer_settings_take_turns_with_a_pool_that_fits(peer_sweep):
    sweep = peer_sweep("--users", "1,3", "--rounds", 2)
    assert ["--no-repack" in start["flags"] for start in sweep.starts] == [False, True, False, True]
    assert [len(start["others_alive"]) for start in sweep.starts] == [0, 1, 0, 1]
    for start in sweep.starts:
        assert {("-c", "1536"), ("--parallel", "3"), ("-t", "1"), ("-lm", "none")} <= set(pairwise(start["flags"]))
        assert not psutil.pid_exists(start["pid"])
    assert len(sweep.results.runs) == 8 and all(run.peak_memory_bytes > MIB for run in sweep.results.runs)


@pytest.mark.parametrize(
    ("room_for", "alive", "own_runs", "apart"), [(3, [0, 1], 1, False), (2, [0, 0], 2, False), (1, [0, 0], 1, True)]
)
def test_as_many_servers_stay_alive_as_fit(
    bench, mock, mock_command, tiny_model, tmp_path, monkeypatch, room_for, alive, own_runs, apart
):
    available = (room_for + 0.5) * SERVER_OVERHEAD_BYTES / USABLE_MEMORY_FRACTION
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=available))
    peer = "--peer", mock_command, "--peer-flags", f"--journal {tmp_path / 'journal'}"
    sweep = bench("--url", mock.url, "-m", tiny_model, "--no-limit", "--users", 1, "--lengths", "8/4", *peer)
    starts = map(json.loads, (tmp_path / "journal").read_text().splitlines())
    assert [len(start["others_alive"]) for start in starts] == alive
    assert sum(not run.is_peer for run in sweep.results.runs) == own_runs
    assert ("not run back to back" in sweep.out) == apart


def test_a_point_is_repeated_in_alternating_order(bench, mock, mock_command, tiny_model):
    options = "--users", 2, "--lengths", "16/5", "--point-seconds", 1000, "--peer", mock_command
    runs = bench("--url", mock.url, "-m", tiny_model, "--no-limit", "--name", "ours", *options).results.runs
    assert len(runs) == 3 * MOST_REPEATS and len({run.turn for run in runs}) == MOST_REPEATS
    assert [run.target for run in runs[:3]] == [run.target for run in runs[5:2:-1]] and runs[1].target == "ours"
    assert len({tuple(body["prompt"]) for body in mock.bodies}) == len(mock.bodies)


def test_pages_that_are_used_again_are_counted_once(peer_sweep):
    sweep = peer_sweep("--users", "1,2", "--peer-settings", "default")  # 8 full pages each, and one token more
    assert [run.kv_tokens for run in sweep.results.runs] == [9 * 32, (8 + 2 * 9) * 32]


def test_only_the_peers_missing_points_are_measured(peer_sweep):
    first = peer_sweep("--users", "1,2", "--peer-settings", "no-repack")
    second = peer_sweep("--users", "1-4", "--peer-settings", "no-repack", "--peer-results", first.path, "--restart")
    assert [dict(pairwise(start["flags"]))["--parallel"] for start in second.starts] == ["3", "4"]
    assert second.results.runs[:2] == first.results.runs and len(second.results.runs) == 4


def test_peer_figures_are_for_one_machine_and_one_file(bench, peer_sweep, mock, tiny_model, tmp_path):
    saved = peer_sweep("--users", 1, "--peer-settings", "default")
    replace(saved.results, cpu="another CPU").save(tmp_path / "elsewhere.json")
    twin = write_random_model(tmp_path / tiny_model.name, seed=1)

    def reuse(model, path, threads=1):
        point = "--users", 1, "--lengths", "250/8", "--no-limit"
        return bench("--url", mock.url, *point, "-m", model, "-t", threads, "--peer-results", path)

    assert [run.is_peer for run in reuse(tiny_model, saved.path).results.runs] == [True, False]
    assert "another CPU" in reuse(tiny_model, tmp_path / "elsewhere.json").err
    assert "with 1 threads" in reuse(tiny_model, saved.path, threads=2).err
    assert "a different file" in reuse(twin, saved.path).err


def test_a_peer_that_cannot_start_is_found_before_time_is_spent(bench, mock, mock_command, tiny_model):
    peer = "--peer", mock_command, "--peer-flags", "--crash"
    sweep = bench("--url", mock.url, "-m", tiny_model, "--no-limit", "--users", "1,2", *peer)
    assert sweep.status == 1 and "no such tensor" in sweep.err
    assert not sweep.results


def test_a_peers_libraries_are_found_beside_it(tmp_path, monkeypatch):
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    for name in ("bin/llama server", "lib/libllama.so"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch(0o755)
    program = Program.found(str(tmp_path / "bin/llama server"), tmp_path, 1)
    assert program.environment == {"LD_LIBRARY_PATH": str(tmp_path.resolve() / "lib")}


def test_memory_counts_a_childs_spike_between_samples():
    spike = "bytes([1]) * (200 << 20) and print(flush=True); input()"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {spike!r}])"
    with subprocess.Popen([sys.executable, "-c", parent], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        with closing(MemoryWatch(process.pid, interval_seconds=3600)) as memory:
            process.stdout.readline()
            assert memory.resident_bytes() < 100 * MIB < 200 * MIB < memory.peak_bytes()
        process.communicate(b"\n")


@pytest.mark.parametrize(
    ("scenario", "quirk", "holds", "values"),
    [
        ("long-chat", "", True, {"reached_tokens": 1986, "recomputed_tokens": 1}),
        ("long-chat", "--split-context", False, {"reached_tokens": 506}),
        ("taking-turns", "--forget", False, {"reached_tokens": 614, "recomputed_tokens": 466}),
        ("shared-prompt", "--forget", False, {"computed_tokens": 9920}),
        ("full-pool", "--split-context", False, {"whole": 0}),
        ("same-answers", "--batch-changes-answers", False, {"changed": 12, "crowd": 0, "other_flags": 12}),
        ("recovery", "--split-context", False, {"whole_pool_usable": 0}),
    ],
)
def test_a_scenario_catches_its_fault(bench, tiny_model, mock_command, scenario, quirk, holds, values):
    played = bench(
        "scenarios", "-m", tiny_model, "--peer", f"{mock_command} {quirk}", "--only-peer", "--only", scenario
    )
    [finding] = played.results.findings
    assert (finding.holds, played.status) == (holds, 0 if holds else 1)
    assert finding.values.items() >= values.items()
    assert f"{'holds' if holds else 'FAILS'}  {scenario}" in played.out


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--users", "0"], "not a whole number"),
        (["--users", "9-3"], "runs backwards"),
        (["--lengths", "32"], "tokens in/out"),
        (["--rate", "nan"], "above 0"),
        (["--fields", "[1]"], "not a JSON object"),
        (["--fields", '{"n_predict": 1}'], "sets n_predict itself"),
        (["--users", "1"], "Name the model"),
        (["--only-peer"], "needs --peer"),
        (["--deep", "--rate", "1"], "Drop --rate"),
        (["--plot", "plot.txt"], "must end in"),
        (["--plot", "no-such-folder/plot.png"], "cannot be written"),
        (["-m", "no-such.gguf"], "cannot be opened"),
        (["scenarios", "-m", "x", "--only", "y"], "none of long-chat"),
    ],
)
def test_bad_input_is_refused_before_measuring(bench, arguments, complaint):
    refused = bench(*arguments)
    assert refused.status in (1, 2) and complaint in refused.err and not refused.results


def test_saved_results_are_never_overwritten(bench, mock, tmp_path):
    (tmp_path / "results-0.json").write_text('{"format": "manyslot-bench", "version": 1, "cpu": "old", "threads": 1}')
    refused = bench("--url", mock.url)
    assert (refused.status, refused.results.cpu, mock.bodies) == (1, "old", [])
