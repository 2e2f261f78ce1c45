"""Starts and ends the engine's process. It imports little, so that the two processes load their libraries at once."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from functools import partial
from typing import Final

from manyslot.server.flags.config import Config
from manyslot.server.ipc.frames import frame
from manyslot.server.logs import relay

STOP_SIGNALS: Final = (signal.SIGTERM, signal.SIGINT)
DEFAULT_BACKEND: Final = "manyslot.server.model.selection:load"
_EXIT_LIMIT_S: Final = 10
_PR_SET_PDEATHSIG: Final = 1


class EngineProcess:
    def __init__(self, config: Config, backend: str) -> None:
        self.socket, theirs = socket.socketpair()
        self.lifeline, their_lifeline = socket.socketpair()
        # Ctrl-C and service managers signal both processes, but the engine must run on while requests drain.
        # It inherits this mask.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "manyslot.server.ipc.child", str(theirs.fileno())],
                stdin=their_lifeline.fileno(),
                stdout=subprocess.PIPE,  # a pipe that is always read, whatever becomes of our own output
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                # The kernel kills it when this thread ends. Its lifeline cannot, if it is stopped or holds the GIL.
                preexec_fn=partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
            their_lifeline.close()
        self._relay = threading.Thread(target=relay, args=(self._process.stdout,), name="engine's log", daemon=True)
        self._relay.start()
        self.send((config, backend))

    def send(self, message: object) -> None:
        with suppress(ConnectionError):  # its death is reported by whoever reads
            self.socket.sendall(frame(message))

    def cause_of_death(self) -> str:
        try:
            status = self._process.wait(1)
        except subprocess.TimeoutExpired:
            return "stopped answering"
        if status == -signal.SIGKILL:
            return "was killed (SIGKILL), perhaps for lack of memory; try a smaller -c"
        return f"died of {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"

    def stop(self) -> None:
        """Kills the engine. It holds nothing that needs saving, and a slot's file appears only when whole."""
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):  # not even SIGKILL ends a wait for a disk
            self._process.wait(_EXIT_LIMIT_S)
        self._relay.join(1)
