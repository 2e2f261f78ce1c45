"""Reads a BERT or XLM-RoBERTa checkpoint folder, with what sentence-transformers keeps beside the weights."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Final

import gguf
from gguf import GGMLQuantizationType as Kind
from gguf import GGUFWriter, PoolingType
from gguf.utility import LocalTensor

from manyslot.native.convert.checkpoint import (
    CONFIG_FILE,
    OTHER_CONVERTER,
    Checkpoint,
    positive_number,
    read_json,
    read_text,
)
from manyslot.native.convert.encoder_tokenizer import add_encoder_tokenizer
from manyslot.native.errors import StartupError
from manyslot.native.files.encoder_keys import MOST_TOKENS_KEY, NORMALISES_KEY
from manyslot.native.files.gguf_writer import PlannedTensor

MODEL_TYPES: Final = ("bert", "xlm-roberta")
MODULES_FILE, POOLING_FILE, LIMITS_FILE = "modules.json", "1_Pooling/config.json", "sentence_bert_config.json"
ENCODER_FILES: Final = (MODULES_FILE, POOLING_FILE, LIMITS_FILE, "vocab.txt")
_POOLINGS: Final = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
_HEAD_NAMES: Final = {
    "pooler.dense": "cls",
    "classifier.dense": "cls",
    "classifier": "cls.output",
    "classifier.out_proj": "cls.output",
}
_UNUSED: Final = ("cls.", "lm_head.", "embeddings.position_ids", "embeddings.token_type_ids")
_POSITIONS: Final = "position_embd.weight"


def is_encoder(config: Path) -> bool:
    return read_json(config).get("model_type") in MODEL_TYPES


class BertCheckpoint(Checkpoint):
    default_quant = "Q8_0"  # fewer bits would save little memory, and move the vectors

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._config = config = read_json(path := folder / CONFIG_FILE)
        self.ranks = "ForSequenceClassification" in str(config.get("architectures"))
        labels = config.get("id2label")
        defects = {
            "describes weights that are already quantised": config.get("quantization_config"),
            f"asks for the activation {config.get('hidden_act')!r}": config.get("hidden_act", "gelu") != "gelu",
            "asks for other than learned positions": config.get("position_embedding_type", "absolute") != "absolute",
            "describes a decoder": config.get("is_decoder"),
            "describes a classifier of several labels, where a reranker has one score": self.ranks
            and not (isinstance(labels, dict) and len(labels) == 1),
        }
        if defect := next((defect for defect, applies in defects.items() if applies), None):
            raise StartupError(f"{path} {defect}, which does not convert. {OTHER_CONVERTER}")
        # RoBERTa's positions begin after its padding token's id.
        self._skipped_positions = 0 if config["model_type"] == "bert" else self._count("pad_token_id", 1) + 1

    def _count(self, key: str, default: int | None = None) -> int:
        return int(positive_number(self.folder / CONFIG_FILE, self._config, key, default))

    @cached_property
    def _model(self) -> Any:
        from manyslot.native.encoders.bert import Bert  # it loads the compiler, which finding a model does without

        return Bert(
            layers=self._count("num_hidden_layers"),
            width=self._count("hidden_size"),
            feed_forward_width=self._count("intermediate_size"),
            heads=self._count("num_attention_heads"),
            vocabulary=self._count("vocab_size"),
            positions=self._count("max_position_embeddings") - self._skipped_positions,
            token_types=self._count("type_vocab_size", 2),
            norm_epsilon=positive_number(self.folder / CONFIG_FILE, self._config, "layer_norm_eps", 1e-12),
            has_dense=self.ranks,
            labels=int(self.ranks),
        )

    @cached_property
    def weights(self) -> Mapping[str, LocalTensor]:
        stored = self.stored_tensors(self._model.layers)
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, self._model.layers)

        def gguf_name(name: str) -> str | None:
            module, _, part = name.removeprefix("bert.").removeprefix("roberta.").rpartition(".")
            if f"{module}.{part}".startswith(_UNUSED) or (module == "pooler.dense" and not self._uses_pooler):
                return None
            part = {"gamma": "weight", "beta": "bias"}.get(part, part)
            return f"{_HEAD_NAMES.get(module) or names.get_name(module)}.{part}"

        with_skipped = replace(self._model, positions=self._model.positions + self._skipped_positions)
        return self.checked(stored, gguf_name, with_skipped.tensor_shapes())

    @property
    def _uses_pooler(self) -> bool:
        """RoBERTa's classifier has a dense layer of its own."""
        return self.ranks and not self._skipped_positions

    def tensors(self, matrix_kind: Kind) -> list[PlannedTensor]:
        planned = []
        for name, shape in self._model.tensor_shapes().items():
            is_large = len(shape) == 2 and name not in (_POSITIONS, "token_types.weight", "cls.output.weight")
            kind, skipped = matrix_kind if is_large else Kind.F32, self._skipped_positions * (name == _POSITIONS)
            planned.append(PlannedTensor(name, shape, kind, self.encoded_rows(self.weights[name], kind, skipped)))
        return planned

    def header(self, name: str) -> GGUFWriter:
        model, header = self._model, GGUFWriter(None, "bert")
        header.add_name(name)
        header.add_block_count(model.layers)
        header.add_context_length(model.positions)
        header.add_embedding_length(model.width)
        header.add_feed_forward_length(model.feed_forward_width)
        header.add_head_count(model.heads)
        header.add_layer_norm_eps(model.norm_epsilon)
        header.add_causal_attention(False)
        header.add_token_type_count(model.token_types)
        self._add_readout(header)
        limits = read_json(self.folder / LIMITS_FILE) if (self.folder / LIMITS_FILE).exists() else {}
        most_tokens = int(positive_number(self.folder / LIMITS_FILE, limits, "max_seq_length", model.positions))
        if most_tokens < model.positions:
            header.add_uint32(MOST_TOKENS_KEY, most_tokens)
        add_encoder_tokenizer(header, self.folder, model.vocabulary, lowers_case=bool(limits.get("do_lower_case")))
        return header

    def _add_readout(self, header: GGUFWriter) -> None:
        """As in sentence-transformers, a plain checkpoint takes the mean."""
        if self.ranks:
            header.add_pooling_type(PoolingType.RANK)
        elif not (self.folder / MODULES_FILE).exists():
            header.add_pooling_type(PoolingType.MEAN)
        else:
            header.add_bool(NORMALISES_KEY, "Normalize" in _read_modules(self.folder / MODULES_FILE))
            header.add_pooling_type(_read_pooling(self.folder / POOLING_FILE))


def _read_modules(path: Path) -> list[str]:
    try:
        modules = [module["type"].rpartition(".")[2] for module in json.loads(read_text(path))]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartupError(f"{path} is malformed ({error!r}). Download it again.") from error
    if modules not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise StartupError(
            f"{path} lists the modules {', '.join(modules)}, but only Transformer, Pooling and Normalize convert. "
            "Choose another model."
        )
    return modules


def _read_pooling(path: Path) -> PoolingType:
    config = read_json(path)
    flagged = [key.split("_", 2)[2] for key, value in config.items() if key.startswith("pooling_mode_") and value]
    modes = config.get("pooling_mode") or [mode.removesuffix("_tokens").removesuffix("_token") for mode in flagged]
    mode = "+".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if mode not in _POOLINGS:
        raise StartupError(f"{path} pools by {mode!r}, but only mean, cls and lasttoken convert. Choose another model.")
    return _POOLINGS[mode]
