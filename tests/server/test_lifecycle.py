"""Start-up, shutdown and the death of either process."""

import os
import signal
import socket
import subprocess
import time
from contextlib import suppress

import psutil
import pytest

from tests.server.talk import PARROT, ROOT, complete, joined, parrot_server, streaming


def refusal(*flags):
    ended = subprocess.run([*PARROT, "--port", "0", *map(str, flags)], cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 1
    (line,) = ended.stderr.splitlines()
    return line


def engine_of(server):
    (child,) = psutil.Process(server.process.pid).children()
    return child


def is_dead(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (None, "does not exist"),
        (lambda _: b"not a model, just some text", "not a GGUF"),
        (lambda whole: whole[:-1000], "cut"),
    ],
)
def test_a_bad_file_gets_one_line(tiny_model, tmp_path, spoil, cause):
    path = tmp_path / "model.gguf"
    if spoil:
        path.write_bytes(spoil(tiny_model.read_bytes()))
    line = refusal("-m", path)
    assert str(path) in line and cause in line


def test_a_port_in_use_gets_one_line(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} on 127.0.0.1 is already in use" in refusal("-m", tiny_model, "--port", port)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--mmproj", "x"), "--mmproj is refused"),
        (("--grammar", "root ::= ("), "default for requests"),
        (("-c", 64, "--no-kv-unified"), "Raise -c"),
    ],
)
def test_unusable_flags_get_one_line(tiny_model, flags, cause):
    template = ROOT / "tests/server/chat/templates/hermes.jinja"  # the model's own has no tools, which earns a warning
    assert cause in refusal("-m", tiny_model, "--chat-template-file", template, *flags)


def test_it_answers_503_while_loading_and_stops_cleanly_then(tiny_model, tmp_path):
    with parrot_server(tiny_model, env={"PARROT_LOADS_AFTER": f"{tmp_path}/never"}, wait_until_healthy=False) as server:
        for reply in (server.http.get("/health"), server.http.post("/completion", json={"prompt": "a"})):
            assert reply.json() == {"error": {"code": 503, "message": "Loading model", "type": "unavailable_error"}}
        engine = engine_of(server)
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert is_dead(engine)


def test_sigterm_lets_a_short_stream_finish_and_ends_a_long_one_with_an_error(tiny_model, tmp_path):
    with (
        parrot_server(tiny_model, "--drain-seconds", 2) as server,
        streaming(server, "a short one", cache_salt=f"hold:{tmp_path}/go") as short,
        streaming(server, "a long one", cache_salt=f"hold:{tmp_path}/never") as long,
    ):
        os.killpg(server.process.pid, signal.SIGTERM)  # both processes, as a service manager does
        server.wait_for(lambda: server.http.get("/health").status_code == 503, "admission to stop")
        assert server.http.post("/completion", json={"prompt": "new"}).status_code == 503
        (tmp_path / "go").touch()
        assert joined(short) == "a short one"
        assert list(long)[-1]["error"]["type"] == "unavailable_error"
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log()


def test_an_engine_crash_ends_every_request_and_the_server(tiny_model, tmp_path):
    with parrot_server(tiny_model) as server, streaming(server, "a b", cache_salt=f"hold:{tmp_path}/never") as other:
        assert server.http.post("/completion", json={"prompt": "a b", "cache_salt": "crash"}).status_code == 500
        assert "SIGKILL" in list(other)[-1]["error"]["message"]
        assert server.process.wait(30) == 1


def test_the_engine_does_not_outlive_a_killed_server(tiny_model, tmp_path):
    # While it loads, it is not reading its socket.
    with parrot_server(tiny_model, env={"PARROT_LOADS_AFTER": f"{tmp_path}/never"}, wait_until_healthy=False) as server:
        engine = engine_of(server)
        server.process.kill()
        deadline = time.monotonic() + 30
        while not is_dead(engine) and time.monotonic() < deadline:
            time.sleep(0.02)
        assert is_dead(engine)


def test_per_slot_limits_and_switches(tiny_model):
    with parrot_server(tiny_model, "-c", 256, "-np", 4, "-no-kvu", "-n", 70, "-sp", "--no-ui", "--no-slots") as server:
        assert server.http.get("/props").json()["default_generation_settings"]["n_ctx"] == 64
        assert complete(server, [300], ignore_eos=True, n_predict=-1)["tokens_predicted"] == 63
        assert complete(server, "a")["content"] == "a<|im_end|>"
        assert (server.http.get("/").status_code, server.http.get("/slots").status_code) == (404, 501)


def test_sigterm_in_the_first_moments_is_a_clean_exit(tiny_model):
    with parrot_server(tiny_model, wait_until_healthy=False) as server:
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log()
