"""A model's own keys in a GGUF header: checked as they are read, so that those never read can be refused."""

import math
from typing import Any

import numpy as np

from manyslot.native.gguf_file import GgufFile
from manyslot.slots.errors import StartupError

LARGEST_SIZE = 1 << 24
# None of these changes llama.cpp's logits for a family that does not read it.
HARMLESS = {
    *("vocab_size", "pooling_type", "tensor_data_layout", "feed_forward_length"),
    *("attention.sliding_window", "attention.sliding_window_pattern", "rope.freq_base_swa"),
    *("rope.scaling.finetuned", "rope.scaling.factor", "rope.scale_linear"),
}
# These change nothing at this value; any other key changes nothing at 0.
NEUTRAL = {"attention.causal": 1, "expert_gating_func": 1, "expert_group_count": 1, "expert_group_used_count": 1}
ROTATED_WEIGHTS = "prism.hadamard.version"  # of any family: its matrices expect transformed inputs


class Unsupported(StartupError):
    """The file may well be sound, and is llama.cpp's to run."""

    def __init__(self, feature: str) -> None:
        super().__init__(f"The native engine cannot run a model that {feature}")


class ModelSettings:
    """As in llama.cpp, a key that has a default takes it when it is 0."""

    def __init__(self, file: GgufFile, family: str) -> None:
        self._file, self._prefix, self._read = file, f"{family}.", set[str]()

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return self._file.metadata.get(self._prefix + key, default)

    def count(self, key: str, default: int | None = None) -> int:
        return int(self._number(key, default, (int,), LARGEST_SIZE + 1))

    def real(self, key: str, default: float | None = None) -> float:
        return float(self._number(key, default, (int, float), math.inf))

    def _number(self, key: str, default: float | None, kinds: tuple[type, ...], bound: float) -> Any:
        value = self.get(key, 0)
        if isinstance(value, np.ndarray):
            raise Unsupported(f"sets {self._prefix}{key} layer by layer")
        if type(value) in kinds and value == 0 and default is not None:
            return default
        if type(value) not in kinds or not 0 < value < bound:
            raise self._file.error(f"is damaged: {self._prefix}{key} is missing or out of range")
        return value

    def refuse_unread(self) -> None:
        for name, value in self._file.metadata.items():
            key = name.removeprefix(self._prefix)
            is_unread = key != name and key not in self._read and key not in HARMLESS
            is_neutral = isinstance(value, int | float) and value == NEUTRAL.get(key, 0)
            if (is_unread and not is_neutral) or name == ROTATED_WEIGHTS:
                raise Unsupported(f"sets {name[:80]!r}, without which it would run wrongly")
