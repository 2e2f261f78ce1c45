"""Run by a Python that has transformers: saves a random model in a folder, with its logits for any tokens."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

# The converter knows these only as whole models, so they get the least of a tower for images.
QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 256}
TOWERS = {
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), QWEN_TOWER | {"deepstack_visual_indexes": [0]}),
    "muse_glimmer": {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2},
}

folder, order = Path(sys.argv[1]), json.loads(sys.argv[2])
torch.manual_seed(0)
if tower := TOWERS.get(order["model_type"]):
    config = AutoConfig.for_model(order["model_type"], text_config=order["config"], vision_config=tower)
    model = AutoModelForImageTextToText.from_config(config).eval()
else:
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(order["model_type"], **order["config"])).eval()
with torch.no_grad():
    for weights in model.parameters():  # its own initial weights are so small that attention would not matter
        deviation = 1.3 * weights.shape[-1] ** -0.5 if weights.ndim > 1 else 0.2
        weights.copy_((torch.randn_like(weights) * deviation + weights * (weights.ndim == 1)).half())
    for name, weights in model.state_dict().items() if order["model_type"].startswith("gemma4") else ():
        if name.endswith("k_norm.weight"):  # its attention has no scale but these
            weights *= 1.7 * len(weights) ** -0.5
        if name.endswith("router.scale"):
            weights *= 2 * len(weights) ** 0.5
        if name.endswith("layer_scalar"):
            weights.uniform_(0.6, 1.2)
    for name, biases in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "expert_bias")):
            biases.copy_(torch.randn_like(biases) / 8)
    if "tokens" in order:
        np.save(folder / "logits.npy", model(torch.tensor([order["tokens"]])).logits[0].numpy())
model.save_pretrained(folder)
