"""What one connection may make the server hold, and that a refusal reaches the client."""

import asyncio
import json
import socket
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from http.client import HTTPResponse

import pytest

from manyslot.server.http.connection import MAX_HEADER_BYTES
from tests.server.talk import PARROT, ROOT, connect, send_and_leave_unread, speaking_to, status, wait_until_idle
from tests.support.server import running_server

CRAMP = (
    "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)); "
    "from manyslot.server.http import connection; "
    "connection.MAX_UNREAD_BYTES = 1 << 20; connection.LINGER_S = 5; "
)
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture(scope="module")
def server(tiny_model):
    """Has 256 files, and room for one large unread reply. Only pages of this machine may call it."""
    command = (sys.executable, "-c", CRAMP + PARROT[-1])
    with running_server("-m", tiny_model, command=command, cwd=ROOT) as running, speaking_to(running):
        yield running
        assert "Traceback" not in running.log()


def post(body, *headers, path=b"/completion"):
    lines = [b"POST %b HTTP/1.1" % path, b"Host: localhost", b"Content-Length: %d" % len(body), *headers]
    return b"\r\n".join([*lines, b"", body])


def completion(prompt, **fields):
    return post(json.dumps({"prompt": prompt, **fields}).encode())


def reply_on(connection):
    reply = HTTPResponse(connection)
    reply.begin()
    return reply.status, json.loads(reply.read())


def replies_on(connection, count):
    """`HTTPResponse` would read ahead, into the next reply."""
    with connection.makefile("rb") as incoming:
        for _ in range(count):
            first, *lines = iter(incoming.readline, b"\r\n")
            length = int(dict(line.split(b": ", 1) for line in lines)[b"content-length"])
            yield int(first.split()[1]), json.loads(incoming.read(length))


@pytest.mark.parametrize("connection", [b"close", b"keep-alive"])
@pytest.mark.parametrize(
    ("mebibytes", "path", "header", "refused_with"),
    [
        (17, b"/completion", b"Accept: */*", 413),
        (8, b"/completion", b"Origin: https://example.org", 403),
        (8, b"/nothing", b"Accept: */*", 404),
        (8, b"/completion", b"Not a header", 400),
        (8, b"/completion", b"Long: " + b"a" * MAX_HEADER_BYTES, 400),
    ],
    ids=["too large", "foreign", "no route", "broken", "long headers"],
)
def test_a_client_that_sends_all_before_it_reads_hears_an_early_refusal(
    server, connection, mebibytes, path, header, refused_with
):
    with connect(server) as client:
        client.sendall(post(b" " * (mebibytes << 20), b"Connection: " + connection, header, path=path))
        assert reply_on(client)[0] == refused_with
        if connection == b"close" or refused_with == 400:
            assert client.recv(1) == b""
        else:
            client.sendall(HEALTH)
            assert reply_on(client)[0] == 200


def test_a_wrong_key_is_heard_beside_a_large_body(tiny_model):
    with (
        running_server("-m", tiny_model, "--api-key", "a", command=PARROT, cwd=ROOT) as keyed,
        connect(keyed) as client,
    ):
        client.sendall(post(b" " * (8 << 20), b"Connection: close", b"Authorization: b"))
        assert reply_on(client)[0] == 401


@pytest.mark.slow
def test_a_refused_client_cannot_send_for_ever(server):
    with connect(server) as client, pytest.raises(ConnectionError):
        client.sendall(post(b"", b"Not a header"))
        for _ in range(600):
            client.sendall(b"more")
            time.sleep(0.05)


