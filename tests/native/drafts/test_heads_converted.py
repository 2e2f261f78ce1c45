"""The heads' files as llama.cpp's own converter writes them. `test_families_converted.py` says what this needs."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file

from tests.native.drafts.test_draft_runner import check_against_llama_cpp
from tests.native.models.test_families_converted import CONFIGS, GEMMA4, LARGE_GEMMA4, SIZES, add_mtp_head
from tests.native.models.test_families_converted import write_byte_fallback_bpe as write_vocabulary
from tests.support.models import SMOLLM_REPO

pytestmark = [pytest.mark.slow, pytest.mark.skipif("LLAMA_CONVERTER" not in os.environ, reason="needs LLAMA_CONVERTER")]
PYTHON = os.environ.get("LLAMA_CONVERTER_PYTHON", sys.executable)
ASSISTANT = SIZES | GEMMA4 | {"hidden_size": 128, "num_attention_heads": 2, "vocab_size_per_layer_input": 0}
ASSISTANT |= {"num_hidden_layers": 3, "layer_types": ["sliding_attention", "sliding_attention", "full_attention"]}


def saved(folder, model_type, config):
    folder.mkdir()
    script = Path(__file__).parents[2] / "support" / "transformers_model.py"
    subprocess.run([PYTHON, "-P", script, folder, json.dumps({"model_type": model_type, "config": config})], check=True)
    return folder


def converted(folder, name, *flags):
    path = folder.with_name(f"{name}.gguf")
    command = [PYTHON, os.environ["LLAMA_CONVERTER"], folder, *flags, "--outtype", "f16", "--outfile", path]
    subprocess.run(command, check=True)
    return path


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"])
def test_qwens_head_in_the_model_and_in_its_own_file(tmp_path, model_type):
    folder = saved(tmp_path / "random", model_type, SIZES | CONFIGS[model_type])
    config, weights = folder / "config.json", folder / "model.safetensors"
    config.write_text(config.read_text().replace('"qwen3_5_moe_text"', '"qwen3_5_text"'))
    add_mtp_head(folder)
    tensors, random = load_file(weights), np.random.default_rng(0)
    for name in ("fc", "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        shape = tensors[f"mtp.{name}.weight"].shape
        tensors[f"mtp.{name}.weight"] = random.normal(0, shape[-1] ** -0.5, shape).astype(np.float32)
    save_file(tensors, weights)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(SMOLLM_REPO, name), folder / name)
    check_against_llama_cpp(whole := converted(folder, "whole", "--fuse-qkv", "--fuse-gate-up-exps"), whole)
    check_against_llama_cpp(converted(folder, "trunk", "--no-mtp"), converted(folder, "mtp-head", "--mtp"))


@pytest.mark.parametrize(("size", "own"), [("e2b", {"use_ordered_embeddings": True, "num_centroids": 32}), ("31b", {})])
def test_gemmas_assistant(tmp_path, size, own):
    target = saved(tmp_path / "target", "gemma4_text", SIZES | CONFIGS[f"gemma4_text {size}"])
    text = ASSISTANT | (LARGE_GEMMA4 if size == "31b" else {})
    head = saved(tmp_path / "head", "gemma4_assistant", {"text_config": text, "backbone_hidden_size": 256, **own})
    for folder in (target, head):
        write_vocabulary(folder)
    check_against_llama_cpp(converted(target, "model"), converted(head, "assistant"))
