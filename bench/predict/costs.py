"""The seconds that a step takes, from a machine's two peaks. The constants are from two Zen 5 or Zen 3 cores."""

import math

from gguf import GGMLQuantizationType as Kind

from manyslot.bench.predict.machine import Machine
from manyslot.bench.predict.trace import MatmulSize, Trace
from manyslot.native.files.gguf_file import AnyKind
from manyslot.native.kernels.attention.segment import SEGMENT_TOKENS
from manyslot.native.kernels.delta_net import StateLayout
from manyslot.native.kernels.matmul.description import Floating
from manyslot.native.kernels.matmul.formats import FORMATS
from manyslot.native.runtime.pass_inputs import AttentionWork, passes
from manyslot.slots.runner import PAGE_TOKENS, BatchPlan, Span

# Fractions of the peak bandwidth.
WEIGHT_READS, KV_READS, STATE_TRAFFIC = 0.9, 0.7, 0.9
# Fractions of the peak int8 rate. Floats have a quarter of the lanes. Other formats are assumed to be like Q4_K.
FLOAT_MATMULS = 0.9 / 4
MATMULS: dict[AnyKind, float] = {Kind.Q4_0: 0.73, Kind.Q4_K: 0.62, Kind.Q6_K: 0.55}
MATMULS |= {kind: FLOAT_MATMULS for kind, weights in FORMATS.items() if isinstance(weights, Floating)}
MATMULS_WITH_AVX2 = MATMULS | {Kind.Q4_0: 0.6}
FLOAT_ATTENTION, INTEGER_ATTENTION, DELTA_RULE = 0.17, 0.3, 0.2
# Norms, activations, RoPE and sampling, beside the matmuls and attention.
OTHER_KERNELS = 0.10
PYTHON_SECONDS_PER_STEP, PYTHON_SECONDS_PER_USER = 0.5e-3, 13e-6


def step_seconds(plan: BatchPlan, trace: Trace, machine: Machine, pass_tokens: int) -> float:
    python = PYTHON_SECONDS_PER_STEP + PYTHON_SECONDS_PER_USER * len(plan)
    return python + sum(pass_seconds(spans, trace, machine) for spans in passes(plan, pass_tokens))


def pass_seconds(spans: BatchPlan, trace: Trace, machine: Machine) -> float:
    tokens, outputs = sum(len(span.tokens) for span in spans), sum(span.logit_rows for span in spans)
    matmuls = sum(
        count * matmul_seconds(matmul, outputs if matmul.outputs_only else tokens, machine)
        for matmul, count in trace.matmuls.items()
    )
    wanted = [output_span(span) for span in spans if span.logit_rows]
    attention = sum(
        layers * attention_seconds(wanted if work.queries is trace.inputs.output_queries else spans, work, machine)
        for work, layers in trace.attention.items()
    )
    states = sum(layers * delta_rule_seconds(spans, layout, machine) for layout, layers in trace.delta_rules.items())
    return (matmuls + attention + states) * (1 + OTHER_KERNELS) + trace.operations * machine.wait_seconds


def output_span(span: Span) -> Span:
    skipped = len(span.tokens) - span.logit_rows
    return span._replace(first_position=span.first_position + skipped, tokens=span.tokens[skipped:])


def matmul_seconds(matmul: MatmulSize, tokens: int, machine: Machine) -> float:
    if not tokens:
        return 0.0
    matrices, rows = matmul.matrices_read(tokens), tokens * matmul.chosen
    fractions = MATMULS_WITH_AVX2 if machine.isa.name == "avx2" else MATMULS
    operations = 2 * matmul.weights * rows / fractions.get(matmul.kind, fractions[Kind.Q4_K])
    return operation_seconds(matrices * matmul.nbytes / WEIGHT_READS, operations, matrices * matmul.tiles, machine)


def attention_seconds(spans: BatchPlan, work: AttentionWork, machine: Machine) -> float:
    """One layer takes this long. Long chunks are split when tiles are too few, so each segment counts as a tile."""
    if not spans:
        return 0.0
    layout, window_tokens, read_positions, pairs, tiles = work.layout, work.window_tokens, 0, 0.0, 0
    for span in spans:
        count, end = len(span.tokens), span.first_position + len(span.tokens)
        end = min(end, window_tokens + count - 1) if window_tokens else end
        read_positions += end
        pairs += count * (end - (count - 1) / 2)
        tiles += layout.heads * -(-count // PAGE_TOKENS) * -(-end // SEGMENT_TOKENS)
    read_bytes = read_positions * layout.heads * (layout.key_bytes + layout.value_bytes)
    each = 2 * pairs * layout.heads * layout.group * layout.head_size  # a multiply and an add, for K or for V
    rates = (INTEGER_ATTENTION if kind.is_integer else FLOAT_ATTENTION for kind in (layout.keys, layout.values))
    return operation_seconds(read_bytes / KV_READS, sum(each / rate for rate in rates), tiles, machine)


def delta_rule_seconds(spans: BatchPlan, layout: StateLayout, machine: Machine) -> float:
    """One layer takes this long. A span reads and writes its state once. A token takes four products a cell."""
    traffic_bytes, tokens = 2 * len(spans) * layout.state_bytes, sum(len(span.tokens) for span in spans)
    operations = 8 * tokens * layout.value_heads * layout.head_size**2
    return operation_seconds(traffic_bytes / STATE_TRAFFIC, operations / DELTA_RULE, len(spans) * layout.slabs, machine)


def operation_seconds(read_bytes: float, operations: float, tiles: int, machine: Machine) -> float:
    """Reading and arithmetic overlap, least well where they are equal. The last round of tiles leaves workers idle."""
    workers, peaks = len(machine.seats), machine.peaks
    imbalance = math.ceil(tiles / workers) * workers / tiles
    return imbalance * math.hypot(read_bytes / peaks.bytes_per_second, operations / peaks.int8_ops_per_second)
