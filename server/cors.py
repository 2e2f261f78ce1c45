"""Which web pages may call the server, and the headers that tell a browser so."""

import ipaddress
from collections.abc import Mapping
from urllib.parse import urlsplit

from starlette.types import Scope

from manyslot.server.config import Config

Headers = list[tuple[bytes, bytes]]


class Cors:
    def __init__(self, config: Config) -> None:
        # A page of another site has no key, and a browser never adds one by itself.
        has_key = bool(config.api_keys + config.api_keys_from_file)
        self._open = "*" in config.cors_origins or (has_key and not config.cors_origins)
        self._any_local_page = not config.cors_origins
        self._origins = {origin.lower().rstrip("/") for origin in config.cors_origins}
        self._hosts = {_host_name(origin) for origin in self._origins} - {""}
        self._credentials = [(b"access-control-allow-credentials", b"true" if config.cors_credentials else b"false")]
        self._methods = config.cors_methods.encode()
        self._headers = config.cors_headers.encode()

    def allows(self, scope: Scope, headers: Mapping[bytes, bytes]) -> bool:
        if self._open:
            return True
        host = headers.get(b"host", b"").decode("latin-1").lower()
        name = _host_name(f"//{host}")
        # A foreign page can point a name of its own at 127.0.0.1, and then passes for the same origin.
        if host and _is_loopback((scope.get("server") or [""])[0]) and not (_is_loopback(name) or name in self._hosts):
            return False
        origin = headers.get(b"origin", b"").decode("latin-1").lower()
        if origin:
            is_local = self._any_local_page and _is_loopback(_host_name(origin))
            return is_local or origin in self._origins or origin in (f"http://{host}", f"https://{host}")
        # A browser sends no origin for an image or a script. From another site, only following a link is let in.
        foreign = headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site")
        return not foreign or (scope["method"] == "GET" and headers.get(b"sec-fetch-mode") == b"navigate")

    def reply_headers(self, headers: Mapping[bytes, bytes]) -> Headers:
        if origin := headers.get(b"origin"):
            return [(b"access-control-allow-origin", origin), (b"vary", b"Origin"), *self._credentials]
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


def _is_loopback(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name.removeprefix("::ffff:"))
    except ValueError:
        return name == "localhost"
    return address.is_loopback or address.is_unspecified
