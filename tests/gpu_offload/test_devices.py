"""Layers across a real device boundary: ggml's RPC device on loopback, or with MANYSLOT_TEST_GPU a card."""

import os
import re
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from functools import partial

import httpx
import numpy as np
import pytest

from manyslot.bench.model_shapes import SHAPES
from manyslot.bench.random_model import write_random_model
from manyslot.gpu_offload.devices import find_devices
from manyslot.gpu_offload.fitting import fit
from manyslot.gpu_offload.places import describe_places
from manyslot.gpu_offload.products import takeover
from manyslot.gpu_offload.products.streaming import Timings
from manyslot.gpu_offload.settings import OffloadSettings
from manyslot.native.errors import StartupError
from manyslot.native.files.gguf_file import GgufFile
from manyslot.server.flags.parser import parse
from manyslot.server.model.llama_cpp_backend import offload_settings
from manyslot.slots.request import Pooling
from tests.gpu_offload.harness import TOLERANCE, offload_driver, reference
from tests.gpu_offload.scenarios import SCENARIOS, long_chat
from tests.gpu_offload.test_server import get, greedy, is_greedy, manyslot
from tests.slots.driver import text
from tests.support.ports import free_port
from tests.support.server import running_server

pytestmark = pytest.mark.slow
ON_CARDS = bool(os.environ.get("MANYSLOT_TEST_GPU"))


@contextmanager
def rpc_server():
    port = free_port()
    process = subprocess.Popen([sys.executable, "-m", "tests.gpu_offload.rpc_server", str(port), "1"])
    try:
        while True:
            assert process.poll() is None
            with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.05)
        yield process, f"127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def device():
    """The first device, for use in this process."""
    if ON_CARDS:
        yield find_devices()[0]
        return
    with rpc_server() as (_, address):
        yield find_devices([address])[0]


@pytest.fixture
def device_flags():
    if ON_CARDS:
        yield ["--device", find_devices()[0].name]
        return
    with rpc_server() as (_, address):
        yield ["--rpc", address]


@pytest.mark.parametrize("layers", [1, 2, 3])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_schedulers_promises(models, device, layers, scenario):
    scenario(partial(offload_driver, models["llama"], devices=[device], layers=layers))


@pytest.mark.parametrize("family", ["gemma3", "mamba", "qwen35"])
def test_a_chat_reuses_a_cache_that_cannot_go_back(models, device, family):
    long_chat(partial(offload_driver, models[family], devices=[device], layers=3))


@pytest.mark.parametrize(("layers", "offloaded"), [(1, 1), (15, 15), ("all", 31), ("auto", 31)])
def test_a_real_model_answers_as_on_the_cpu(smollm_f16, device_flags, layers, offloaded):
    prompt = list(text("prompt", 40))
    with running_server("-m", smollm_f16, "-c", 1024, "-ngl", layers, *device_flags) as server:
        answer, places = greedy(server, prompt), get(server, "/props")["engine"]["layer_devices"]
        assert places == ["CPU"] * (31 - offloaded) + [places[-1]] * offloaded and places[-1] != "CPU"
        assert re.search(f"{places[-1]}: .*the output head; weights [1-9]", server.log())
    with closing(reference(smollm_f16, logits_all=True)) as alone:
        assert is_greedy(alone, prompt, answer)


def test_too_little_memory_names_the_most_layers_that_fit(smollm_f16, device):
    def fitted(layers, free_bytes):
        small = device._replace(free_bytes=free_bytes)
        return fit(GgufFile(smollm_f16), OffloadSettings(layers, pool_tokens=4096), [small], 1 << 34)

    room = fitted(12, device.free_bytes).bytes_on(device)
    assert fitted(12, room).layout.layers == fitted(None, room + (1024 << 20)).layout.layers == 12
    with pytest.raises(StartupError, match=r"The largest that fits is -ngl 12\.$"):
        fitted(13, room)
    assert not fitted(None, 1).layout.devices


