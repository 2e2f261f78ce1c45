"""Which GGUF file of a repository is the model, by the pinned llama.cpp's rules."""

import re
from collections.abc import Iterable
from typing import Final

PREFERRED_QUANTS: Final = ("Q4_K_M", "Q8_0")
SHARD: Final = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
# Projectors, importance matrices and draft heads. Case matters: `Qwen-MTP-Q8_0.gguf` is a whole model.
COMPANIONS: Final = ("mmproj", "imatrix", "mtp-", "dflash-", "eagle3-", "dspark-")


def gguf_models(listing: Iterable[str]) -> list[str]:
    """In the listing's order. A split model is represented by its first shard."""
    return [
        file
        for file in listing
        if file.endswith(".gguf")
        and not any(word in file.rpartition("/")[2] for word in COMPANIONS)
        and shards_of(file)[0] == file
    ]


def choose_gguf(models: list[str], quant: str) -> str | None:
    # A whole word: F16 is not BF16, and Q4_0 is not Q4_0_8_8.
    patterns = [rf"(^|[/.-]){re.escape(wanted)}[.-]" for wanted in ([quant] if quant else PREFERRED_QUANTS)]
    # Where llama.cpp would give up, a quant may also follow an underscore, or name a folder.
    patterns.append(rf"(^|[/._-]){re.escape(quant)}[/.-]" if quant else "")
    return next((model for pattern in patterns for model in models if re.search(pattern, model, re.IGNORECASE)), None)


def shards_of(file: str) -> list[str]:
    if not (shard := SHARD.search(file)) or int(shard[2]) < 2:
        return [file]
    return [SHARD.sub(f"-{number:05}-of-{shard[2]}.gguf", file) for number in range(1, int(shard[2]) + 1)]
