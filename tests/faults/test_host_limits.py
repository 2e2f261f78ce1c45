"""A real server fits the CPUs and the memory that it is allowed, and says so when it cannot."""

import os
import re
import subprocess

import psutil
import pytest

from tests.faults.answers import native_server
from tests.faults.staged import STAGED
from tests.server.talk import ROOT, complete, status
from tests.support.server import FROM_THIS_CHECKOUT, START_LIMIT_S

SET_ASIDE_MIB = 400 + 64  # for both processes, and for open requests
LIMIT_MIB = SET_ASIDE_MIB + 26


@pytest.fixture
def in_a_cgroup(tmp_path):
    files = {
        "proc/meminfo": f"MemAvailable: {1 << 30} kB",
        "proc/self/cgroup": "0::/",
        "proc/self/mountinfo": "1 0 0:1 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw",
        "sys/fs/cgroup/cpu.max": "190000 100000",
        "sys/fs/cgroup/memory.max": str(LIMIT_MIB << 20),
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    return {"STAGED_ROOT": str(tmp_path)}


def warnings(server):
    """Besides the one that the tiny model's chat template always earns."""
    lines = [line for line in server.log().splitlines() if "WARNING" in line]
    (about_calls,) = [line for line in lines if "the Hermes format" in line]
    return [line for line in lines if line != about_calls]


def assert_serves(server):
    assert complete(server, "a", grammar="root ::= [0-9]{8}")["content"].isdecimal()


def test_the_default_workers_and_pool_fit_the_cgroup_and_not_the_host(tiny_model, in_a_cgroup):
    with native_server(tiny_model, "-t", -1, command=STAGED, env=in_a_cgroup) as server:
        assert_serves(server)
        assert "Placement: 1 worker;" in server.log() and not warnings(server)
        pool = status(server)["pool"]
    bytes_a_token = 2 * 2 * 2 * 64 * 2  # layers, keys and values, heads, head size, f16
    assert 0 < pool["total_pages"] * pool["page_tokens"] * bytes_a_token < (LIMIT_MIB - SET_ASIDE_MIB) << 20


def test_a_pool_beyond_the_cgroups_memory_is_refused_at_start_with_the_numbers(tiny_model, in_a_cgroup):
    command = [*STAGED, "--port", "0", "-m", tiny_model, "-c", "1000000"]
    env = os.environ | in_a_cgroup
    ended = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=START_LIMIT_S)
    assert ended.returncode == 1
    assert re.search(rf"-c 1000000 needs [\d,]+ MiB.* {LIMIT_MIB} MiB available.* -c \d+", ended.stderr)


def test_four_threads_under_a_mask_of_one_cpu_warn_once_and_stay_on_it(tiny_model):
    cpu = max(os.sched_getaffinity(0))
    with native_server(tiny_model, "-c", 256, "-t", 4, command=("taskset", "-c", cpu, *FROM_THIS_CHECKOUT)) as server:
        assert_serves(server)
        (warning,) = warnings(server)
        assert "4 threads" in warning and "Placement: 1 worker;" in server.log()
        (engine,) = psutil.Process(server.process.pid).children()
        assert all(os.sched_getaffinity(thread.id) == {cpu} for thread in engine.threads())


def test_refused_pinning_gives_one_warning_and_a_working_server(tiny_model):
    cpu = max(os.sched_getaffinity(0))
    flags = ("-c", 256, "--cpu-range", f"{cpu}-{cpu}")
    with native_server(tiny_model, *flags, command=STAGED, env={"STAGED_NO_PINNING": "1"}) as server:
        assert_serves(server)
        (warning,) = warnings(server)
        assert "cannot be pinned" in warning and "Traceback" not in server.log()
