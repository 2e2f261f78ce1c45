"""The container's health check finds the server from its flags."""

import re

import httpx
import pytest

from deploy.health_check import health_status
from manyslot.server.flags.parser import parse
from tests.server.talk import ROOT, parrot_server


@pytest.mark.parametrize("key", [[], ["--api-key", "secret"]])
def test_it_follows_the_port_the_prefix_and_a_unix_socket(tiny_model, tmp_path, key):
    path, flags = f"{tmp_path}/s.sock", ["--api-prefix", "/llm", *key]
    env = {"PARROT_LOADS_AFTER": f"{tmp_path}/load"}
    with parrot_server(tiny_model, "--host", f"127.0.0.1,{path}", *flags, env=env, wait_until_healthy=False) as server:
        by_port = parse([*flags, "--port", str(httpx.URL(server.url).port)], {"LLAMA_ARG_HOST": "0.0.0.0"}).config
        assert health_status(by_port) == 503
        (tmp_path / "load").touch()
        server.wait_for(lambda: "Serving" in server.log(), "the model")
        assert health_status(by_port) == 200
        assert health_status(parse([*flags, "--host", path], {}).config) == 200


def test_it_passes_beside_a_proxy_that_is_set_up_as_the_units_settings_say(tiny_model):
    variable, origin = re.search(r"#(\w+)=(https://\S+)", (ROOT / "deploy" / "manyslot.env").read_text()).groups()
    with parrot_server(tiny_model, env={variable: origin}) as server:
        assert health_status(parse(["--port", str(httpx.URL(server.url).port)], {}).config) == 200
        host = httpx.URL(origin).host
        for headers in ({"Host": host}, {"Origin": origin}, {"Host": host, "Origin": origin}):
            assert server.http.get("/props", headers=headers).status_code == 200
        assert server.http.get("/props", headers={"Host": "other.example.com"}).status_code == 403
