"""Writes GGUF files with random weights: real shapes to measure speed on, and tiny ones for tests."""

import argparse
import math
import string
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Final

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray

from manyslot.bench.head_shapes import HEAD_SHAPES
from manyslot.bench.model_shapes import SHAPES, DeltaNetShape, HybridShape
from manyslot.native.convert.llama_shape import LlamaShape
from manyslot.native.files.atomic import appearing_whole
from manyslot.native.files.gguf_file import BLOCK_SIZES, AnyKind, NewerKind
from manyslot.native.files.gguf_writer import CHUNK_WEIGHTS, PlannedTensor, write_gguf
from manyslot.native.files.keys import MOST_LAYERS
from manyslot.native.kernels.matmul.formats import FORMATS
from manyslot.native.runtime.decoding import decode

ALL_SHAPES: Final = {**SHAPES, **HEAD_SHAPES}
# Any bytes make a valid block, except in its f16 fields. For each format: the byte at which those start, and their
# ratios. A second field is an offset, and its ratio centres the weights on zero.
SCALE_FIELDS: Final[Mapping[AnyKind, tuple[int, tuple[float, ...]]]] = {
    Kind.Q4_0: (0, (1,)),
    Kind.Q4_1: (0, (1, -7.5)),
    Kind.Q5_0: (0, (1,)),
    Kind.Q5_1: (0, (1, -15.5)),
    Kind.Q8_0: (0, (1,)),
    Kind.Q3_K: (108, (1,)),
    Kind.Q4_K: (0, (1, 7.5)),
    Kind.Q5_K: (0, (1, 15.5)),
    Kind.Q6_K: (208, (1,)),
    Kind.IQ4_NL: (0, (1,)),
    Kind.IQ4_XS: (0, (1,)),
    Kind.Q2_K: (80, (1, 1.5)),
    Kind.TQ1_0: (52, (1,)),
    Kind.TQ2_0: (64, (1,)),
    **dict.fromkeys((Kind.Q1_0, NewerKind.Q2_0, Kind.IQ1_S, Kind.IQ2_XXS, Kind.IQ2_XS, Kind.IQ2_S), (0, (1,))),
    **dict.fromkeys((Kind.IQ3_XXS, Kind.IQ3_S), (0, (1,))),
}
FLOAT_KINDS: Final = (Kind.F16, Kind.BF16, Kind.F32)
WIDE_VECTORS: Final = ("ssm_a", "ssm_d", "ssm_norm.weight")  # Mamba-2 gives them two dimensions
KINDS: Final = {kind.name: kind for kind in FORMATS}
QUANTS: Final = ("Q4_K_M", "MXFP4_MOE", *KINDS)
# For rows that are not whole blocks. Other formats become Q4_0.
FOR_NARROW_ROWS: Final[Mapping[AnyKind, Kind]] = {
    Kind.Q4_K: Kind.Q5_0,
    Kind.Q5_K: Kind.Q5_1,
    Kind.Q6_K: Kind.Q8_0,
    **{kind: Kind.IQ4_NL for kind in Kind if kind.name.startswith("IQ")},
}
FILE_TYPES: Final = {"MOSTLY_Q2_0": 41, "MOSTLY_F8_E4M3": 42, **gguf.LlamaFileType.__members__}

# Attention scores of this spread pick a few positions, so a wrong key or position shows in the logits.
SCORE_DEVIATION: Final = 2.0
LOGIT_DEVIATION: Final = 2.5

