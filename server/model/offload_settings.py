"""The flags that concern the llama.cpp engine, as its settings."""

from manyslot.gpu_offload.settings import ALL_LAYERS, OffloadSettings
from manyslot.native.files.gguf_file import GgufFile
from manyslot.server.flags.config import Config
from manyslot.server.model.native_settings import native_settings


def gpu_layers(config: Config) -> int | None:
    """As in llama-server, -1 is auto and any lower count is all."""
    if config.gpu_layers in ("auto", "-1"):
        return None
    return ALL_LAYERS if config.gpu_layers == "all" else max(ALL_LAYERS, min(int(config.gpu_layers), 1 << 20))


def offload_settings(file: GgufFile, config: Config) -> OffloadSettings:
    shared = native_settings(config)
    rope = {
        "rope_freq_base": shared.rope.get("base"),
        "rope_freq_scale": shared.rope.get("frequency_scale"),
        "yarn_orig_ctx": config.yarn_original_tokens,
        "yarn_ext_factor": config.yarn_extrapolation,
        "yarn_attn_factor": config.yarn_attention,
        "yarn_beta_slow": config.yarn_beta_slow,
        "yarn_beta_fast": config.yarn_beta_fast,
    }
    # As on the native engine, --rope-scale takes the file's way of scaling, and beats a file that says "none".
    own_scaling = str(file.metadata.get(file.own_key("rope.scaling.type")))
    scaling = {"none": "linear", "yarn": "yarn"}.get(own_scaling) if "frequency_scale" in shared.rope else None
    return OffloadSettings(
        layers=gpu_layers(config),
        split_mode="tensor" if config.split_mode == "tensor" else "layer",  # `none` has left only one device
        tensor_split=() if config.split_mode == "none" else config.tensor_split,
        tensor_places=_tensor_places(file, config),
        # Fitting may leave a device out, and a tensor that is sent to it would then have no back end.
        fits=config.fit and all(place == "CPU" for _, place in config.tensor_places),
        margins_mib=config.fit_target_mib,
        kv_offload=config.kv_offload,
        flash_attention=config.flash_attention,
        pool_tokens=shared.pool_tokens,
        slots=config.parallel if config.parallel > 0 else None,
        batch_tokens=config.batch_tokens,
        pass_tokens=config.pass_tokens,
        key_type=config.key_type,
        value_type=config.value_type,
        load_mode=_load_mode(config),
        repacks=config.repack,
        embeddings=config.embeddings,
        adapters=config.adapters,
        overrides=config.overrides,
        rope_scaling=config.rope_scaling or scaling,
        rope={name: value for name, value in rope.items() if value is not None},
    )


def _tensor_places(file: GgufFile, config: Config) -> tuple[tuple[str, str], ...]:
    layers = file.metadata.get(file.own_key("block_count"))
    layers = layers if isinstance(layers, int) and layers <= len(file.tensors) else 0  # else llama.cpp refuses the file
    first_layers = {
        r"ffn_(gate|up|gate_up|down)_(ch)?exps": layers if config.cpu_experts else config.cpu_expert_layers,
        r"ffn_(gate|up|down)\.": config.cpu_dense_layers,
    }
    numbers = {names: "|".join(map(str, range(min(count, layers)))) for names, count in first_layers.items() if count}
    return (*config.tensor_places, *((rf"blk\.({each})\.{names}", "CPU") for names, each in numbers.items()))


def _load_mode(config: Config) -> str:
    if config.mlock:
        return "mmap+mlock" if config.mmap else "mlock"
    return "none" if config.load_mode == "auto" and not config.mmap else config.load_mode
