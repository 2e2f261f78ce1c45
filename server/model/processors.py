"""Keeps the threads that are not workers within the CPU quota, and off the workers' cores."""

import os
from contextlib import suppress

from manyslot.native.host.placement import spare_cpus
from manyslot.native.host.topology import Host
from manyslot.native.settings import NativeSettings
from manyslot.server.flags.config import Config

# numpy's libraries would start a thread per core, and those would spin beside our workers.
SINGLE_THREADED = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
# Rust's and OpenMP's pools, in llguidance, the downloader and llama.cpp.
POOL_SIZES = ("RAYON_NUM_THREADS", "TOKIO_WORKER_THREADS", "OMP_NUM_THREADS", "NUMBA_NUM_THREADS")
# With these, OpenMP pins the thread that loads llama.cpp to one CPU, or gives llama.cpp fewer threads than it asks for.
# They are prefixes, since OpenMP also reads some with `_ALL` or `_DEV` added.
OPENMP_PLACEMENT = (
    *("OMP_PROC_BIND", "OMP_PLACES", "OMP_NUM_THREADS", "OMP_THREAD_LIMIT", "OMP_DYNAMIC", "OMP_MAX_ACTIVE_LEVELS"),
    *("GOMP_CPU_AFFINITY", "KMP_AFFINITY", "KMP_HW_SUBSET", "KMP_PLACE_THREADS", "KMP_LIBRARY"),
    *("KMP_ALL_THREADS", "KMP_MAX_THREADS", "KMP_DEVICE_THREAD_LIMIT"),
)


def unset_openmp_placement() -> list[str]:
    """Returns the names that were set. It must come before llama.cpp loads, here or in a child process."""
    names = sorted(name for name in os.environ if name.startswith(OPENMP_PLACEMENT))
    for name in names:
        del os.environ[name]
    return names


def limit_library_threads(host: Host) -> None:
    """Libraries read these as they load, here and in child processes."""
    os.environ.update(dict.fromkeys(SINGLE_THREADED, "1"))
    if host.quota_cpus is not None:
        for variable in POOL_SIZES:
            asked = os.environ.get(variable, "")
            if not (asked.isdecimal() and 0 < int(asked) <= host.most_threads):
                os.environ[variable] = str(host.most_threads)


def worker_settings(config: Config) -> NativeSettings:
    """Holds only the flags that place the workers, which both back ends obey."""
    cpus = (config.cpu_mask or frozenset()) | (config.cpu_range or frozenset())
    return NativeSettings(threads=config.threads or -1, cpus=cpus or None, numa=config.numa)


def move_to_spare_cpus(host: Host, config: Config) -> None:
    """Moves every thread of this process. Later threads inherit the mask, and the engine's side threads copy it."""
    if spare := spare_cpus(host, worker_settings(config)):
        with suppress(OSError):  # where pinning is refused, the workers say so
            for thread in os.listdir("/proc/self/task"):
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread), spare)
