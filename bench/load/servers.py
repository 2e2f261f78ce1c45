"""Starts and ends the servers under test."""

import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

from manyslot.bench.errors import BenchError
from manyslot.bench.load.client import Endpoint
from manyslot.bench.load.memory import MemoryWatch
from manyslot.bench.load.replies import get

LOOPBACK = "127.0.0.1"
MANYSLOT = (sys.executable, "-m", "manyslot.server.main")
HEALTH_POLL_SECONDS = 0.05
STOP_SECONDS = 15.0


@dataclass(frozen=True)
class Server:
    endpoint: Endpoint
    memory: MemoryWatch | None = None
    started_at: float = 0.0


@dataclass(frozen=True)
class Program:
    """Any server that takes llama-server's flags."""

    command: tuple[str, ...]
    model: Path
    threads: int
    last_flags: tuple[str, ...] = ()  # the user's, which beat ours
    environment: Mapping[str, str] = field(default_factory=dict)
    timeout_seconds: float = 1800.0

    @classmethod
    def found(cls, command: str, model: Path, threads: int) -> "Program":
        """A llama-server that was installed or built in place keeps its libraries near the binary."""
        name, *arguments = [command] if os.path.isfile(command) or not command.strip() else shlex.split(command)
        if not (binary := shutil.which(name)):
            raise BenchError(f"{name} is not a program that can be run. Give the path of a llama-server binary.")
        folder = Path(binary).resolve().parent
        near = [folder, folder.parent / "lib", folder.parent / "lib64"]
        libraries = [str(place) for place in near if any(place.glob("libllama*"))]
        search_path = os.pathsep.join(filter(None, [*libraries, os.environ.get("LD_LIBRARY_PATH")]))
        return cls(
            (binary, *arguments), model, threads, environment={"LD_LIBRARY_PATH": search_path} if libraries else {}
        )

    def with_flags(self, *flags: str) -> "Program":
        return replace(self, last_flags=(*self.last_flags, *flags))

    def with_environment(self, **variables: str) -> "Program":
        return replace(self, environment={**self.environment, **variables})

    def flags(self, sizing: Sequence[str]) -> list[str]:
        return ["-t", str(self.threads), "-lm", "none", *sizing, *self.last_flags]

    @contextmanager
    def running(self, *sizing: str) -> Iterator[Server]:
        """Yields once the server is healthy."""
        endpoint = Endpoint(LOOPBACK, _free_port(), timeout_seconds=self.timeout_seconds)
        command = [*self.command, "-m", str(self.model), "--host", LOOPBACK, "--port", str(endpoint.port)]
        # A forgotten LLAMA_ARG_* variable would change a server in a way that the results do not record.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
        inherited["XDG_CONFIG_HOME"] = os.devnull  # both servers would read llama.cpp's config.ini there
        with tempfile.TemporaryFile("a+b") as log:
            started_at = time.perf_counter()
            process = subprocess.Popen(
                [*command, *self.flags(sizing)],
                env=inherited | dict(self.environment),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
            try:
                with closing(MemoryWatch(process.pid)) as memory:
                    _wait_until_healthy(process, endpoint, log)
                    yield Server(endpoint, memory, started_at)
            finally:
                _stop(process)


def _free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


def _wait_until_healthy(process: subprocess.Popen[bytes], endpoint: Endpoint, log: IO[bytes]) -> None:
    deadline = time.monotonic() + endpoint.timeout_seconds
    while get(endpoint, "/health").failure:
        if process.poll() is not None:
            log.seek(0)
            last_words = " | ".join(log.read().decode(errors="replace").strip().splitlines()[-3:])
            raise BenchError(f"The server exited with status {process.returncode} while starting: {last_words}")
        if time.monotonic() > deadline:
            raise BenchError(f"The server was not healthy after {endpoint.timeout_seconds:g} s. Raise --timeout.")
        time.sleep(HEALTH_POLL_SECONDS)


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
