"""llguidance's matcher, through the C interface of its Python extension.

Its Python classes keep the GIL while they index a vocabulary or take a token, which would stop every other request
for as long. A test holds these layouts to the pinned release.
"""

import ctypes
import json
import weakref
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_bool, c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any, Final, TypeVar

from llguidance import _lib as extension

from manyslot.native.tokeniser.isolation import on_deep_stack
from manyslot.native.tokeniser.llama_library import bound
from manyslot.slots.errors import RequestError

MASK_WORD_TOKENS: Final = 32
MAX_LEADING_BLANKS: Final = 8  # bounded, or a model that favours blank space would never begin
MAX_REASON_CHARACTERS: Final = 500
SPECIAL_MARK: Final = b"\xff"  # llguidance's prefix for a token that no text can match

# llguidance's compiler recurses, and a stack that overflows ends the process. This much holds the longest chain of
# rules that a grammar has room for. It is only address space until it is used.
STACK_MIB: Final = 16
CHARACTERS_PER_STACK_MIB: Final = 256
MAX_STACK_MIB: Final = 1024

T = TypeVar("T")


class TokenizerInit(ctypes.Structure):  # LlgTokenizerInitV2
    _fields_ = (
        ("struct_size", c_size_t),
        ("vocab_size", c_uint32),
        ("tok_eos", c_uint32),
        ("token_lens", POINTER(c_uint32)),
        ("token_bytes", c_char_p),
        ("tokenizer_json", c_char_p),
        ("tokenize_assumes_string", c_bool),
        ("tokenize_fn", c_void_p),
        ("use_approximate_greedy_tokenize_fn", c_bool),
        ("tokenize_user_data", c_void_p),
        ("slices", POINTER(c_char_p)),
        ("tok_eos_extra", POINTER(c_uint32)),
        ("tok_eos_extra_count", c_uint32),
    )


class Limits(ctypes.Structure):  # LlgParserLimits
    _fields_ = (
        ("max_items_in_row", c_size_t),
        *((name, c_uint64) for name in ("initial_lexer_fuel", "step_lexer_fuel")),
        *((name, c_size_t) for name in ("step_max_items", "max_lexer_states", "max_grammar_size")),
        *((name, c_bool) for name in ("precompute_large_lexemes", "verbose_errors")),
    )


class ConstraintInit(ctypes.Structure):  # LlgConstraintInit
    _fields_ = (
        ("tokenizer", c_void_p),
        *((name, c_uint32) for name in ("log_buffer_level", "log_stderr_level")),
        *((name, c_bool) for name in ("ff_tokens_ok", "backtrack_ok")),
        ("limits", Limits),
    )


def _bind(name: str, result: Any, *arguments: Any) -> Any:
    return bound(ctypes.CDLL(extension.__file__)[f"llg_{name}"], result, *arguments)


_new_index = _bind("new_tokenizer_v2", c_void_p, POINTER(TokenizerInit), c_char_p, c_size_t)
_free_index = _bind("free_tokenizer", None, c_void_p)
_tokenize = _bind("tokenize_bytes", c_size_t, c_void_p, c_char_p, c_size_t, c_void_p, c_size_t)
_set_defaults = _bind("constraint_init_set_defaults", None, POINTER(ConstraintInit), c_void_p)
_new_matcher = _bind("new_matcher", c_void_p, POINTER(ConstraintInit), c_char_p, c_char_p)
_free_matcher = _bind("free_matcher", None, c_void_p)
_error = _bind("matcher_get_error", c_char_p, c_void_p)
_is_accepting = _bind("matcher_is_accepting", c_bool, c_void_p)
_validate = _bind("matcher_validate_tokens", c_int32, c_void_p, POINTER(c_uint32), c_size_t)
_consume = _bind("matcher_consume_token", c_int32, c_void_p, c_uint32)
_compute_mask = _bind("matcher_compute_mask_into", c_int32, c_void_p, c_void_p, c_size_t)


def after_blank_space(definition: str) -> str:
    """Allows blank space before a grammar. Each blank is a lexeme, so that the grammar may begin with its own."""
    first, *others = json.loads(definition)["grammars"]
    lead = {"lark_grammar": f"start: BLANK{{0,{MAX_LEADING_BLANKS}}} @answer\nBLANK: /[ \\t\\r\\n]/"}
    return json.dumps({"grammars": [lead, first | {"name": "answer"}, *others]})


