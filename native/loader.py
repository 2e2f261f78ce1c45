"""Finds a file's family, and accepts the model only if the native back end would use all that llama.cpp does."""

import math
from collections.abc import Callable
from importlib import import_module
from pkgutil import walk_packages

from manyslot.native import models
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.files.keys import Keys, Unsupported
from manyslot.native.kernels.matmul.formats import FORMATS
from manyslot.native.layers.forward import tensor_name
from manyslot.native.layers.model import EMBEDDING, Model
from manyslot.native.layers.rope import DIVISORS, LONG_DIVISORS, SHORT_DIVISORS
from manyslot.native.runtime.file_rows import stays_in_file
from manyslot.native.runtime.weights import ROUTER_INPUT_SCALE, scale_name
from manyslot.native.settings import NativeSettings

MOST_ROWS = 1 << 23  # so that an operation's tiles can be counted
# They calibrate 4-bit activations and an 8-bit float KV cache, so llama.cpp's CPU back end ignores them too.
UNUSED_SCALES = (".input_scale", ".k_scale", ".v_scale")
ROTATED_WEIGHTS = "prism.hadamard.version"  # of any family: its matrices expect transformed inputs


def families() -> dict[str, str]:
    """Gives each family's module."""
    modules = walk_packages(models.__path__, f"{models.__name__}.")
    return {module.name.rpartition(".")[2]: module.name for module in modules if not module.ispkg}


def describe(keys: Keys) -> Model:
    """The model as its family describes it, unchecked."""
    if (family := keys.architecture.replace("-", "_")) not in families():
        raise Unsupported(f"has the architecture {keys.architecture!r}")
    if (name := tensor_name(EMBEDDING)) not in keys.tensors:
        raise keys.error(f"lacks the tensor {name}, so it holds no model. Download or convert it again")
    model: Model = import_module(families()[family]).describe(keys)
    return model


def read_model(
    file: GgufFile, settings: NativeSettings | None = None, describe: Callable[[Keys], Model] = describe
) -> Model:
    if "general.architecture" not in file.metadata:
        raise file.error("names no architecture, so it holds no model. Download or convert it again")
    shapes = {name: tensor.shape for name, tensor in file.tensors.items()}
    model = describe(keys := Keys(file.metadata, shapes, file.error, settings or NativeSettings()))
    if ROTATED_WEIGHTS in file.metadata:
        keys.obstacles.append(f"sets {ROTATED_WEIGHTS!r}, without which it would run wrongly")
    if obstacles := keys.obstacles or [feature for feature, holds in limits(file, model).items() if not holds]:
        raise Unsupported(obstacles[0])
    check_tensors(file, model)
    return model


def limits(file: GgufFile, model: Model) -> dict[str, bool]:
    tokens = file.metadata.get("tokenizer.ggml.tokens")
    rows = [sum(math.prod(shape[:-1]) for shape in part.tensors().values()) for part in model.parts]
    rows += [shape[0] for name, shape in model.tensor_shapes().items() if not stays_in_file(file, name)]
    return {
        "has no layer of attention": bool(model.attention),
        **{feature: False for part in model.parts for feature, holds in part.limits().items() if not holds},
        f"has {model.vocabulary:,} embeddings for another number of tokens": model.vocabulary > 0
        and (tokens is None or (hasattr(tokens, "__len__") and len(tokens) == model.vocabulary)),
        f"has over {MOST_ROWS:,} rows in a matrix": max(rows) <= MOST_ROWS,
    }


def _as_matrix(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape if len(shape) > 1 else (1, *shape)


def check_tensors(file: GgufFile, model: Model) -> None:
    shapes = model.tensor_shapes()
    if ropes := [mixer.rope for mixer in model.attention.values()]:
        # A file may hold divisors that no layer takes, such as LongRoPE's other set.
        unused = file.tensors.keys() & {DIVISORS, SHORT_DIVISORS, LONG_DIVISORS}
        shapes |= dict.fromkeys(unused, (next((rope.dimensions for rope in ropes if rope.dimensions), 0) // 2,))
        shapes |= {rope.divisors: (rope.dimensions // 2,) for rope in ropes if rope.divisors}
    matrices = {name: shape for name, shape in shapes.items() if len(shape) > 1 and name.endswith(".weight")}
    scales = {scale_name(name): shape[:-2] or (1,) for name, shape in matrices.items() if EMBEDDING not in name}
    scales = {name: shape for name, shape in scales.items() if not name.endswith(ROUTER_INPUT_SCALE)}
    shapes |= {name: shape for name, shape in scales.items() if name in file.tensors}
    known = {*shapes, *model.spare_tensors, *map(scale_name, model.spare_tensors)}
    if unknown := [name for name in file.tensors if name not in known and not name.endswith(UNUSED_SCALES)]:
        raise Unsupported(f"has the tensor {min(unknown)[:80]!r}, without which it would run wrongly")
    for name, shape in shapes.items():
        if name not in file.tensors and name.endswith(".bias"):
            raise Unsupported("has biases in only some places")
        if (tensor := file.tensors.get(name)) is None:
            raise file.error(f"lacks the tensor {name}. Download or convert it again")
        # The converter may write one row as a matrix, and the quantiser writes it as a vector.
        if _as_matrix(tensor.shape) != _as_matrix(shape):
            raise file.error(f"is damaged: tensor {name} has the shape {tensor.shape}, not {shape}")
        if tensor.kind not in FORMATS:
            raise Unsupported(f"stores {name} as {tensor.kind.name}")
