"""Where a real server's threads run, and that they sleep."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psutil
import pytest

from manyslot.native.host.placement import place_workers, spare_cpus
from manyslot.native.host.topology import Cpu, Host, read_host
from manyslot.native.settings import NativeSettings
from manyslot.server.model.processors import POOL_SIZES, limit_library_threads
from tests.support.server import running_server


def threads(process):
    return [psutil.Process(thread.id) for thread in process.threads()]


def processes(server):
    http = psutil.Process(server.process.pid)
    return http, *http.children()


def complete(server, grammar="root ::= [a-z]+"):
    body = {"prompt": "a", "n_predict": 4, "grammar": grammar}
    httpx.post(f"{server.url}/completion", json=body, timeout=120, trust_env=False).raise_for_status()


def test_only_the_worker_runs_on_its_core(tiny_model):
    host = read_host()
    last = host.cpus[-1].number
    if not (spare := spare_cpus(host, NativeSettings(cpus=frozenset({last})))):
        pytest.skip("needs two CPUs")
    with running_server("-m", tiny_model, "-c", 256, "--cpu-range", f"{last}-{last}") as server:
        http, engine = processes(server)
        worker, _lifeline = lasting = threads(engine)

        def a_grammars_thread_is_on_the_spare_cpus():
            """It lives only while it has work."""
            asked = client.submit(complete, server, f"root ::= {' | '.join(map(json.dumps, map(str, range(5000))))}")
            seen = set()
            while not asked.done():
                with suppress(psutil.NoSuchProcess):
                    seen |= {frozenset(thread.cpu_affinity()) for thread in threads(engine) if thread not in lasting}
            return frozenset(spare) in seen

        with ThreadPoolExecutor() as client:
            server.wait_for(a_grammars_thread_is_on_the_spare_cpus, "a grammar's thread")
        assert worker.cpu_affinity() == [last]
        assert {frozenset(thread.cpu_affinity()) for thread in threads(http)} == {frozenset(spare)}
        assert f"1 worker in 1 L3 group, on CPUs {last}." in server.log()


def test_an_idle_servers_threads_sleep(tiny_model):
    """A spinning thread gains CPU time, and a polling one context switches."""

    def activity(process):
        switches = sum(sum(thread.num_ctx_switches()) for thread in threads(process))
        return switches, sum(process.cpu_times()[:2])

    with running_server("-m", tiny_model, "-c", 256, "-t", 2) as server:
        complete(server)
        http, engine = processes(server)
        assert len(threads(engine)) > len(place_workers(read_host(), NativeSettings(threads=2)))
        server.wait_for(lambda: all(t.status() == psutil.STATUS_SLEEPING for t in threads(engine)), "sleep")
        time.sleep(0.5)
        engine_before, (switches, seconds), began = activity(engine), activity(http), time.monotonic()
        time.sleep(3)
        idle_seconds = time.monotonic() - began
        assert activity(engine) == engine_before
        assert activity(http)[0] - switches <= 30 * idle_seconds  # uvicorn looks at the clock ten times a second
        assert activity(http)[1] - seconds <= 0.01 * idle_seconds


def test_libraries_pools_stay_within_the_quota(monkeypatch):
    monkeypatch.setattr(os, "environ", {"RAYON_NUM_THREADS": "64", "OMP_NUM_THREADS": "2"})
    limit_library_threads(Host(tuple(Cpu(n, n) for n in range(64)), 0, quota_cpus=3.5))
    assert {name: os.environ[name] for name in POOL_SIZES} == dict.fromkeys(POOL_SIZES, "3") | {"OMP_NUM_THREADS": "2"}
    assert os.environ["OPENBLAS_NUM_THREADS"] == "1"