@pytest.mark.parametrize("filler", [b"a", b" "])
@pytest.mark.parametrize("cuts", [(), (20,), (40_000,), (-1,), (-2,), (-3, -2, -1)])
@pytest.mark.parametrize("before", [b"", completion("a")], ids=["alone", "pipelined"])
def test_the_limit_on_headers_is_exact_however_they_are_cut(server, before, cuts, filler):
    for size, expected in ((MAX_HEADER_BYTES, 200), (MAX_HEADER_BYTES + 1, 400)):
        body = b'{"prompt": "a"}'
        head = post(body, b"Long:" + filler * (size - len(post(body, b"Long:")) + len(body))).removesuffix(body)
        packets = [head[start:end] for start, end in zip((0, *cuts), (*cuts, None), strict=True)]
        packets[0], packets[-1] = before + packets[0], packets[-1] + body
        if not cuts:
            packets = [before + head + body]
        with connect(server) as client:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for packet in packets:
                client.sendall(packet)
                time.sleep(0.01)
            assert [code for code, _ in replies_on(client, 1 + bool(before))] == [200] * bool(before) + [expected]


def chunked(trailers):
    head = b"POST /completion HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
    return head + b'4\r\n\r\n\r\n\r\nf\r\n{"prompt": "a"}\r\n0\r\n%b\r\n' % trailers


def test_trailers_are_bounded_and_are_no_headers(server):
    with connect(server) as client:
        client.sendall(chunked(b"Origin: https://example.org\r\n") + chunked(b"a: b\r\n" * 100_000))
        assert [code for code, _ in replies_on(client, 2)] == [200, 400]


def test_pipelined_requests_are_answered_in_order(server):
    upgrading = post(b'{"prompt": "up"}', b"Connection: Upgrade", b"Upgrade: h2c")
    requests = [chunked(b""), upgrading, *(completion(str(number), padding="z" * 700) for number in range(100))]
    with connect(server) as client:
        client.sendall(b"".join(requests))
        contents = [reply["content"] for _, reply in replies_on(client, len(requests))]
    assert contents == ["a", "up", *map(str, range(100))]


def test_the_server_stops_reading_from_a_client_that_reads_no_replies(server):
    with connect(server) as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        client.settimeout(1)
        request = b"GET / HTTP/1.1\r\nHost: localhost\r\nPadding: %b\r\n\r\n" % (b"z" * 4000)
        with pytest.raises(TimeoutError):
            for _ in range(16_000):  # 64 MB, far more than the kernel's buffers hold
                client.sendall(request)
        assert server.is_healthy()


def test_a_request_ends_with_its_connection_though_another_waits_behind_it(server, tmp_path):
    with connect(server) as client:
        client.sendall(completion("a b", cache_salt=f"hold:{tmp_path}/never") + HEALTH)
        server.wait_for(lambda: status(server)["slots"], "the request to start")
    wait_until_idle(server)


def test_unread_replies_share_a_bounded_memory(server):
    request = post(json.dumps({"content": "a " * 300_000, "with_pieces": True}).encode(), path=b"/tokenize")
    with connect(server) as first, connect(server) as second:
        for client in (first, second):
            client.sendall(request)
            client.recv(1, socket.MSG_PEEK)
        assert "".join(token["piece"] for token in reply_on(second)[1]["tokens"]) == "a " * 300_000
        with pytest.raises(ConnectionResetError):
            reply_on(first)


@pytest.mark.parametrize("is_held", [False, True])
def test_more_clients_than_files_each_get_a_status(server, tmp_path, is_held):
    fields = {"prompt": "a b", "cache_salt": f"hold:{tmp_path}/go" if is_held else ""}
    with ExitStack() as stack:
        clients = [stack.enter_context(send_and_leave_unread(server, **fields)) for _ in range(600)]
        if is_held:
            assert reply_on(clients.pop())[0] == 503
            (tmp_path / "go").touch()
        statuses = Counter(reply_on(client)[0] for client in clients)
    assert statuses.keys() <= {200, 503} and statuses[200]


def test_clients_that_connect_all_at_once_each_get_a_status(server):
    async def call():
        reader, writer = await asyncio.open_connection("127.0.0.1", server.http.base_url.port)
        await asyncio.sleep(0.1)
        writer.write(completion("a b"))
        try:
            return (await reader.readline())[:12]
        finally:
            writer.close()
            with suppress(ConnectionError):
                await writer.wait_closed()

    async def crowd():
        return await asyncio.gather(*(call() for _ in range(600)))

    assert set(asyncio.run(crowd())) <= {b"HTTP/1.1 200", b"HTTP/1.1 503"}
