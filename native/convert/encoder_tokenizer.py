"""Translates an encoder's tokenizer, WordPiece or Unigram, into GGUF metadata."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, TokenType

from manyslot.native.convert.checkpoint import OTHER_CONVERTER, read_json, read_text
from manyslot.native.convert.tokenizer import SPACE_MARK, Token, added_token, malformed_tokenizer, padded
from manyslot.native.errors import StartupError
from manyslot.native.tokeniser.word_piece import LOWERS_CASE_KEY, STRIPS_ACCENTS_KEY

Json = Mapping[str, Any]


def add_encoder_tokenizer(header: GGUFWriter, folder: Path, vocabulary_size: int, *, lowers_case: bool) -> None:
    """`lowers_case` says that texts are in lower case before the tokenizer sees them."""
    with malformed_tokenizer(folder):
        description, config = (
            read_json(folder / name) if (folder / name).exists() else {}
            for name in ("tokenizer.json", "tokenizer_config.json")
        )
        model = description.get("model", {})
        if "unk_id" in model and not lowers_case:
            tokens = _add_unigram(header, description, folder)
        elif model.get("continuing_subword_prefix") == "##" or (not model and (folder / "vocab.txt").exists()):
            tokens = _add_word_piece(header, description, config, folder, lowers_case)
        else:
            raise StartupError(f"{folder} has no WordPiece or Unigram tokenizer that converts. {OTHER_CONVERTER}")
        added = {entry["id"]: added_token(entry) for entry in description.get("added_tokens", [])}
        unknown = {index: token for index, token in tokens.items() if token.kind is TokenType.UNKNOWN}
        listed = padded(tokens | added | unknown, added, vocabulary_size, folder)
        header.add_tokenizer_pre("default")
        header.add_token_list([token.text for token in listed])
        header.add_token_types([token.kind for token in listed])
        if "unk_id" in model:
            header.add_token_scores([token.score for token in listed])


def _add_word_piece(
    header: GGUFWriter, description: Json, config: Json, folder: Path, lowers_case: bool
) -> dict[int, Token]:
    if description:
        ids = description["model"]["vocab"]
    else:
        lines = read_text(folder / "vocab.txt").replace("\r\n", "\n").removesuffix("\n").split("\n")
        ids = {text: index for index, text in enumerate(lines)}
    # GGUF marks the pieces that begin a word, where WordPiece marks the others.
    tokens = {
        i: Token(text[2:] if text.startswith("##") and text[2:] else SPACE_MARK + text) for text, i in ids.items()
    }
    special = {}
    for role in ("cls", "sep", "unk", "pad", "mask"):
        named = config.get(f"{role}_token") or f"[{role.upper()}]"
        if (text := named["content"] if isinstance(named, dict) else named) in ids:
            special[role], tokens[ids[text]] = ids[text], Token(text, TokenType.CONTROL)
    header.add_tokenizer_model("bert")
    header.add_bos_token_id(special["cls"])
    header.add_sep_token_id(special["sep"])
    header.add_unk_token_id(special["unk"])
    header.add_pad_token_id(special.get("pad", special["unk"]))
    header.add_mask_token_id(special.get("mask", special["unk"]))
    _end_texts_with(header, special["sep"], parted_by_two=False)
    normaliser = description.get("normalizer") or {}
    is_uncased = bool(config.get("do_lower_case", normaliser.get("lowercase", True)))
    strips_accents = config.get("strip_accents", normaliser.get("strip_accents"))
    header.add_bool(LOWERS_CASE_KEY, is_uncased or lowers_case)
    header.add_bool(STRIPS_ACCENTS_KEY, is_uncased if strips_accents is None else strips_accents)
    return tokens


def _add_unigram(header: GGUFWriter, description: Json, folder: Path) -> dict[int, Token]:
    model, normaliser = description["model"], description["normalizer"] or {"normalizers": []}
    tokens = {index: Token(text, score=score) for index, (text, score) in enumerate(model["vocab"])}
    tokens[model["unk_id"]] = tokens[model["unk_id"]]._replace(kind=TokenType.UNKNOWN)
    for step in normaliser.get("normalizers", [normaliser]):
        if step["type"] == "Precompiled":
            header.add_precompiled_charsmap(base64.b64decode(step["precompiled_charsmap"]))
        elif step["type"] != "Strip" and step.get("pattern") != {"Regex": " {2,}"}:  # llama.cpp does these two anyway
            raise StartupError(f"{folder} normalises text by {step['type']}, which does not convert. {OTHER_CONVERTER}")
    ids = {token.text: index for index, token in tokens.items()}
    header.add_tokenizer_model("t5")
    header.add_add_space_prefix(True)
    header.add_remove_extra_whitespaces(True)
    header.add_bos_token_id(ids["<s>"])
    header.add_sep_token_id(ids["</s>"])
    header.add_unk_token_id(model["unk_id"])
    header.add_pad_token_id(ids["<pad>"])
    _end_texts_with(header, ids["</s>"], parted_by_two=True)
    return tokens


def _end_texts_with(header: GGUFWriter, token: int, *, parted_by_two: bool) -> None:
    """RoBERTa puts two such tokens between a query and a document, and BERT one."""
    header.add_eos_token_id(token)
    header.add_add_bos_token(True)
    header.add_add_eos_token(True)
    header.add_bool("tokenizer.ggml.add_sep_token", parted_by_two)
