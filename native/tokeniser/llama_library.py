"""The few functions of llama.cpp's C library that load a model or use its vocabulary.

The library comes with llama-cpp-python, but is bound here: importing that package would also bring in its chat
formats, its disk cache and a log handler that prints. A test holds `ModelParams` to the pinned release's layout.
"""

import ctypes
import os
import re
from collections.abc import Sequence
from ctypes import POINTER, c_bool, c_char, c_char_p, c_double, c_int32, c_int64, c_void_p
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Final

from manyslot.native.errors import StartupError

LogCallback = ctypes.CFUNCTYPE(None, c_int32, c_char_p, c_void_p)
NEEDS_ENGINE: Final = "Only its tokeniser and quantiser are built so far: `make install` builds the rest."


class ModelParams(ctypes.Structure):
    _fields_ = (
        ("devices", c_void_p),
        ("tensor_buft_overrides", c_void_p),
        *((name, c_int32) for name in ("n_gpu_layers", "split_mode", "load_mode", "lazy_mode", "main_gpu")),
        *((name, c_void_p) for name in ("tensor_split", "progress_callback", "progress_callback_user_data")),
        ("kv_overrides", c_void_p),
        *((name, c_bool) for name in ("vocab_only", "check_tensors", "use_extra_bufts", "no_host", "no_alloc")),
        ("load_mtp", c_bool),
    )


Override = tuple[str, int | float | bool | str]  # a key of the metadata, and the value that replaces the file's
OVERRIDE_BYTES = 128


class _OverrideValue(ctypes.Union):
    _fields_ = (("int", c_int64), ("float", c_double), ("bool", c_bool), ("str", c_char * OVERRIDE_BYTES))


class _KvOverride(ctypes.Structure):
    _fields_ = (("tag", c_int32), ("key", c_char * OVERRIDE_BYTES), ("value", _OverrideValue))


def override_array(overrides: Sequence[Override]) -> "ctypes.Array[_KvOverride]":
    """An empty key ends the array."""
    array = (_KvOverride * (len(overrides) + 1))()
    for entry, (key, value) in zip(array, dict(overrides).items(), strict=False):
        entry.tag, entry.key = (int, float, bool, str).index(type(value)), os.fsencode(key)
        setattr(entry.value, type(value).__name__, os.fsencode(value) if isinstance(value, str) else value)
    return array


def library_path() -> Path:
    if folder := os.environ.get("LLAMA_CPP_LIB_PATH"):
        return Path(folder) / "libllama.so"
    package = find_spec("llama_cpp")
    if package is None or package.origin is None:
        raise StartupError("The tokeniser needs llama-cpp-python, which is not installed. Install manyslot again.")
    return Path(package.origin).parent / "lib" / "libllama.so"


def _ggml_libraries(folder: Path) -> list[Path]:
    """Lists those in `folder` that libllama needs, each after those that it needs itself."""
    if not (front := folder / "libggml.so").exists():
        return []
    # Its table of names lists itself and the back ends that it links. Others beside it may be for newer CPUs.
    names = {name.decode() for name in re.findall(rb"(?<=\0)libggml[\w-]*\.so[.\d]*(?=\0)", front.read_bytes())}
    in_order = sorted(names, key=lambda name: (not name.startswith("libggml-base"), name.startswith("libggml."), name))
    return [folder / name for name in in_order if (folder / name).exists()]


@cache
def opened_library() -> ctypes.CDLL:
    """Call this before importing `llama_cpp`, which would take another program's ggml from LD_LIBRARY_PATH."""
    try:
        for needed in _ggml_libraries(library_path().parent):
            ctypes.CDLL(str(needed))  # the loader searches for no library that is already loaded
        return ctypes.CDLL(str(library_path()))
    except OSError as error:
        raise StartupError(
            f"Cannot load llama.cpp: {error}. If that file belongs to a GPU toolkit, add its folder to "
            "LD_LIBRARY_PATH. Otherwise install manyslot again."
        ) from error


def has_engine() -> bool:
    """`make run` first builds only what the native engine calls: scripts/llama_core/exports.map lists it."""
    return hasattr(opened_library(), "llama_decode")


def require_engine(reason: str) -> None:
    """Call this before importing `llama_cpp`, which binds every function. `reason` says what asks for the engine."""
    if not has_engine():
        raise StartupError(f"llama.cpp's engine is needed ({reason.rstrip('.')}). {NEEDS_ENGINE}")


def bound(function: Any, result: Any, *arguments: Any) -> Any:
    function.restype, function.argtypes = result, arguments
    return function


@cache
def c_function(name: str, result: Any, *arguments: Any) -> Any:
    """Binds a function of libllama or of the libggml that it links. llama-cpp-python binds few of the latter's."""
    return bound(opened_library()[name], result, *arguments)


class LlamaLibrary:
    def __init__(self, path: Path) -> None:
        # Look-ups keep the GIL: they take nanoseconds, and winning it back from a busy thread takes milliseconds.
        slow, quick = opened_library(), ctypes.PyDLL(str(path))

        def bind(library: ctypes.CDLL, name: str, result: Any, *arguments: Any) -> Any:
            return bound(library[f"llama_{name}"], result, *arguments)

        self.set_log = bind(quick, "log_set", None, LogCallback, c_void_p)
        self.default_params = bind(quick, "model_default_params", ModelParams)
        self.load_model = bind(slow, "model_load_from_file", c_void_p, c_char_p, ModelParams)
        self.free_model = bind(quick, "model_free", None, c_void_p)
        self.vocabulary_of = bind(quick, "model_get_vocab", c_void_p, c_void_p)
        self.setting = bind(quick, "model_meta_val_str", c_int32, c_void_p, c_char_p, c_char_p, ctypes.c_size_t)
        self.kind = bind(quick, "vocab_type", c_int32, c_void_p)
        self.size = bind(quick, "vocab_n_tokens", c_int32, c_void_p)
        self.bos = bind(quick, "vocab_bos", c_int32, c_void_p)
        self.eos = bind(quick, "vocab_eos", c_int32, c_void_p)
        self.eot = bind(quick, "vocab_eot", c_int32, c_void_p)
        self.separator = bind(quick, "vocab_sep", c_int32, c_void_p)
        self.adds_separator = bind(quick, "vocab_get_add_sep", c_bool, c_void_p)
        self.adds_bos = bind(quick, "vocab_get_add_bos", c_bool, c_void_p)
        self.adds_eos = bind(quick, "vocab_get_add_eos", c_bool, c_void_p)
        self.ends_generation = bind(quick, "vocab_is_eog", c_bool, c_void_p, c_int32)
        self.attributes = bind(quick, "vocab_get_attr", c_int32, c_void_p, c_int32)
        self.suppressed = bind(quick, "vocab_get_suppress_tokens", POINTER(c_int32), c_void_p, POINTER(c_int32))
        parts = ("pre", "suf", "mid", "rep", "sep")
        self.infill = {part: bind(quick, f"vocab_fim_{part}", c_int32, c_void_p) for part in parts}
        self.piece = bind(quick, "token_to_piece", c_int32, c_void_p, c_int32, c_char_p, c_int32, c_int32, c_bool)
        self.tokenize = bind(slow, "tokenize", c_int32, c_void_p, c_char_p, c_int32, c_void_p, c_int32, c_bool, c_bool)


@cache
def llama_library() -> LlamaLibrary:
    path = library_path()
    try:
        return LlamaLibrary(path)
    except AttributeError as error:
        raise StartupError(f"Cannot use {path}: {error}. Install the llama-cpp-python that manyslot pins.") from error
