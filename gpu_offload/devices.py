"""The GPUs that this build of llama.cpp can use."""

import ctypes
import os
from collections.abc import Sequence
from ctypes import byref, c_bool, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Final, NamedTuple

from manyslot.gpu_offload.ggml.back_ends import back_end_function, has_back_end
from manyslot.gpu_offload.ggml.structures import DeviceInterface
from manyslot.native.compiler.library import host_features
from manyslot.native.errors import StartupError
from manyslot.native.tokeniser.llama_library import c_function, has_engine, library_path, opened_library, require_engine
from manyslot.native.tokeniser.llama_log import transcribed

GPU, INTEGRATED_GPU, TENSOR_SPLIT = 1, 2, 4  # of ggml_backend_dev_type
X86_FEATURES: Final = {  # ggml's names, and LLVM's
    **{name: name for name in ("avx", "avx2", "fma", "f16c", "bmi2")},
    **{name: name.replace("_", "") for name in ("avx_vnni", "avx512_vnni", "avx512_vbmi", "avx512_bf16")},
    "avx512": "avx512f",
    "amx_int8": "amx-int8",
}
DRIVERS: Final = {
    "CUDA": "Check that nvidia-smi lists the card, and give a container --gpus all.",
    "ROCm": "Check that rocminfo lists the card, and give a container /dev/kfd and /dev/dri.",
    "Vulkan": "Check that vulkaninfo lists the card, and give a container /dev/dri.",
}
DEVICE_FOLDER: Final = Path("/dev")


class _Properties(ctypes.Structure):
    _fields_ = (
        *((name, c_char_p) for name in ("name", "description")),
        *((name, c_size_t) for name in ("free_bytes", "total_bytes")),
        ("type", c_int),
        ("card", c_char_p),
        ("capabilities", c_bool * 5),
    )


class Device(NamedTuple):
    address: int
    name: str
    description: str
    free_bytes: int
    total_bytes: int  # 0 if it does not tell
    is_integrated: bool = False
    card: bytes | None = None  # its place on the bus, the same under every back end
    back_end: str = ""
    takes_streams: bool = False  # whether a large pass can send it the CPU's weights; a remote one cannot

    def __str__(self) -> str:
        return f"{self.name}: {self.description} ({self.total_bytes >> 20} MiB, {self.free_bytes >> 20} MiB free)"


def missing_cpu_features() -> list[str]:
    """Lists what llama.cpp was compiled for and this CPU lacks. A build of loadable back ends lacks nothing."""
    library, present = opened_library(), host_features()
    questions = {name: getattr(library, f"ggml_cpu_has_{name}", None) for name in X86_FEATURES}
    return [name for name, is_used in questions.items() if is_used and is_used() and X86_FEATURES[name] not in present]


@cache
def start_back_ends() -> None:
    if missing := missing_cpu_features():
        raise StartupError(
            f"llama.cpp was compiled for a CPU with {', '.join(missing)}, which this one lacks. "
            "Run `make install` here, or reinstall llama-cpp-python with --no-cache-dir."
        )
    os.environ.setdefault("GGML_NO_BACKTRACE", "1")  # or an abort would wait for a debugger to attach
    with transcribed():
        if not c_function("ggml_backend_reg_count", c_size_t)():  # a build whose back ends are modules
            c_function("ggml_backend_load_all_from_path", None, c_char_p)(os.fsencode(library_path().parent))
        elif module := os.environ.get("GGML_BACKEND_PATH"):  # as in llama-server; the call above reads it too
            c_function("ggml_backend_load", c_void_p, c_char_p)(os.fsencode(module))
        c_function("llama_backend_init", None)()


def find_devices(rpc_servers: Sequence[str] = ()) -> list[Device]:
    """Lists all that --device may name, remote ones first."""
    if rpc_servers:
        require_engine("--rpc offloads layers")
    if os.environ.get("GGML_BACKEND_PATH"):
        require_engine("GGML_BACKEND_PATH names a back end")
    if not has_engine():
        return []
    start_back_ends()
    everything = range(c_function("ggml_backend_dev_count", c_size_t)())
    local = [c_function("ggml_backend_dev_get", c_void_p, c_size_t)(index) for index in everything]
    kind = c_function("ggml_backend_dev_type", c_int, c_void_p)
    cards = [address for address in local if kind(address) in (GPU, INTEGRATED_GPU)]
    remote = [address for server in dict.fromkeys(rpc_servers) for address in _remote_devices(server)]
    return [_describe(address) for address in remote + cards]


