"""What ties the engine's process to the server's: messages, progress and a shared end."""

import asyncio
import pickle
import socket
import sys
import time
from contextlib import suppress

import psutil

from manyslot.server.ipc.connection import EngineConnection
from manyslot.server.ipc.frames import frame, pack, unpack
from manyslot.server.systemd import Systemd
from manyslot.slots.events import Finish, Finished, Load, Probabilities, Report, Shortage, StepCost, Token
from tests.server import parrot
from tests.server.talk import ROOT, joined, parrot_server, speaking_to, streaming
from tests.support.server import running_server

IMPATIENT = (sys.executable, "-c", f"from manyslot.server.main import main; main(backend='{__name__}:load')")


def load(path, config):
    from manyslot.server.ipc import lifeline

    lifeline.PATIENCE_S = 0.1
    return parrot.load(path, config)


def test_a_report_arrives_as_it_was_whether_or_not_its_load_is_known():
    events = [Token(1, 5, 0.5), Token(2, 6, 0.5, Probabilities(-1.0, ((6, -1.0),)), Finish.STOP_TOKEN, 3, True)]
    load = Load(1, 2, waiting_for={Shortage.SLOTS: 2})
    report = Report([*events, Finished(2, Finish.STOP_TOKEN, 0.5)], load, StepCost(0.1, 2), (3,), (4,))
    for known in (Load(), load):
        assert repr(unpack(pickle.loads(pickle.dumps(pack(report, known))), known)) == repr(report)


def test_a_message_that_meets_a_bug_costs_neither_the_link_nor_the_next_message(caplog):
    taken = []

    async def receive():
        ours, theirs = socket.socketpair()
        _, connection = await asyncio.get_running_loop().create_unix_connection(EngineConnection, sock=ours)
        connection.on_report = lambda report: taken.append(1 / report.load.running)
        first, last = (frame(pack(Report([], Load(running), StepCost()), None)) for running in (0, 2))
        with theirs:
            theirs.sendall(first + (3).to_bytes(8) + b"bad" + last)
        await connection.lost

    asyncio.run(receive())
    assert taken == [0.5]
    assert "ZeroDivisionError" in caplog.text


def test_a_slow_request_is_no_stall_and_a_stopped_engine_goes_with_a_killed_server(tiny_model, tmp_path):
    with parrot_server(tiny_model, "--stall-seconds", 2) as server:
        with streaming(server, "a b", cache_salt=f"hold:{tmp_path}/go") as slow:
            time.sleep(2.5)
            assert server.is_healthy()
            (tmp_path / "go").touch()
            assert joined(slow) == "a b"

        (engine,) = psutil.Process(server.process.pid).children()
        engine.suspend()
        server.process.kill()
        deadline = time.monotonic() + 30
        with suppress(psutil.NoSuchProcess):
            while engine.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline
                time.sleep(0.02)


def test_steps_that_run_nothing_do_not_count_as_progress_for_ever(tiny_model, tmp_path):
    with running_server("-m", tiny_model, "--stall-seconds", 1, command=IMPATIENT, cwd=ROOT) as server:
        with speaking_to(server):
            body = {"prompt": "a b", "cache_salt": f"hold:{tmp_path}/never"}
            assert "no progress" in server.http.post("/completion", json=body, timeout=30).text
        assert server.process.wait(30) == 1


def test_notices_wait_for_a_busy_service_manager_and_the_loop_does_not(tmp_path):
    async def notify_then_read(manager):
        systemd = Systemd({"NOTIFY_SOCKET": manager.getsockname(), "WATCHDOG_USEC": "1"})
        for _ in range(2000):  # more than the socket's queue holds
            systemd.feed_watchdog()
        systemd.ready()
        async with asyncio.timeout(30):
            while (notice := await asyncio.get_running_loop().sock_recv(manager, 100)) == b"WATCHDOG=1":
                pass
        return notice

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(f"{tmp_path}/n")
        manager.setblocking(False)
        assert asyncio.run(notify_then_read(manager)).startswith(b"READY=1")
