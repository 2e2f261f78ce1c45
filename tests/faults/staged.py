"""The native back end, in surroundings that a test chooses through the environment.

$STAGED_ROOT stands for `/` when limits are read.
$STAGED_PAUSE names a file. While it exists, a step that reaches `PAUSE_POSITION` waits.
$STAGED_SLOW_DISK names a file. While it exists, `fsync` waits.
$STAGED_NO_PINNING refuses every change of affinity, as a strict seccomp profile does.
"""

import errno
import os
import sys
import time
from functools import partial
from pathlib import Path

from manyslot.native.host.topology import read_host

STAGED = (sys.executable, "-m", "tests.faults.staged")
PAUSE_POSITION = 64


def refuse(*_):
    raise PermissionError(errno.EPERM, os.strerror(errno.EPERM))


def refuse_pinning_if_asked():
    if "STAGED_NO_PINNING" in os.environ:
        os.sched_setaffinity = refuse


def paused_by(pause, act, applies):
    def act_after_pause(argument):
        while pause.exists() and applies(argument):
            pause.with_suffix(".reached").touch()
            time.sleep(0.005)
        return act(argument)

    return act_after_pause


def is_deep(plan):
    return any(span.first_position >= PAUSE_POSITION for span in plan)


def load(path, config):
    from manyslot.server.model import native_backend, selection

    refuse_pinning_if_asked()
    native_backend.read_host = partial(read_host, Path(os.environ.get("STAGED_ROOT", "/")))
    backend = selection.load(path, config)
    if pause := os.environ.get("STAGED_PAUSE"):
        backend.runner.run = paused_by(Path(pause), backend.runner.run, is_deep)
    if pause := os.environ.get("STAGED_SLOW_DISK"):
        os.fsync = paused_by(Path(pause), os.fsync, bool)
    return backend


if __name__ == "__main__":
    from manyslot.server.main import main

    refuse_pinning_if_asked()
    main(backend="tests.faults.staged:load")
