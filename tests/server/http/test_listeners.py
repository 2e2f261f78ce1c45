"""IPv6 and shared ports."""

import socket

import httpx
import pytest

from manyslot.native.errors import StartupError
from manyslot.server.flags.config import Config
from manyslot.server.http.listeners import Listeners
from tests.server.talk import complete, parrot_server


def has_ipv6_loopback():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.skipif(not has_ipv6_loopback(), reason="needs ::1")
@pytest.mark.parametrize("host", ["::1", "[::1]"])
def test_both_families_serve_on_one_port(tiny_model, host):
    with parrot_server(tiny_model, "--host", f"{host},127.0.0.1", "--cors-origins", "localhost") as server:
        assert server.url.startswith("http://[::1]:")
        assert complete(server, "six")["content"] == "six"
        assert httpx.get(server.url.replace("[::1]", "127.0.0.1") + "/props", trust_env=False).status_code == 200


def test_a_port_is_shared_only_with_reuse_port():
    first = Listeners(Config(port=0, reuse_port=True))
    first.join_shared_ports()
    with first.sockets[0]:
        with Listeners(Config(port=first.port, reuse_port=True)).sockets[0] as second:
            assert second.getsockname() == first.sockets[0].getsockname()
        with pytest.raises(StartupError, match="already in use"):
            Listeners(Config(port=first.port))
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(StartupError, match="needs --reuse-port too"):
        Listeners(Config(port=taken.getsockname()[1], reuse_port=True))
