"""Runs whole inputs through an encoder on llama.cpp, which also pools and classifies."""

import ctypes
import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from ctypes import c_float, c_void_p
from pathlib import Path
from typing import Any, Final

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from manyslot.gpu_offload.devices import Device, start_back_ends
from manyslot.gpu_offload.ggml.threads import Threads
from manyslot.gpu_offload.model import Layout
from manyslot.gpu_offload.products.takeover import our_products
from manyslot.gpu_offload.settings import ALL_LAYERS, OffloadSettings
from manyslot.native.encoders.runner import Readout
from manyslot.native.errors import StartupError
from manyslot.native.host.shares import Seat
from manyslot.native.tokeniser.llama_library import c_function, llama_library, override_array
from manyslot.native.tokeniser.llama_log import transcribed
from manyslot.slots.request import Pooling

MOST_INPUTS: Final = 256  # in one batch: llama.cpp has no more ids
# On a CPU, llama.cpp's attention takes time in the square of a pass's tokens, whichever inputs they belong to.
CPU_PASS_TOKENS: Final = 256


class _EncoderModel:
    """Has what `our_products` reads of a `Model`, which refuses encoders."""

    def __init__(self, path: Path, settings: OffloadSettings, layout: Layout, readout: Readout) -> None:
        start_back_ends()
        self.path, self.settings, self.layout = path, settings, layout
        self.address = self._load()
        self.context = self._open_context(readout)
        self.ids = layout.pool_tokens  # as the most outputs of a pass: pooling reads every token's

    def _load(self) -> Any:
        library, settings, devices = llama_library(), self.settings, self.layout.devices
        # llama.cpp keeps these pointers.
        self._devices = (c_void_p * (len(devices) + 1))(*(device.address for device in devices))
        self._tensor_split = (c_float * llama_cpp.llama_max_devices())(*settings.tensor_split)
        self._overrides = override_array(settings.overrides)
        params = library.default_params()
        params.devices, params.tensor_split = ctypes.addressof(self._devices), ctypes.addressof(self._tensor_split)
        params.kv_overrides, params.n_gpu_layers = ctypes.addressof(self._overrides), self.layout.layers
        params.use_extra_bufts, params.no_host = False, settings.repacks
        with transcribed() as said:
            model = library.load_model(os.fsencode(self.path), params)
        if not model:
            raise StartupError(f"llama.cpp cannot load {self.path}: {said.reason}. Check the file and the flags.")
        return model

    def _open_context(self, readout: Readout) -> Any:
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = params.n_batch = params.n_ubatch = self.layout.pool_tokens
        params.n_seq_max, params.kv_unified, params.embeddings = MOST_INPUTS, True, True
        pooling = "RANK" if readout.ranks else readout.pooling.name
        params.pooling_type = getattr(llama_cpp, f"LLAMA_POOLING_TYPE_{pooling}")
        params.flash_attn_type = {"auto": -1, "off": 0, "on": 1}[self.settings.flash_attention]
        params.op_offload = self.settings.streams
        with transcribed() as said:
            context = llama_cpp.llama_init_from_model(self.address, params)
        if not context:
            raise StartupError(f"llama.cpp cannot run {self.path}: {said.reason}. Lower -c, -b or -ngl.")
        return context


class LlamaCppEncoder:
    def __init__(
        self,
        path: Path,
        settings: OffloadSettings,
        devices: Sequence[Device],
        seats: Sequence[Seat],
        readout: Readout,
        most_tokens: int,
    ) -> None:
        self._readout = readout
        self.pass_tokens = settings.batch_tokens if devices else min(settings.pass_tokens, CPU_PASS_TOKENS)
        # An input cannot be cut between passes. llama.cpp aborts unless every id can have the same share of one.
        tokens = max(self.pass_tokens, most_tokens)
        layers = ALL_LAYERS if settings.layers is None else settings.layers
        self._model = model = _EncoderModel(
            path, settings, Layout(devices, layers, tokens + -tokens % MOST_INPUTS), readout
        )
        self._context, self._open = model.context, ExitStack()
        self._width: int = 1 if readout.ranks else llama_cpp.llama_model_n_embd_out(model.address)
        threads = self._open.enter_context(closing(Threads(seats)))
        threads.attach(self._context)
        if settings.repacks:
            self._open.enter_context(our_products(model, threads))
        # After each operation ggml asks a callback whether to stop. ftime notes the time and says no, without Python.
        self._last_operation_at = ctypes.create_string_buffer(32)
        set_callback = c_function("llama_set_abort_callback", None, c_void_p, c_void_p, c_void_p)
        set_callback(self._context, ctypes.cast(ctypes.CDLL(None).ftime, c_void_p), self._last_operation_at)

    def encode(self, inputs: Sequence[Sequence[int]]) -> list[NDArray[np.float32]]:
        batches = (inputs[first : first + MOST_INPUTS] for first in range(0, len(inputs), MOST_INPUTS))
        return [rows for batch in batches for rows in self._encode_batch(batch)]

    def _encode_batch(self, inputs: Sequence[Sequence[int]]) -> list[NDArray[np.float32]]:
        lengths, ids = np.array([len(tokens) for tokens in inputs]), np.arange(len(inputs), dtype=np.int32)
        ends = np.cumsum(lengths)
        columns = {
            "token": np.concatenate(inputs).astype(np.int32),
            "pos": (np.arange(ends[-1]) - np.repeat(ends - lengths, lengths)).astype(np.int32),
            "n_seq_id": np.ones(ends[-1], np.int32),
            "seq_id": np.repeat(ids.ctypes.data + ids.itemsize * ids.astype(np.int64), lengths),
            "logits": np.ones(ends[-1], np.int8),
        }
        batch = llama_cpp.llama_batch(int(ends[-1]))
        for name, column in columns.items():
            setattr(batch, name, ctypes.cast(column.ctypes.data, type(getattr(batch, name))))
        if status := llama_cpp.llama_encode(self._context, batch):
            raise RuntimeError(f"llama.cpp failed on the batch with status {status}")
        if self._readout.pooling is Pooling.NONE:
            rows = np.ctypeslib.as_array(llama_cpp.llama_get_embeddings(self._context), (int(ends[-1]), self._width))
            return np.split(rows.copy(), ends[:-1])
        pooled = (llama_cpp.llama_get_embeddings_seq(self._context, number) for number in range(len(inputs)))
        return [np.ctypeslib.as_array(row, (1, self._width)).copy() for row in pooled]

    def pulse(self) -> bytes:
        return self._last_operation_at.raw
