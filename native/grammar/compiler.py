"""Runs llguidance's compiler, which recurses, on a stack that is deep enough for the grammar."""

import ctypes
import json
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Final, TypeVar

from manyslot.native.grammar.matcher import Matcher, TokenIndex
from manyslot.slots.errors import RequestError

MAX_REASON_CHARACTERS: Final = 500
SPECIAL_MARK: Final = b"\xff"  # llguidance's prefix for a token that no text can match

# A stack that overflows ends the process. This much holds the longest chain of rules that a grammar has room for. It
# is only address space until it is used.
STACK_MIB: Final = 16
CHARACTERS_PER_STACK_MIB: Final = 256
MAX_STACK_MIB: Final = 1024

T = TypeVar("T")

_stack_size_lock = threading.Lock()


def refusal(what: str, reason: object) -> RequestError:
    return RequestError(f"{what}: {' '.join(str(reason).partition('<state>')[0].split())[:MAX_REASON_CHARACTERS]}")


def lark_definition(text: str) -> str:
    """As JSON, since a C string would end at the first NUL."""
    return json.dumps({"grammars": [{"lark_grammar": text}]})


def on_a_deep_stack(definition: str, work: Callable[[], T]) -> T:
    stack_mib = min(STACK_MIB + len(definition) // CHARACTERS_PER_STACK_MIB, MAX_STACK_MIB)
    with ThreadPoolExecutor(1, "grammar-compiler") as thread:
        with _stack_size_lock:
            usual_bytes = threading.stack_size(stack_mib << 20)
            try:
                result = thread.submit(work)
            finally:
                threading.stack_size(usual_bytes)
        return result.result()


def failure_of_first_mask(matcher: Matcher) -> str | None:
    mask = ctypes.create_string_buffer(matcher.index.mask_bytes)
    matcher.write_mask(ctypes.addressof(mask))
    return matcher.error()


@cache
def _bytes_index() -> TokenIndex:
    return TokenIndex([*(bytes([byte]) for byte in range(255)), SPECIAL_MARK + b"end"], [255], sliced=False)


def failure_of_trial(lark: str) -> str | None:
    """Why a grammar that names no token cannot start a reply, if it cannot."""
    definition = lark_definition(lark)
    return on_a_deep_stack(definition, lambda: failure_of_first_mask(Matcher(_bytes_index(), definition)))
