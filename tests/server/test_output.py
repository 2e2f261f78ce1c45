"""Standard output, standard error and the log's file may be unread, full or closed, and the server still serves."""

import fcntl
import os
import re
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from manyslot.server import logs as outlet
from manyslot.server.logs import QueuedWriter
from tests.server.talk import PARROT, ROOT, complete, parrot_server, speaking_to
from tests.support.server import FROM_THIS_CHECKOUT, Server

NOISY = (sys.executable, "-c", f"from manyslot.server.main import main; main(backend='{__name__}:load')")
NOISE_LINES = 20_000  # 2 MB, which is more than a pipe and an outlet hold


def load(path, config):
    """A parrot that writes to its descriptors in every step, as a C library may."""
    from tests.server import parrot

    backend = parrot.load(path, config)
    run = backend.runner.run

    def run_noisily(plan):
        for descriptor in (1, 2):
            os.write(descriptor, b"noise\n".rjust(100) * (NOISE_LINES // 2))
        return run(plan)

    backend.runner.run = run_noisily
    return backend


@contextmanager
def redirected_server(model, folder, redirections, *flags, command=PARROT):
    """`redirections` are a shell's. What they leave alone goes to `server.log()`."""
    with socket.socket() as reserved, open(folder / "output", "w") as output:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        flags = map(str, ("-m", model, "--port", port, "--reuse-port", *flags))
        shell = ("bash", "-c", f'exec "$@" {redirections}', "bash", *command, *flags)
        process = subprocess.Popen(shell, cwd=ROOT, stdout=output, stderr=output, start_new_session=True)
        server = Server(process, Path(output.name), f"http://127.0.0.1:{port}")
        try:
            server.wait_for(server.is_healthy, "/health")
            with speaking_to(server):
                yield server
        finally:
            server.stop()


def test_pipes_that_nobody_reads_stop_neither_requests_nor_an_exit(tiny_model, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    os.mkfifo(log_file := tmp_path / "log")
    with open(pipe, "r+b", buffering=0) as unread:
        unread.write(bytes(fcntl.fcntl(unread, fcntl.F_GETPIPE_SZ)))
        flags = ("--log-file", log_file, "--metrics")
        with redirected_server(tiny_model, tmp_path, f"&>{pipe}", *flags, command=NOISY) as server:
            assert complete(server, "ab")["content"] == "ab"
            dropped = re.search(r"^manyslot:log_lines_dropped_total (.*)", server.http.get("/metrics").text, re.M)
            assert float(dropped[1]) > NOISE_LINES
            server.process.terminate()
            assert server.process.wait(30) == 0


@pytest.mark.parametrize(
    ("redirections", "flags", "complaint"),
    [
        (">/dev/full", (), "standard output: No space left on device"),
        ("> >(true)", (), "standard output: Broken pipe"),
        pytest.param("<&- >&-", (), "standard output: Bad file descriptor", marks=pytest.mark.slow),
        ("", ("--log-file", "/dev/full"), "--log-file /dev/full: No space left on device"),
        pytest.param(
            "2>&-", ("--log-file", "/dev/stdout"), "standard error: Bad file descriptor", marks=pytest.mark.slow
        ),
    ],
)
def test_output_that_cannot_be_written_is_reported_once(tiny_model, tmp_path, redirections, flags, complaint):
    with redirected_server(tiny_model, tmp_path, redirections, *flags) as server:
        for _ in range(3):
            assert complete(server, "a")["content"] == "a"
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert (server.log().count(f"Cannot write to {complaint}"), "Traceback" in server.log()) == (1, False)


def test_the_engines_output_and_the_last_lines_reach_both_logs(tiny_model, tmp_path):
    crashing = "import os; from tests.server import parrot; parrot.load = lambda *_: (os.write(2, b'last'), os.abort())"
    (tmp_path / "crashing.py").write_text(f"{crashing}; load = parrot.load")
    start = f"import sys; sys.path.append('{tmp_path}'); {PARROT[-1].replace('tests.server.parrot', 'crashing')}"
    flags = ("-m", tiny_model, "--port", "0", "--log-file", tmp_path / "log")
    ended = subprocess.run([sys.executable, "-c", start, *flags], cwd=ROOT, capture_output=True, text=True)
    assert re.search(r"lastFatal Python error: Aborted.*\nmanyslot: error: .* SIGABRT", ended.stderr, re.DOTALL)
    assert "lastFatal Python error: Aborted" in (tmp_path / "log").read_text()


@pytest.mark.parametrize("is_blocking", [True, False])
def test_every_line_arrives_whole_and_in_order_or_is_counted(monkeypatch, caplog, is_blocking):
    monkeypatch.setattr(outlet, "MAX_WAITING_BYTES", 10_000)
    reading, writing = os.pipe()
    os.set_blocking(writing, is_blocking)
    pipe, lines = QueuedWriter(writing, "the pipe"), [b"%099d\n" % number for number in range(5000)]
    for line in lines:
        pipe.write(line)
    assert pipe.dropped_lines
    with open(reading, "rb") as reader:
        arrived = [reader.readline() for _ in range(len(lines) - pipe.dropped_lines)]
        assert arrived == sorted(set(arrived) & set(lines))
        pipe.wait_until_written(30)
        pipe.write(b"again\n")
        assert reader.readline() == b"again\n"
    os.close(writing)
    gaps = re.findall(r"([\d,]+) lines were dropped while the pipe", caplog.text)
    assert sum(int(gap.replace(",", "")) for gap in gaps) == pipe.dropped_lines


@pytest.mark.parametrize("command", ["--help", "--version", "plan"])
def test_a_command_that_only_prints_ends_quietly_without_a_reader_and_loudly_without_room(tiny_model, command):
    arguments = [*FROM_THIS_CHECKOUT, command, *(["--help"] if command == "plan" else [])]
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as unread, open("/dev/full", "w") as full:
        quiet, loud = (subprocess.run(arguments, stdout=to, stderr=subprocess.PIPE, text=True) for to in (unread, full))
    assert (quiet.returncode, quiet.stderr) == (0, "")
    assert loud.returncode == 1
    assert loud.stderr == "manyslot: error: Cannot write to standard output: No space left on device.\n"


def test_names_that_are_not_utf_8_are_printed_and_logged(tiny_model, tmp_path):
    (model := tmp_path / os.fsdecode(b"mod\xe8le.gguf")).symlink_to(tiny_model)
    flags = ("--log-file", tmp_path / "log", "--host", f"127.0.0.1,{model}.sock")
    with parrot_server(model, *flags, env={"PYTHONIOENCODING": "utf-8:strict", "OMP_PLACES_\udce8": "1"}) as server:
        server.wait_for(lambda: "Serving" in server.log(), "the announcement")
        assert r"mod\udce8le.gguf.sock" in server.log() and "Traceback" not in server.log()
    assert r"OMP_PLACES_\udce8" in (tmp_path / "log").read_text()
