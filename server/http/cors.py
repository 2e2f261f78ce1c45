"""Which web pages may call the server, and the headers that tell a browser so."""

import ipaddress
import socket
from collections.abc import Mapping
from typing import Final
from urllib.parse import urlsplit

from starlette.types import Scope

from manyslot.server.flags.config import Config

Headers = list[tuple[bytes, bytes]]

# Nobody can register these. A container reaches its host as host.docker.internal.
_PRIVATE_DOMAINS: Final = (".localhost", ".internal")
_DESKTOP_SCHEMES: Final = ("app", "file", "tauri", "vscode-file", "vscode-webview")  # of programs on this machine
_EXPOSED: Final = (b"access-control-expose-headers", b"x-request-id")


class Cors:
    def __init__(self, config: Config) -> None:
        # A page of another site has no key, and a browser never adds one by itself.
        has_key = bool(config.api_keys + config.api_keys_from_file)
        self._open = "*" in config.cors_origins or (has_key and not config.cors_origins)
        self._any_local_page = not config.cors_origins
        self._origins = {origin.lower().rstrip("/") for origin in config.cors_origins}
        self._hosts = {_host_name(origin) for origin in self._origins} - {""} | {
            "localhost",
            socket.gethostname().lower(),
        }
        self._credentials = [(b"access-control-allow-credentials", b"true" if config.cors_credentials else b"false")]
        self._methods = config.cors_methods.encode()
        self._headers = config.cors_headers.encode()

    def allows(self, scope: Scope, headers: Mapping[bytes, bytes]) -> bool:
        if self._open:
            return True
        host = headers.get(b"host", b"").decode("latin-1").lower()
        # A foreign page can point a name of its own at 127.0.0.1, and then passes for the same origin.
        if host and _is_loopback((scope.get("server") or [""])[0]) and not self._is_ours(_host_name(f"//{host}")):
            return False
        origin = headers.get(b"origin", b"").decode("latin-1").lower()
        if origin:
            is_local = _is_loopback(_host_name(origin)) or origin.partition("://")[0] in _DESKTOP_SCHEMES
            is_same = origin in (f"http://{host}", f"https://{host}")
            return is_same or origin in self._origins or (is_local and self._any_local_page)
        # A browser sends no origin for an image or a script. From another site, only following a link is let in.
        foreign = headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site")
        return not foreign or (scope["method"] == "GET" and headers.get(b"sec-fetch-mode") == b"navigate")

    def _is_ours(self, name: str) -> bool:
        return name in self._hosts or name.endswith(_PRIVATE_DOMAINS) or _address(name) is not None

    def reply_headers(self, headers: Mapping[bytes, bytes]) -> Headers:
        if origin := headers.get(b"origin"):
            return [(b"access-control-allow-origin", origin), (b"vary", b"Origin"), _EXPOSED, *self._credentials]
        return []

    def preflight_headers(self, headers: Mapping[bytes, bytes]) -> Headers:
        # To a browser, `*` does not cover Authorization, so the ones that it asks for are named.
        asked = headers.get(b"access-control-request-headers") if self._headers == b"*" else None
        return [
            (b"access-control-allow-methods", self._methods),
            (b"access-control-allow-headers", asked or self._headers),
            *([] if headers.get(b"origin") else self._credentials),
        ]


def _host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name.removeprefix("::ffff:"))
    except ValueError:
        return None


def _is_loopback(name: str) -> bool:
    if (address := _address(name)) is None:
        return f".{name}".endswith(".localhost")
    return address.is_loopback or address.is_unspecified
