"""SIGHUP reads the keys and the certificate again, and reopens the log."""

import os
import pty
import re
import signal
import ssl
import subprocess
from pathlib import Path

import httpx
import pytest

from tests.server.talk import PARROT, ROOT, complete, joined, parrot_server, streaming
from tests.support.server import Server


def reload(server):
    before = server.log().count("Reloaded")
    os.killpg(server.process.pid, signal.SIGHUP)  # the engine too, as `systemctl kill` does
    server.wait_for(lambda: server.log().count("Reloaded") > before, "the reload")


def write_certificate(folder):
    """Returns a client's context that trusts only this one."""
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*request.split(), "-keyout", "key.pem", "-out", "cert.pem"], cwd=folder, check=True, capture_output=True
    )
    return ssl.create_default_context(cafile=folder / "cert.pem")


def test_keys_certificate_and_log_change_under_a_stream_and_mistakes_change_nothing(tiny_model, tmp_path):
    def client(trust, key):
        return httpx.Client(base_url=server.url, verify=trust, headers={"x-api-key": key}, trust_env=False, timeout=120)

    def status_for(trust, key):
        with client(trust, key) as http:
            return http.post("/tokenize", json={"content": "a"}).status_code

    keys, log, old_trust = tmp_path / "keys", tmp_path / "log", write_certificate(tmp_path)
    keys.write_text("first-secret name=alice\n")
    flags = ["--api-key-file", keys, "--log-file", log, "--metrics"]
    flags += ["--ssl-key-file", tmp_path / "key.pem", "--ssl-cert-file", tmp_path / "cert.pem"]
    with open(tmp_path / "output", "w") as output:
        command = [*PARROT, "-m", tiny_model, "--port", "0", *flags]
        process = subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=output, start_new_session=True)
    server = Server(process, Path(output.name))
    try:
        server.url = server.wait_for(lambda: re.search(r"Serving .* (https://\S+)", server.log()), "its start")[1]
        with (
            client(old_trust, "first-secret") as server.http,
            streaming(server, "goes on", cache_salt=f"hold:{tmp_path}/go") as events,
        ):
            keys.write_text("second-secret name=bob\n")
            trust = write_certificate(tmp_path)
            log.rename(tmp_path / "log.1")
            reload(server)
            assert [status_for(trust, key) for key in ("first-secret", "second-secret")] == [401, 200]
            with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
                status_for(old_trust, "second-secret")
            (tmp_path / "go").touch()
            assert joined(events) == "goes on"
        server.wait_for(lambda: "key=alice" in log.read_text(), "the stream's line")
        assert "POST" not in (tmp_path / "log.1").read_text()

        keys.write_text("")
        (tmp_path / "key.pem").write_text("half written")
        log.rename(tmp_path / "log.2")
        log.mkdir()
        reload(server)
        assert [status_for(trust, key) for key in ("none", "second-secret")] == [401, 200]
        for cause in ("at least one key", "not a matching pair", "Is a directory"):
            assert cause in (tmp_path / "log.2").read_text()
        with client(trust, "second-secret") as http:
            assert "manyslot:reload_failed 1" in http.get("/metrics").text
        assert "secret" not in server.log()
    finally:
        server.stop()
    assert process.returncode == 0


def test_sighup_in_the_first_moments_waits_and_kills_nothing(tiny_model):
    with parrot_server(tiny_model, wait_until_healthy=False) as server:
        reload(server)
        server.wait_for(server.is_healthy, "/health")
        assert complete(server, "a")["content"] == "a"


def test_closing_its_terminal_stops_it(tiny_model):
    terminal, theirs = pty.openpty()
    command = ["env", "--default-signal=HUP", "setsid", "--ctty", *PARROT, "-m", tiny_model, "--port", "0"]
    with subprocess.Popen(command, cwd=ROOT, stdin=theirs, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            next(line for line in process.stdout if line.startswith(b"Serving"))
            process.send_signal(signal.SIGHUP)
            next(line for line in process.stdout if b"Reloaded" in line)
            os.close(terminal)
            assert process.wait(30) == 0
        finally:
            process.kill()
            os.close(theirs)
