"""A model that llama.cpp has loaded, and a context for it."""

import ctypes
import os
import re
from collections.abc import Sequence
from ctypes import c_float, c_void_p
from pathlib import Path
from typing import Any, Final, NamedTuple

import llama_cpp
from gguf import GGMLQuantizationType

from manyslot.gpu_offload.devices import Device, c_function, start_back_ends
from manyslot.gpu_offload.settings import LOAD_MODES, ROPE_SCALINGS, SPLIT_MODES, OffloadSettings
from manyslot.native.llama_library import llama_library, override_array
from manyslot.native.llama_log import transcribed
from manyslot.slots.errors import StartupError

MOST_IDS: Final = 256
# Each id of a recurrent model costs a whole state, and a request holds three: its own, and two snapshots.
RECURRENT_IDS_A_REQUEST, RECURRENT_SPARE_IDS, RECURRENT_DEFAULT_SLOTS = 3, 8, 8
LAYER_ASSIGNED: Final = re.compile(r"layer +\d+ assigned to device (.+?), ")
ATTENDS_BOTH_WAYS: Final = re.compile(r"^print_info: causal attn += 0")
BAD_OVERRIDE: Final = "Bad metadata override type"


class Layout(NamedTuple):
    devices: Sequence[Device]
    layers: int  # on the devices; the output head counts as the first
    pool_tokens: int


class Model:
    """With `weights=False` nothing is read or allocated, and the model serves only to measure a layout."""

    def __init__(self, path: Path, settings: OffloadSettings, layout: Layout, *, weights: bool = True) -> None:
        start_back_ends()
        self.settings, self.layout = settings, layout
        self.address: Any = self._load(path, weights)
        self.is_recurrent = llama_cpp.llama_model_is_recurrent(self.address) or llama_cpp.llama_model_is_hybrid(
            self.address
        )
        self.window_tokens: int = llama_cpp.llama_model_n_swa(self.address)
        self.trained_tokens: int = llama_cpp.llama_model_n_ctx_train(self.address)
        self.vocabulary_size: int = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.address))
        self.hidden_width: int = llama_cpp.llama_model_n_embd_out(self.address)
        self.ids, self.most_running = MOST_IDS, MOST_IDS - 1
        if self.is_recurrent:
            most = (MOST_IDS - RECURRENT_SPARE_IDS) // RECURRENT_IDS_A_REQUEST
            self.most_running = min(settings.slots or RECURRENT_DEFAULT_SLOTS, most)
            self.ids = RECURRENT_IDS_A_REQUEST * self.most_running + RECURRENT_SPARE_IDS
        self.rotates: bool = llama_cpp.llama_model_rope_type(self.address) != llama_cpp.LLAMA_ROPE_TYPE_NONE
        is_other_kind = llama_cpp.llama_model_has_encoder(self.address) or llama_cpp.llama_model_is_diffusion(
            self.address
        )
        if is_other_kind:
            raise _not_a_text_generator(path)
        self.context: Any = self._open_context(path)
        if not llama_cpp.llama_get_memory(self.context):
            raise _not_a_text_generator(path)
        if weights and settings.adapters:
            self._apply_adapters()

    def _load(self, path: Path, weights: bool) -> int:
        settings, layout, library = self.settings, self.layout, llama_library()
        # llama.cpp keeps these pointers.
        self._devices = (c_void_p * (len(layout.devices) + 1))(*(device.address for device in layout.devices))
        self._shares = (c_float * llama_cpp.llama_max_devices())(*settings.tensor_split)
        self._overrides = override_array(settings.overrides)
        params = library.default_params()
        params.devices, params.tensor_split = ctypes.addressof(self._devices), ctypes.addressof(self._shares)
        params.kv_overrides = ctypes.addressof(self._overrides)
        params.n_gpu_layers, params.main_gpu = layout.layers, settings.main_gpu
        params.split_mode, params.no_alloc = SPLIT_MODES.index(settings.split_mode), not weights
        params.use_extra_bufts = settings.repacks
        if (load_mode := settings.load_mode if weights else "none") != "auto":
            params.load_mode = LOAD_MODES.index(load_mode)
        with transcribed() as said:
            address: int | None = library.load_model(os.fsencode(path), params)
        if not address:
            raise StartupError(f"llama.cpp cannot load {path}: {said.reason}. Check the file and the flags.")
        for _, text in said:
            if BAD_OVERRIDE in text:
                raise StartupError(f"{text[text.index(BAD_OVERRIDE) :]}. Give --override-kv that type.")
            if ATTENDS_BOTH_WAYS.search(text):
                raise _not_a_text_generator(path)
        self.layer_devices = [found[1] for _, text in said if (found := LAYER_ASSIGNED.search(text))]
        return address

    def _open_context(self, path: Path) -> Any:
        settings, params = self.settings, llama_cpp.llama_context_default_params()
        params.n_ctx, params.n_seq_max, params.n_outputs_max = self.layout.pool_tokens, self.ids, self.ids
        params.n_batch, params.n_ubatch = max(settings.batch_tokens, self.ids), settings.pass_tokens
        # A prefix can be shared only in one buffer, and the slot manager counts on a cell for every token.
        params.kv_unified = params.swa_full = True
        params.pooling_type, params.offload_kqv = llama_cpp.LLAMA_POOLING_TYPE_NONE, settings.kv_offload
        params.flash_attn_type = {"auto": -1, "off": 0, "on": 1}[settings.flash_attention]
        params.type_k = GGMLQuantizationType[settings.key_type.upper()]
        params.type_v = GGMLQuantizationType[settings.value_type.upper()]
        if settings.rope_scaling:
            params.rope_scaling_type = ROPE_SCALINGS.index(settings.rope_scaling)
        for name, value in settings.rope.items():
            setattr(params, name, value)
        with transcribed() as said:
            context = llama_cpp.llama_init_from_model(self.address, params)
        if not context:
            cure = "Use -fa on, or f16 for -ctk and -ctv" if "quantized" in said.reason else "Lower -c, -ub or -ngl"
            raise StartupError(f"llama.cpp cannot run {path}: {said.reason}. {cure}.")
        return context

    def _apply_adapters(self) -> None:
        adapters = []
        for path, _ in self.settings.adapters:
            with transcribed() as said:
                adapters.append(llama_cpp.llama_adapter_lora_init(self.address, os.fsencode(path)))
            if not adapters[-1]:
                raise StartupError(f"Cannot apply {path}: {said.reason}. Use a LoRA GGUF file made for this model.")
        count, scales = len(adapters), [scale for _, scale in self.settings.adapters]
        apply = c_function("llama_set_adapters_lora", ctypes.c_int32, c_void_p, c_void_p, ctypes.c_size_t, c_void_p)
        apply(self.context, (type(adapters[0]) * count)(*adapters), count, (c_float * count)(*scales))

    def close(self) -> None:
        llama_cpp.llama_free(self.context)
        llama_cpp.llama_model_free(self.address)


def _not_a_text_generator(path: Path) -> StartupError:
    return StartupError(f"{path} is an encoder or a diffusion model. Use a model that generates token by token.")
