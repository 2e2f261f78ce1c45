"""Models that the native engine lacks: tiny ones with random weights, and the real GPT-2."""

from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from manyslot.bench.random_model import add_vocabulary
from manyslot.native.convert.tokenizer import add_tokenizer
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.files.gguf_writer import PlannedTensor, write_gguf

WIDTH, VOCABULARY, LAYERS, WINDOW_TOKENS = 128, 1024, 2, 48
SETTINGS = {
    "block_count": LAYERS,
    "context_length": 8192,
    "embedding_length": WIDTH,
    "feed_forward_length": WIDTH,
    "attention.layer_norm_rms_epsilon": 1e-5,
}
HEADS = {"attention.head_count": 2, "attention.head_count_kv": 1, "attention.key_length": 64}
HEADS |= {"attention.value_length": 64, "rope.dimension_count": 64, "rope.freq_base": 1e4}
SQUARE, VECTOR = (WIDTH, WIDTH), (WIDTH,)
FEED_FORWARD = dict.fromkeys(("ffn_gate", "ffn_up", "ffn_down"), SQUARE)
ATTENTION = {"attn_norm": VECTOR, "attn_q": SQUARE, "attn_k": (64, WIDTH), "attn_v": (64, WIDTH), "attn_output": SQUARE}
QK_NORMS = {"attn_q_norm": (64,), "attn_k_norm": (64,)}

MAMBA_LAYER = {
    **{"attn_norm": VECTOR, "ssm_in": (512, WIDTH), "ssm_conv1d": (256, 4), "ssm_conv1d.bias": (256,)},
    **{"ssm_x": (40, 256), "ssm_dt": (256, 8), "ssm_dt.bias": (256,), "ssm_a": (256, 16), "ssm_d": (256,)},
    "ssm_out": (WIDTH, 256),
}
DELTA_NET_LAYER = {
    **{"attn_norm": VECTOR, "attn_qkv": (256, WIDTH), "attn_gate": SQUARE, "ssm_conv1d": (256, 4)},
    **{"ssm_dt.bias": (4,), "ssm_a": (4,), "ssm_beta": (4, WIDTH), "ssm_alpha": (4, WIDTH), "ssm_norm": (32,)},
    **{"ssm_out": SQUARE, "post_attention_norm": VECTOR, **FEED_FORWARD},
}
GATED_LAYER = ATTENTION | QK_NORMS | FEED_FORWARD | {"attn_q": (2 * WIDTH, WIDTH), "post_attention_norm": VECTOR}
GEMMA_LAYER = ATTENTION | QK_NORMS | FEED_FORWARD
GEMMA_LAYER |= dict.fromkeys(("post_attention_norm", "ffn_norm", "post_ffw_norm"), VECTOR)
LLAMA_LAYER = ATTENTION | FEED_FORWARD | {"ffn_norm": VECTOR}

# One of each kind of cache: plain, sliding window, recurrent, and hybrid.
FAMILIES = {
    "llama": (HEADS, [LLAMA_LAYER] * 2),
    "gemma3": (
        HEADS | {"attention.sliding_window": WINDOW_TOKENS, "attention.sliding_window_pattern": 2},
        [GEMMA_LAYER] * 2,
    ),
    "mamba": (
        {"attention.head_count": 0, "feed_forward_length": 0, "ssm.conv_kernel": 4, "ssm.inner_size": 256}
        | {"ssm.state_size": 16, "ssm.time_step_rank": 8},
        [MAMBA_LAYER] * 2,
    ),
    "qwen35": (
        HEADS
        | {"rope.dimension_sections": [11, 11, 10, 0], "full_attention_interval": 2, "ssm.conv_kernel": 4}
        | {"ssm.inner_size": WIDTH, "ssm.state_size": 32, "ssm.time_step_rank": 4, "ssm.group_count": 2},
        [DELTA_NET_LAYER, GATED_LAYER],
    ),
}


def write(path, header, tensors):
    kinds = {np.dtype(np.float32): gguf.GGMLQuantizationType.F32, np.dtype(np.float16): gguf.GGMLQuantizationType.F16}
    write_gguf(path, header, [PlannedTensor(name, t.shape, kinds[t.dtype], [t]) for name, t in tensors.items()])
    return path


def header_of(family, settings):
    header = gguf.GGUFWriter(None, family)
    for key, value in settings.items():
        add = {int: header.add_uint32, float: header.add_float32, list: header.add_array}[type(value)]
        add(f"{family}.{key}", value)
    return header


def random_tensor(name, shape, random):
    if name == "ssm_a":  # a slow decay, so that a state depends on tokens of pages long past
        return -random.uniform(0.001, 0.05, shape)
    if "norm" in name:
        return random.uniform(0.75, 1.25, shape)
    return random.normal(0, shape[-1] ** -0.5 if len(shape) == 2 else 0.3, shape)


def write_family(path, family):
    settings, layers = FAMILIES[family]
    header, random = header_of(family, SETTINGS | settings), np.random.default_rng(0)
    add_vocabulary(header, VOCABULARY, adds_bos=False)
    shapes = {"token_embd": (VOCABULARY, WIDTH), "output_norm": VECTOR, "output": (VOCABULARY, WIDTH)}
    shapes |= {f"blk.{index}.{name}": shape for index, layer in enumerate(layers) for name, shape in layer.items()}
    tensors = {}
    for name, shape in shapes.items():
        suffix = "" if name.endswith(("bias", "ssm_a", "ssm_d")) else ".weight"
        tensors[name + suffix] = random_tensor(name.split(".", 2)[-1], shape, random).astype(np.float32)
    return write(path, header, tensors)


def write_adapter(path, model):
    header, random = header_of("llama", {}), np.random.default_rng(1)
    header.add_type("adapter")
    header.add_string("adapter.type", "lora")
    header.add_float32("adapter.lora.alpha", 4.0)
    tensors = {}
    for name, tensor in GgufFile(model).tensors.items():
        if name.endswith(("attn_v.weight", "ffn_down.weight")):
            rows, columns = tensor.shape
            tensors[f"{name}.lora_a"] = random.normal(0, columns**-0.5, (4, columns)).astype(np.float32)
            tensors[f"{name}.lora_b"] = random.normal(0, 0.5, (rows, 4)).astype(np.float32)
    return write(path, header, tensors)


def write_gpt2(path):
    files = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
    *_, weights = (Path(hf_hub_download("openai-community/gpt2", name)) for name in files)
    sizes = {"block_count": 12, "context_length": 1024, "embedding_length": 768, "feed_forward_length": 3072}
    header = header_of("gpt2", sizes | {"attention.head_count": 12, "attention.layer_norm_epsilon": 1e-5})
    add_tokenizer(header, weights.parent, 50257)
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, 12), {}
    for name, tensor in load_file(weights).items():
        if not name.endswith((".attn.bias", ".attn.masked_bias")):
            tensor = tensor.T if name.startswith("h.") else tensor  # its layers store inputs first
            kind = np.float16 if tensor.ndim == 2 and name != "wpe.weight" else np.float32
            tensors[names.get_name(f"transformer.{name}", (".weight", ".bias"))] = tensor.astype(kind)
    return write(path, header, tensors)