CONTROL_TOKENS: Final = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
CHAT_TEMPLATE: Final = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_random_model(
    path: Path, shape: LlamaShape | str = "tiny", quant: str = "Q4_K_M", *, seed: int = 0, adds_bos: bool = False
) -> Path:
    """Q4_K_M, Q4_0 and MXFP4_MOE mix formats as llama.cpp's quantiser does. Any other is every matrix's format."""
    name, shape = (shape, ALL_SHAPES[shape]) if isinstance(shape, str) else ("model", shape)
    header = shape.header(f"random {name}")
    header.add_quantization_version(gguf.GGML_QUANT_VERSION)
    header.add_file_type(file_type(quant))
    add_vocabulary(header, shape.vocabulary_size, adds_bos)
    tensors = shape.derived_tensors()
    for index, (tensor_name, sizes) in enumerate(shape.weight_shapes().items()):
        random = np.random.default_rng([seed, index])
        if is_vector(tensor_name, sizes):
            weights = vector_weights(tensor_name, math.prod(sizes), shape, random)
            tensors.append(PlannedTensor(tensor_name, sizes, Kind.F32, [weights]))
        else:
            kind = matrix_kind(tensor_name, sizes[-1], shape, quant)
            chunks = random_matrix(kind, math.prod(sizes), matrix_deviation(tensor_name, sizes[-1], shape), random)
            tensors.append(PlannedTensor(tensor_name, sizes, kind, chunks))
    with appearing_whole(path) as partial:
        write_gguf(partial, header, tensors)
    return path


def is_vector(name: str, sizes: tuple[int, ...]) -> bool:
    return len(sizes) == 1 or name.endswith((".bias", *WIDE_VECTORS))


def file_type(quant: str) -> int:
    spellings = (f"MOSTLY_{quant}", f"MOSTLY_{quant}_S", f"MOSTLY_{quant}_MOE", f"ALL_{quant}")
    return next(FILE_TYPES[name] for name in spellings if name in FILE_TYPES)


