"""Which device takes which layers. The devices are real ones, over RPC, that report the memory a test gives them."""

from dataclasses import replace

import pytest

from manyslot.bench.model_shapes import SHAPES
from manyslot.bench.random_model import write_random_model
from manyslot.gpu_offload.devices import find_devices
from manyslot.gpu_offload.fitting import fit
from manyslot.gpu_offload.places import describe_places
from manyslot.gpu_offload.settings import ALL_LAYERS, OffloadSettings
from manyslot.native.errors import StartupError
from manyslot.native.files.gguf_file import GgufFile
from tests.gpu_offload.test_devices import rpc_server

pytestmark = pytest.mark.slow
MIB, LAYERS = 1 << 20, 40
EVERY = LAYERS + 1  # with the output head


@pytest.fixture(scope="module")
def devices():
    with rpc_server() as (_, first), rpc_server() as (_, second):
        yield find_devices([first, second])


@pytest.fixture(scope="module")
def fitted(devices, tmp_path_factory):
    path = write_random_model(tmp_path_factory.mktemp("deep") / "model.gguf", replace(SHAPES["tiny"], layers=LAYERS))

    def fitted(*free_mib, **settings):
        """None is a device that reports 0 of 0 bytes."""
        reports = [
            device._replace(free_bytes=(mib or 0) * MIB, total_bytes=0 if mib is None else 24576 * MIB)
            for device, mib in zip(devices, free_mib, strict=False)
        ]
        return fit(GgufFile(path), OffloadSettings(**{"pool_tokens": 16384} | settings), reports, 1 << 36)

    return fitted


@pytest.fixture(scope="module")
def counts(fitted, devices):
    def counts(*free_mib, **settings):
        names = fitted(*free_mib, **settings).layer_devices
        return [names.count(device.name) for device in devices]

    return counts


@pytest.fixture(scope="module")
def whole_mib(fitted, devices):
    return fitted(24576).bytes_on(devices[0]) // MIB + 1


@pytest.mark.parametrize("layers", [None, ALL_LAYERS])
@pytest.mark.parametrize("small_mib", [700, 1025])
def test_a_nearly_full_device_leaves_its_layers_to_the_other(counts, small_mib, layers):
    assert counts(small_mib, 24576, layers=layers) == [0, EVERY]
    assert counts(24576, small_mib, layers=layers)[0] >= LAYERS


def test_nor_does_it_shrink_the_pool(fitted):
    assert fitted(1025, 24576, pool_tokens=0).layout.pool_tokens == 32768


def test_devices_with_room_share_by_free_memory(counts):
    assert counts(8192, 24576) == [11, 30]


def test_two_small_devices_are_both_filled_and_the_cpu_takes_the_rest(fitted, devices, whole_mib):
    rooms = whole_mib // 4, whole_mib // 2
    chosen = fitted(*(1024 + mib for mib in rooms))
    assert chosen.layer_devices[0] == "CPU"
    for device, room_mib in zip(devices, rooms, strict=True):
        assert room_mib - whole_mib / LAYERS < chosen.bytes_on(device) / MIB <= room_mib


def test_the_fit_target_is_1024_mib_unless_it_is_given_for_all_or_for_each(counts, whole_mib):
    assert counts(whole_mib + 1024)[0] == EVERY > counts(whole_mib + 1022)[0]
    assert counts(whole_mib + 100, margins_mib=(100,))[0] == EVERY > counts(whole_mib + 98, margins_mib=(100,))[0]
    assert counts(4096, 4096, margins_mib=(4096,)) == [0, 0]
    assert counts(4096, 4096, margins_mib=(0, 4096)) == [EVERY, 0]


def test_fit_off_takes_every_layer_whatever_is_free(counts):
    assert counts(1, fits=False) == counts(1, fits=False, layers=ALL_LAYERS) == [EVERY, 0]
    with pytest.raises(StartupError, match="The largest that fits"):
        counts(1, layers=ALL_LAYERS)


def test_a_device_that_reports_no_memory_gets_layers_only_when_asked(counts, caplog):
    assert counts(None) == [0, 0]
    assert "reports no memory, so it gets no layers" in caplog.text
    assert counts(None, 24576) == [0, EVERY]
    assert counts(None, layers=ALL_LAYERS) == counts(None, fits=False) == [EVERY, 0]


def test_given_shares_are_kept(counts, whole_mib):
    first, second = counts(1024 + whole_mib // 4, 24576, tensor_split=(1, 1))
    assert 0 < first < LAYERS // 4 and first - second in (0, 1)
    assert counts(700, 24576, tensor_split=(1, 0)) == [0, 0]


def test_tensors_that_are_split_count_on_each_device(fitted, devices, whole_mib):
    chosen = fitted(24576, 24576, split_mode="tensor")
    assert all(0.4 * whole_mib < chosen.bytes_on(device) / MIB < 0.7 * whole_mib for device in devices)
    assert chosen.host_weight_bytes == fitted(24576).host_weight_bytes


@pytest.fixture(scope="module")
def sparse(devices, tmp_path_factory):
    shape = replace(SHAPES["tiny-qwen3moe"], layers=8)
    file = GgufFile(write_random_model(tmp_path_factory.mktemp("sparse") / "model.gguf", shape, "Q4_0"))

    def fitted(*free_bytes, **settings):
        reports = [device._replace(free_bytes=size) for device, size in zip(devices, free_bytes, strict=False)]
        return fit(file, OffloadSettings(pool_tokens=256, margins_mib=(0,), **settings), reports, 1 << 36)

    return fitted


def places_of(chosen):
    return [line.split(";")[0] for line in describe_places(chosen)]


def test_experts_are_the_last_to_get_a_devices_memory(sparse, devices):
    name, whole = devices[0].name, sparse(1 << 34).bytes_on(devices[0])
    dense, some = (
        sparse(1 << 34, tensor_places=((pattern, "CPU"),)).bytes_on(devices[0]) for pattern in ("exps", "[0-4].*exps")
    )
    everything = f"{name}: layers 0-7 and the output head"
    assert places_of(sparse(whole)) == [everything]
    assert places_of(sparse(some)) == [everything, "CPU: the experts of layers 0-4"]
    assert places_of(sparse(some - 1)) == [everything, "CPU: the experts of layers 0-5"]
    assert places_of(sparse(dense)) == [everything, "CPU: the experts of layers 0-7"]
    assert places_of(sparse(dense - 1))[0].startswith("CPU: layer")
    assert "the experts of layers" in places_of(sparse(dense - 1))[0]
    with pytest.raises(StartupError, match="Without -ngl, only the experts"):
        sparse(some, layers=ALL_LAYERS)


def test_each_device_takes_back_experts_of_its_own_layers(sparse, devices):
    room = min(map(sparse(1 << 34, 1 << 34).bytes_on, devices)) - 1
    chosen = sparse(room, room)
    assert "CPU" not in chosen.layer_devices and all(chosen.bytes_on(device) <= room for device in devices)
    places = {chosen.place_of(f"blk.{layer}.ffn_up_exps.weight") for layer in range(8)}
    assert places == {"CPU", *(device.name for device in devices)}


def test_the_log_names_a_device_that_holds_only_named_tensors(sparse, devices):
    first, second = (device.name for device in devices)
    chosen = sparse(1 << 34, 1 << 34, fits=False, tensor_split=(1, 0), tensor_places=(("exps", second),))
    assert places_of(chosen) == [f"{first}: layers 0-7 and the output head", f"{second}: the experts of layers 0-7"]
