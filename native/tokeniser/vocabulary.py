"""Text to tokens and back, by llama.cpp's tokeniser.

llama.cpp answers a bad argument by aborting the process, so every argument is checked here first.
"""

import ctypes
import os
import re
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path

from manyslot.native.errors import StartupError
from manyslot.native.tokeniser.isolation import Crashed, TookTooLong, in_child, on_deep_stack
from manyslot.native.tokeniser.llama_library import Override, llama_library, override_array
from manyslot.native.tokeniser.llama_log import transcribed
from manyslot.native.tokeniser.word_piece import LOWERS_CASE_KEY, STRIPS_ACCENTS_KEY, prepared
from manyslot.slots.errors import RequestError

NO_TOKENISER, SENTENCE_PIECE, WORD_PIECE, RWKV = 0, 1, 3, 5  # of llama_vocab_type
UNKNOWN, CONTROL, USER_DEFINED, BYTE, STRIPS_BLANKS = 1, 8, 16, 32, 128 | 256  # of llama_token_attr
TOKEN_BYTES = 4
SPECIAL_TOKENS_AT_ONCE = 512
MAX_TEXT_BYTES = 1 << 28

# llama.cpp splits words with std::regex, which recurses for each character of a word and can take time in the square
# of a run's length. So a short text is tokenised on the spot, a longer one on a stack that holds its worst case, and
# a long one in a child process, with bounds on its stack and time.
ANY_STACK_CHARACTERS, IN_PROCESS_CHARACTERS = 1 << 10, 1 << 15
STACK_BYTES_PER_CHARACTER, LEAST_STACK_BYTES, MOST_STACK_BYTES = 1 << 10, 1 << 20, 64 << 20
LEAST_CPU_SECONDS, SLOWEST_BYTES_PER_SECOND = 20, 1 << 19


def _load_model(path: Path, overrides: Sequence[Override]) -> tuple[int, bool]:
    """Returns the model's address, and whether llama.cpp had to guess how to split words."""
    library = llama_library()
    no_devices = (ctypes.c_void_p * 1)()  # an empty list, or llama.cpp would start every back end to look for GPUs
    params, overridden = library.default_params(), override_array(overrides)
    params.vocab_only, params.devices = True, ctypes.addressof(no_devices)
    params.kv_overrides = ctypes.addressof(overridden)
    with transcribed() as said:
        model: int | None = library.load_model(os.fsencode(path), params)
    if not model:
        raise StartupError(f"Cannot read the vocabulary of {path}: {said.reason}. Use another conversion of it.")
    return model, any("missing pre-tokenizer" in text for _, text in said)


def _strips_accents(model: int, overrides: Mapping[str, object]) -> bool:
    for key in (STRIPS_ACCENTS_KEY, LOWERS_CASE_KEY):
        if key in overrides:
            return bool(overrides[key])
        if llama_library().setting(model, key.encode(), text := ctypes.create_string_buffer(8), len(text)) >= 0:
            return text.value == b"true"
    return True


def utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:  # JSON can spell half of a surrogate pair, which becomes U+FFFD
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()


def _ids(tokens: bytes) -> list[int]:
    return memoryview(tokens).cast("i").tolist()


def _stack_bytes(characters: int) -> int:
    return min(LEAST_STACK_BYTES + characters * STACK_BYTES_PER_CHARACTER, MOST_STACK_BYTES)


