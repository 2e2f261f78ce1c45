"""The flags that concern the native engine, as its settings."""

from manyslot.native.settings import NativeSettings
from manyslot.server.flags.config import Config


def native_cache_type(asked: str) -> str:
    """The nearer in size of the two that the native engine has."""
    return "f16" if asked in ("f32", "f16", "bf16") else "q8_0"


def native_settings(config: Config) -> NativeSettings:
    stretch = config.rope_context_scale
    rope = {
        "base": config.rope_base or None,
        "frequency_scale": 1 / stretch if stretch else config.rope_frequency_scale or None,
        "scaling": config.rope_scaling,
        "original_tokens": config.yarn_original_tokens or None,
        "yarn_extrapolation": _unless_negative(config.yarn_extrapolation),
        "yarn_attention": _unless_negative(config.yarn_attention),
        "yarn_fast_turns": _unless_negative(config.yarn_beta_fast),
        "yarn_slow_turns": _unless_negative(config.yarn_beta_slow),
    }
    share_tokens = 0 if config.kv_unified else config.pool_tokens // config.slots
    return NativeSettings(
        pool_tokens=config.pool_tokens or config.slots * (config.slot_tokens or 0),
        slots=config.slots,
        sequence_tokens=min(filter(None, (config.slot_tokens, share_tokens)), default=0),
        pass_tokens=config.pass_tokens,
        threads=config.threads or -1,
        cpus=(config.cpu_mask or frozenset()) | (config.cpu_range or frozenset()) or None,
        numa=config.numa,
        isa=config.isa,
        key_type=native_cache_type(config.key_type),
        value_type=native_cache_type(config.value_type),
        lock_memory=config.mlock or "mlock" in config.load_mode,
        rope={name: value for name, value in rope.items() if value is not None},
    )


def _unless_negative(value: float | None) -> float | None:
    """llama.cpp's way of leaving a setting to the model."""
    return None if value is None or value < 0 else value
