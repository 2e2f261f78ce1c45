"""Predicts whether GPUs help: the same users are served with them, and on the CPU alone.

Both sides are priced by one coarse model, of bytes read and operations, so that its errors mostly cancel.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from typing import Final, NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Kind

from manyslot.bench.predict import costs
from manyslot.bench.predict.burst import Prediction, Stopwatch, predict_burst
from manyslot.bench.predict.gpus import Gpu
from manyslot.bench.predict.machine import Machine
from manyslot.bench.predict.replay import PYTHON_SECONDS_PER_STEP, PYTHON_SECONDS_PER_USER
from manyslot.gpu_offload.fitting import EXPERT_TENSOR
from manyslot.gpu_offload.layer_split import LAYER_TENSOR, Fit
from manyslot.gpu_offload.memory_needs import HOST, memory_needs
from manyslot.gpu_offload.model import Layout, Model
from manyslot.gpu_offload.products.streaming import FEWEST_TOKENS
from manyslot.gpu_offload.settings import EMBEDDINGS
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.files.keys import Unsupported
from manyslot.native.loader import read_model
from manyslot.native.runtime.pass_inputs import passes
from manyslot.server.flags.config import Config
from manyslot.server.model.backend import Backend, engine_settings
from manyslot.slots.cache.page_pool import pages_for
from manyslot.slots.runner import BatchPlan

# Assumed: a layer's waits on each engine, the launches of its kernels on a GPU, and ggml's share of the int8 rate.
NATIVE_WAITS, GGML_WAITS, GPU_LAYER_SECONDS, GGML_ATTENTION = 7, 25, 50e-6, 0.08
DOUBT: Final = 1.25  # a ratio nearer to 1 is within the model's error
HEADING: Final = "users", "tokens/s with", "without", "ratio", "first token with, s", "without", "the GPU"


class Matrices(NamedTuple):
    """Those that cost the same for each byte."""

    place: str
    is_head: bool
    used_share: float  # by one token: of experts, a few
    weights_per_byte: float
    cpu_efficiency: float


class Sizes(NamedTuple):
    """Of the whole model, by llama.cpp's count."""

    width: int
    vocabulary: int
    trained_tokens: int
    most_running: int
    position_bytes: float  # of KV
    pair_operations: float  # for a query and a position
    state_bytes: float  # of one sequence


class Advice(NamedTuple):
    users: int
    with_gpus: Prediction
    without: Prediction

    @property
    def ratio(self) -> float:
        return self.with_gpus.tokens_per_second / self.without.tokens_per_second

    @property
    def verdict(self) -> str:
        return "helps" if self.ratio > DOUBT else "slows it" if self.ratio < 1 / DOUBT else "changes little"

    def row(self) -> list[str]:
        both = self.with_gpus, self.without
        speeds, waits = (f"{p.tokens_per_second:,.1f}" for p in both), (f"{p.first_token_seconds:.3f}" for p in both)
        return [str(self.users), *speeds, f"{self.ratio:.2f}", *waits, self.verdict]

    def as_json(self) -> dict[str, object]:
        both = {"with_gpus": self.with_gpus._asdict(), "without": self.without._asdict()}
        return {"users": self.users, "ratio": self.ratio, "verdict": self.verdict, **both}


class Comparison:
    def __init__(self, file: GgufFile, config: Config, fit: Fit, machine: Machine, gpus: Sequence[Gpu]) -> None:
        self._config, self._pool_pages, self._sizes = config, pages_for(fit.layout.pool_tokens), _sizes(file, fit)
        alone = fit._replace(layer_devices=["CPU"] * len(fit.layer_devices), matched={})
        self._with_gpus = Steps(file, self._sizes, fit, machine, gpus, is_native=False)
        self._without = Steps(file, self._sizes, alone, machine, (), _runs_natively(file))
        self.trained_tokens = self._sizes.trained_tokens
        self.context_tokens = min(
            self.trained_tokens, fit.layout.pool_tokens, *config.request_limits(fit.layout.pool_tokens)
        )

    def advise(self, users: int, prompt_tokens: int, new_tokens: int) -> Advice:
        """Without -c, the CPU alone is taken to have room for everyone."""

        def burst(steps: Steps, pool_pages: int) -> Prediction:
            stopwatch, sizes = Stopwatch(pool_pages, steps.seconds), self._sizes
            most_running = None if steps.is_native else sizes.most_running
            backend = Backend(stopwatch, stopwatch, sizes.vocabulary, sizes.trained_tokens, most_running)
            return predict_burst(users, prompt_tokens, new_tokens, engine_settings(self._config, backend), stopwatch)

        ample_pages = 0 if self._config.pool_tokens else self._config.slots * pages_for(prompt_tokens + new_tokens)
        return Advice(
            users, burst(self._with_gpus, self._pool_pages), burst(self._without, max(self._pool_pages, ample_pages))
        )


