"""The ways in which models write a string: as JSON does, as Python does, or unescaped between two markers."""

from dataclasses import dataclass
from typing import Final

from manyslot.native.grammar.schema.characters import EVERY, Ranges, one_of, plain, spellings, verbatim

_ANY: Final = "(?s:.*)"


@dataclass(frozen=True)
class Quoting:
    """JSON's way. `character` and `spelled` give regular expressions, and the others the body of a Lark terminal."""

    def character(self, ranges: Ranges) -> str:
        return one_of(ranges)

    def spelled(self, text: str) -> str:
        return spellings(text)

    def around(self, content: str) -> str:
        return f'/"{content}"/'

    def counted(self, counts: str) -> str:
        return f'/"/ CHARACTER{counts} /"/'

    def any(self) -> str:
        return "STRING"


JSON_QUOTING: Final = Quoting()


@dataclass(frozen=True)
class PythonQuoting(Quoting):
    """Templates escape nothing here, so a line break, any backslash and the quote in `it's` may stand as they are."""

    mark: str

    def character(self, ranges: Ranges) -> str:
        is_mark = any(low <= ord(self.mark) <= high for low, high in ranges)
        escaped_mark = [rf"\\{self.mark}"] * is_mark
        return "(?:" + "|".join([one_of(ranges), plain(ranges, but="\\"), *escaped_mark]) + ")"

    def spelled(self, text: str) -> str:
        return "".join(letter if letter.isalnum() else self.character(((ord(letter),) * 2,)) for letter in text)

    def around(self, content: str) -> str:
        return f"/{self.mark}{content}{self.mark}/ & {self.any()}"

    def counted(self, counts: str) -> str:
        return self.around(self.character(EVERY) + counts)

    def any(self) -> str:
        return rf"/{self.mark}([^{self.mark}\\]|\\(?s:.)|{self.mark}[A-Za-z0-9])*{self.mark}/"


@dataclass(frozen=True)
class RawQuoting(Quoting):
    """The string ends at the first `closing`. It does not begin with any of `others`, which open another way."""

    opening: str
    closing: str
    others: tuple[str, ...] = ()

    def character(self, ranges: Ranges) -> str:
        return plain(ranges)

    def spelled(self, text: str) -> str:
        return verbatim(text)

    def around(self, content: str) -> str:
        return f"/{verbatim(self.opening)}{content}{verbatim(self.closing)}/ & {self.any()}"

    def counted(self, counts: str) -> str:
        return self.around(plain(EVERY) + counts)

    def any(self) -> str:
        opening, closing = verbatim(self.opening), verbatim(self.closing)
        up_to_closing = f"/{_ANY}{closing}/ & ~/{_ANY}{closing}(?s:.+)/"
        if self.opening.strip():
            return f"(/{opening}/ ({up_to_closing}))"
        # An empty string may have one line break for both sides.
        starts = [f"/{opening}{_ANY}/", *(f"~/{verbatim(other)}{_ANY}/" for other in self.others)]
        return " & ".join([*starts, up_to_closing])
