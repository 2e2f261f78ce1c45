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
from manyslot.server.http import shared_port

BACKLOG: Final = 4096


def allow_many_connections() -> None:
    """The usual soft limit of 1,024 files is less than the queue holds."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))


class Listeners:
    def __init__(self, config: Config) -> None:
        self.sockets: list[socket.socket] = []
        self.shared: list[socket.socket] = []  # those of them that listen only from `join_shared_ports` on
        self.port = config.port
        self._config = config
        self._files: list[str] = []
        for host in dict.fromkeys(config.hosts):
            try:
                self.sockets.append(self._open_file(host) if host.endswith(".sock") else self._open_port(host))
            except (OSError, UnicodeError) as error:
                self.remove_files()
                raise StartupError(self._explain(host, error)) from None

    def join_shared_ports(self) -> None:
        """Until now, the port's other servers got every connection."""
        for listener in self.shared:
            try:
                shared_port.join(listener, BACKLOG)
            except OSError as error:
                raise StartupError(self._explain(listener.getsockname()[0], error)) from None

    def _open_port(self, host: str) -> socket.socket:
        addresses = socket.getaddrinfo(host.strip("[]"), self.port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(addresses, key=lambda found: found[0] != socket.AF_INET)
        listener = socket.socket(family)
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if self._config.reuse_port:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            if family == socket.AF_INET6:
                is_dual = self._config.hosts == ("::",) and socket.has_dualstack_ipv6()
                listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, not is_dual)
            listener.bind(address)
            if self._config.reuse_port:
                self.shared.append(listener)
            else:
                listener.listen(BACKLOG)
        except OSError:
            listener.close()
            raise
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
        if number == errno.EADDRINUSE and self._config.reuse_port:
            return (
                f"Port {self.port} on {host} is already in use, and not shared. The server there needs --reuse-port "
                "too, and must run as the same user."
            )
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
