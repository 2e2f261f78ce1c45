"""A model's own keys in a GGUF header, checked as they are read."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from manyslot.native.errors import StartupError
from manyslot.native.files.gguf_file import GgufFile

LARGEST_SIZE = 1 << 24
ROTATED_WEIGHTS = "prism.hadamard.version"  # of any family: its matrices expect transformed inputs


class Unsupported(StartupError):
    """The file may well be sound, and is llama.cpp's to run."""

    def __init__(self, feature: str) -> None:
        super().__init__(f"The native engine cannot run a model that {feature}")


class ModelSettings:
    """As in llama.cpp, a key that has a default takes it when it is 0."""

    def __init__(self, file: GgufFile, family: str) -> None:
        self._file, self._prefix = file, f"{family}."

    def get(self, key: str, default: Any = None) -> Any:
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

    def require(self, neutral: Mapping[str, float]) -> None:
        """Each key must be absent, or have the value at which it changes nothing."""
        obstacles = [self._prefix + key for key, value in neutral.items() if not np.all(self.get(key, value) == value)]
        if obstacles := obstacles or list(self._file.metadata.keys() & {ROTATED_WEIGHTS}):
            raise Unsupported(f"sets {obstacles[0]!r}, without which it would run wrongly")
