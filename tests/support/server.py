"""Runs a real server in a child process, on a free loopback port."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

FROM_THIS_CHECKOUT = (sys.executable, "-m", "manyslot.server.main")
START_LIMIT_S = 300  # a first start compiles kernels
STOP_LIMIT_S = 30


@dataclass
class Server:
    process: subprocess.Popen
    log_path: Path
    url: str = ""

    def log(self):
        time.sleep(0.05)  # a thread of the server writes it, a moment after the reply that caused it
        return self.log_path.read_text(errors="replace")

    def wait_for(self, condition, what):
        deadline = time.monotonic() + START_LIMIT_S
        while not (found := condition()):
            assert self.process.poll() is None, f"The server exited while we waited for {what}:\n{self.log()}"
            assert time.monotonic() < deadline, f"Gave up waiting for {what}:\n{self.log()}"
            time.sleep(0.05)
        return found

    def is_healthy(self):
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/health", trust_env=False).status_code == 200
        return False

    def stop(self):
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(STOP_LIMIT_S)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)  # the engine's process too, whatever the test did
        self.process.wait()


@contextmanager
def running_server(*flags, env=None, command=FROM_THIS_CHECKOUT, cwd=None, wait_until_healthy=True):
    """`env` adds to this process's environment, less any LLAMA_ARG_* settings of the person who runs the tests."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    inherited["XDG_CONFIG_HOME"] = os.devnull  # nor their config.ini
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(
            [*map(str, command), "--port", "0", *map(str, flags)],
            env=inherited | {"PYTHONUNBUFFERED": "1"} | dict(env or {}),
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        server = Server(process, Path(log.name))
        try:
            address = re.compile(r"listening on (http://\S+:\d+)\D", re.IGNORECASE)
            server.url = server.wait_for(lambda: address.search(server.log()), "its address")[1]
            if wait_until_healthy:
                server.wait_for(server.is_healthy, "/health")
            yield server
        finally:
            server.stop()
