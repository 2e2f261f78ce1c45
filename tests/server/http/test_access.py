"""Keys, CORS, the prefix, TLS and Unix sockets."""

import json
import re
import socket
import ssl
import subprocess
import tempfile
from http.client import HTTPResponse

import anthropic
import httpx
import openai
import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError

from manyslot.server.api.app import create_app
from manyslot.server.flags.config import Config
from tests.server.talk import PARROT, ROOT, connect, parrot_server

OPEN = {("GET", path) for path in ("/", "/index.html", "/page/{name}", "/health", "/v1/health")}
KEY = {"authorization": "Bearer one"}


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.txt"
    keys.write_bytes(b"\xef\xbb\xbfthree\r\n\r\n")
    flags = ("--api-key", "one,two", "--api-key-file", keys, "--cors-origins", "https://a.example,https://b.example")
    with parrot_server(tiny_model, *flags, "--metrics", "--timeout", 1) as running:
        running.http.headers["connection"] = "close"  # or the server's idle limit could race with a reuse
        yield running


def test_every_route_but_health_and_the_page_needs_the_key(server):
    paths = create_app(Config()).openapi()["paths"]
    routes = {(method.upper(), path) for path in paths for method in paths[path] if method != "head"}
    assert routes >= {("POST", "/"), ("POST", "/v1/messages"), ("GET", "/metrics"), ("GET", "/status")}
    for method, path in routes | {("POST", "/infill"), ("POST", "/health"), ("GET", "/health/")}:
        for headers in ({}, {"authorization": "Bearer wrong"}, {"authorization": "Bearer"}):
            reply = server.http.request(method, path, headers=headers)
            assert (reply.status_code == 401) == ((method, path) not in OPEN), (method, path)
    assert server.http.get("/props").json()["error"]["type"] == "authentication_error"


@pytest.mark.parametrize("headers", [KEY, {"authorization": "two"}, {"x-api-key": "three"}])
def test_each_key_works_in_each_place(server, headers):
    assert server.http.post("/completion", json={"prompt": "hi"}, headers=headers).json()["content"] == "hi"


def test_only_listed_origins_may_call(server):
    def get(**headers):
        return server.http.get("/props", headers=KEY | headers)

    assert get(origin="https://b.example").headers["access-control-allow-origin"] == "https://b.example"
    assert get(origin=server.url).status_code == get().status_code == 200
    for refused in (get(origin="https://c.example"), get(host="c.example"), get(**{"sec-fetch-site": "cross-site"})):
        assert (refused.status_code, refused.json()["error"]["type"]) == (403, "permission_error")
        assert "access-control-allow-origin" not in refused.headers


def test_a_preflight_needs_no_key(server):
    asked = {"origin": "https://a.example", "access-control-request-headers": "authorization"}
    reply = server.http.options("/completion", headers=asked)
    assert (reply.status_code, reply.content) == (200, b"")
    assert reply.headers["access-control-allow-methods"] == "GET, POST, DELETE, OPTIONS"
    assert reply.headers["access-control-allow-headers"] == "authorization"
    assert reply.headers["access-control-allow-credentials"] == "true"


def test_a_client_that_stops_sending_is_dropped(server):
    start = b"POST /completion HTTP/1.1\r\nHost: localhost\r\nX-Api-Key: one\r\n"
    with connect(server) as in_headers, connect(server) as in_body:
        in_headers.sendall(start)
        in_body.sendall(start + b"Content-Length: 50\r\n\r\n{")
        assert in_headers.recv(100) == b""
        assert in_body.recv(100).startswith(b"HTTP/1.1 408")


def test_a_client_that_stops_reading_is_dropped(server):
    body = json.dumps({"content": "a b " * 100_000, "with_pieces": True}).encode()
    request = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nX-Api-Key: one\r\nContent-Length: %d\r\n\r\n"
    with connect(server) as client:
        client.sendall(request % len(body) + body)
        reply = HTTPResponse(client)
        reply.begin()
        assert reply.status == 200
        server.wait_for(lambda: client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR), "the connection to be reset")


def test_each_client_knows_a_refused_key(server):
    with pytest.raises(openai.AuthenticationError, match="Invalid API Key"):
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="wrong").models.list()
    with pytest.raises(anthropic.AuthenticationError, match="Invalid API Key"):
        anthropic.Anthropic(base_url=server.url, api_key="wrong").messages.count_tokens(model="m", messages=[])
    with pytest.raises(HfHubHTTPError, match="401"):
        InferenceClient(server.url, api_key="wrong").text_generation("hi")


def test_tls_and_a_prefix_on_a_port_and_a_unix_socket(tiny_model, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    trust = ssl.create_default_context(cafile=certificate)
    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        flags = ["--ssl-key-file", key, "--ssl-cert-file", certificate, "--host", f"127.0.0.1,{folder}/a.sock"]
        command = [*PARROT, "-m", tiny_model, "--port", "0", "--api-prefix", "/llm", *flags]
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
            try:
                ready = next(line for line in process.stdout if line.startswith("Serving"))
                url = re.search(r"(https://127.0.0.1:\d+)/llm$", ready)[1]
                for path in (None, f"{folder}/a.sock"):
                    with httpx.Client(transport=httpx.HTTPTransport(verify=trust, uds=path), trust_env=False) as http:
                        assert http.post(f"{url}/llm/completion", json={"prompt": "hi"}).json()["content"] == "hi"
                        assert http.get(f"{url}/health").status_code == 404
                        assert http.get(f"{url}/llm").headers["location"] == "/llm/"
            finally:
                process.terminate()
        assert process.returncode == 0


def test_the_page_is_open_and_may_load_nothing_from_outside(server):
    reply = server.http.get("/")
    assert (reply.status_code, reply.headers["content-type"]) == (200, "text/html; charset=utf-8")
    assert reply.headers["content-security-policy"].startswith("default-src 'self'")
