"""OpenMP's variables, which tuning guides advise, never change how many cores work."""

import httpx
import psutil
import pytest

from manyslot.native.host.placement import place_workers
from manyslot.native.host.topology import read_host
from manyslot.native.settings import NativeSettings
from tests.support.server import running_server

SEATS = place_workers(read_host(), NativeSettings(threads=2))
ALL_AT_ONCE = {  # each alone would leave one core
    "OMP_PROC_BIND": "true",
    "OMP_PLACES": "threads",
    "GOMP_CPU_AFFINITY": str(SEATS[0].cpu),
    "KMP_AFFINITY": "granularity=fine,compact",
    "OMP_NUM_THREADS": "1",
    "OMP_THREAD_LIMIT": "1",
    "OMP_MAX_ACTIVE_LEVELS": "0",
}


@pytest.mark.skipif(len({seat.cpu for seat in SEATS}) < 2, reason="needs two CPUs")
@pytest.mark.parametrize("engine", ["native", "llama.cpp"])
def test_two_workers_get_two_cores(tiny_model, engine):
    with running_server("-m", tiny_model, "-c", 256, "-t", 2, "--engine", engine, env=ALL_AT_ONCE) as server:
        body = {"prompt": "a", "n_predict": 2}
        httpx.post(f"{server.url}/completion", json=body, timeout=120, trust_env=False).raise_for_status()
        (child,) = psutil.Process(server.process.pid).children()
        masks = [psutil.Process(thread.id).cpu_affinity() for thread in child.threads()]
        assert all([seat.cpu] in masks for seat in SEATS), masks
        assert f"Ignoring {', '.join(sorted(ALL_AT_ONCE))}" in server.log()
