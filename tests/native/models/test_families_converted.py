"""Each family as transformers saves it and llama.cpp's own converter writes it, against both of their logits.

LLAMA_CONVERTER is the path of convert_hf_to_gguf.py, and LLAMA_CONVERTER_PYTHON a Python with torch and transformers.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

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
CONFIGS = {
    "qwen2": {},
    "qwen3": {"head_dim": 80, "rope_parameters": YARN},
    "qwen3_moe": {"head_dim": 64, "num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
    | {"norm_topk_prob": True, "vocab_size": 49152},
    "mixtral": {"head_dim": 64, "num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma3_text": {"head_dim": 256, "num_hidden_layers": 7, "sliding_window": 70, "rope_parameters": GEMMA_ROPES},
    "phi3": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 128},
    "granite": {"embedding_multiplier": 3.0, "attention_multiplier": 0.07, "residual_multiplier": 0.4}
    | {"logits_scaling": 2.0},
}


@pytest.mark.parametrize("model_type", CONFIGS)
def test_all_three_agree(tmp_path, model_type):
    python, path = os.environ.get("LLAMA_CONVERTER_PYTHON", sys.executable), tmp_path / "model.gguf"
    (folder := tmp_path / "random").mkdir()
    order = {"model_type": model_type, "config": SIZES | CONFIGS[model_type], "tokens": TOKENS}
    script = Path(__file__).parents[2] / "support" / "transformers_model.py"
    subprocess.run([python, "-P", script, folder, json.dumps(order)], check=True)
    if model_type == "qwen3_moe":  # the converter wants a byte-level vocabulary that it knows
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(hf_hub_download(SMOLLM_REPO, name), folder / name)
    else:
        write_sentencepiece(folder)
    subprocess.run([python, os.environ["LLAMA_CONVERTER"], folder, "--outtype", "f16", "--outfile", path], check=True)
    with open_runner(path) as runner:
        ours = alone(runner, TOKENS)
    assert ours.std() > 0.3
    assert kl_divergence(llama_cpp_logits(path, TOKENS), ours) < 1e-5
    assert kl_divergence(np.load(folder / "logits.npy"), ours) < 1e-4
