"""uvicorn, set up to serve our sockets and leave signals to us."""

import asyncio
import errno
import logging
import os
import resource
import socket
import ssl
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn

from manyslot.native.errors import StartupError
from manyslot.server.flags.config import Config
from manyslot.server.http import shared_port
from manyslot.server.http.connection import LAST_REQUEST_S, Connections, HttpConnection
from manyslot.server.http.listeners import BACKLOG, Listeners
from manyslot.server.http.middleware import Middleware

KEEP_ALIVE_S = 120  # longer than clients' and proxies' own, so that they never reuse a connection as it closes
LAST_WRITES_S = 1
SPARE_CONNECTIONS = 8192  # beyond one for each request that the server holds
SPARE_FILES = 64  # for the server's own, and for connections that are being turned away
UNTOUCHED_FILES = 8  # of those, never taken by a connection: imports and libraries need them
ACCEPTS_PER_TURN = 64
OUT_OF_FILES_PAUSE_S = 0.005

log = logging.getLogger(__name__)


def _most_connections(config: Config) -> int:
    wanted = config.slots + config.max_queue + SPARE_CONNECTIONS
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return wanted if files == resource.RLIM_INFINITY else min(wanted, max(files - SPARE_FILES, files // 2))


def _read_certificate(config: Config, password: str | None = None) -> ssl.SSLContext | None:
    """Without a password, OpenSSL asks the terminal for that of an encrypted key."""
    if not config.ssl_cert_file:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(config.ssl_cert_file, config.ssl_key_file, password)
    except OSError as error:
        reason = "they are not a matching pair of PEM files" if isinstance(error, ssl.SSLError) else error.strerror
        raise StartupError(
            f"Cannot use --ssl-cert-file {config.ssl_cert_file} and --ssl-key-file {config.ssl_key_file}: {reason}."
        ) from None
    return context


class WebServer(uvicorn.Server):
    def __init__(self, app: Middleware, config: Config, listeners: Listeners) -> None:
        shared = {
            "stall_s": config.timeout_s,
            "all_connections": Connections(_most_connections(config)),
            "record_refusal": app.replies.record_refusal,
        }
        self._connection_class = type("Connection", (HttpConnection,), shared)
        settings = uvicorn.Config(
            app,
            http=self._connection_class,
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            headers=[("server", "manyslot")],
            timeout_keep_alive=min(KEEP_ALIVE_S, config.timeout_s),
            timeout_graceful_shutdown=LAST_WRITES_S,
        )
        settings.load()
        super().__init__(settings)
        self._files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._handshakes: set[asyncio.Task[None]] = set()
        self._flags, self._listeners = config, listeners
        self._tls = _read_certificate(config)
        self._accepting: set[socket.socket] = set()

    def reload_certificate(self) -> None:
        """Open connections keep the old one. Raises `StartupError`, and then changes nothing."""
        paths = filter(None, (self._flags.ssl_cert_file, self._flags.ssl_key_file))
        if not any(Path(path).is_fifo() for path in paths):  # a pipe can be read only once
            self._tls = _read_certificate(self._flags, password="")

    def has_connections(self) -> bool:
        return bool(self.server_state.connections or self._handshakes)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """We accept by ourselves: out of files, libuv would close every waiting connection without a word."""
        await super().startup([])
        self._start_accepting(each for each in self._listeners.sockets if each not in self._listeners.shared)

    def join_shared_ports(self) -> None:
        self._listeners.join_shared_ports()
        self._start_accepting(self._listeners.shared)

    async def leave_shared_ports(self) -> bool:
        """Returns whether another server takes over. If so, each open connection may still make one request."""
        has_heir = False
        for listener in self._listeners.shared:
            self._stop_accepting(listener)
            try:
                has_heir |= await shared_port.steer_away(listener, partial(self._accept, listener, BACKLOG))
            except OSError as error:
                has_heir = True
                log.warning("Cannot steer connections to the port's other servers: %s. A few may be reset.", error)
            self._accept(listener, BACKLOG)
            listener.close()
        if has_heir:
            for listener in list(self._accepting):  # Unix sockets, which would keep us busy for ever
                self._stop_accepting(listener)
                self._accept(listener, BACKLOG)
                listener.close()
            self.server_state.lame_duck = True
            for connection in list(self.server_state.connections):
                connection.retire(LAST_REQUEST_S)
        return has_heir

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for listener in list(self._accepting):
            self._stop_accepting(listener)
        await super().shutdown(self._listeners.sockets)

    def _start_accepting(self, listeners: Iterable[socket.socket]) -> None:
        for listener in listeners:
            listener.setblocking(False)
            self._accepting.add(listener)
            self._listen(listener)

    def _stop_accepting(self, listener: socket.socket) -> None:
        self._accepting.discard(listener)
        asyncio.get_running_loop().remove_reader(listener)

    def _listen(self, listener: socket.socket) -> None:
        if listener in self._accepting and not self.should_exit:
            asyncio.get_running_loop().add_reader(listener, self._accept, listener)

    def _accept(self, listener: socket.socket, at_most: int = ACCEPTS_PER_TURN) -> list[Any]:
        """Returns the peers' addresses. While files are short, clients wait in the kernel's backlog."""
        loop, peers = asyncio.get_running_loop(), []
        try:
            for _ in range(at_most):
                self._check_files(listener)
                client, peer = listener.accept()
                peers.append(peer)
                handshake = loop.create_task(self._connect(client))
                self._handshakes.add(handshake)
                handshake.add_done_callback(self._handshakes.discard)
        except BlockingIOError:
            pass
        except OSError:
            loop.remove_reader(listener)
            loop.call_later(OUT_OF_FILES_PAUSE_S, self._listen, listener)
        return peers

    def _check_files(self, listener: socket.socket) -> None:
        """A new descriptor gets the lowest free number, which tells how many can be left."""
        os.close(lowest_free := os.dup(listener.fileno()))
        if 0 < self._files - lowest_free <= UNTOUCHED_FILES:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    async def _connect(self, client: socket.socket) -> None:
        protocol = partial(self._connection_class, self.config, self.server_state, {})
        with suppress(OSError):  # the client left, or does not speak TLS
            await asyncio.get_running_loop().connect_accepted_socket(protocol, client, ssl=self._tls)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield
