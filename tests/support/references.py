"""Two independent sources of logits for a GGUF file: plain float arithmetic, and llama.cpp."""

from contextlib import closing

import numpy as np
from gguf import GGMLQuantizationType as Kind
from threadpoolctl import threadpool_limits

from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.runtime.decoding import decode


def decoded(file, name):
    tensor = file.tensors[name]
    return decode(file.read(tensor).reshape(*tensor.shape[:-1], -1), tensor.kind).reshape(tensor.shape)


@threadpool_limits.wrap(1, "blas")  # its threads spin for each other on a busy machine
def float_logits(path, tokens):
    """The llama formula over the decoded weights, with no rounding but float32's. One row for each token."""
    file = GgufFile(path)
    setting = {key.removeprefix("llama."): value for key, value in file.metadata.items()}
    heads, kv_heads = setting["attention.head_count"], setting["attention.head_count_kv"]
    head_size = setting["rope.dimension_count"]

    frequencies = setting["rope.freq_base"] ** -(np.arange(0, head_size, 2) / head_size)
    if "rope_freqs.weight" in file.tensors:
        frequencies /= decoded(file, "rope_freqs.weight")
    positions = np.arange(len(tokens)) / setting.get("rope.scaling.factor", 1)
    turns = np.exp(1j * np.outer(positions, frequencies)).astype(np.complex64)
    future = np.triu(np.full((len(tokens), len(tokens)), -np.inf, np.float32), 1)

    def norm(x, name):
        mean_square = np.mean(x * x, axis=-1, keepdims=True)
        return x / np.sqrt(mean_square + setting["attention.layer_norm_rms_epsilon"]) * decoded(file, f"{name}.weight")

    def project(x, name):
        return x @ decoded(file, f"{name}.weight").T

    def by_head(x):
        return np.ascontiguousarray(x.reshape(len(tokens), -1, head_size).swapaxes(0, 1))

    def rotate(x):
        return (x.view(np.complex64) * turns).view(np.float32)

    def attention(x, block):
        query = rotate(by_head(project(x, f"{block}.attn_q")))
        key = rotate(by_head(project(x, f"{block}.attn_k"))).repeat(heads // kv_heads, axis=0)
        value = by_head(project(x, f"{block}.attn_v")).repeat(heads // kv_heads, axis=0)
        mixed = [softmax(q / head_size**0.5 @ k.T + future) @ v for q, k, v in zip(query, key, value, strict=True)]
        return project(np.hstack(mixed), f"{block}.attn_output")

    def feed_forward(x, block):
        gate = project(x, f"{block}.ffn_gate")
        return project(gate * (1 + np.tanh(gate / 2)) / 2 * project(x, f"{block}.ffn_up"), f"{block}.ffn_down")

    x = decoded(file, "token_embd.weight")[list(tokens)]
    for layer in range(setting["block_count"]):
        x += attention(norm(x, f"blk.{layer}.attn_norm"), f"blk.{layer}")
        x += feed_forward(norm(x, f"blk.{layer}.ffn_norm"), f"blk.{layer}")
    return project(norm(x, "output_norm"), "output" if "output.weight" in file.tensors else "token_embd")


def llama_cpp_logits(path, tokens, kv_type=Kind.F32):
    """By default its KV is not rounded, which in a model with experts could change a token's choice of them."""
    from llama_cpp import Llama

    sizes = {"n_ctx": len(tokens), "n_batch": len(tokens), "n_threads": 1, "n_threads_batch": 1}
    with closing(Llama(str(path), logits_all=True, verbose=False, type_k=kv_type, type_v=kv_type, **sizes)) as model:
        model.eval(list(tokens))
        return model.scores[: len(tokens)]


def softmax(scores):
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def log_softmax(logits):
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def kl_divergence(true_logits, logits):
    """The mean over the rows, in nats. In float64, since it can be smaller than float32's rounding."""
    total = 0.0
    for true_row, row in zip(true_logits, logits, strict=True):
        true_log, log = log_softmax(true_row.astype(np.float64)), log_softmax(row.astype(np.float64))
        total += np.sum(np.exp(true_log) * (true_log - log))
    return total / len(logits)


def perplexity(logits, tokens):
    surprises = [-log_softmax(row)[following] for row, following in zip(logits[:-1], tokens[1:], strict=True)]
    return float(np.exp(np.mean(surprises)))