class TokenIndex:
    """Holds the tokens' spellings as a tree. With no tokeniser named, a mask allows every token that fits."""

    def __init__(self, spellings: Sequence[bytes], end_tokens: Sequence[int], *, sliced: bool) -> None:
        """`sliced` also groups the tokens that fit inside a JSON string, which makes its masks quick."""
        init = TokenizerInit(
            struct_size=ctypes.sizeof(TokenizerInit),
            vocab_size=len(spellings),
            tok_eos=end_tokens[0],
            token_lens=(c_uint32 * len(spellings))(*map(len, spellings)),
            token_bytes=b"".join(spellings),
            use_approximate_greedy_tokenize_fn=True,
            slices=None if sliced else (c_char_p * 1)(),
            tok_eos_extra=(c_uint32 * len(end_tokens))(*end_tokens[1:]),
            tok_eos_extra_count=len(end_tokens) - 1,
        )
        reason = ctypes.create_string_buffer(256)
        self.address: int = _new_index(init, reason, len(reason))
        if not self.address:
            raise ValueError(f"llguidance cannot index the vocabulary: {reason.value.decode(errors='replace')}")
        weakref.finalize(self, _free_index, self.address).atexit = False  # at exit, a thread may still use it
        self.mask_bytes = 4 * -(-len(spellings) // MASK_WORD_TOKENS)

    def tokens_of(self, text: bytes) -> list[int]:
        tokens = (c_uint32 * len(text))()
        return list(tokens[: _tokenize(self.address, text, len(text), tokens, len(tokens))])

    def default_init(self) -> ConstraintInit:
        init = ConstraintInit()
        _set_defaults(init, self.address)
        return init


class Matcher:
    """One thread at a time may use it. After a failure it allows nothing, and `error` says why."""

    def __init__(self, index: TokenIndex, definition: str) -> None:
        self.index = index
        init = index.default_init()
        init.log_stderr_level = 0
        init.limits.verbose_errors = False
        init.limits.max_lexer_states = 50_000  # of up to 2 KiB each
        init.limits.step_max_items = 1_000_000  # a recursive GBNF grammar is parsed by the character
        init.limits.max_items_in_row = 20_000  # any property of any alternative of a schema may come next
        self._address = _new_matcher(init, b"llguidance", definition.encode())
        weakref.finalize(self, _free_matcher, self._address).atexit = False

    def error(self) -> str | None:
        reason: bytes | None = _error(self._address)
        return None if reason is None else reason.decode(errors="replace")

    def is_accepting(self) -> bool:
        return bool(_is_accepting(self._address))

    def allows(self, token: int) -> bool:
        return bool(_validate(self._address, c_uint32(token), 1) == 1)

    def allows_all(self, tokens: Sequence[int]) -> bool:
        """Says whether they may come one after another."""
        return bool(_validate(self._address, (c_uint32 * len(tokens))(*tokens), len(tokens)) == len(tokens))

    def consume(self, token: int) -> None:
        _consume(self._address, token)

    def write_mask(self, address: int) -> None:
        """Writes a bit per token: `index.mask_bytes` in all."""
        _compute_mask(self._address, address, self.index.mask_bytes)


def refusal(what: str, reason: object) -> RequestError:
    return RequestError(f"{what}: {' '.join(str(reason).partition('<state>')[0].split())[:MAX_REASON_CHARACTERS]}")


def lark_definition(text: str) -> str:
    """The definition is JSON, since a C string would end at the first NUL."""
    return json.dumps({"grammars": [{"lark_grammar": text}]})


def on_compiler_stack(definition: str, work: Callable[[], T]) -> T:
    stack_mib = min(STACK_MIB + len(definition) // CHARACTERS_PER_STACK_MIB, MAX_STACK_MIB)
    return on_deep_stack(work, stack_mib << 20)


def failure_of_first_mask(matcher: Matcher) -> str | None:
    mask = ctypes.create_string_buffer(matcher.index.mask_bytes)
    matcher.write_mask(ctypes.addressof(mask))
    return matcher.error()


@cache
def _bytes_index() -> TokenIndex:
    return TokenIndex([*(bytes([byte]) for byte in range(255)), SPECIAL_MARK + b"end"], [255], sliced=False)


def failure_of_trial(lark: str) -> str | None:
    """Returns why a grammar that names no token cannot start a reply, if it cannot."""
    definition = lark_definition(lark)
    return on_compiler_stack(definition, lambda: failure_of_first_mask(Matcher(_bytes_index(), definition)))
