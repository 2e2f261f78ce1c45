"""The unit, and what the server tells a service manager on a real socket."""

import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from contextlib import contextmanager

import psutil
import pytest

from manyslot.server.flags.parser import FLAGS, parse
from manyslot.server.systemd import Systemd
from tests.server.talk import ROOT, complete, joined, parrot_server, send_and_leave_unread, streaming
from tests.support.server import running_server

UNIT = (ROOT / "deploy" / "manyslot.service").read_text()
STALLING = (sys.executable, "-c", "from manyslot.server.main import main; main(backend='tests.deploy.stalling:load')")
FEED, COMPLAINT = "WATCHDOG=1", "makes no progress"


@contextmanager
def manager(name):
    """Yields the environment that systemd would set, and a growing list of the lines that it would hear."""
    heard, address = [], re.sub("^@", "\0", name)

    def listen():
        while notice := notices.recv(4096):
            heard.extend(notice.decode().splitlines())

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices:
        notices.bind(address)
        listener = threading.Thread(target=listen)
        listener.start()
        try:
            yield {"NOTIFY_SOCKET": name, "WATCHDOG_USEC": "200000"}, heard
        finally:
            notices.sendto(b"", address)
            listener.join()


def abstract_name():
    return f"@manyslot-test-{uuid.uuid4()}"


def wait_for_more(server, count, what):
    wanted = count() + 4
    server.wait_for(lambda: count() >= wanted, what)


@contextmanager
def server_in_step(model, folder, stall, *flags, env=None):
    (folder / stall).touch()
    flags = ("-m", model, "-c", 256, "-t", 1, "--no-warmup", *flags)
    env = {"STALL_FOLDER": str(folder)} | (env or {})
    with (
        running_server(*flags, env=env, command=STALLING, cwd=ROOT) as server,
        send_and_leave_unread(server, prompt="a prompt", n_predict=1) as client,
    ):
        server.wait_for((folder / "in-step").exists, "the step to begin")
        yield server, client


@pytest.mark.slow
def test_systemd_accepts_the_unit_without_a_word(tmp_path):
    unit = tmp_path / "manyslot.service"
    unit.write_text(UNIT.replace("/opt/manyslot/.venv/bin/manyslot", sys.executable))  # it must exist
    checked = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stderr
    assert unit.name not in checked.stdout + checked.stderr  # an unknown key is only a warning


@pytest.mark.slow
def test_the_hardening_leaves_what_the_workers_need():
    def calls(name):
        if not name.startswith("@"):
            return {name}
        listed = subprocess.check_output(["systemd-analyze", "syscall-filter", name], text=True)
        return {call for member in re.findall(r"^\s+([@\w-]+)$", listed, re.MULTILINE) for call in calls(member)}

    allowed = set()
    for denies, names in re.findall(r"^SystemCallFilter=(~?)(.*)", UNIT, re.MULTILINE):
        named = set().union(*map(calls, names.split()))
        allowed = allowed - named if denies else allowed | named
    # arch_prctl asks for AMX.
    assert {"futex", "sched_setaffinity", "sched_yield", "mprotect", "madvise", "mlock", "arch_prctl"} <= allowed
    assert not {"mount", "ptrace", "setuid"} & allowed
    assert not re.search("^(MemoryDenyWriteExecute|ProcSubset)=", UNIT, re.MULTILINE)


def test_the_environment_file_names_only_real_settings(tmp_path):
    settings = dict(re.findall(r"^#?(\w+)=(.*)", (ROOT / "deploy" / "manyslot.env").read_text(), re.MULTILINE))
    assert set(settings) - {flag.variable for flag in FLAGS.values()} == {"MANYSLOT_FLAGS"}
    (keys := tmp_path / "keys").write_text("secret\n")
    assert parse([], settings | {"LLAMA_ARG_API_KEY_FILE": str(keys)}).config.port == 8080


