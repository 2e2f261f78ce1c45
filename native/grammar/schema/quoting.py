"""The ways in which models write a string: as JSON does, as Python does, or unescaped between two markers."""

from dataclasses import dataclass
from typing import ClassVar, Final

from manyslot.native.grammar.schema.builder import counts
from manyslot.native.grammar.schema.characters import EVERY, Ranges, one_of, plain, spellings, verbatim, without

_ANY: Final = "(?s:.*)"


@dataclass(frozen=True)
class Quoting:
    """JSON's way. `character` and `spelled` give regular expressions, and the others the body of a Lark terminal."""

    is_lazy: ClassVar[bool] = False  # the lexer must end the string as soon as it can

    @property
    def takes_limits(self) -> bool:
        """If not, only free and listed strings may be written in this way."""
        return True

    def character(self, ranges: Ranges) -> str:
        return one_of(ranges)

    def spelled(self, text: str) -> str:
        return spellings(text)

    def around(self, content: str) -> str:
        return f'/"{content}"/'

    def counted(self, least: int, most: int | None) -> str:
        return f'/"/ CHARACTER{counts(least, most)} /"/'

    def any(self) -> str:
        return "STRING"


JSON_QUOTING: Final = Quoting()


@dataclass(frozen=True)
class PythonQuoting(Quoting):
    """Templates escape nothing here. So a free string may hold line breaks, any backslash, and the quote in `it's`."""

    mark: str

    def character(self, ranges: Ranges) -> str:
        others = without(ranges, self.mark)
        ways = [one_of(others), plain(without(others, "\\")), *[rf"\\{self.mark}"] * (others != ranges)]
        return f"(?:{'|'.join(ways)})"

    def spelled(self, text: str) -> str:
        return "".join(letter if letter.isalnum() else self.character(((ord(letter),) * 2,)) for letter in text)

    def around(self, content: str) -> str:
        return f"/{self.mark}{content}{self.mark}/"

    def counted(self, least: int, most: int | None) -> str:
        return self.around(self.character(EVERY) + counts(least, most))

    def any(self) -> str:
        return rf"/{self.mark}([^{self.mark}\\]|\\(?s:.)|{self.mark}[A-Za-z0-9])*{self.mark}/"


@dataclass(frozen=True)
class RawQuoting(Quoting):
    """The string ends at the first `closing`. It does not begin with any of `others`, which open another way."""

    is_lazy = True

    opening: str
    closing: str
    others: tuple[str, ...] = ()

    @property
    def takes_limits(self) -> bool:
        return not any(map(str.isspace, self.others))  # the blank space would pass for content

    def character(self, ranges: Ranges) -> str:
        return plain(ranges)

    def spelled(self, text: str) -> str:
        return verbatim(text)

    def around(self, content: str) -> str:
        # Barring `closing` from a counted content would exhaust the lexer, so laziness does that.
        return f"/{verbatim(self.opening)}({content}){verbatim(self.closing)}/"

    def counted(self, least: int, most: int | None) -> str:
        """`least` is 0 or 1. A higher one would count `closing` as content, and run on past the string's end."""
        string, tag = self.around(plain(EVERY) + counts(0, most)), self.closing.lstrip()
        opening, endings = verbatim(self.opening), dict.fromkeys((self.closing, tag))
        if least:
            return " & ".join([string, *(f"/{opening}({_differing_from(ending)}){_ANY}/" for ending in endings)])
        return f"({string} | /{opening}{verbatim(tag)}/)"

    def any(self) -> str:
        opening, closing = verbatim(self.opening), verbatim(self.closing)
        up_to_closing = f"/{_ANY}{closing}/ & ~/{_ANY}{closing}(?s:.+)/"
        if self.opening.strip():
            return f"(/{opening}/ ({up_to_closing}))"
        # An empty string may have one line break for both sides.
        starts = [f"/{opening}{_ANY}/", *(f"~/{verbatim(other)}{_ANY}/" for other in self.others)]
        return " & ".join([*starts, up_to_closing])


def _differing_from(text: str) -> str:
    """Matches a beginning of `text` and then a character that departs from it."""
    return "|".join(verbatim(text[:at]) + plain(without(EVERY, letter)) for at, letter in enumerate(text))