class Vocabulary:
    """A vocabulary is immutable, so threads may share it. `bos`, `eos` and `eot` are -1 where the model has none."""

    def __init__(self, path: Path | str, overrides: Sequence[Override] = ()) -> None:
        self._library = library = llama_library()
        model, self.lacks_pre_tokenizer = _load_model(Path(path), [*overrides, (STRIPS_ACCENTS_KEY, False)])
        self._strips_accents = _strips_accents(model, dict(overrides))  # here, in place of llama.cpp
        # Not at exit: another thread may still be tokenising.
        weakref.finalize(self, library.free_model, model).atexit = False
        self.address: int = library.vocabulary_of(model)
        self.kind: int = library.kind(self.address)
        if self.kind == NO_TOKENISER:
            raise StartupError(f"{path} holds no tokeniser. Convert the model again, with its tokeniser's files.")
        self.size: int = library.size(self.address)
        self.bos: int = library.bos(self.address)
        self.eos: int = library.eos(self.address)
        self.eot: int = library.eot(self.address)
        self.adds_bos: bool = library.adds_bos(self.address)
        if (self.adds_bos and self.bos < 0) or (library.adds_eos(self.address) and self.eos < 0):
            raise StartupError(f"{path} asks for a BOS or EOS token that it does not name. Convert the model again.")
        self._attributes: list[int] = [library.attributes(self.address, token) for token in range(self.size)]
        self._pieces: list[bytes | None] = [None] * self.size
        if self.kind == RWKV:
            pieces = {self.piece(token, special=False) for token in range(self.size)} - {b""}
            if lacking := {piece[:1] for piece in pieces} - pieces:  # on which llama.cpp would loop for ever
                raise StartupError(f"{path} has no token for the byte {min(lacking)!r}. Convert the model again.")

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        ends_generation = self._library.ends_generation
        return frozenset(token for token in range(self.size) if ends_generation(self.address, token))

    @cached_property
    def message_ends(self) -> frozenset[int]:
        """A reply in gpt-oss's format has several messages, so the token that ends one is not among `end_tokens`."""
        marked = (token for token, attributes in enumerate(self._attributes) if attributes & USER_DEFINED)
        return self.end_tokens | {token for token in marked if self.piece(token, special=True) == b"<|end|>"}

    @cached_property
    def added_tokens(self) -> tuple[list[int], list[int]]:
        """Those that `add_special` puts before a text, and those that it puts after."""
        added, leading = _ids(self._tokenize(b"", True, False)), int(self.adds_bos or self.kind == WORD_PIECE)
        return added[:leading], added[leading:]

    @cached_property
    def pair_separators(self) -> list[int]:
        """A reranker reads these between a query and a document: BERT has one, and RoBERTa two."""
        separator = self._library.separator(self.address)
        has_own = self.kind != WORD_PIECE and separator >= 0 and self._library.adds_separator(self.address)
        return self.added_tokens[1] + [separator] * has_own

    @cached_property
    def suppressed_tokens(self) -> tuple[int, ...]:
        """The model's file says that these must never be sampled."""
        count = ctypes.c_int32()
        tokens = self._library.suppressed(self.address, count)
        return tuple(dict.fromkeys(tokens[index] for index in range(count.value)))

    @cached_property
    def infill_tokens(self) -> Mapping[str, int]:
        """Maps the fill-in-the-middle markers "pre", "suf", "mid", "rep" and "sep" to the model's tokens, if any."""
        return {part: token for part, read in self._library.infill.items() if (token := read(self.address)) >= 0}

    @cached_property
    def special_spellings(self) -> Mapping[str, int]:
        """Text becomes these tokens only with `parse_special`."""
        tokens = (token for token, attributes in enumerate(self._attributes) if attributes & (CONTROL | UNKNOWN))
        return {self.piece(token, special=True).decode(errors="replace"): token for token in tokens}

    def is_control(self, token: int) -> bool:
        if not 0 <= token < self.size:
            raise RequestError(f"Token id {token} is outside the vocabulary, whose ids run from 0 to {self.size - 1}.")
        return bool(self._attributes[token] & (CONTROL | UNKNOWN))

    def piece(self, token: int, *, special: bool) -> bytes:
        """Gives the token's bytes, which may be part of a character. A control token has none unless `special`."""
        if self.is_control(token) and not special:
            return b""
        piece = self._pieces[token]
        if piece is None:
            length = -self._library.piece(self.address, token, None, 0, 0, True)
            buffer = ctypes.create_string_buffer(length)
            self._library.piece(self.address, token, buffer, length, 0, True)
            piece = self._pieces[token] = buffer.raw
        return piece

    def encode(self, text: str, *, add_special: bool, parse_special: bool) -> list[int]:
        """Releases the GIL while it works."""
        data = utf8(text)
        if len(data) > MAX_TEXT_BYTES:
            raise RequestError(f"The text has {len(data):,} bytes, but at most {MAX_TEXT_BYTES:,} can be tokenised.")
        if self.characters is not None and (strangers := set(data.decode()) - self.characters):
            raise RequestError(f"This model's vocabulary cannot spell {min(strangers)!r}. Remove it from the text.")
        if len(text) <= ANY_STACK_CHARACTERS:
            return _ids(self._tokenize(data, add_special, parse_special))
        work = partial(self._tokenize_parts, self._splitters[parse_special].split(data), add_special, parse_special)
        if len(text) <= IN_PROCESS_CHARACTERS:
            return _ids(on_deep_stack(work, _stack_bytes(len(text))))
        # llama.cpp builds its tables at their first use, under locks that a child would inherit.
        self._tokenize(utf8(text[:16]), False, False)
        seconds = LEAST_CPU_SECONDS + len(data) / SLOWEST_BYTES_PER_SECOND
        try:
            return _ids(in_child(work, _stack_bytes(len(text)), seconds))
        except (Crashed, TookTooLong) as failure:
            outcome = "fails on" if isinstance(failure, Crashed) else f"needs over {seconds:.0f} s for"
            raise RequestError(
                f"The model's tokeniser {outcome} this text of {len(text):,} characters. "
                "Break up its longest runs of one kind of character, or send less of it."
            ) from None

    def _tokenize_parts(self, parts: Iterable[bytes], add_special: bool, parse_special: bool) -> bytes:
        first, *others = (self._tokenize(part, False, parse_special) for part in parts)
        added = self._tokenize(b"", add_special, False)
        leading = TOKEN_BYTES * (self.adds_bos or self.kind == WORD_PIECE)
        return b"".join([added[:leading], first, *(other[TOKEN_BYTES:] for other in others), added[leading:]])

    @cached_property
    def _splitters(self) -> Mapping[bool, "_Splitter"]:
        """The key is `parse_special`. Tokens that a user defined are special either way."""
        strips_blanks = any(attributes & STRIPS_BLANKS for attributes in self._attributes)
        special = {
            self.piece(token, special=True): self.is_control(token)
            for token, attributes in enumerate(self._attributes)
            if attributes & (CONTROL | UNKNOWN | USER_DEFINED)
        }
        return {
            True: _Splitter(special, strips_blanks=strips_blanks),
            False: _Splitter([piece for piece in special if not special[piece]], strips_blanks=strips_blanks),
        }

    def _tokenize(self, data: bytes, add_special: bool, parse_special: bool) -> bytes:
        if self.kind == WORD_PIECE:
            data = prepared(data, self._strips_accents)
        room = len(data) + 8  # one token per byte, and those that are added
        while True:
            tokens = (ctypes.c_int32 * room)()
            count = self._library.tokenize(self.address, data, len(data), tokens, room, add_special, parse_special)
            if count >= 0:
                return ctypes.string_at(tokens, count * TOKEN_BYTES)
            room = -count

    @cached_property
    def characters(self) -> frozenset[str] | None:
        """A SentencePiece vocabulary without byte tokens can spell only these. None means that any text will do."""
        if self.kind != SENTENCE_PIECE or sum(1 for attributes in self._attributes if attributes & BYTE) >= 256:
            return None
        pieces = (self.piece(token, special=False).decode(errors="surrogateescape") for token in range(self.size))
        return frozenset(piece for piece in pieces if len(piece) == 1)


