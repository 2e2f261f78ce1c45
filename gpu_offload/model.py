"""A model that llama.cpp has loaded, and a context for it."""

import ctypes
import logging
import os
import re
from collections.abc import Sequence
from ctypes import c_char_p, c_float, c_int, c_void_p
from pathlib import Path
from typing import Any, Final, NamedTuple

import llama_cpp

from manyslot.gpu_offload.devices import Device, buffer_name, buffer_type, start_back_ends
from manyslot.gpu_offload.hidden_states import HiddenStates
from manyslot.gpu_offload.settings import LOAD_MODES, ROPE_SCALINGS, SPLIT_MODES, OffloadSettings
from manyslot.native.errors import StartupError
from manyslot.native.tokeniser.llama_library import c_function, llama_library, override_array
from manyslot.native.tokeniser.llama_log import Transcript, transcribed
from manyslot.slots.cache.page_pool import pages_for
from manyslot.slots.runner import PAGE_TOKENS

log = logging.getLogger(__name__)
MOST_IDS: Final = 256
# Each id of a recurrent model costs a whole state, and a request holds three: its own, and two snapshots.
RECURRENT_IDS_PER_REQUEST, RECURRENT_SPARE_IDS, RECURRENT_DEFAULT_SLOTS = 3, 8, 8
LAYER_ASSIGNED: Final = re.compile(r"layer +\d+ assigned to device (.+?), ")
TENSOR_MATCHED: Final = re.compile(r"tensor (\S+) .* buffer type overridden to (.+)")
ATTENDS_BOTH_WAYS: Final = re.compile(r"^print_info: causal attn += 0")
BAD_OVERRIDE: Final = "Bad metadata override type"
FLAG_SET_ASIDE: Final = re.compile(r"failed to mlock.*|flash_attn is not compatible.*")
GGML_TYPES: Final = 44


class _TensorOverride(ctypes.Structure):
    _fields_ = (("pattern", c_char_p), ("buffer_type", c_void_p))


class Layout(NamedTuple):
    devices: Sequence[Device]
    layers: int  # on the devices; the output head counts as the first
    pool_tokens: int
    tensor_split: tuple[float, ...] = ()  # each device's proportion; without any, llama.cpp chooses