def _runs_natively(file: GgufFile) -> bool:
    try:
        read_model(file)
    except Unsupported:
        return False
    return True


def _sizes(file: GgufFile, fit: Fit) -> Sizes:
    """What grows with the pool is KV, and the rest is the sequences' states."""
    tokens, settings = 256, replace(fit.settings, key_type="f16", value_type="f16")
    cache_bytes = []
    for pool_tokens in (tokens, 2 * tokens):
        with closing(Model(file.path, settings, Layout((), 0, pool_tokens), weights=False)) as model:
            cache_bytes.append(memory_needs(model)[HOST].kv_bytes)
    position_bytes, state_bytes = (cache_bytes[1] - cache_bytes[0]) / tokens, 2 * cache_bytes[0] - cache_bytes[1]
    heads, kv_heads = (
        np.max(file.metadata.get(file.own_key(f"attention.{key}"), 0)) for key in ("head_count", "head_count_kv")
    )
    group = float(heads / kv_heads) if kv_heads else 1.0  # a value of two bytes takes two operations for each
    limits = model.hidden_width, model.vocabulary_size, model.trained_tokens, model.most_running
    return Sizes(*limits, position_bytes, position_bytes * group, state_bytes / model.ids)


class Steps:
    """Prices steps under one placement. The CPU and the GPUs take turns, so their times add up."""

    def __init__(
        self, file: GgufFile, sizes: Sizes, fit: Fit, machine: Machine, gpus: Sequence[Gpu], is_native: bool
    ) -> None:
        self._sizes, self._settings, self._peaks, self.is_native = sizes, fit.settings, machine.peaks, is_native
        self._gpus = _by_place(gpus)
        self._streams_to = next((gpu for gpu in gpus if gpu.device.takes_streams and fit.settings.streams), None)
        chosen = file.metadata.get(file.own_key("expert_used_count"), 1)
        self._matrices = _matrices(file, fit, chosen, machine)
        self._layers, self._head = Counter(fit.layer_devices[:-1]), self._gpus.get(fit.layer_devices[-1])
        self._crossings = [(self._gpus[place], rows) for place, rows in _crossings(fit, chosen)]
        waits = NATIVE_WAITS if is_native else GGML_WAITS
        on_cpu, on_gpus = self._layers["CPU"], self._layers.total() - self._layers["CPU"]
        self._fixed_seconds = on_cpu * waits * machine.wait_seconds + on_gpus * GPU_LAYER_SECONDS

    def seconds(self, plan: BatchPlan) -> float:
        logits = sum(span.logit_rows for span in plan) * self._sizes.vocabulary
        sampling = logits * costs.SAMPLE / self._peaks.int8_ops_per_second
        fetching = 4 * logits / self._head.link_bytes_per_second if self._head else 0
        python = PYTHON_SECONDS_PER_STEP + PYTHON_SECONDS_PER_USER * len(plan)
        return sum(map(self._pass_seconds, passes(plan, self._settings.pass_tokens))) + sampling + fetching + python

    def _pass_seconds(self, spans: BatchPlan) -> float:
        tokens, rows = sum(len(span.tokens) for span in spans), sum(span.logit_rows for span in spans)
        products = sum(
            self._product_seconds(kind, size, rows if kind.is_head else tokens) for kind, size in self._matrices.items()
        )
        attention = sum(layers * self._attention_seconds(place, spans) for place, layers in self._layers.items())
        row_bytes = 4 * self._sizes.width * tokens
        crossing = sum(gpu.switch_seconds + n * row_bytes / gpu.link_bytes_per_second for gpu, n in self._crossings)
        return products + attention / self._layers.total() + crossing + self._fixed_seconds

    def _product_seconds(self, kind: Matrices, size_bytes: int, tokens: int) -> float:
        read_bytes = size_bytes * (1 - (1 - kind.used_share) ** tokens)
        operations = 2 * size_bytes * kind.weights_per_byte * kind.used_share * tokens
        if gpu := self._gpus.get(kind.place):
            return _on_gpu(gpu, read_bytes, operations)
        seconds = self._on_cpu(read_bytes / costs.WEIGHT_READS, operations / kind.cpu_efficiency)
        if (gpu := self._streams_to) and tokens >= FEWEST_TOKENS:
            return min(seconds, read_bytes / gpu.link_bytes_per_second + _on_gpu(gpu, read_bytes, operations))
        return seconds

    def _attention_seconds(self, place: str, spans: BatchPlan) -> float:
        """If all layers lay there. A GPU holds every query against every sequence's cells, and masks afterwards."""
        sizes, positions = self._sizes, sum(span.first_position + len(span.tokens) for span in spans)
        read_bytes = positions * sizes.position_bytes + 2 * len(spans) * sizes.state_bytes
        if (gpu := self._gpus.get(place)) and self._settings.kv_offload:
            return _on_gpu(gpu, read_bytes, sum(len(span.tokens) for span in spans) * positions * sizes.pair_operations)
        pairs = sum(len(span.tokens) * (span.first_position + (len(span.tokens) + 1) / 2) for span in spans)
        efficiency = costs.INTEGER_ATTENTION if self.is_native else GGML_ATTENTION
        return self._on_cpu(read_bytes / costs.KV_READS, pairs * sizes.pair_operations / efficiency)

    def _on_cpu(self, read_bytes: float, operations: float) -> float:
        return math.hypot(read_bytes / self._peaks.bytes_per_second, operations / self._peaks.int8_ops_per_second)


