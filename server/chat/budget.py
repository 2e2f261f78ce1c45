"""What a chat template may spend on one request. The allowance follows from the request, never from the load."""

import sys
import time
from collections.abc import Iterator, Sized
from itertools import chain, repeat
from typing import Final

from manyslot.slots.errors import RequestError

MAX_CHARACTERS: Final = 64 << 20  # in one value; a template that escapes a whole body makes it several times longer
MAX_CHARACTERS_HELD: Final = 256 << 20  # over all values that one run may still hold
BASE_STEPS: Final = 1_000_000  # a step is a loop's turn or a call
MAX_STEPS: Final = 50_000_000
# For a template whose steps are each long, such as searches through the whole chat. Real ones take a microsecond.
CPU_S_PER_STEP: Final = 30e-6
MAX_CPU_S: Final = 300
_STEPS_PER_MESSAGE: Final = 2_000  # a few dozen, for each rewrite of the history that is tried
_STEPS_PER_PAIR: Final = 4  # some templates search all messages for each one
_STEPS_PER_CHECK: Final = 256
_LARGE: Final = 1024  # characters; a smaller value counts for the whole run, which is cheaper than following it
_SWEEP_CHARACTERS: Final = 4 << 20


class Budget:
    def __init__(self, messages: int = 0) -> None:
        allowed = min(BASE_STEPS + _STEPS_PER_MESSAGE * messages + _STEPS_PER_PAIR * messages**2, MAX_STEPS)
        # Yields True for each step that is left, and then raises. Loops draw on it without running any Python.
        self.steps: Iterator[bool] = chain.from_iterable(_instalments(allowed, time.thread_time()))
        self.forget_values()

    def forget_values(self) -> None:
        self._large: dict[int, Sized] = {}  # by id
        self._small_characters = self._large_characters = 0
        self._next_sweep = _SWEEP_CHARACTERS

    def count_made(self, value: Sized) -> None:
        if (size := size_of(value)) < _LARGE:
            self._small_characters += size
        elif id(value) not in self._large:
            check_size(size)
            self._large[id(value)] = value
            self._large_characters += size
        if self._small_characters + self._large_characters > self._next_sweep:
            self._sweep()

    def count_growth(self, size: int) -> None:
        """A list is about to grow in place."""
        self._small_characters += size
        check_size(self._small_characters)

    def _sweep(self) -> None:
        """Stops counting what the template has let go: some build the prompt by adding each turn to one string."""
        self._large[0] = [None]  # held by nobody else, to show what the reference count of such a value is
        references = {key: sys.getrefcount(value) for key, value in self._large.items()}
        self._large = {key: value for key, value in self._large.items() if references[key] > references[0]}
        self._large_characters = sum(map(size_of, self._large.values()))
        held = self._small_characters + self._large_characters
        check_size(held, MAX_CHARACTERS_HELD)
        self._next_sweep = held + _SWEEP_CHARACTERS


def size_of(value: Sized) -> int:
    """In characters. An item of a list counts as the eight bytes of its pointer."""
    return len(value) * (1 if isinstance(value, str) else 8)


def check_size(size: int, limit: int = MAX_CHARACTERS) -> None:
    if size > limit:
        raise RequestError(f"The chat template made over {limit:,} characters. Shorten the chat, or fix it.")


def _instalments(steps: int, began_cpu_s: float) -> Iterator[Iterator[bool]]:
    allowed_s = min(steps * CPU_S_PER_STEP, MAX_CPU_S)
    for _ in range(0, steps, _STEPS_PER_CHECK):
        yield repeat(True, _STEPS_PER_CHECK)
        if time.thread_time() - began_cpu_s > allowed_s:
            raise RequestError(f"The chat template ran for over {allowed_s:.0f} s. Shorten the chat, or fix it.")
    raise RequestError(f"The chat template ran for over {steps:,} steps. Send fewer messages, or fix it.")