def test_the_plan_measures_a_device_and_says_whether_it_helps(quantised, device_flags):
    flags = "-m", quantised["tiny-qwen3moe"], "-c", 4096, "-ot", "exps=CPU,unheard=CPU", "--users", "1,10,100"
    said = manyslot("plan", *flags, *device_flags).stdout
    assert "CPU: the experts of layers 0-1;" in said and "unheard=CPU has no effect" in said
    assert re.search(r"GB/s; measured just now", said)
    assert re.findall(r"^\| +(\d+) .* (?:helps|slows it|changes little) \|", said, re.MULTILINE) == ["1", "10", "100"]


def test_two_devices_share_the_layers(smollm_f16):
    with rpc_server() as (_, first), rpc_server() as (_, second):
        both = ("--rpc", f"{first},{second}")
        assert f"RPC1: {second} (" in manyslot("--list-devices", *both).stdout
        plan = partial(manyslot, "plan", "-m", smollm_f16, "-c", 512, *both)
        shared = plan("--device", "RPC0,RPC1", "-ts", "3,1").stdout
        assert "RPC0: layers 0-23;" in shared and "RPC1: layers 24-29 and the output head;" in shared
        for flags in (("--device", "RPC1"), ("-sm", "none", "-mg", 1), ("--fit-target", f"{1 << 30},0")):
            assert "RPC1: layers 0-29 and the output head;" in plan(*flags).stdout
        assert "--device RPC7 is not a device here" in plan("--device", "RPC7").stderr


@pytest.mark.parametrize("mode", ["row", "tensor"])
def test_a_split_mode_serves_on_two_devices(smollm_f16, mode):
    prompt = list(text("prompt", 40))
    with rpc_server() as (_, first), rpc_server() as (_, second):
        flags = "-m", smollm_f16, "-c", 512, "--rpc", f"{first},{second}", "--split-mode", mode
        with running_server(*flags) as server:
            answer, places = greedy(server, prompt), set(get(server, "/props")["engine"]["layer_devices"])
            assert ("--split-mode row becomes layer" in server.log()) == (mode == "row")
    assert places == ({"RPC0", "RPC1"} if mode == "row" else {"RPC0+RPC1"})
    with closing(reference(smollm_f16, logits_all=True)) as alone:
        assert is_greedy(alone, prompt, answer)


@pytest.mark.parametrize(
    ("shape", "flags", "kept", "said"),
    [
        ("tiny-mixtral", "-cmoe", lambda name: "_exps" in name, "the experts of layers 0-1"),
        ("tiny-mixtral", "-ncmoe 999", lambda name: "_exps" in name, "the experts of layers 0-1"),
        (
            "tiny-mixtral",
            "-ncmoe 1",
            lambda name: "_exps" in name and name.startswith("blk.0."),
            "the experts of layer 0",
        ),
        ("tiny-mixtral", "-ot exps=CPU", lambda name: "_exps" in name, "the experts of layers 0-1"),
        ("tiny-mixtral", "-cmoe -ot up_exps={device}", lambda name: "_exps" in name, "the experts of layers 0-1"),
        (
            "tiny-mixtral",
            "-ot up_exps={device} -cmoe",
            lambda name: "_exps" in name and "_up_" not in name,
            "ffn_gate_exps, ffn_down_exps of layers 0-1",
        ),
        (
            "tiny",
            "-ncffn 1",
            lambda name: name.startswith(("blk.0.ffn_up", "blk.0.ffn_gate", "blk.0.ffn_down")),
            "ffn_gate, ffn_down, ffn_up of layer 0",
        ),
        (
            "tiny",
            "-ot attn_q=CPU,attn_v=CPU",
            lambda name: "attn_q" in name or "attn_v" in name,
            "attn_q, attn_v of layers 0-1",
        ),
    ],
)
def test_named_weights_stay_on_the_cpu(device, tmp_path, shape, flags, kept, said):
    file = GgufFile(write_random_model(tmp_path / "model.gguf", SHAPES[shape], "F16"))

    def fitted(flags):
        config = parse(["-ngl", "all", "-c", "256", *flags.format(device=device.name).split()], {}).config
        return fit(file, offload_settings(file, config), [device], 1 << 34)

    whole, chosen = fitted(""), fitted(flags)
    kept_bytes = sum(tensor.nbytes for name, tensor in file.tensors.items() if kept(name))
    assert whole.needs[device.address].weight_bytes - chosen.needs[device.address].weight_bytes == kept_bytes > 0
    assert chosen.host_weight_bytes - whole.host_weight_bytes == kept_bytes
    assert list(describe_places(chosen))[-1].startswith(f"CPU: {said}; weights")
    places = chosen.settings.tensor_places
    with offload_driver(file.path, 256, devices=[device], layers=3, tensor_places=places) as driver:
        driver.ask(text("prompt", 40), 4)
    with pytest.raises(StartupError, match="names 'CUDA9', which is not in use"):
        fitted("-ot attn=CUDA9")


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantised")
    return {shape: write_random_model(folder / f"{shape}.gguf", shape) for shape in ("tiny", "tiny-qwen3moe")}


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize(
    ("shape", "place"),
    [("tiny", {"layers": 2}), ("tiny-qwen3moe", {"layers": 3, "tensor_places": (("exps", "CPU"),)})],
    ids=["layers", "experts"],
)
def test_the_schedulers_promises_with_our_products_beside_a_device(quantised, device, shape, place, scenario, caplog):
    with caplog.at_level("INFO"):
        scenario(partial(offload_driver, quantised[shape], devices=[device], is_quantised=True, **place))
    assert "quantised tensors on the CPU" in caplog.text


