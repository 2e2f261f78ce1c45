"""What a user may choose about the native back end. Importing this loads no compiler."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

ISA_NAMES = ("auto", "amx", "avx512-vnni", "avx-vnni", "avx512bw", "avx2", "arm-i8mm", "arm-dotprod", "portable")
# Larger passes are no faster, and their buffers leave the caches.
LARGEST_PASS_TOKENS = 256


@dataclass(frozen=True)
class NativeSettings:
    pool_tokens: int = 0  # 0 sizes the pool from memory
    slots: int = 128
    sequence_tokens: int = 0  # the most that one request may hold; 0 is the trained context
    snapshot_bytes: int = 8 << 30  # lowered to what fits
    full_windows: bool = False  # window layers keep all their KV
    pass_tokens: int = 512
    threads: int = -1
    cpus: frozenset[int] | None = None
    numa: str | None = None
    isa: str = "auto"
    key_type: str = "i16"
    value_type: str = "i16"
    draft_key_type: str = "i16"
    draft_value_type: str = "i16"
    lock_memory: bool = False
    rope: Mapping[str, Any] = field(default_factory=dict)  # fields of `Rope`, in place of the model's

    @property
    def most_pass_tokens(self) -> int:
        return min(self.pass_tokens, LARGEST_PASS_TOKENS)