class _Splitter:
    """Cuts a text at special tokens, which llama.cpp takes out first, so that the parts give the same tokens.

    llama.cpp takes time in the square of their number, 5 s for 30,000, and in some vocabularies every newline is one.
    """

    def __init__(self, spellings: Collection[bytes], *, strips_blanks: bool) -> None:
        """`strips_blanks` says that some special token swallows the blanks beside it."""
        self._longest, self._strips_blanks = max(map(len, spellings), default=0), strips_blanks
        # In this order a spelling comes before its own prefixes. Grouped, few of thousands are tried at each byte.
        groups = groupby(sorted(filter(None, spellings), reverse=True), lambda spelling: spelling[:2])
        branches = (
            b"%s(?:%s)" % (re.escape(start), b"|".join(re.escape(spelling[2:]) for spelling in group))
            for start, group in groups
        )
        self._spelling = re.compile(b"|".join(branches) or b"(?!)")

    def split(self, text: bytes) -> Iterator[bytes]:
        """Neighbours both hold the special token between them, since it may strip blanks on either side."""
        start = count = 0
        for special in self._spelling.finditer(text):
            count += 1
            if count > SPECIAL_TOKENS_AT_ONCE and self._is_sure(text, special):
                yield text[start : special.end()]
                start, count = special.start(), 1
        yield text[start:]

    def _is_sure(self, text: bytes, special: re.Match[bytes]) -> bool:
        """Says whether it becomes a token, in whatever order llama.cpp looks for the spellings."""
        if self._strips_blanks and special[0] != special[0].strip():
            return False
        start, end = special.span()
        others = filter(None, (self._spelling.match(text, at) for at in range(max(start - self._longest, 0), end)))
        return not any(other.start() < edge < other.end() for other in others for edge in (start, end))
