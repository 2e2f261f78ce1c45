"""Run by a Python that has transformers: saves a random model in a folder, with its logits for any tokens."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

folder, order = Path(sys.argv[1]), json.loads(sys.argv[2])
torch.manual_seed(0)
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
    if "tokens" in order:
        np.save(folder / "logits.npy", model(torch.tensor([order["tokens"]])).logits[0].numpy())
model.save_pretrained(folder)