def matrix_kind(name: str, row_weights: int, shape: LlamaShape, quant: str) -> AnyKind:
    if name.endswith(("ffn_gate_inp.weight", "ssm_conv1d.weight", "shortconv.conv.weight", *WIDE_VECTORS)):
        return Kind.F32
    if name.endswith("ple_conv1d.weight"):
        return Kind.F16
    if quant == "MXFP4_MOE":
        return Kind.MXFP4 if name.endswith("_exps.weight") else Kind.Q8_0
    kind = Kind.Q4_K if quant == "Q4_K_M" else KINDS[quant]
    if name.endswith(("per_layer_model_proj.weight", "q_proj.weight", "k_proj.weight")) and kind not in FLOAT_KINDS:
        return Kind.F16
    heads = ("token_embd.weight", "per_layer_token_embd.weight") if shape.tied_output else ("output.weight",)
    if quant in ("Q4_K_M", "Q4_0") and name in heads:
        kind = Kind.Q6_K
    has_values = ".attn_v." in name or (".attn_qkv" in name and isinstance(shape, DeltaNetShape))
    if quant == "Q4_K_M" and (has_values or "ffn_down" in name):
        layer, count = int(name.split(".")[1]), shape.layers
        if isinstance(shape, HybridShape) and has_values:  # the quantiser counts only the layers that have the tensor
            layer, count = (sum(kind in "AW" for kind in kinds) for kinds in (shape.kinds[:layer], shape.kinds))
        elif isinstance(shape, HybridShape) and "F" in shape.kinds and "expert_count" not in shape.keys:
            layer = shape.kinds[:layer].count("F")
        middle = range(count // 8, 7 * count // 8)
        if layer not in middle or layer in middle[2::3]:
            kind = Kind.Q6_K
    return FOR_NARROW_ROWS.get(kind, Kind.Q4_0) if row_weights % BLOCK_SIZES[kind][0] else kind


def embedding_deviation(shape: LlamaShape) -> float:
    """Gemma multiplies embeddings by the root of the width, which would drown what its layers add."""
    return shape.width**-0.5 if shape.family.startswith("gemma") else 1.0


def matrix_deviation(name: str, row_weights: int, shape: LlamaShape) -> float:
    if name in ("token_embd.weight", "output.weight"):
        return embedding_deviation(shape)
    variance_gain = SCORE_DEVIATION if name.endswith(("attn_q.weight", "attn_k.weight", "attn_qkv.weight")) else 1.0
    if shape.family == "gpt-oss" and "_exps" in name:  # so that some of its activations are clamped
        variance_gain = 1 / 64 if "down" in name else 9.0
    if shape.family in ("deepseek2", "nemotron_h_moe", "qwen4exp") and "down_exps" in name:
        variance_gain = 1 / 16  # or else one token that rounding sends to another expert would hide all other errors
    return math.sqrt(variance_gain / row_weights)


def vector_weights(name: str, width: int, shape: LlamaShape, random: np.random.Generator) -> NDArray[np.float32]:
    if name.endswith("exp_probs_b.bias"):  # it is added to numbers from 0 to 1
        return (random.standard_normal(width, np.float32) / 8).astype(np.float32)
    if name.endswith(".bias"):
        return random.standard_normal(width, np.float32)
    weights = random.uniform(0.75, 1.25, width)
    if name.endswith(("q_norm.weight", "k_norm.weight")):
        weights *= math.sqrt(SCORE_DEVIATION / math.sqrt(width) if "gemma4" in shape.family else SCORE_DEVIATION)
    if shape.family == "lfm3" and ".post_" in name:  # its branches would drown the embedding
        weights /= 2
    if name.endswith("ffn_gate_inp.scale"):
        weights *= SCORE_DEVIATION * math.sqrt(width)
    if name.endswith("attn_sinks.weight"):
        weights *= 2 * SCORE_DEVIATION
    if name.endswith("ssm_a"):  # some heads forget within a few tokens, and others remember hundreds
        weights *= np.resize([-0.5, -0.1, -0.02, -0.004], width)
    if name.endswith("ffn_gate_inp_shexp.weight"):
        weights *= random.choice([-1, 1], width) / math.sqrt(width)
    if name in ("output_norm.weight", "token_embd_norm.weight", "output_hc_norm.weight"):
        # Without the signs, a tied output would always predict the token that it has just read.
        weights *= random.choice([-1, 1], width) * LOGIT_DEVIATION / math.sqrt(width) / embedding_deviation(shape)
    if name == "output_hc_norm.weight":  # its streams are gated, and their mean is smaller than each
        weights *= 8
    return weights.astype(np.float32)


def random_matrix(kind: AnyKind, weights: int, deviation: float, random: np.random.Generator) -> Iterator[NDArray[Any]]:
    for start in range(0, weights, CHUNK_WEIGHTS):
        count = min(CHUNK_WEIGHTS, weights - start)
        if kind in FLOAT_KINDS:
            yield gguf.quantize(random.standard_normal(count, np.float32) * np.float32(deviation), Kind(kind))
        else:
            yield random_blocks(kind, count, deviation / deviation_at_unit_scale(kind), random)


def random_blocks(kind: AnyKind, weights: int, scale: float, random: np.random.Generator) -> NDArray[np.uint8]:
    block_weights, block_bytes = BLOCK_SIZES[kind]
    count = weights // block_weights
    noise = random.integers(1 << 64, size=count * block_bytes // 8 + 1, dtype=np.uint64)
    blocks = noise.view(np.uint8)[: count * block_bytes].reshape(count, block_bytes)
    write_scales(kind, blocks, scale, random)
    return blocks


def write_scales(kind: AnyKind, blocks: NDArray[np.uint8], scale: float, random: np.random.Generator) -> None:
    count = len(blocks)
    scales = scale * random.uniform(0.5, 1.5, (count, 4 if kind == Kind.NVFP4 else 1))
    if kind == Kind.MXFP4:
        blocks[:, :1] = np.frexp(scales)[1] + 127
    elif kind == Kind.NVFP4:
        blocks[:, :4] = e4m3(2 * scales)
    elif kind == NewerKind.F8_E4M3:
        blocks[:] = blocks & 0x80 | e4m3(scales)
    elif kind == Kind.IQ1_M:  # a nibble of its scale tops each of four 16-bit fields
        nibbles = scales.astype(np.float16).view(np.uint16) >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    else:
        first_byte, ratios = SCALE_FIELDS[kind]
        if len(ratios) == 1:  # the codes of these formats are slightly off centre
            scales *= random.choice([-1, 1], (count, 1))
        blocks[:, first_byte : first_byte + 2 * len(ratios)] = (scales * ratios).astype(np.float16).view(np.uint8)


def e4m3(numbers: NDArray[np.float64]) -> NDArray[np.uint8]:
    """Rounds positive numbers below 448 to 8-bit floats, which are the top bits of halves 256 times smaller."""
    return ((numbers / 256).astype(np.float16).view(np.uint16) + 64 >> 7).astype(np.uint8)


@cache
def deviation_at_unit_scale(kind: AnyKind) -> float:
    return float(decode(random_blocks(kind, 1 << 16, 1.0, np.random.default_rng(0)), kind).std())


def byte_spellings() -> list[str]:
    """Byte-level BPE spells a printable byte as itself, and moves the others to U+0100 and up."""
    hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    return [chr(0x100 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]


def invented_merges(count: int) -> Iterator[tuple[str, str]]:
    """Every lower-case word, with and without a space before it, the shortest first."""
    stems = deque([byte_spellings()[ord(" ")], *string.ascii_lowercase])
    for index in range(count):
        letter = string.ascii_lowercase[index % 26]
        yield stems[0], letter
        stems.append(stems[0] + letter)
        if letter == "z":
            stems.popleft()


def add_vocabulary(header: gguf.GGUFWriter, size: int, adds_bos: bool) -> None:
    """Token ids below 256 are bytes; the control tokens follow, then words."""
    tokens = [*byte_spellings(), *CONTROL_TOKENS]
    if size <= len(tokens):
        raise ValueError(f"A generated vocabulary needs more than {len(tokens)} tokens, not {size}.")
    merges = list(invented_merges(size - len(tokens)))
    tokens += [stem + letter for stem, letter in merges]
    header.add_tokenizer_model("gpt2")
    header.add_tokenizer_pre("smollm")
    header.add_token_list(tokens)
    header.add_token_types([gguf.TokenType.CONTROL if t in CONTROL_TOKENS else gguf.TokenType.NORMAL for t in tokens])
    header.add_token_merges([f"{stem} {letter}" for stem, letter in merges])
    header.add_bos_token_id(tokens.index("<|endoftext|>"))
    header.add_eos_token_id(tokens.index("<|im_end|>"))
    header.add_add_bos_token(adds_bos)
    header.add_chat_template(CHAT_TEMPLATE)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("manyslot bench model", description="Write a GGUF file with random weights.")
    parser.add_argument("shape", choices=ALL_SHAPES)
    parser.add_argument("path", type=Path)
    parser.add_argument("--quant", type=str.upper, choices=QUANTS, default="Q4_K_M")
    parser.add_argument("--layers", type=int, help="in place of the shape's own count")
    parser.add_argument("--vocabulary", type=int, help="likewise; with fewer layers, it keeps the output head's share")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    if options.seed < 0 or (options.layers is not None and options.layers < 1):
        parser.error("--layers must be at least 1, and --seed at least 0")
    if (options.layers or 0) > MOST_LAYERS:
        parser.error(f"--layers must be at most {MOST_LAYERS}: neither back end loads more")
    if options.vocabulary is not None and not 512 <= options.vocabulary <= 1 << 20:
        parser.error("--vocabulary must be from 512 to 1,048,576")
    sizes = {name: size for name, size in (("layers", options.layers), ("vocabulary_size", options.vocabulary)) if size}
    shape = replace(ALL_SHAPES[options.shape], **sizes) if sizes else options.shape
    try:
        write_random_model(options.path, shape, options.quant, seed=options.seed)
    except OSError as error:
        parser.exit(1, f"Cannot write {options.path}: {error.strerror}.\n")
    print(f"Wrote {options.path} ({options.path.stat().st_size / 2**20:,.0f} MiB).")


if __name__ == "__main__":
    main()
