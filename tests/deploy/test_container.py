"""Builds the image with buildah and serves from it. Needs root. docs/deployment.md lists the settings."""

import json
import os
import re
import shlex
import shutil
import subprocess
import uuid
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from manyslot.native.tokeniser.vocabulary import Vocabulary
from tests.server.talk import ROOT, complete, joined, speaking_to, streaming
from tests.support.ports import free_port
from tests.support.server import running_server

pytestmark = pytest.mark.slow

BASE, IMAGE = "localhost/manyslot-base:bookworm", "localhost/manyslot:test"
PYTHON = "/opt/manyslot/bin/python"
COUNTING, COUNTED_ON = "1, 2, 3, 4, 5,", " 6, 7,"
# buildah cannot run on a read-only root. $1 is the image's, and $2 the models.
READ_ONLY = """set -e; root=$1 models=$2; shift 2
mount --bind "$root" "$root"; mount --bind -o ro "$models" "$root/models"
for folder in proc sys dev; do mount --bind -o ro "/$folder" "$root/$folder"; done
mount -o remount,bind,ro "$root"; exec "$@"
"""


def buildah(*arguments):
    return subprocess.check_output(["buildah", *map(str, arguments)], text=True).strip()


@contextmanager
def container_from(image):
    name = buildah("from", "--pull-never", "--name", f"manyslot-{uuid.uuid4()}", image)
    try:
        yield name
    finally:
        buildah("rm", name)


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """The image's configuration."""
    if BASE not in buildah("images", "--format", "{{.Name}}:{{.Tag}}").split():
        archive = tmp_path_factory.mktemp("base") / "base.tar"
        subprocess.run(["mmdebstrap", "--variant=minbase", "bookworm", archive], check=True)
        with container_from("scratch") as base:
            buildah("add", base, archive, "/")
            buildah("commit", base, BASE)
    flags = ["--layers", "--format=docker", f"--build-arg=BASE={BASE}", *shlex.split(os.environ.get("BUILD_FLAGS", ""))]
    subprocess.run(["buildah", "build", *flags, "--tag", IMAGE, ROOT], check=True)
    return json.loads(buildah("inspect", "--type=image", IMAGE))["Docker"]["config"]


@pytest.fixture(scope="module")
def models(tmp_path_factory, smollm_q4_0):
    folder = tmp_path_factory.mktemp("volume")
    folder.chmod(0o755)
    shutil.copyfile(smollm_q4_0, folder / "x.gguf")
    (folder / "x.gguf").chmod(0o644)
    return folder


@pytest.fixture
def container(image):
    with container_from(IMAGE) as name:
        yield name


def run_in(container, models, *options):
    return ["buildah", "run", "--network=host", "--pid=host", f"--volume={models}:/models:ro", *options, container]


def server_process(server):
    family = psutil.Process(server.process.pid).children(recursive=True)
    (process,) = (child for child in family if child.name() == "manyslot")
    return process


def test_it_listens_as_llama_cpps_image_does(image):
    assert {"LLAMA_ARG_HOST=0.0.0.0", "LLAMA_ARG_PORT=8080"} <= set(image["Env"])
    assert image["ExposedPorts"] == {"8080/tcp": {}}


def test_the_tokeniser_runs_on_the_oldest_x86_64(container, models):
    text = "Zwölf Boxkämpfer, 12,345 times 東京!"
    program = (
        "import sys; from manyslot.native.tokeniser.vocabulary import Vocabulary;"
        "print(Vocabulary('/models/x.gguf').encode(sys.argv[1], add_special=False, parse_special=False))"
    )
    root = Path(buildah("mount", container))
    libraries = root.glob("opt/manyslot/lib/*/*/llama_cpp/lib/*.so")
    for_every_cpu = [path for path in libraries if "-cpu-" not in path.name or "-cpu-x64" in path.name]
    listing = subprocess.check_output(["objdump", "-d", *for_every_cpu])
    assert b"%xmm" in listing and b"%ymm" not in listing and b"%zmm" not in listing
    emulator = ("/qemu", "-cpu", "Opteron_G1")  # SSE2 and nothing later
    inside = run_in(container, models, f"--volume={shutil.which('qemu-x86_64-static')}:/qemu:ro")
    tokens = json.loads(subprocess.check_output([*inside, *emulator, PYTHON, "-c", program, text]))
    assert tokens == Vocabulary(models / "x.gguf").encode(text, add_special=False, parse_special=False)


def test_llama_servers_command_line_serves_and_the_health_check_follows_its_port(image, container, models):
    inside = run_in(container, models)
    check = [*inside, *image["Healthcheck"]["Test"][1:]]
    flags = ("-m", "/models/x.gguf", "-c", 40960, "--threads", 48, "--parallel", 100, "--port", free_port())
    command = [*inside, *image["Entrypoint"]]
    with running_server(*flags, "--host", "127.0.0.1", command=command) as server, speaking_to(server):
        assert complete(server, COUNTING, n_predict=8, temperature=0)["content"].startswith(COUNTED_ON)
        assert subprocess.run(check).returncode == 0
        assert "cannot be cached" not in server.log()
        process = server_process(server)
        assert process.uids().effective == 10001
        process.terminate()
        assert server.process.wait(60) == 0
    assert subprocess.run(check).returncode == 1


def test_the_llama_cpp_engine_finds_the_module_for_this_cpu(image, container, models):
    flags = ("-m", "/models/x.gguf", "-c", 512, "--host", "127.0.0.1", "--engine", "llama.cpp", "--verbose")
    command = [*run_in(container, models), *image["Entrypoint"]]
    with running_server(*flags, command=command) as server, speaking_to(server):
        assert complete(server, COUNTING, n_predict=8, temperature=0)["content"].startswith(COUNTED_ON)
        (engine,) = server_process(server).children()
        assert re.search(r"libggml-cpu-(?!x64)", " ".join(area.path for area in engine.memory_maps()))
        server_process(server).terminate()


@pytest.fixture
def as_process_1(image, container, models):
    root = buildah("mount", container)
    return [
        *("unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", READ_ONLY, "sh", root, models),
        *("env", "-i", *image["Env"], "chroot", f"--userspec={image['User']}", root, *image["Entrypoint"]),
    ]


def test_as_process_1_it_stops_while_loading(as_process_1):
    flags = ("-m", "/models/x.gguf", "--host", "127.0.0.1")
    with running_server(*flags, command=as_process_1, wait_until_healthy=False) as server:
        server_process(server).terminate()
        assert server.process.wait(60) == 0
        assert "Serving" not in server.log()


def test_as_process_1_on_a_read_only_root_it_serves_and_drains(as_process_1):
    flags = ("-m", "/models/x.gguf", "-c", 512, "--host", "127.0.0.1", "--drain-seconds", 300)
    with running_server(*flags, command=as_process_1) as server, speaking_to(server):
        assert "Read-only file system" in server.log()  # the kernel cache's warning
        process = server_process(server)
        assert f"NSpid:\t{process.pid}\t1\n" in Path(f"/proc/{process.pid}/status").read_text()
        chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2, "grammar": 'root ::= "yes"'}
        assert server.http.post("/v1/chat/completions", json=chat).status_code == 200
        with streaming(server, COUNTING, n_predict=48, ignore_eos=True, temperature=0) as stream:
            process.terminate()
            events = list(stream)
        assert joined(events).startswith(COUNTED_ON) and events[-1]["tokens_predicted"] == 48
        assert server.process.wait(60) == 0
