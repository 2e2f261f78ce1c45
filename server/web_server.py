"""uvicorn, set up to serve our sockets and leave signals to us."""

import resource
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from manyslot.server.config import Config
from manyslot.server.http_connection import Crowd, HttpConnection
from manyslot.server.listeners import BACKLOG
from manyslot.slots.errors import StartupError

KEEP_ALIVE_S = 120  # longer than clients' and proxies' own, so that they never reuse a connection as it closes
LAST_WRITES_S = 1
SPARE_CONNECTIONS = 8192  # beyond one for each request that the server holds
SPARE_FILES = 64  # for the server's own, and for connections that are being turned away


def _most_connections(config: Config) -> int:
    wanted = config.slots + config.max_queue + SPARE_CONNECTIONS
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return wanted if files == resource.RLIM_INFINITY else min(wanted, max(files - SPARE_FILES, files // 2))


class WebServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, config: Config) -> None:
        crowd = Crowd(_most_connections(config))
        settings = uvicorn.Config(
            app,
            http=type("Connection", (HttpConnection,), {"stall_s": config.timeout_s, "crowd": crowd}),
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            headers=[("server", "manyslot")],
            backlog=BACKLOG,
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

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield
