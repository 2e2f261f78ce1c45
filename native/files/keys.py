"""A model's own keys in a GGUF header, checked as they are read."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from manyslot.native.errors import StartupError
from manyslot.native.settings import NativeSettings

LARGEST_SIZE, MOST_LAYERS = 1 << 24, 512


class Unsupported(StartupError):
    """The file may well be sound, and is llama.cpp's to run."""

    def __init__(self, feature: str) -> None:
        super().__init__(f"The native engine cannot run a model that {feature}")


@dataclass(frozen=True)
class Keys:
    """Keys are named without their architecture. As in llama.cpp, one that has a default takes it when it is 0."""

    metadata: Mapping[str, Any]
    tensors: Mapping[str, tuple[int, ...]]  # their shapes
    error: Callable[[str], StartupError]
    settings: NativeSettings = field(default_factory=NativeSettings)  # flags may replace RoPE's keys
    obstacles: list[str] = field(default_factory=list)  # why the model, though described, would not run natively

    @property
    def architecture(self) -> str:
        return str(self.metadata["general.architecture"])[:40]

    @property
    def layers(self) -> int:
        return min(self.count("block_count"), MOST_LAYERS)

    @property
    def width(self) -> int:
        return self.count("embedding_length")

    def get(self, key: str, default: Any = None) -> Any:
        return self.metadata.get(f"{self.architecture}.{key}", default)

    def count(self, key: str, default: int | None = None) -> int:
        return int(self._number(key, self.get(key, 0), default, (int,), LARGEST_SIZE + 1))

    def counts(self, key: str) -> list[int]:
        """One for each layer, whether the file has an array of them or a single count."""
        if not isinstance(values := self.get(key), np.ndarray):
            return [self.count(key)] * self.layers
        if len(values) != self.layers:
            raise self.error(f"is damaged: {self.architecture}.{key} does not match its layers")
        return [self._number(key, value, None, (int,), LARGEST_SIZE + 1) for value in values.tolist()]

    def real(self, key: str, default: float | None = None) -> float:
        return float(self._number(key, self.get(key, 0), default, (int, float), math.inf))

    def _number(self, key: str, value: Any, default: float | None, kinds: tuple[type, ...], bound: float) -> Any:
        if isinstance(value, np.ndarray):
            raise Unsupported(f"sets {self.architecture}.{key} layer by layer")
        if type(value) in kinds and value == 0 and default is not None:
            return default
        if type(value) not in kinds or not 0 < value < bound:
            raise self.error(f"is damaged: {self.architecture}.{key} is missing or out of range")
        return value

    def require(self, key: str, neutral: float) -> None:
        """llama.cpp obeys this key and we do not, so it must be absent, or have the value that changes nothing."""
        if not np.all(self.get(key, neutral) == neutral):
            self.obstacles.append(f"sets '{self.architecture}.{key}', without which it would run wrongly")