@pytest.mark.parametrize("abstract", [False, True])
def test_ready_once_it_answers_then_fed_while_idle_then_drained(tiny_model, tmp_path, abstract):
    with manager(abstract_name() if abstract else f"{tmp_path}/n") as (env, heard):
        env["PARROT_LOADS_AFTER"] = f"{tmp_path}/load"
        with parrot_server(tiny_model, "--drain-seconds", 100, env=env, wait_until_healthy=False) as server:
            assert server.http.get("/health").status_code == 503
            server.wait_for(lambda: heard, "a status")
            assert heard == ["STATUS=Loading the model"]
            (tmp_path / "load").touch()
            server.wait_for(lambda: "READY=1" in heard, "readiness")
            assert complete(server, "hello")["content"] == "hello"
            wait_for_more(server, lambda: heard.count(FEED), "an idle server to feed the watchdog")

            with streaming(server, "a last one", cache_salt=f"hold:{tmp_path}/go") as last:
                server.process.terminate()  # the main process alone, as KillMode=mixed does
                server.wait_for(lambda: "EXTEND_TIMEOUT_USEC=115000000" in heard, "time to drain")
                assert "STOPPING=1" in heard
                assert server.http.post("/completion", json={"prompt": "new"}).status_code == 503
                (tmp_path / "go").touch()
                assert joined(last) == "a last one"
            assert server.process.wait(30) == 0  # without waiting for the deadline


@pytest.mark.parametrize("engine", ["native", "llama.cpp"])
def test_a_slow_step_feeds_the_watchdog_and_a_stuck_one_starves_it(tiny_model, tmp_path, engine):
    flags = ("--stall-seconds", 8, "--engine", engine)
    with (
        manager(abstract_name()) as (env, heard),
        server_in_step(tiny_model, tmp_path, "slow", *flags, env=env) as (server, _),
    ):
        wait_for_more(server, lambda: heard.count(FEED), "feeds within one step")

        (tmp_path / "slow").rename(tmp_path / "stuck")
        server.wait_for(lambda: not server.is_healthy(), "/health to fail")
        feeds = heard.count(FEED)
        time.sleep(0.3)
        assert heard.count(FEED) == feeds and COMPLAINT in server.log()

        (tmp_path / "stuck").unlink()
        wait_for_more(server, lambda: heard.count(FEED), "feeds to resume")
        assert server.is_healthy()


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_stuck_engine_ends_its_requests_and_the_server(tiny_model, tmp_path, is_frozen):
    with server_in_step(tiny_model, tmp_path, "slow", "--stall-seconds", 2) as (server, client):
        (engine,) = psutil.Process(server.process.pid).children()
        engine.suspend() if is_frozen else (tmp_path / "slow").rename(tmp_path / "stuck")
        assert client.recv(4096).startswith(b"HTTP/1.1 500")
        assert server.process.wait(30) == 1 and "made no progress for 2 s" in server.log()
        assert not engine.is_running()


def test_sigterm_during_an_endless_prompt_ends_it_at_the_deadline(tiny_model, tmp_path):
    with server_in_step(tiny_model, tmp_path, "slow", "--drain-seconds", 0.2) as (server, client):
        (engine,) = psutil.Process(server.process.pid).children()
        server.process.terminate()
        assert client.recv(4096).startswith(b"HTTP/1.1 503")
        assert server.process.wait(30) == 0
        assert not engine.is_running()


def test_sigterm_during_a_download_is_a_clean_exit(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as hub:
        hub.settimeout(120)
        endpoint = f"http://127.0.0.1:{hub.getsockname()[1]}"
        env = {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}
        with parrot_server("", "-hf", "some/model", env=env, wait_until_healthy=False) as server, hub.accept()[0]:
            server.process.terminate()
            assert server.process.wait(30) == 0
            assert "Traceback" not in server.log()


def test_an_idle_server_with_no_one_to_notify_serves_and_stops_at_once(tiny_model, tmp_path):
    env = {"NOTIFY_SOCKET": f"{tmp_path}/absent", "WATCHDOG_USEC": "1000"}
    with parrot_server(tiny_model, "--drain-seconds", 1000, env=env) as server:
        assert complete(server, "hello")["content"] == "hello"
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(30) == 0
        assert server.log().count("Cannot notify systemd") == 1


def test_the_watchdog_of_another_process_is_left_alone():
    with manager(abstract_name()) as (env, heard):
        systemd = Systemd(env | {"WATCHDOG_PID": str(os.getppid())})
        systemd.feed_watchdog()
        systemd.ready()
    assert heard == ["READY=1", "STATUS=Serving"]
