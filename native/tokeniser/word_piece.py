"""Prepares a text as BERT's own tokenizer does, where llama.cpp's WordPiece would give the model other tokens.

llama.cpp strips accents by keeping the first code point of each decomposed character, and by dropping every mark. That
loses the vowels of Korean and of Indic scripts. It also spells out words that BERT takes as unknown for their length.
"""

import re
import unicodedata
from typing import Final

STRIPS_ACCENTS_KEY: Final = "tokenizer.ggml.normalizer.strip_accents"
LOWERS_CASE_KEY: Final = "tokenizer.ggml.normalizer.lowercase"
_LETTER: Final = r"[^\W_\u3400-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f]"  # a Chinese character is a word by itself
_OVERLONG_WORD: Final = re.compile(rf"(?<!{_LETTER}){_LETTER}{{101,}}")
_UNKNOWN_WORD: Final = "\N{OLD PERSIAN SIGN XA}"  # a letter that vocabularies lack


def prepared(data: bytes, strips_accents: bool) -> bytes:
    text = data.decode()
    if strips_accents and not text.isascii():
        text = "".join(each for each in unicodedata.normalize("NFD", text) if unicodedata.category(each) != "Mn")
    return _OVERLONG_WORD.sub(_UNKNOWN_WORD, text).encode()