def _on_gpu(gpu: Gpu, read_bytes: float, operations: float) -> float:
    return math.hypot(read_bytes / gpu.bytes_per_second, operations / gpu.operations_per_second)


def _by_place(gpus: Sequence[Gpu]) -> Mapping[str, Gpu]:
    """GPUs that split every tensor go by one name, and work at once."""
    by_name = {gpu.device.name: gpu for gpu in gpus}
    if len(gpus) > 1:
        by_name["+".join(by_name)] = gpus[0]._replace(
            bytes_per_second=sum(gpu.bytes_per_second for gpu in gpus),
            operations_per_second=sum(gpu.operations_per_second for gpu in gpus),
        )
    return by_name


def _matrices(file: GgufFile, fit: Fit, chosen_experts: int, machine: Machine) -> Counter[Matrices]:
    """Counts their bytes. Tables that are only looked up, and an MTP head, cost nothing."""
    head = "output.weight" if "output.weight" in file.tensors else EMBEDDINGS
    layers = file.metadata[file.own_key("block_count")] - file.metadata.get(file.own_key("nextn_predict_layers"), 0)
    efficiencies = costs.MATMULS_WITH_AVX2 if machine.isa.name == "avx2" else costs.MATMULS
    found: Counter[Matrices] = Counter()
    for name, tensor in file.tensors.items():
        in_layer = LAYER_TENSOR.match(name)
        if name == head or (in_layer and int(in_layer[1]) < layers and len(tensor.shape) > 1):
            place = fit.place_of("output.weight" if name == head else name)
            used_share = chosen_experts / tensor.shape[0] if EXPERT_TENSOR.match(name) else 1
            rates = math.prod(tensor.shape) / tensor.nbytes, efficiencies.get(tensor.kind, efficiencies[Kind.Q4_K])
            found[Matrices(place, name == head, used_share, *rates)] += tensor.nbytes
    return found


def _crossings(fit: Fit, chosen_experts: int) -> Iterator[tuple[str, int]]:
    """Gives the GPU of each change of place within a pass, and the rows that each token takes across."""
    for before, after in pairwise(["CPU", *fit.layer_devices]):
        yield from ((place, 1) for place in (before, after) if before != after and place != "CPU")
    excursions = {}
    for name, place in fit.matched.items():
        if (found := LAYER_TENSOR.match(name)) and place != (home := fit.place_of_layer(name)):
            excursions[found[1], found[2].split("_")[0]] = (
                place,
                home,
                chosen_experts if EXPERT_TENSOR.match(name) else 1,
            )
    for place, home, rows_back in excursions.values():
        yield from ((end, rows) for end in (place, home) if end != "CPU" for rows in (1, rows_back))
