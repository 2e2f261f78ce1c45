"""Each family as transformers saves it and llama.cpp's own converter writes it, against both of their logits.

LLAMA_CONVERTER is the path of convert_hf_to_gguf.py, and LLAMA_CONVERTER_PYTHON a Python with torch and transformers.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from string import ascii_lowercase

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file

from manyslot.native.convert.quantiser import quantise
from tests.support.checkpoints import write_sentencepiece
from tests.support.models import SMOLLM_REPO, random_tokens
from tests.support.references import kl_divergence, llama_cpp_logits
from tests.support.runners import alone, open_runner

pytestmark = [pytest.mark.slow, pytest.mark.skipif("LLAMA_CONVERTER" not in os.environ, reason="needs LLAMA_CONVERTER")]

TOKENS = random_tokens(300, 512)
SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "vocab_size": 512, "max_position_embeddings": 512, "pad_token_id": 0}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 1e6}
LONG_ROPE = {"rope_type": "longrope", "original_max_position_embeddings": 128, "partial_rotary_factor": 0.75}
LONG_ROPE |= {"short_factor": [1.0] * 24, "long_factor": np.linspace(1, 30, 24).tolist(), "rope_theta": 1e4}
GEMMA_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
GEMMA4 = {"head_dim": 256, "num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3}
GEMMA4 |= {"sliding_window": 70, "final_logit_softcapping": 4.0, "hidden_size_per_layer_input": 0}
SMALL_GEMMA4 = {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
SMALL_GEMMA4 |= {"hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": 512}
LARGE_GEMMA4 = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 12, "top_k_experts": 3, "moe_intermediate_size": 96}
# llama.cpp rounds YaRN's ramp whatever the checkpoint says.
GPT_OSS = {"head_dim": 64, "num_local_experts": 6, "num_experts_per_tok": 2, "hidden_size": 288, "sliding_window": 70}
GPT_OSS |= {"rope_parameters": YARN | {"truncate": True}, "vocab_size": 49152}
DELTA_NET = {"head_dim": 256, "linear_num_key_heads": 2, "linear_num_value_heads": 6, "vocab_size": 49152}
DELTA_NET |= {"num_hidden_layers": 3, "layer_types": ["linear_attention", "linear_attention", "full_attention"]}
SHARED_EXPERT = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
SHARED_EXPERT |= {"shared_expert_intermediate_size": 96}
BYTE_LEVEL = {"vocab_size": 49152}
M_ROPE = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
QWEN3_VL = BYTE_LEVEL | {"head_dim": 128, "rope_parameters": M_ROPE}
MINISTRAL_YARN = YARN | {
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
}
MUSE = BYTE_LEVEL | {"head_dim": 64, "num_hidden_layers": 4, "sliding_window": 70, "qk_scale_factor": 1.9}
MUSE |= {"output_multiplier": 0.8, "final_logit_softcapping": 4.0}
LFM = BYTE_LEVEL | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
LFM3 = LFM | {"layer_types": ["conv", "sliding_attention", "full_attention"], "head_dim": 128, "sliding_window": 70}
NEMOTRON = BYTE_LEVEL | {
    "head_dim": 64,
    "mamba_num_heads": 8,
    "mamba_head_dim": 80,
    "n_groups": 2,
    "ssm_state_size": 64,
}
NEMOTRON |= {"time_step_min": 1e-9, "num_hidden_layers": 4}  # transformers alone holds a time step above that
# With a larger scale, the few tokens that rounding sends to another expert would hide all other errors.
ROUTED = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "routed_scaling_factor": 0.5}
NEMOTRON_MOE = NEMOTRON | ROUTED | {"layers_block_type": ["mamba", "moe", "attention", "mamba"]}
NEMOTRON_MOE |= {"moe_shared_expert_intermediate_size": 96}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.07, "residual_multiplier": 0.4, "logits_scaling": 2.0}
GRANITE_H = GRANITE | {"layer_types": ["mamba", "attention"], "mamba_n_heads": 8, "mamba_d_state": 32}
GRANITE_H |= BYTE_LEVEL | {"shared_intermediate_size": 96, "position_embedding_type": "nope"}
LATENT = BYTE_LEVEL | ROUTED | {"num_key_value_heads": 4, "q_lora_rank": 96, "kv_lora_rank": 512}
LATENT |= {"qk_nope_head_dim": 96, "qk_rope_head_dim": 64, "v_head_dim": 128, "first_k_dense_replace": 1}
LATENT |= {"scoring_func": "sigmoid"}
DEEPSEEK_YARN = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
QWEN4 = DELTA_NET | SHARED_EXPERT | {"hc_lowrank": 32, "output_gate_type": "sigmoid"}
QWEN4 |= {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 128}
QWEN4 |= {"indexer_budget": 128, "indexer_compress_ratio": 4, "eos_token_id": TOKENS[20]}
QWEN4 |= {"ple_layer_ids": [2], "heads_per_ngram": 4, "ngram_vocab_size_base": 500, "split_ngram_parts": 4}
QWEN4 |= {"rope_parameters": M_ROPE | {"partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}}
CONFIGS = {
    "qwen2": {},
    "qwen3": {"head_dim": 80, "rope_parameters": YARN},
    "qwen3_moe": {"head_dim": 64, "num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
    | {"norm_topk_prob": True, "vocab_size": 49152},
    "mixtral": {"head_dim": 64, "num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma3_text": {"head_dim": 256, "num_hidden_layers": 7, "sliding_window": 70, "rope_parameters": GEMMA_ROPES},
    "phi3": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 128},
    "granite": GRANITE,
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_text mtp fused": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | SHARED_EXPERT,
    "qwen3_5_moe_text mtp fused": DELTA_NET | SHARED_EXPERT,
    "qwen3_next": DELTA_NET | SHARED_EXPERT,
    "gemma4_text e2b": GEMMA4 | SMALL_GEMMA4,
    "gemma4_text e2b fused": GEMMA4 | SMALL_GEMMA4,
    "gemma4_text e4b": GEMMA4 | SMALL_GEMMA4 | {"use_double_wide_mlp": False},
    "gemma4_unified_text 12b": GEMMA4 | LARGE_GEMMA4,
    "gemma4_text 26b": GEMMA4 | LARGE_GEMMA4 | GEMMA4_EXPERTS,
    "gemma4_text 31b": GEMMA4 | LARGE_GEMMA4,
    "gpt_oss": GPT_OSS,
    "gpt_oss fused": GPT_OSS,
    "qwen3_vl": QWEN3_VL,
    "qwen3_vl_moe": QWEN3_VL | {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 64},
    "ministral3": {"head_dim": 64, "rope_parameters": MINISTRAL_YARN},
    "ministral3 fused": {"head_dim": 64, "rope_parameters": MINISTRAL_YARN},
    "muse_glimmer": MUSE,
    "qwen4_exp_text": QWEN4,
    "lfm2": LFM,
    "lfm2_moe": LFM | {"num_dense_layers": 1, "num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 64},
    "lfm3": LFM3,
    "lfm3 without sandwich": LFM3 | {"use_sandwich_norm": False},
    "nemotron_h dense": NEMOTRON | {"layers_block_type": ["mamba", "mlp", "attention", "mlp"]},
    "nemotron_h": NEMOTRON_MOE,
    "nemotron_h super": NEMOTRON_MOE | {"moe_latent_size": 64},
    "granitemoehybrid": GRANITE_H | {"num_local_experts": 12, "num_experts_per_tok": 3, "intermediate_size": 64},
    "granitemoehybrid dense": GRANITE_H | {"num_local_experts": 0, "num_experts_per_tok": 0, "intermediate_size": 96},
    "glm4_moe_lite": LATENT,
    "deepseek_v3": LATENT | {"n_group": 4, "topk_group": 2, "rope_parameters": DEEPSEEK_YARN},
}


# The converter knows these as their makers wrote them, which is not how transformers saves them.
RELEASED_SETTINGS = {
    "qwen4_exp_text": {"layer_types": QWEN4["layer_types"]},
    "nemotron_h dense": {"hybrid_override_pattern": "M-*-"},
    **{f"granitemoehybrid{kind}": {"layer_types": GRANITE_H["layer_types"]} for kind in ("", " dense")},
}
GLM_TOKENS = {"<repo_name>": "[gMASK]", "<reponame>": "<|user|>", "<file_sep>": "<|observation|>"}


def write_byte_fallback_bpe(folder):
    """This is Gemma 4's kind of vocabulary, with 512 tokens."""
    pairs = [[first, second] for first in ascii_lowercase for second in ascii_lowercase][:225]
    tokens = ["<pad>", "<bos>", "<eos>", "<unk>", "\n", *(f"<0x{byte:02X}>" for byte in range(256)), *ascii_lowercase]
    vocabulary = {token: number for number, token in enumerate([*tokens, *map("".join, pairs)])}
    model = {"type": "BPE", "vocab": vocabulary, "merges": pairs, "byte_fallback": True, "unk_token": "<unk>"}
    decoder = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]}
    (folder / "tokenizer.json").write_text(json.dumps({"model": model, "decoder": decoder, "added_tokens": []}))
    special = {f"{name}_token": f"<{name}>" for name in ("pad", "bos", "eos", "unk")}
    (folder / "tokenizer_config.json").write_text(json.dumps(special | {"tokenizer_class": "PreTrainedTokenizerFast"}))


