"""With --reuse-port, servers come and go and no request notices. No client here ever retries."""

import asyncio
import json
import signal
import socket
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection

import httpx
import pytest

from manyslot.server.http import shared_port
from tests.server.talk import parrot_server

PROMPT = "the same from either"


def accept_all(listener):
    peers = []
    with suppress(BlockingIOError):
        while True:
            connection, peer = listener.accept()
            connection.close()
            peers.append(peer)
    return peers


def joined_listener(host, port):
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    listener.bind((host, port))
    listener.setblocking(False)
    shared_port.join(listener, 512)
    return listener


def who_is_called(listeners):
    """Of 100 connections spread over three listeners, one gets none in fewer than one run in 10^16."""
    for listener in listeners:
        accept_all(listener)
    for _ in range(100):
        socket.create_connection(listeners[0].getsockname()[:2]).close()
    time.sleep(0.01)
    return [bool(accept_all(listener)) for listener in listeners]


@pytest.mark.parametrize(("count", "leaver"), [(2, 0), (2, 1), (3, 0), (3, 1), (3, 2)])
def test_a_listener_that_leaves_gets_no_more_connections_and_the_others_share(count, leaver):
    with ExitStack() as stack:
        listeners = [stack.enter_context(joined_listener("127.0.0.1", 0))]
        port = listeners[0].getsockname()[1]
        listeners += [stack.enter_context(joined_listener("127.0.0.1", port)) for _ in range(count - 1)]
        assert asyncio.run(shared_port.steer_away(listeners[leaver], lambda: accept_all(listeners[leaver])))
        assert not who_is_called(listeners)[leaver]
        listeners.pop(leaver).close()
        assert all(who_is_called(listeners))
        listeners.append(stack.enter_context(joined_listener("127.0.0.1", port)))
        assert all(who_is_called(listeners))


def test_a_listener_on_another_address_is_no_heir():
    with joined_listener("127.0.0.1", 0) as ours, joined_listener("127.0.0.2", ours.getsockname()[1]):
        assert not asyncio.run(shared_port.steer_away(ours, lambda: accept_all(ours)))


def test_a_handshake_that_has_begun_is_waited_for():
    """TCP_DEFER_ACCEPT holds a connection half open until its first byte, as a distant client's delay would."""
    with joined_listener("127.0.0.1", 0) as ours:
        ours.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 30)
        with socket.create_connection(ours.getsockname()) as slow, joined_listener(*ours.getsockname()):
            accepted = []

            def accept_waiting():
                accepted.extend(peers := accept_all(ours))
                return peers

            async def leave():
                asyncio.get_running_loop().call_later(0.3, slow.send, b"G")
                await shared_port.steer_away(ours, accept_waiting)

            asyncio.run(leave())
            assert slow.getsockname() in accepted


def ask(connection, **fields):
    """Returns the name of the server that answered."""
    connection.request("POST", "/completion", json.dumps({"prompt": PROMPT, **fields}))
    return answerer(connection.getresponse())


def answerer(reply):
    text = reply.read().decode()
    assert reply.status == 200, text
    events = [json.loads(line.removeprefix("data: ")) for line in text.splitlines() if line]
    assert "".join(event["content"] for event in events) == PROMPT
    return events[-1]["model"]


@contextmanager
def load(port):
    """Yields a count of outcomes, each a server's name or an error."""
    outcomes, lock, is_over = Counter(), threading.Lock(), threading.Event()

    def client(keeps_alive, stream, pause_s):
        with closing(HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
            while not is_over.wait(pause_s):
                try:
                    outcome = ask(connection, stream=stream)
                except Exception as error:
                    outcome = repr(error)
                    connection.close()
                with lock:
                    outcomes[outcome] += 1
                if not keeps_alive:
                    connection.close()

    habits = [
        (alive, stream, pause_s) for alive in (True, False) for stream in (True, False) for pause_s in (0.02, 0.3)
    ]
    threads = [threading.Thread(target=client, args=habit) for habit in habits]
    for thread in threads:
        thread.start()
    try:
        yield outcomes
    finally:
        is_over.set()
        for thread in threads:
            thread.join()


def sharing(model, name, port=0, **options):
    return parrot_server(model, "--reuse-port", "--port", port, "--alias", name, "--drain-seconds", 100, **options)


def test_an_upgrade_under_load_drops_nothing(tiny_model, tmp_path):
    def wait_for_answers(server, name):
        wanted = outcomes[name] + 30
        server.wait_for(lambda: outcomes[name] >= wanted, f"answers from {name}")

    with ExitStack() as stack:
        old = stack.enter_context(sharing(tiny_model, "old"))
        port = httpx.URL(old.url).port
        idle, silent, busy = (stack.enter_context(closing(HTTPConnection("127.0.0.1", port))) for _ in range(3))
        assert ask(idle) == "old"
        silent.connect()
        busy.request(
            "POST", "/completion", json.dumps({"prompt": PROMPT, "stream": True, "cache_salt": f"hold:{tmp_path}/go"})
        )
        stream = busy.getresponse()

        gate = {"PARROT_LOADS_AFTER": f"{tmp_path}/load"}
        with load(port) as outcomes:
            new = stack.enter_context(sharing(tiny_model, "new", port, env=gate))
            wait_for_answers(old, "old")
            (tmp_path / "load").touch()
            wait_for_answers(new, "new")

            # Frozen, it lets connections gather in its backlog.
            old.process.send_signal(signal.SIGSTOP)
            waiting = [stack.enter_context(closing(HTTPConnection("127.0.0.1", port))) for _ in range(300)]
            for connection in waiting:
                connection.request("POST", "/completion", json.dumps({"prompt": PROMPT}), {"connection": "close"})
            old.process.terminate()
            old.process.send_signal(signal.SIGCONT)
            old.wait_for(lambda: "Another server has the port" in old.log_path.read_text(), "the hand-over")

            (tmp_path / "go").touch()
            assert [ask(idle), ask(silent), answerer(stream), ask(busy)] == ["old"] * 4
            assert [ask(idle), ask(silent), ask(busy)] == ["new"] * 3
            assert {answerer(connection.getresponse()) for connection in waiting} == {"old", "new"}
            assert old.process.wait(60) == 0
            wait_for_answers(new, "new")
        assert outcomes.keys() == {"old", "new"}, outcomes
        assert "WARNING Cannot steer" not in old.log() and "Traceback" not in old.log()


@pytest.mark.slow
def test_an_idle_connection_delays_the_exit_only_briefly(tiny_model):
    with sharing(tiny_model, "old") as old, closing(HTTPConnection("127.0.0.1", httpx.URL(old.url).port)) as idle:
        ask(idle)
        with joined_listener("127.0.0.1", idle.port):
            old.process.terminate()
            assert old.process.wait(60) == 0
        assert idle.sock.recv(1) == b""
