"""Reads a file's architecture, and accepts it only if the native engine would use all that llama.cpp does."""

import math
from dataclasses import replace

import numpy as np
from gguf import GGMLQuantizationType

from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.files.keys import ModelSettings, Unsupported
from manyslot.native.kernels.attention.kv_store import CHUNK_VALUES
from manyslot.native.kernels.encode import RUN_VALUES
from manyslot.native.kernels.matmul.formats import FORMATS
from manyslot.native.layers.rope import DIVISORS, LONG_DIVISORS, SCALINGS, SHORT_DIVISORS, Rope, context_under_yarn
from manyslot.native.models.architecture import EMBEDDING, OUTPUT, QKV_BIASES, Architecture, layer_tensor
from manyslot.native.models.families import FAMILIES, Family
from manyslot.native.settings import NativeSettings

LARGEST_HEAD, LARGEST_GROUP, MOST_EXPERTS, MOST_LAYERS = 256, 128, 1024, 512
MOST_ROWS = 1 << 23  # so that an operation's tiles can be counted
VECTOR_KINDS = (GGMLQuantizationType.F32, GGMLQuantizationType.F16, GGMLQuantizationType.BF16)


def read_architecture(file: GgufFile, flags: NativeSettings = NativeSettings()) -> Architecture:  # noqa: B008 - frozen
    if "general.architecture" not in file.metadata:
        raise file.error("names no architecture, so it holds no model. Download or convert it again")
    if (name := str(file.metadata["general.architecture"])[:40]) not in FAMILIES:
        raise Unsupported(f"has the architecture {name!r}")
    if EMBEDDING not in file.tensors:
        raise file.error(f"lacks the tensor {EMBEDDING}, so it holds no model. Download or convert it again")
    family, settings = FAMILIES[name], ModelSettings(file, name)
    width, heads = settings.count("embedding_length"), settings.count("attention.head_count")
    head_size = settings.count("attention.key_length", max(width // heads, 1))
    if settings.count("attention.value_length", head_size) != head_size:
        raise Unsupported("has keys and values of different sizes")
    experts = settings.count("expert_count", 0) if family.may_have_experts else 0
    chosen_experts = settings.count("expert_used_count") if experts else 0
    model = Architecture(
        family=family,
        layers=min(settings.count("block_count"), MOST_LAYERS),
        width=width,
        feed_forward=read_feed_forward(settings, family, experts),
        heads=heads,
        kv_heads=settings.count("attention.head_count_kv", heads),
        head_size=head_size,
        vocabulary=file.tensors[EMBEDDING].shape[0],
        trained_context=settings.count("context_length"),
        norm_epsilon=settings.real("attention.layer_norm_rms_epsilon"),
        tied_output=OUTPUT not in file.tensors,
        rope=read_rope(settings, head_size),
        qkv_bias=layer_tensor(0, QKV_BIASES[0]) in file.tensors,
        experts=experts,
        chosen_experts=chosen_experts,
        scales=family.scales(settings),
    )
    model = with_window(with_flags(model, file, flags), settings)
    settings.require(neutral_settings(model, settings))
    check_sizes(file, model)
    check_tensors(file, model)
    return model


def neutral_settings(model: Architecture, settings: ModelSettings) -> dict[str, float]:
    """The keys that llama.cpp obeys for this family and we do not. It ignores any other, so we do too."""
    neutral = {"attention.causal": True, "nextn_predict_layers": 0, **dict(model.family.neutral_settings)}
    if settings.count("embedding_length_out", 0):
        neutral["embedding_length_out"] = model.width
    if not model.experts:
        neutral["expert_count"] = 0
    elif settings.count("expert_group_count", 0):
        neutral["expert_group_count"] = 1
    if model.window_layers:
        neutral |= dict.fromkeys(("attention.key_length_swa", "attention.value_length_swa"), model.head_size)
        neutral["rope.dimension_count_swa"] = model.rope.dimensions
    return neutral


def read_feed_forward(settings: ModelSettings, family: Family, experts: int) -> int:
    if not (experts and family.has_expert_width):
        return settings.count("feed_forward_length")
    if not (width := settings.count("expert_feed_forward_length", 0)):
        raise Unsupported("does not give its experts' width")
    return width


def read_rope(settings: ModelSettings, head_size: int) -> Rope:
    if (scaling := str(settings.get("rope.scaling.type", "linear"))) not in SCALINGS:
        raise Unsupported(f"uses {scaling[:40]!r} RoPE scaling")
    factor_key = "rope.scale_linear" if settings.get("rope.scaling.factor") is None else "rope.scaling.factor"
    return Rope(
        dimensions=settings.count("rope.dimension_count", head_size),
        base=settings.real("rope.freq_base", 10000.0),
        original_tokens=settings.count("rope.scaling.original_context_length", settings.count("context_length")),
        scaling=scaling,
        frequency_scale=1 / settings.real(factor_key, 1.0),
        magnitude=settings.real("rope.scaling.attn_factor", 1.0),
    )


def with_flags(model: Architecture, file: GgufFile, flags: NativeSettings) -> Architecture:
    rope, context = replace(model.rope, **flags.rope), model.trained_context
    if "frequency_scale" in flags.rope:
        if rope.scaling == "yarn":
            context = context_under_yarn(context, rope.original_tokens, rope.frequency_scale)
        elif "scaling" not in flags.rope:
            rope = replace(rope, scaling="linear")  # the flag beats a file that says "none"
    # What the flags allow a request, and never what memory did: LongRoPE's choice changes every answer.
    is_long = min(filter(None, (context, flags.pool_tokens, flags.sequence_tokens))) > model.rope.original_tokens
    names = (DIVISORS, LONG_DIVISORS if is_long else SHORT_DIVISORS)
    divisors = next((name for name in names if name in file.tensors), None)
    return replace(model, rope=replace(rope, divisors=divisors), trained_context=context)


def with_window(model: Architecture, settings: ModelSettings) -> Architecture:
    if not model.family.window_period or not (tokens := settings.count("attention.sliding_window", 0)):
        return model
    pattern = settings.get("attention.sliding_window_pattern", model.family.window_period)
    if type(pattern) is int:
        layers = [layer for layer in range(model.layers) if not pattern or (layer + 1) % pattern]
    elif isinstance(pattern, np.ndarray) and len(pattern) == model.layers:
        layers = np.flatnonzero(pattern).tolist()
    else:
        raise Unsupported("has a pattern of sliding windows that does not match its layers")
    rope = replace(model.rope, base=settings.real("rope.freq_base_swa", 10000.0), frequency_scale=1.0)
    return replace(model, window_tokens=tokens, window_layers=tuple(layers), window_rope=rope)


def check_sizes(file: GgufFile, a: Architecture) -> None:
    rotated, tokens = a.rope.dimensions, file.metadata.get("tokenizer.ggml.tokens")
    widths = (a.width, a.feed_forward, a.heads * a.head_size, a.kv_heads * a.head_size)
    rules = {
        f"has a head size of {a.head_size}": a.head_size % CHUNK_VALUES == 0 and a.head_size <= LARGEST_HEAD,
        f"rotates {rotated} of a head's {a.head_size} dimensions": rotated == a.head_size
        or (a.family.may_rotate_part and rotated < a.head_size and rotated % 2 == 0),
        f"has {a.heads} heads over {a.kv_heads} KV heads": a.heads % a.kv_heads == 0
        and a.heads // a.kv_heads <= LARGEST_GROUP,
        f"has widths of {widths}": all(width % RUN_VALUES == 0 for width in widths),
        f"chooses {a.chosen_experts} of {a.experts} experts": a.chosen_experts <= a.experts <= MOST_EXPERTS,
        f"has {a.vocabulary:,} embeddings for another number of tokens": a.vocabulary > 0
        and (tokens is None or (hasattr(tokens, "__len__") and len(tokens) == a.vocabulary)),
        f"has over {MOST_ROWS:,} rows in a matrix": a.vocabulary <= MOST_ROWS
        and all(sum(math.prod(shape[:-1]) for shape in stack.values()) <= MOST_ROWS for stack in a.stacks),
    }
    for feature, holds in rules.items():
        if not holds:
            raise Unsupported(feature)


def check_tensors(file: GgufFile, model: Architecture) -> None:
    shapes = model.tensor_shapes()
    shapes |= dict.fromkeys(
        file.tensors.keys() & {DIVISORS, SHORT_DIVISORS, LONG_DIVISORS}, (model.rope.dimensions // 2,)
    )
    if unknown := file.tensors.keys() - shapes.keys():
        raise Unsupported(f"has the tensor {min(unknown)[:80]!r}, without which it would run wrongly")
    for name, shape in shapes.items():
        if name not in file.tensors and name.endswith(".bias"):
            raise Unsupported("has biases in only some places")
        if (tensor := file.tensors.get(name)) is None:
            raise file.error(f"lacks the tensor {name}. Download or convert it again")
        if tensor.shape != shape:
            raise file.error(f"is damaged: tensor {name} has the shape {tensor.shape}, not {shape}")
        if tensor.kind not in (FORMATS if len(shape) > 1 else VECTOR_KINDS):
            raise Unsupported(f"stores {name} as {tensor.kind.name}")