def restate(config, released, has_experts):
    """Without a `model_type`, the converter reads the file itself, and transformers cannot put its own words back."""
    settings = {
        key: value
        for key, value in json.loads(config.read_text()).items()
        if has_experts or not re.search("expert|_group$", key)
    }
    del settings["model_type"]
    config.write_text(json.dumps(settings | released))


def transpose_experts(path):
    """Qwen3-VL was released so, and the converter expects it."""
    tensors = load_file(path)
    save_file(tensors | {name: tensors[name].swapaxes(1, 2).copy() for name in tensors if ".experts." in name}, path)


def add_mtp_head(folder):
    """transformers makes none. This one repeats the last layer."""
    tensors, width = load_file(folder / "model.safetensors"), SIZES["hidden_size"]
    tensors |= {f"mtp.layers.0.{name.split('.2.', 1)[1]}": tensors[name] for name in tensors if "layers.2." in name}
    norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    tensors |= {f"mtp.{name}.weight": np.ones(width, np.float32) for name in norms}
    save_file(tensors | {"mtp.fc.weight": np.ones((width, 2 * width), np.float32)}, folder / "model.safetensors")


@pytest.mark.parametrize("case", CONFIGS)
def test_all_three_agree(tmp_path, case):
    model_type, flags = case.split()[0], ["--fuse-qkv"] if "fused" in case else []
    if flags and model_type != "gpt_oss":  # whose experts the converter cannot fuse
        flags.append("--fuse-gate-up-exps")
    python, path = os.environ.get("LLAMA_CONVERTER_PYTHON", sys.executable), tmp_path / "model.gguf"
    (folder := tmp_path / "random").mkdir()
    order = {"model_type": model_type, "config": SIZES | CONFIGS[case], "tokens": TOKENS}
    script = Path(__file__).parents[2] / "support" / "transformers_model.py"
    subprocess.run([python, "-P", script, folder, json.dumps(order)], check=True)
    config = folder / "config.json"  # under this one name, transformers would replace the vocabulary's own split
    config.write_text(config.read_text().replace('"qwen3_5_moe_text"', '"qwen3_5_text"'))
    # The converter knows the 12B model only by the name of the whole, with vision and audio.
    config.write_text(config.read_text().replace("UnifiedForCausalLM", "UnifiedForConditionalGeneration"))
    if case == "qwen3_vl_moe":
        transpose_experts(folder / "model.safetensors")
    if case in RELEASED_SETTINGS:
        restate(config, RELEASED_SETTINGS[case], has_experts=case != "nemotron_h dense")
    if "mtp" in case:
        add_mtp_head(folder)
    elif "linear_num_key_heads" in CONFIGS[case]:
        flags.append("--no-mtp")
    if CONFIGS[case].get("vocab_size") == 49152:  # the converter wants a byte-level vocabulary that it knows
        for name in ("tokenizer.json", "tokenizer_config.json"):
            text = Path(hf_hub_download(SMOLLM_REPO, name)).read_text()
            for spare, wanted in GLM_TOKENS.items() if model_type == "glm4_moe_lite" else ():
                text = text.replace(spare, wanted)
            (folder / name).write_text(text)
    elif model_type.startswith("gemma4"):
        write_byte_fallback_bpe(folder)
    else:
        write_sentencepiece(folder)
    flags += ["--outtype", "f16", "--outfile", path]
    subprocess.run([python, os.environ["LLAMA_CONVERTER"], folder, *flags], check=True)
    with open_runner(path) as runner:
        ours = alone(runner, TOKENS)
    assert ours.std() > 0.3
    assert kl_divergence(llama_cpp_logits(path, TOKENS), ours) < 1e-5
    assert kl_divergence(np.load(folder / "logits.npy"), ours) < 1e-4

    # The quantiser reshapes some tensors, and picks formats of its own.
    quantise(path, quantised := tmp_path / "quantised.gguf", "MXFP4_MOE" if model_type == "gpt_oss" else "Q4_K_M")
    with open_runner(quantised) as runner:
        assert kl_divergence(llama_cpp_logits(quantised, TOKENS), alone(runner, TOKENS)) < 5e-3
