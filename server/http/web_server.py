"""uvicorn, set up to serve our sockets and leave signals to us."""

import asyncio
import errno
import os
import resource
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import uvicorn
from starlette.types import ASGIApp

from manyslot.native.errors import StartupError
from manyslot.server.flags.config import Config
from manyslot.server.http.connection import Connections, HttpConnection

KEEP_ALIVE_S = 120  # longer than clients' and proxies' own, so that they never reuse a connection as it closes
LAST_WRITES_S = 1
SPARE_CONNECTIONS = 8192  # beyond one for each request that the server holds
SPARE_FILES = 64  # for the server's own, and for connections that are being turned away
UNTOUCHED_FILES = 8  # of those, never taken by a connection: imports and libraries need them
ACCEPTS_PER_TURN = 64
OUT_OF_FILES_PAUSE_S = 0.005


def _most_connections(config: Config) -> int:
    wanted = config.slots + config.max_queue + SPARE_CONNECTIONS
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return wanted if files == resource.RLIM_INFINITY else min(wanted, max(files - SPARE_FILES, files // 2))


class WebServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, config: Config) -> None:
        shared = {"stall_s": config.timeout_s, "all_connections": Connections(_most_connections(config))}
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
            ssl_keyfile=config.ssl_key_file,
            ssl_certfile=config.ssl_cert_file,
        )
        try:
            settings.load()
        except OSError as error:
            reason = "they are not a matching pair of PEM files" if isinstance(error, ssl.SSLError) else error.strerror
            raise StartupError(
                f"Cannot use --ssl-cert-file {config.ssl_cert_file} and --ssl-key-file {config.ssl_key_file}: {reason}."
            ) from None
        super().__init__(settings)
        self._files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._handshakes: set[asyncio.Task[None]] = set()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """We accept by ourselves: out of files, libuv would close every waiting connection without a word."""
        await super().startup([])
        for listener in sockets or []:
            listener.setblocking(False)
            self._listen(listener)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for listener in sockets or []:
            asyncio.get_running_loop().remove_reader(listener)
        await super().shutdown(sockets)

    def _listen(self, listener: socket.socket) -> None:
        if not self.should_exit:
            asyncio.get_running_loop().add_reader(listener, self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        """While files are short, clients wait in the kernel's backlog for those that are being turned away."""
        loop = asyncio.get_running_loop()
        try:
            for _ in range(ACCEPTS_PER_TURN):
                self._check_files(listener)
                handshake = loop.create_task(self._connect(listener.accept()[0]))
                self._handshakes.add(handshake)
                handshake.add_done_callback(self._handshakes.discard)
        except BlockingIOError:
            pass
        except OSError:
            loop.remove_reader(listener)
            loop.call_later(OUT_OF_FILES_PAUSE_S, self._listen, listener)

    def _check_files(self, listener: socket.socket) -> None:
        """A new descriptor gets the lowest free number, which tells how many can be left."""
        os.close(lowest_free := os.dup(listener.fileno()))
        if 0 < self._files - lowest_free <= UNTOUCHED_FILES:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    async def _connect(self, client: socket.socket) -> None:
        protocol = partial(self._connection_class, self.config, self.server_state, {})
        with suppress(OSError):  # the client left, or does not speak TLS
            await asyncio.get_running_loop().connect_accepted_socket(protocol, client, ssl=self.config.ssl)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield
