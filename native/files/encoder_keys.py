"""The keys in which our converter keeps what sentence-transformers knows of a model, and GGUF has no key for."""

from typing import Final

MOST_TOKENS_KEY: Final = "manyslot.encoder.max_tokens"  # its makers' limit for an input, if below its positions
NORMALISES_KEY: Final = "manyslot.encoder.normalize"
