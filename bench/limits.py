"""The fastest that this machine could run a model, from its two peak rates and the model's tensors."""

import hashlib
import math
import platform
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from manyslot.bench.load.measures import LeastWork
from manyslot.native.errors import StartupError
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.loader import read_model

KV_BYTES_PER_VALUE = 2  # f16, the default of both servers
STATE_BYTES_PER_VALUE = 4
FILTERS = ("ssm_conv1d.weight", "shortconv.conv.weight", "ple_conv1d.weight")
SAMPLE_BYTES = 1 << 16


@dataclass(frozen=True)
class Rates:
    """A machine's peaks, or what one run has shown."""

    int8_ops_per_second: float = 0.0
    bytes_per_second: float = 0.0

    def raised_to(self, other: "Rates") -> "Rates":
        return Rates(
            max(self.int8_ops_per_second, other.int8_ops_per_second), max(self.bytes_per_second, other.bytes_per_second)
        )

    def shares_of(self, peaks: "Rates") -> tuple[float, float]:
        """Of the int8 rate, and of the bandwidth."""
        return self.int8_ops_per_second / peaks.int8_ops_per_second, self.bytes_per_second / peaks.bytes_per_second


@dataclass(frozen=True)
class ModelCosts:
    """What a token costs. The embedding table is only looked up, unless it is the output head as well."""

    name: str
    digest: str
    file_bytes: int
    vocabulary_size: int
    layer_weights: int
    head_weights: int  # and those of layers that share KV, which only sampled tokens need too
    weight_bytes: int
    kv_bytes_per_token: int
    state_bytes: int = 0  # of one sequence's recurrent layers, with their filters' past inputs

    @classmethod
    def read(cls, path: Path) -> "ModelCosts":
        file = GgufFile(path)
        embeddings = file.tensors["token_embd.weight"]
        head = file.tensors.get("output.weight", embeddings)

        def count(key: str, default: int = 0) -> int:
            return int(file.metadata.get(file.own_key(key), default))

        layers = tuple(f"blk.{layer}." for layer in range(count("block_count") - count("nextn_predict_layers")))
        chosen = np.broadcast_to(file.metadata.get(file.own_key("expert_used_count"), 1), count("block_count"))
        # Only what one token reads: more tokens may choose the same experts.
        matrices = [
            part
            for number, layer in enumerate(layers)
            for name, t in file.tensors.items()
            if name.startswith(layer) and len(t.shape) > 1
            for part in (map(t.slice, range(chosen[number])) if "_exps." in name else [t])
        ]
        recurrent = tuple(layer for layer in layers if f"{layer}ssm_conv1d.weight" in file.tensors)
        attention = [t for t in matrices if not t.name.startswith(recurrent)]
        rows = {
            name: sum(t.shape[0] for t in attention if t.name.endswith(f"attn_{name}.weight"))
            for name in ("k", "v", "qkv", "kv_a_mqa", "kv_b")
        }
        query_values = sum(t.shape[1] for t in matrices if t.name.endswith("attn_output.weight"))
        kv_values = rows["k"] + rows["v"] or rows["kv_a_mqa"] or max(rows["qkv"] - query_values, 0)
        if rows["kv_b"] and not count("attention.key_length_mla"):  # such older files cache whole heads
            kv_values = rows["kv_b"] + len(layers) * count("attention.head_count") * count("rope.dimension_count")
        past_inputs = sum(math.prod(t.shape[:-1]) * (t.shape[-1] - 1) for t in matrices if t.name.endswith(FILTERS))
        state_values = len(recurrent) * count("ssm.inner_size") * count("ssm.state_size") + int(past_inputs)
        sharing = layers[len(layers) - count("attention.shared_kv_layers") :]
        sampled_only = [head, *(t for t in matrices if t.name.startswith(sharing))]
        return cls(
            name=path.name,
            digest=_digest(path),
            file_bytes=sum(part.stat().st_size for part in {path, *(t.path for t in file.tensors.values())}),
            vocabulary_size=int(embeddings.shape[0]),
            layer_weights=sum(int(math.prod(t.shape)) for t in matrices if not t.name.startswith(sharing)),
            head_weights=sum(int(math.prod(t.shape)) for t in sampled_only),
            weight_bytes=sum(int(tensor.nbytes) for tensor in [*matrices, head]),
            kv_bytes_per_token=int(kv_values) * KV_BYTES_PER_VALUE,
            state_bytes=STATE_BYTES_PER_VALUE * state_values,
        )

    def rates(self, work: LeastWork, seconds: float, kv_scale: float = 1.0) -> Rates:
        """What doing `work` in that time proves. Attention's arithmetic is left out: it is not int8."""
        if seconds <= 0:
            return Rates()
        operations = 2 * (self.layer_weights * work.tokens + self.head_weights * work.sampled_tokens)
        read_bytes = self.weight_bytes * work.steps + self.kv_bytes_per_token * kv_scale * work.kv_reads
        return Rates(operations / seconds, (read_bytes + self.state_bytes * work.sampled_tokens) / seconds)


def read_layer_windows(path: Path) -> tuple[int, ...]:
    """Empty if only llama.cpp runs the model: which layers have a window is then in its code, not in the file."""
    try:
        model = read_model(GgufFile(path))
    except StartupError:
        return ()
    return tuple(mixer.window_tokens for mixer in model.attention.values())


def _digest(path: Path) -> str:
    """Of the size and 16 samples: reading a whole model would take longer than some measurements."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for sample in range(16):
            file.seek(max(size - SAMPLE_BYTES, 0) * sample // 15)
            digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()[:16]


def cpu_name() -> str:
    """With the family and model numbers, since cloud hosts give whole generations one name."""
    facts: dict[str, str] = {}
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines():
            key, _, value = line.partition(":")
            facts[key.strip()] = value.strip()
    numbers = [f"{key} {facts[key]}" for key in ("cpu family", "model", "CPU implementer", "CPU part") if key in facts]
    name = facts.get("model name") or platform.processor() or platform.machine()
    return f"{name} ({', '.join(numbers).replace('cpu ', '')})" if numbers else name
