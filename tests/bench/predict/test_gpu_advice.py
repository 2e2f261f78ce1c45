"""`manyslot plan` on whether a GPU helps."""

import argparse
from dataclasses import replace

import pytest

from manyslot.bench.predict.costs import WEIGHT_READS
from manyslot.bench.predict.gpu_advice import GPU_LAYER_SECONDS, Comparison
from manyslot.bench.predict.gpu_layout import Estimate
from manyslot.bench.predict.gpus import READS, SWITCH_SECONDS, described_gpu
from manyslot.bench.predict.machine import described_machine
from manyslot.bench.random_model import ALL_SHAPES
from manyslot.gpu_offload.devices import find_devices
from manyslot.gpu_offload.fitting import fit
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.settings import NativeSettings
from manyslot.server.flags.parser import parse
from manyslot.server.model.llama_cpp_backend import offload_settings
from tests.gpu_offload.test_devices import rpc_server
from tests.support.hollow import write_hollow_model

DENSE, SPARSE, PLENTY = "llama-3-8b", "qwen3-30b-a3b", 1 << 37


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A real vocabulary would take most of the time."""
    folder = tmp_path_factory.mktemp("hollow")
    shapes = {name: replace(ALL_SHAPES[name], vocabulary_size=2048) for name in (DENSE, SPARSE)}
    return {name: GgufFile(write_hollow_model(folder / f"{name}.gguf", shape)) for name, shape in shapes.items()}


def comparison(file, card, flags="", threads=48):
    gpu, config = described_gpu(card), parse(["-c", "16384", *flags.split()], {}).config
    chosen = fit(file, offload_settings(file, config), [gpu.device], PLENTY, Estimate(file))
    return Comparison(file, config, chosen, described_machine("genoa-48-nps1", NativeSettings(threads=threads)), [gpu])


@pytest.mark.parametrize(
    ("card", "verdicts"),
    [
        ("24,1000,165", ["helps"] * 3),
        ("4,100,6", ["slows it"] * 3),
        ("24,1000,8", ["helps", "slows it", "slows it"]),
    ],
)
def test_one_user_wants_bandwidth_and_many_want_arithmetic(files, card, verdicts):
    compared = comparison(files[DENSE], card)
    assert [compared.advise(users, 8, 24).verdict for users in (1, 10, 100)] == verdicts


def test_one_user_reads_each_used_weight_once_per_token_where_it_lies(files):
    file = files[SPARSE]
    expert_bytes = sum(tensor.nbytes for name, tensor in file.tensors.items() if "_exps" in name)
    reading = (file.weight_bytes - expert_bytes) / (50e9 * READS) + expert_bytes * 8 / 128 / (300e9 * WEIGHT_READS)
    waiting = 48 * (GPU_LAYER_SECONDS + 2 * SWITCH_SECONDS)
    advice = comparison(file, "24,50,165", "--cpu-moe").advise(1, 8, 24)  # its CPUs read 300 GB/s
    assert 1 / advice.with_gpus.user_tokens_per_second == pytest.approx(reading + waiting, rel=0.05)


def test_a_long_prompt_streams_weights_if_the_link_repays_it(files):
    def seconds(link, flags=""):
        compared = comparison(files[SPARSE], f"24,1000,165,{link}", f"-cmoe --step-budget-ms 9999 {flags}", threads=4)
        return compared.advise(1, 1024, 2).with_gpus.first_token_seconds

    assert seconds(50) < seconds(50, "--no-op-offload") / 2
    assert seconds(1) == seconds(1, "--no-op-offload")


@pytest.mark.parametrize("text", ["rtx4090", "24,1000", "24,1000,0", "24,nan,165", "24,1000,165,12,1", "24,inf,1"])
def test_a_bad_description_shows_a_good_one(text):
    with pytest.raises(argparse.ArgumentTypeError, match="such as 24,1000,165"):
        described_gpu(text)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "gib", "flags"),
    [(DENSE, 4, ""), (DENSE, 24, "-ngl 9"), (SPARSE, 8, ""), (SPARSE, 2, ""), (SPARSE, 24, "-ncmoe 7 -nkvo")],
)
def test_a_described_card_is_filled_as_llama_cpp_fills_a_real_device(files, shape, gib, flags):
    file, card = files[shape], described_gpu(f"{gib},1,1").device
    settings = offload_settings(file, parse(["-c", "8192", *flags.split()], {}).config)
    with rpc_server() as (_, address):
        device = find_devices([address])[0]._replace(free_bytes=card.free_bytes)
        real, estimated = fit(file, settings, [device], PLENTY), fit(file, settings, [card], PLENTY, Estimate(file))
    assert abs(real.offloaded_layers - estimated.offloaded_layers) <= 2
    assert abs(len(real.matched) - len(estimated.matched)) <= 3  # one layer's experts
    assert estimated.bytes_on(card) == pytest.approx(real.bytes_on(device), rel=0.1)
