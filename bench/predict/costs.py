"""The seconds that a step takes, from a machine's two peaks. The constants are from two Zen 5 or Zen 3 cores."""

import math

from gguf import GGMLQuantizationType as Kind

from manyslot.bench.predict.machine import Machine
from manyslot.bench.predict.shape import ProductSize, Shape
from manyslot.native.kernels.attention.segment import SEGMENT_TOKENS
from manyslot.native.runtime.pass_inputs import passes
from manyslot.slots.runner import PAGE_TOKENS, BatchPlan

# Fractions of the peak bandwidth.
WEIGHT_READS, KV_READS = 0.9, 0.7
# Fractions of the peak int8 rate. Floats have a quarter of the lanes. Other formats are assumed to be like Q4_K.
FLOAT_PRODUCTS = 0.9 / 4
PRODUCTS = {Kind.Q4_0: 0.73, Kind.Q4_K: 0.62, Kind.Q6_K: 0.55} | dict.fromkeys(
    (Kind.F16, Kind.BF16, Kind.F32), FLOAT_PRODUCTS
)
PRODUCTS_WITH_AVX2 = PRODUCTS | {Kind.Q4_0: 0.6}
ATTENTION = 0.17
# Norms, activations, RoPE and sampling, beside the products and attention.
OTHER_KERNELS = 0.10
OPERATIONS_A_LAYER = 9
PYTHON_SECONDS_A_STEP, PYTHON_SECONDS_A_USER = 0.5e-3, 13e-6


def step_seconds(plan: BatchPlan, shape: Shape, machine: Machine, pass_tokens: int) -> float:
    python = PYTHON_SECONDS_A_STEP + PYTHON_SECONDS_A_USER * len(plan)
    return python + sum(pass_seconds(spans, shape, machine) for spans in passes(plan, pass_tokens))


def pass_seconds(spans: BatchPlan, shape: Shape, machine: Machine) -> float:
    tokens, outputs = sum(len(span.tokens) for span in spans), sum(span.logit_rows for span in spans)
    products = sum(
        count * product_seconds(product, outputs if product.outputs_only else tokens, shape, machine)
        for product, count in shape.products.items()
    )
    attention = sum(
        layers * attention_seconds(spans, window, shape, machine) for window, layers in shape.windows.items()
    )
    return (products + attention) * (1 + OTHER_KERNELS) + shape.model.layers * OPERATIONS_A_LAYER * machine.wait_seconds


def product_seconds(product: ProductSize, tokens: int, shape: Shape, machine: Machine) -> float:
    if not tokens:
        return 0.0
    matrices, rows = shape.matrices_and_rows(product, tokens)
    shares = PRODUCTS_WITH_AVX2 if machine.isa.name == "avx2" else PRODUCTS
    operations = 2 * product.weights * rows / shares.get(product.kind, shares[Kind.Q4_K])
    return operation_seconds(matrices * product.nbytes / WEIGHT_READS, operations, matrices * product.tiles, machine)


def attention_seconds(spans: BatchPlan, window_tokens: int, shape: Shape, machine: Machine) -> float:
    """Of one layer. Long jobs are split by segment when there are too few tiles, so each segment counts as one."""
    layout, read_positions, pairs, tiles = shape.layout, 0, 0.0, 0
    for span in spans:
        count, end = len(span.tokens), span.first_position + len(span.tokens)
        end = min(end, window_tokens + count - 1) if window_tokens else end
        read_positions += end
        pairs += count * (end - (count - 1) / 2)
        tiles += layout.heads * -(-count // PAGE_TOKENS) * -(-end // SEGMENT_TOKENS)
    read_bytes = read_positions * layout.heads * (layout.key_bytes + layout.value_bytes)
    operations = 4 * pairs * shape.model.heads * layout.head_size  # a multiply and an add, for keys and for values
    return operation_seconds(read_bytes / KV_READS, operations / ATTENTION, tiles, machine)


def operation_seconds(read_bytes: float, operations: float, tiles: int, machine: Machine) -> float:
    """Reading and arithmetic overlap, least well where they are equal. The last round of tiles leaves workers idle."""
    workers, peaks = len(machine.seats), machine.peaks
    imbalance = math.ceil(tiles / workers) * workers / tiles
    return imbalance * math.hypot(read_bytes / peaks.bytes_per_second, operations / peaks.int8_ops_per_second)