@pytest.mark.parametrize("load_mode", ["auto", "none"])
def test_a_long_pass_streams_weights_that_we_have_repacked(tmp_path, device, load_mode, monkeypatch, caplog):
    """The timing is replaced, since a software device always loses it."""
    if not device.takes_streams:
        pytest.skip("a remote device takes no streams")
    path = write_random_model(tmp_path / "model.gguf", "tiny-qwen3moe", "Q4_0")  # each format costs more shaders
    # With whole layers on the CPU, the norms of their heads would stream too, and from fewer tokens.
    place = {"devices": [device], "layers": 3, "tensor_places": (("exps", "CPU"),), "load_mode": load_mode}

    def logits(copy_seconds, prompt_tokens):
        monkeypatch.setattr(takeover, "time_both_ways", lambda *_: Timings(copy_seconds, 1.0, 0.0))
        with offload_driver(path, 256, is_quantised=True, flash_attention="off", **place) as driver:
            driver.ask(text("prompt", prompt_tokens), 1)
        return np.array([*driver.sampler.rows.values()])

    with caplog.at_level("INFO"):
        assert (logits(1e-3, 100) != logits(1e9, 100)).any()
        assert (logits(1e-3, 20) == logits(1e9, 20)).all()
    assert "A pass of 32 tokens or more streams" in caplog.text and "No pass streams" in caplog.text


def test_hidden_states_come_back_from_a_device(models, device):
    def embedding(**place):
        with offload_driver(models["llama"], 512, embeddings=True, **place) as driver:
            return driver.ask(text("embed", 300), pooling=Pooling.NONE).embedding

    on_cpu = embedding()
    assert np.abs(embedding(devices=[device], layers=2) - on_cpu).max() < TOLERANCE * on_cpu.std()


def test_a_dead_device_fails_open_requests_and_ends_the_server(smollm_f16):
    body = {"prompt": "Once", "n_predict": 900, "ignore_eos": True, "stream": True}
    with rpc_server() as (device, address), running_server("-m", smollm_f16, "-c", 1024, "--rpc", address) as server:
        with httpx.stream("POST", f"{server.url}/completion", json=body, timeout=60, trust_env=False) as reply:
            lines = filter(None, reply.iter_lines())
            next(lines)
            device.kill()
            assert re.search("The engine .* A lost --rpc server", list(lines)[-1])
        assert server.process.wait(30) == 1
