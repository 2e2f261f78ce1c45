"""The one path from tokens to text: whole characters, stop strings, and what is held back for them."""

import codecs
import io
from bisect import bisect_left
from collections.abc import Iterable

from manyslot.native.tokeniser.vocabulary import Vocabulary
from manyslot.server.chat.formats.base import ThinkingTags
from manyslot.server.generation.options import Options

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Pieces(dict[int, bytes]):
    """Each token's bytes, looked up once."""

    def __init__(self, vocabulary: Vocabulary, *, special: bool) -> None:
        """`special` spells control tokens out."""
        self._vocabulary = vocabulary
        self._special = special

    def __missing__(self, token: int) -> bytes:
        return self.setdefault(token, self._vocabulary.piece(token, special=self._special))

    def whole_characters(self, token: int) -> str:
        """The piece without a character that its end cuts."""
        return _Utf8Decoder("replace").decode(self[token])

    def text(self, tokens: Iterable[int]) -> str:
        text = io.BytesIO()  # `join` would take 80 bytes a token
        text.writelines(map(self.__getitem__, tokens))
        return text.getvalue().decode(errors="replace")


class _Thoughts:
    """Tells a chat's thoughts from its answer, which alone is searched for stop strings."""

    def __init__(self, tags: ThinkingTags, is_open: bool) -> None:
        self._tags = tags
        self._is_open, self._has_closed, self._has_answer = is_open, False, False
        self._undecided = ""  # may begin the opening tag
        self._tail = ""  # may begin the closing one

    @classmethod
    def of(cls, options: Options) -> "_Thoughts | None":
        """None also if the thoughts are part of the content, or if a stop string names one of their tags."""
        syntax = options.reply_syntax
        if not (options.stop and syntax.thinking) or syntax.thoughts_in_content:
            return None
        if any(syntax.thinking.opening in stop or syntax.thinking.closing in stop for stop in options.stop):
            return None
        return cls(syntax.thinking, syntax.thinking_open)

    def split(self, piece: str, last: bool) -> tuple[str, str]:
        """The thoughts, with their tags and the blank space after them; then the answer."""
        if self._has_answer:
            return "", piece
        if not (self._is_open or self._has_closed):
            piece, self._undecided = self._undecided + piece, ""
            self._is_open = piece.lstrip().startswith(self._tags.opening)
            if not self._is_open and self._tags.opening.startswith(piece.lstrip()) and not last:
                self._undecided = piece
                return "", ""
        answer = piece
        if self._is_open:
            text = self._tail + piece
            _, closing, answer = text.partition(self._tags.closing)
            self._is_open, self._has_closed, self._tail = not closing, bool(closing), text[-len(self._tags.closing) :]
        if self._has_closed:
            answer = answer.lstrip()
        self._has_answer = bool(answer)
        return piece.removesuffix(answer), answer


class Detokeniser:
    """Decides, token by token, how much of one answer's text can be sent."""

    def __init__(self, options: Options) -> None:
        self._stops = sorted(options.stop)
        self._tokens_before_stops = options.sampling.min_tokens
        self._thoughts = _Thoughts.of(options)
        self._keeps_stop = options.keep_stop_string
        self._least_indent = options.least_indent
        self._is_searched = bool(options.stop or options.least_indent)
        self._decoder = _Utf8Decoder("replace")
        self._unsent: list[str] = []
        self._begun = ""  # the longest end of the text so far that may begin a stop string
        self._indent: int | None = None  # of the current line, until its text begins
        self.stop_string = ""
        self.dedented = False

    def add(self, token_bytes: bytes, last: bool) -> str | None:
        """The text to send, or None while it ends inside a character. `last` releases all that is held."""
        if not (self._is_searched or self._unsent) and token_bytes.isascii():  # most tokens, at a third of the time
            return token_bytes.decode()
        piece = self._decoder.decode(token_bytes, last)
        if self._thoughts:
            thoughts, piece = self._thoughts.split(piece, last)
            self._unsent.append(thoughts)
        if self._least_indent and not self.dedented:
            piece = self._before_dedent(piece)
        self._unsent.append(piece)
        if self._stops and (excess := self._find_stop(piece)) is not None:
            text = "".join(self._unsent)
            return text[: len(text) - excess]
        if not (last or self.dedented):
            if self._decoder.getstate()[0]:
                return None
            if self._begun and not self._keeps_stop:
                return ""
        text, self._unsent = "".join(self._unsent), []
        return text

    def _find_stop(self, piece: str) -> int | None:
        """If the piece completes a stop string: how many characters at the text's end are not part of the answer."""
        text, old = self._begun + piece, len(self._begun)
        matches = [
            (at, len(stop), stop) for stop in self._stops if (at := text.find(stop, max(old - len(stop) + 1, 0))) >= 0
        ]
        self._tokens_before_stops -= 1
        if matches and self._tokens_before_stops < 0:
            at, length, self.stop_string = min(matches)
            return len(text) - at - (length if self._keeps_stop else 0)
        while text and not self._begins_stop(text):
            text = text[1:]
        self._begun = text
        return None

    def _begins_stop(self, text: str) -> bool:
        at = bisect_left(self._stops, text)
        return at < len(self._stops) and self._stops[at].startswith(text)

    def _before_dedent(self, piece: str) -> str:
        for at, character in enumerate(piece):
            if self._indent is not None and character in " \t":
                self._indent += 1
            elif self._indent is not None and self._indent < self._least_indent:
                self.dedented = True
                return piece[:at]
            else:
                self._indent = 0 if character == "\n" else None
        return piece
