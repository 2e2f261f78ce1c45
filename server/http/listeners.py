"""Opens the listening sockets. That comes first, so that a port in use is reported before the model loads."""

import errno
import os
import resource
import socket
import stat
from contextlib import suppress
from typing import Final

from manyslot.native.errors import StartupError
from manyslot.server.flags.config import Config

BACKLOG: Final = 4096


def allow_many_connections() -> None:
    """The usual soft limit of 1,024 files is less than the queue holds."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))


class Listeners:
    def __init__(self, config: Config) -> None:
        self.sockets: list[socket.socket] = []
        self.port = config.port
        self._config = config
        self._files: list[str] = []
        for host in dict.fromkeys(config.hosts):
            try:
                self.sockets.append(self._open_file(host) if host.endswith(".sock") else self._open_port(host))
            except (OSError, UnicodeError) as error:
                self.remove_files()
                raise StartupError(self._explain(host, error)) from None

    def _open_port(self, host: str) -> socket.socket:
        addresses = socket.getaddrinfo(host.strip("[]"), self.port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(addresses, key=lambda found: found[0] != socket.AF_INET)
        listener = socket.create_server(
            address,
            family=family,
            backlog=BACKLOG,
            reuse_port=self._config.reuse_port,
            dualstack_ipv6=self._config.hosts == ("::",) and socket.has_dualstack_ipv6(),
        )
        self.port = listener.getsockname()[1]  # with --port 0, every address gets the same one
        return listener

    def _open_file(self, path: str) -> socket.socket:
        if os.path.exists(path) and stat.S_ISSOCK(os.stat(path).st_mode):
            with socket.socket(socket.AF_UNIX) as probe:
                probe.setblocking(False)
                if probe.connect_ex(path) == errno.ECONNREFUSED:
                    os.unlink(path)  # left by a server that was killed
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(path)
        self._files.append(path)
        listener.listen(BACKLOG)
        return listener

    def _explain(self, host: str, error: Exception) -> str:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else getattr(error, "strerror", None) or str(error)
        if host.endswith(".sock"):
            return f"Cannot listen on {host}: {reason}. Give --host another path."
        if number == errno.EADDRINUSE:
            return f"Port {self.port} on {host} is already in use. Stop what uses it, or choose another with --port."
        return f"Cannot listen on {host}, port {self.port}: {reason}. Check --host and --port."

    def url(self, listener: socket.socket) -> str:
        if listener.family == socket.AF_UNIX:
            return f"unix://{listener.getsockname()}"
        host = listener.getsockname()[0]
        return f"{self.scheme}://{f'[{host}]' if ':' in host else host}:{self.port}{self._config.api_prefix}"

    @property
    def scheme(self) -> str:
        return "https" if self._config.ssl_cert_file else "http"

    def remove_files(self) -> None:
        for path in self._files:
            with suppress(OSError):
                os.unlink(path)
