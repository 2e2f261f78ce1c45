"""Refuses the damaged vocabularies that llama.cpp would answer by aborting, at once or at some later text."""

import re
from typing import Final

import numpy as np
from gguf import TokenType

from manyslot.native.files.gguf_file import GgufPart, Strings

BYTE_SPELLING: Final = re.compile(rb"<0x[0-9A-F]{2}>")
BLANK: Final = "▁".encode()  # how SentencePiece spells a space
CURE: Final = "Download or convert it again"


def check_vocabulary(file: GgufPart) -> None:
    """What is absent or of the wrong type is left to llama.cpp, which names it."""
    tokens, kinds = (file.metadata.get(f"tokenizer.ggml.{key}") for key in ("tokens", "token_type"))
    if not isinstance(tokens, Strings):
        return
    spellings = [spelling.partition(b"\0")[0] for spelling in tokens.encoded()]  # llama.cpp reads C strings
    known: set[bytes] = set()
    for token, spelling in enumerate(spellings):
        if spelling and spelling in known:
            raise file.error(f"is damaged: token {token} repeats the spelling {spelling[:80]!r}. {CURE}")
        known.add(spelling)
    is_byte = kinds[: len(spellings)] == TokenType.BYTE if isinstance(kinds, np.ndarray) else False
    byte_tokens = np.flatnonzero(is_byte).tolist()
    model = str(file.metadata.get("tokenizer.ggml.model"))
    if model == "bert" and byte_tokens:
        raise file.error(f"is damaged: its WordPiece vocabulary has a byte token, {byte_tokens[0]}. {CURE}")
    if model == "gpt2" and str(file.metadata.get("tokenizer.ggml.pre")) == "whitespace":
        raise file.error(f"is damaged: its byte-level vocabulary is split as 'whitespace', which keeps spaces. {CURE}")
    if model != "llama":
        return
    for token in byte_tokens:
        if not BYTE_SPELLING.fullmatch(spellings[token]):
            raise file.error(f"is damaged: byte token {token} is spelt {spellings[token][:80]!r}. {CURE}")
    if len(byte_tokens) < 256 and BLANK not in known:
        raise file.error(f"is damaged: no token spells a space. {CURE}")
