"""What the server knows of the model, from the keys of its file and the flags that replace them."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

import numpy as np
from gguf import LlamaFileType
from numpy.typing import NDArray

from manyslot.native.errors import StartupError
from manyslot.native.files.encoder_keys import NORMALISES_KEY
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.runtime.decoding import decode
from manyslot.native.tokeniser.llama_library import Override
from manyslot.server.flags.config import Config
from manyslot.slots.request import Pooling

_POOLINGS: Final = {"1": "mean", "2": "cls", "3": "last", "4": "rank"}
CLASSIFIER: Final = "cls.output.weight"
_ENCODERS: Final = (  # as general.architecture names them
    *("bert", "nomic-bert", "nomic-bert-moe", "jina-bert-v2", "jina-bert-v3", "neo-bert", "eurobert", "modern-bert"),
    *("gemma-embedding", "gemma-embedding2"),
)
_SAMPLING_KEYS: Final = {  # under general.sampling, with their names in a request
    **{name: name for name in ("top_k", "top_p", "min_p", "xtc_probability", "xtc_threshold")},
    **{name: name for name in ("mirostat", "mirostat_tau", "mirostat_eta")},
    "temp": "temperature",
    "penalty_last_n": "repeat_last_n",
    "penalty_repeat": "repeat_penalty",
    "sequence": "samplers",
}


@dataclass(frozen=True)
class ModelFacts:
    name: str  # the `model` of replies
    aliases: tuple[str, ...]
    path: str
    metadata: Mapping[str, Any]  # the GGUF's keys, such as tokenizer.chat_template
    file_type: str
    trained_tokens: int
    embedding_width: int
    parameters: int
    weight_bytes: int
    pooling: Pooling
    is_encoder: bool = False  # it reads each input whole, and generates nothing
    embeds: bool = False  # the embedding routes are on
    ranks: bool = False  # its classifier turns the pooled row into a score
    classifier: NDArray[np.float32] | None = None  # a decoder's, by labels; an encoder's is in its engine
    embedding_norm: int = 2  # as --embd-normalize

    def request_defaults(self) -> dict[str, Any]:
        """Gives the sampling that the model's makers recommend, as the body that would ask for it."""
        found = {field: self.metadata.get(f"general.sampling.{key}") for key, field in _SAMPLING_KEYS.items()}
        return {field: value.split(";") if isinstance(value, str) else value for field, value in found.items()}


def apply_overrides(file: GgufFile, overrides: Sequence[Override]) -> None:
    """Applies --override-kv to our copy of the keys, and refuses what llama.cpp would pass over in its own."""
    for key, value in dict(overrides).items():
        stored = file.metadata.get(key, value)
        if not isinstance(stored, int | float | str):
            raise StartupError(f"--override-kv cannot replace {key}, which is a list in this file. Start without it.")
        if type(stored) is not type(value):
            kind, given = type(stored).__name__, type(value).__name__
            raise StartupError(f"--override-kv {key}: expected {kind} but got {given}. Write {key}={kind}:VALUE.")
    file.metadata = {**file.metadata, **dict(overrides)}


def read_facts(file: GgufFile, config: Config) -> ModelFacts:
    aliases = tuple(sorted(set(config.aliases))) or (_as_text(config.hf_repo or config.model or file.path),)
    pooling, ranks = read_pooling(file, config)
    own_norm = -1 if file.metadata.get(NORMALISES_KEY) is False else 2
    return ModelFacts(
        name=aliases[0],
        aliases=aliases,
        path=_as_text(file.path),
        metadata=file.metadata,
        file_type=_file_type_name(file.metadata.get("general.file_type")),
        trained_tokens=_size(file, "context_length"),
        embedding_width=_size(file, "embedding_length"),
        parameters=sum(math.prod(tensor.shape) for tensor in file.tensors.values()),
        weight_bytes=file.weight_bytes,
        pooling=pooling,
        is_encoder=is_encoder(file),
        embeds=config.embeddings or is_encoder(file) or ranks or _own_pooling(file) is not None,
        ranks=ranks,
        classifier=_read_classifier(file) if ranks and not is_encoder(file) else None,
        embedding_norm=own_norm if config.embd_normalize is None else config.embd_normalize,
    )


def read_pooling(file: GgufFile, config: Config) -> tuple[Pooling, bool]:
    """Also says whether the model ranks. A classifier reads an encoder's first token, and a decoder's last."""
    has_classifier = any(name in file.tensors for name in (CLASSIFIER, "cls.weight"))
    pooling = "rank" if config.reranking else config.pooling or _own_pooling(file)
    if (pooling := pooling or ("rank" if has_classifier and is_encoder(file) else "none")) != "rank":
        return Pooling(pooling), False
    if not (has_classifier if is_encoder(file) else CLASSIFIER in file.tensors and "cls.weight" not in file.tensors):
        raise file.error(
            "has no classifier, so it cannot rank. Serve a reranker, or start with --pooling mean and without --rerank"
        )
    return Pooling.CLS if is_encoder(file) else Pooling.LAST, True


def _read_classifier(file: GgufFile) -> NDArray[np.float32]:
    tensor = file.tensors[CLASSIFIER]
    if tensor.shape != (2, _size(file, "embedding_length")):
        raise file.error("has a classifier of other labels than yes and no. Start with --pooling last, for embeddings")
    return decode(file.read(tensor), tensor.kind).reshape(tensor.shape)


def _own_pooling(file: GgufFile) -> str | None:
    return _POOLINGS.get(str(file.metadata.get(file.own_key("pooling_type"))))


def is_encoder(file: GgufFile) -> bool:
    return str(file.metadata.get("general.architecture")) in _ENCODERS


def needs_token_types(file: GgufFile, config: Config) -> bool:
    """A BERT reranker tells the document from the query by its tokens' type. llama.cpp gives all the first."""
    types = file.tensors.get("token_types.weight")
    is_bert = file.metadata.get("general.architecture") == "bert"
    return is_bert and types is not None and math.prod(types.shape[:-1]) > 1 and read_pooling(file, config)[1]


def _as_text(path: str | Path) -> str:
    """A path may hold any bytes, but JSON only text."""
    return os.fsencode(path).decode(errors="replace")


def _size(file: GgufFile, name: str) -> int:
    value = file.metadata.get(key := file.own_key(name))
    if not isinstance(value, int) or value < 1:
        raise file.error(f"gives no {key}, so it is not a language model. Use another file")
    return value


def _file_type_name(number: Any) -> str:
    """Spells it as llama.cpp does, such as `Q4_K - Medium`."""
    name = next((kind.name for kind in LlamaFileType if isinstance(number, int) and kind == number), "unknown")
    name = name.removeprefix("MOSTLY_").replace("ALL_", "all ")
    return name.replace("_K_S", "_K - Small").replace("_K_M", "_K - Medium").replace("_K_L", "_K - Large")
