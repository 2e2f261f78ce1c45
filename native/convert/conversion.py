"""Converts a checkpoint folder once, and finds the result again in the cache."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Final

import gguf
from gguf import GGMLQuantizationType as Kind

from manyslot.native.convert.bert_checkpoint import ENCODER_FILES, BertCheckpoint, is_encoder
from manyslot.native.convert.checkpoint import CONFIG_FILE, Checkpoint
from manyslot.native.convert.llama_checkpoint import LlamaCheckpoint
from manyslot.native.convert.quantiser import quantise
from manyslot.native.convert.tokenizer import TOKENIZER_FILES
from manyslot.native.errors import StartupError
from manyslot.native.files.atomic import appearing_whole
from manyslot.native.files.cache_folder import cache_directory
from manyslot.native.files.gguf_writer import write_gguf

# Raise this whenever the same checkpoint would convert to different bytes, as after a new llama.cpp quantiser.
FORMAT_VERSION: Final = 1
VERSION_KEY: Final = "manyslot.converter.version"

FORMER_DEFAULT_QUANT: Final = "Q4_0"
FLOAT_TYPES: Final = {
    "F16": gguf.LlamaFileType.MOSTLY_F16,
    "BF16": gguf.LlamaFileType.MOSTLY_BF16,
    "F32": gguf.LlamaFileType.ALL_F32,
}
QUANTS: Final = (
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"),
    *("Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K", "IQ4_NL", "IQ4_XS"),
    *FLOAT_TYPES,
)

logger = logging.getLogger(__name__)


def open_checkpoint(folder: Path) -> Checkpoint:
    """Refuses a config that does not convert. The other files need not be there yet."""
    return BertCheckpoint(folder) if is_encoder(folder / CONFIG_FILE) else LlamaCheckpoint(folder)


def side_files(checkpoint: Checkpoint) -> tuple[str, ...]:
    """Names the files beside the config and the weights that count, if a checkpoint has them."""
    return TOKENIZER_FILES + ENCODER_FILES if isinstance(checkpoint, BertCheckpoint) else TOKENIZER_FILES


def checked_quant(quant: str | None, default: str = Checkpoint.default_quant) -> str:
    name = (quant or default).upper()
    if name not in QUANTS:
        raise StartupError(f"A checkpoint cannot be converted to {quant!r}. Choose one of {', '.join(QUANTS)}.")
    return name


def converted(folder: Path, name: str, quant: str | None = None) -> Path:
    """The GGUF file of the checkpoint in `folder`, from the cache unless one of the checkpoint's files has changed."""
    if found := already_converted(folder, name, quant):
        return found
    checkpoint = open_checkpoint(folder)
    quant = checked_quant(quant, checkpoint.default_quant)
    target = place_in_cache(checkpoint, name, quant)
    home = target.parent
    try:
        home.mkdir(parents=True, exist_ok=True)
        with one_at_a_time(home):
            if not target.exists():
                convert(checkpoint, name, quant, target)
    except OSError as error:
        raise StartupError(
            f"Cannot convert {folder} into {home}: {error}. Make room there, or set MANYSLOT_CACHE to another folder."
        ) from error
    return target


def already_converted(folder: Path, name: str, quant: str | None) -> Path | None:
    checkpoint = open_checkpoint(folder)
    wanted = checked_quant(quant, checkpoint.default_quant)
    if os.path.exists(path := place_in_cache(checkpoint, name, wanted)):
        return path
    had_former_default = not quant and isinstance(checkpoint, LlamaCheckpoint)
    if had_former_default and os.path.exists(path := place_in_cache(checkpoint, name, FORMER_DEFAULT_QUANT)):
        logger.warning("using the Q4_0 file converted earlier. Q4_K_M answers better: add :Q4_K_M to the model's name.")
        return path
    return None


def place_in_cache(checkpoint: Checkpoint, name: str, quant: str) -> Path:
    home = cache_directory() / "models" / f"v{FORMAT_VERSION}" / f"{name}-{identity(checkpoint)}"
    return home / f"{name}-{quant}.gguf"


def identity(checkpoint: Checkpoint) -> str:
    digest = hashlib.sha256()
    others = (checkpoint.folder / name for name in (CONFIG_FILE, *side_files(checkpoint)))
    for path in (*checkpoint.weight_files, *others):
        if path.exists():
            status = path.stat()
            digest.update(repr((str(path.resolve()), status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()[:12]


@contextmanager
def one_at_a_time(folder: Path) -> Iterator[None]:
    from filelock import FileLock, Timeout  # a slow import, which a start from the cache does without

    lock = FileLock(folder / ".lock")
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        logger.info("waiting for another process that is converting this checkpoint")
        held = lock.acquire()
    with held:
        for left_by_a_killed_run in folder.glob("*.partial"):
            left_by_a_killed_run.unlink()
        yield


def convert(checkpoint: Checkpoint, name: str, quant: str, target: Path) -> None:
    # The quantiser reads floats in the checkpoint's own precision, so that weights are rounded only once.
    float_kind = Kind[quant] if quant in FLOAT_TYPES else checkpoint.stored_kind
    tensors = checkpoint.tensors(float_kind)
    header = checkpoint.header(os.fsencode(name).decode(errors="replace"))
    header.add_uint32(VERSION_KEY, FORMAT_VERSION)
    header.add_file_type(FLOAT_TYPES[float_kind.name])
    header.add_quantization_version(gguf.GGML_QUANT_VERSION)
    logger.info("converting %s to %s, once; it is kept as %s", name, quant, target)
    with appearing_whole(target) as partial:
        if quant in FLOAT_TYPES:
            write_gguf(partial, header, tensors, progress_log("converting"))
            return
        floats = target.with_suffix(".floats.partial")
        try:
            write_gguf(floats, header, tensors, progress_log("converting"))
            quantise(floats, partial, quant, progress_log("quantising"))
        finally:
            floats.unlink(missing_ok=True)


def progress_log(activity: str) -> Callable[[float], None]:
    """Lines, not a bar: they read as well in a service's log as on a terminal."""
    logged_percent = 0

    def report(fraction: float) -> None:
        nonlocal logged_percent
        if (percent := int(fraction * 5) * 20) > logged_percent:
            logged_percent = percent
            logger.info("%s: %d%%", activity, percent)

    return report
