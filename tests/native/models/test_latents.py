"""Latent attention caches only the latent, and loses nothing by that."""

import numpy as np
import pytest
from gguf import GGUFReader

from manyslot.bench.random_model import write_random_model
from manyslot.slots.runner import PAGE_TOKENS
from tests.support.models import random_tokens
from tests.support.references import kl_divergence, llama_cpp_logits
from tests.support.runners import alone, open_runner

LAYERS, HEADS, LATENT, TURNED = 2, 8, 256, 32
TOKENS = random_tokens(100, 1000)


@pytest.fixture
def path(tmp_path):
    return write_random_model(tmp_path / "model.gguf", "tiny-deepseek2", "F16")


def test_a_page_holds_one_latent_and_one_turned_key_for_each_token(path):
    with open_runner(path) as runner:
        assert runner.page_bytes == PAGE_TOKENS * LAYERS * (2 * (LATENT + TURNED) + 2 * 4)


def test_a_turned_key_far_larger_than_the_latent_costs_it_no_bits(path):
    """Trained models have such keys. Here the queries shrink to match, so that the true logits stay as they were."""
    expected = llama_cpp_logits(path, TOKENS)
    for tensor in GGUFReader(path, "r+").tensors:
        if "attn_kv_a_mqa" in tensor.name:
            tensor.data[LATENT:] *= np.float16(128)
        if "attn_q_b" in tensor.name:
            tensor.data.reshape(HEADS, -1, tensor.data.shape[-1])[:, -TURNED:] /= np.float16(128)
    with open_runner(path) as runner:
        assert kl_divergence(expected, alone(runner, TOKENS)) < 3e-6