class Model:
    """With `weights=False` nothing is read or allocated, and the model serves only to measure a layout."""

    def __init__(self, path: Path, settings: OffloadSettings, layout: Layout, *, weights: bool = True) -> None:
        start_back_ends()
        self.path, self.settings, self.layout = path, settings, layout
        self.address: Any = self._load(path, weights)
        recurrent, hybrid = llama_cpp.llama_model_is_recurrent, llama_cpp.llama_model_is_hybrid
        self.is_recurrent = recurrent(self.address) or hybrid(self.address)
        self.window_tokens: int = llama_cpp.llama_model_n_swa(self.address)
        self.trained_tokens: int = llama_cpp.llama_model_n_ctx_train(self.address)
        self.vocabulary_size: int = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.address))
        self.hidden_width: int = llama_cpp.llama_model_n_embd_out(self.address)
        self.ids, self.most_running = MOST_IDS, MOST_IDS - 1
        if self.is_recurrent:
            most = (MOST_IDS - RECURRENT_SPARE_IDS) // RECURRENT_IDS_PER_REQUEST
            self.most_running = min(settings.slots or RECURRENT_DEFAULT_SLOTS, most)
            self.ids = RECURRENT_IDS_PER_REQUEST * self.most_running + RECURRENT_SPARE_IDS
        self.rotates: bool = llama_cpp.llama_model_rope_type(self.address) != llama_cpp.LLAMA_ROPE_TYPE_NONE
        if llama_cpp.llama_model_has_encoder(self.address) or llama_cpp.llama_model_is_diffusion(self.address):
            raise _not_a_text_generator(path)
        self.context: Any = self._open_context(path, weights)
        if not llama_cpp.llama_get_memory(self.context):
            raise _not_a_text_generator(path)
        if weights and settings.adapters:
            self._apply_adapters()

    def _load(self, path: Path, weights: bool) -> int:
        settings, layout, library = self.settings, self.layout, llama_library()
        # llama.cpp keeps these pointers.
        self._devices = (c_void_p * (len(layout.devices) + 1))(*(device.address for device in layout.devices))
        self._tensor_split = (c_float * llama_cpp.llama_max_devices())(*layout.tensor_split)
        self._overrides = override_array(settings.overrides)
        places = settings.places if layout.devices else ()
        entries = [_TensorOverride(pattern.encode(), buffer_type(layout.devices, place)) for pattern, place in places]
        self._places = (_TensorOverride * (len(entries) + 1))(*entries)
        params = library.default_params()
        params.tensor_buft_overrides = ctypes.addressof(self._places) if places else None
        params.devices, params.tensor_split = ctypes.addressof(self._devices), ctypes.addressof(self._tensor_split)
        params.kv_overrides = ctypes.addressof(self._overrides)
        params.n_gpu_layers, params.no_alloc = layout.layers, not weights
        params.split_mode = SPLIT_MODES.index(settings.split_mode if layout.devices else "layer")
        # We repack for ourselves, and then free llama.cpp's copy, which memory that a GPU has pinned would not allow.
        params.use_extra_bufts, params.no_host = False, settings.repacks
        if (load_mode := settings.load_mode if weights else "none") != "auto":
            params.load_mode = LOAD_MODES.index(load_mode)
        with transcribed() as said:
            address: int | None = library.load_model(os.fsencode(path), params)
        if not address:
            cure = "Use --split-mode layer" if "SPLIT_MODE" in said.reason else "Check the file and the flags"
            raise StartupError(f"llama.cpp cannot load {path}: {said.reason}. {cure}.")
        _pass_on_warnings(said)
        for _, text in said:
            if BAD_OVERRIDE in text:
                raise StartupError(f"{text[text.index(BAD_OVERRIDE) :]}. Give --override-kv that type.")
            if ATTENDS_BOTH_WAYS.search(text):
                raise _not_a_text_generator(path)
        names = (found[1] for _, text in said if (found := LAYER_ASSIGNED.search(text)))
        together = "+".join(device.name for device in layout.devices)  # to llama.cpp, those that split tensors are one
        self.layer_devices = [together if name.startswith("Meta(") else name for name in names]
        owners = {buffer_name(buffer_type(layout.devices, device.name)): device.name for device in layout.devices}
        matches = filter(None, (TENSOR_MATCHED.match(text) for _, text in said))
        self.matched = {found[1]: owners.get(found[2], "CPU") for found in matches}
        return address

    def _open_context(self, path: Path, weights: bool) -> Any:
        settings, params = self.settings, llama_cpp.llama_context_default_params()
        # llama.cpp cuts its batch down to this, and aborts on a larger one, or on fewer tokens than ids.
        params.n_ctx = max(pages_for(self.layout.pool_tokens) * PAGE_TOKENS, self.ids)
        params.n_seq_max = params.n_outputs_max = self.ids
        params.n_batch, params.n_ubatch = max(settings.batch_tokens, self.ids), settings.pass_tokens
        # A prefix can be shared only in one buffer, and the slot manager counts on a cell for every token.
        params.kv_unified = params.swa_full = True
        params.pooling_type, params.offload_kqv = llama_cpp.LLAMA_POOLING_TYPE_NONE, settings.kv_offload
        params.op_offload = settings.streams
        params.flash_attn_type = {"auto": -1, "off": 0, "on": 1}[settings.flash_attention]
        params.type_k, params.type_v = _ggml_type(settings.key_type), _ggml_type(settings.value_type)
        self.hidden_states = HiddenStates(params) if weights and settings.embeddings else None
        if settings.rope_scaling:
            params.rope_scaling_type = ROPE_SCALINGS.index(settings.rope_scaling)
        for name, value in settings.rope.items():
            setattr(params, name, value)
        with transcribed() as said:
            context = llama_cpp.llama_init_from_model(self.address, params)
        if not context:
            raise StartupError(f"llama.cpp cannot run {path}: {said.reason}. {_cure(said.reason)}.")
        if weights:
            _pass_on_warnings(said)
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


def _ggml_type(name: str) -> int:
    """Asks the library for its own names, of which the gguf package lacks the newest."""
    name_of = c_function("ggml_type_name", c_char_p, c_int)
    return next(kind for kind in range(GGML_TYPES) if name_of(kind) == name.encode())


def _cure(reason: str) -> str:
    if "SPLIT_MODE" in reason:
        return "Use -fa on, or --split-mode layer"
    if "flash_attn" in reason or "Flash Attention" in reason:
        return "Use -fa on, or f16 for -ctk and -ctv"
    return "Use f16 for -ctk and -ctv" if re.search("cache type|FP8 cache", reason) else "Lower -c, -ub or -ngl"


def _pass_on_warnings(said: Transcript) -> None:
    """llama.cpp goes on without a flag that it cannot obey, and its log is shown only with --verbose."""
    if found := next(filter(None, (FLAG_SET_ASIDE.search(text) for _, text in said)), None):
        log.warning("llama.cpp does not obey a flag: %s.", found[0])


def _not_a_text_generator(path: Path) -> StartupError:
    return StartupError(f"{path} is an encoder or a diffusion model. Use a model that generates token by token.")