def _remote_devices(server: str) -> list[int]:
    add_server = back_end_function("RPC", "ggml_backend_rpc_add_server", c_void_p, c_char_p)
    if add_server is None:
        raise StartupError("--rpc needs a llama.cpp that was built with GGML_RPC. `make install` builds one.")
    host, _, port = server.rpartition(":")
    if not (host and port.isascii() and port.isdecimal() and 0 < int(port) < 65536):
        raise StartupError(f"--rpc takes HOST:PORT, not {server!r}.")
    with transcribed():
        registry = add_server(server.encode())
    if not registry:
        raise StartupError(f"--rpc {server} offers no device. Start ggml-rpc-server there, from the same llama.cpp.")
    count = c_function("ggml_backend_reg_dev_count", c_size_t, c_void_p)(registry)
    return [c_function("ggml_backend_reg_dev_get", c_void_p, c_void_p, c_size_t)(registry, i) for i in range(count)]


def _describe(address: int) -> Device:
    told = _Properties()
    c_function("ggml_backend_dev_get_props", None, c_void_p, c_void_p)(address, byref(told))
    registry = c_function("ggml_backend_dev_backend_reg", c_void_p, c_void_p)(address)
    texts = told.name, told.description, c_function("ggml_backend_reg_name", c_char_p, c_void_p)(registry)
    name, description, back_end = (text.decode(errors="replace") for text in texts)
    sizes, takes_streams = (told.free_bytes, told.total_bytes), bool(DeviceInterface.from_address(address).offload_op)
    return Device(address, name, description, *sizes, told.type == INTEGRATED_GPU, told.card, back_end, takes_streams)


def default_devices(devices: Sequence[Device]) -> list[Device]:
    """Chooses as llama.cpp does: the remote ones, then each card once, or else one back end's integrated GPUs."""
    remote = [device for device in devices if device.back_end.startswith("RPC")]
    integrated = [device for device in devices if device.is_integrated]
    cards: dict[object, Device] = {}
    for device in devices:
        if device not in remote + integrated:
            cards.setdefault(device.card or device, device)
    return remote + ([*cards.values()] or [each for each in integrated if each.back_end == integrated[0].back_end])


def named_devices(devices: Sequence[Device], names: Sequence[str]) -> list[Device]:
    by_name = {device.name.lower(): device for device in devices}
    for name in names:
        if name.lower() not in by_name:
            choices = ", ".join(device.name for device in devices)
            raise StartupError(f"--device {name} is not a device here. Choose from {choices}, or none.")
    return list(dict.fromkeys(by_name[name.lower()] for name in names))


def buffer_type(devices: Sequence[Device], name: str) -> int:
    """`name` is a device's, or llama.cpp's name for its memory, which for a remote one holds its address."""
    known = {"CPU": c_function("ggml_backend_cpu_buffer_type", c_void_p)()}
    for device in devices:
        kind = known[device.name] = c_function("ggml_backend_dev_buffer_type", c_void_p, c_void_p)(device.address)
        known[buffer_name(kind)] = kind
    if name not in known:
        raise StartupError(f"--override-tensor names {name!r}, which is not in use. Choose from {', '.join(known)}.")
    return int(known[name])


def buffer_name(buffer_type: int) -> str:
    return str(c_function("ggml_backend_buft_name", c_char_p, c_void_p)(buffer_type).decode())


def why_no_gpu() -> str:
    if has_engine():
        start_back_ends()
        for back_end, cure in DRIVERS.items():
            if has_back_end(back_end):
                return f"This build has the {back_end} back end, but it finds no card. {closed_device_file() or cure}"
    return "This build has no GPU back end. Build one with `make run GPU=cuda`, `GPU=rocm` or `GPU=vulkan`."


def closed_device_file(folder: Path = DEVICE_FOLDER) -> str | None:
    """AMD's and Intel's drivers open their files to one group, and a container's or a service's user is in none."""
    for path in sorted([*folder.glob("kfd"), *folder.glob("dri/renderD*")], reverse=True):
        if not os.access(path, os.R_OK | os.W_OK):
            group = path.stat().st_gid
            return f"This user may not open {path}. Add it to group {group}; a container takes --group-add {group}."
    return None
