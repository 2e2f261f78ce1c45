"""A schema's `pattern` or `format`, which describes a string's characters, as a terminal for its spelling."""

import re
import sys
from functools import cache
from typing import Final, NamedTuple

import regex

from manyslot.native.grammar.schema.characters import EVERY, Ranges, complement, union
from manyslot.native.grammar.schema.quoting import Quoting

MAX_PATTERN_CHARACTERS: Final = 4096
MAX_TERMINAL_CHARACTERS: Final = 1 << 17
MAX_GROUP_DEPTH: Final = 40
MAX_REPEAT: Final = 2048  # the lexer makes new states for every count, and has room for only so many

_FOURTH: Final = "(0[48]|[2468][048]|[13579][26])"
_DAY: Final = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE: Final = rf"(\d{{4}}-{_DAY}|(\d\d{_FOURTH}|({_FOURTH}|00)00)-02-29)"
_TIME: Final = r"([01]\d|2[0-3]):[0-5]\d:([0-5]\d|60)(\.\d+)?([zZ]|[+-]([01]\d|2[0-3]):[0-5]\d)"
_OCTET: Final = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4: Final = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEX: Final = "[0-9a-fA-F]"
_GROUP: Final = f"{_HEX}{{1,4}}"
_LABEL: Final = "[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?"
_ATOM: Final = r"[\w!#$%&'*+/=?^`{|}~-]+"
_AMOUNT: Final = r"\d+([.,]\d+)?"
_CLOCK: Final = f"T({_AMOUNT}H({_AMOUNT}M)?({_AMOUNT}S)?|{_AMOUNT}M({_AMOUNT}S)?|{_AMOUNT}S)"


def _ipv6(groups: int, last: str) -> str:
    """`groups` groups and then `last`, or fewer with `::` in place of the rest."""
    shortened = (
        f"{':'.join([_GROUP] * before)}::({_GROUP}:){{0,{groups - 1 - before}}}{last}" for before in range(groups)
    )
    return "|".join([f"({_GROUP}:){{{groups}}}{last}", *shortened])


FORMATS: Final = {
    name: f"^({pattern})$"
    for name, pattern in {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}[tT]{_TIME}",
        "duration": f"-?P(({_AMOUNT}[YMWD]){{1,4}}({_CLOCK})?|{_CLOCK})",
        "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
        "ipv4": _IPV4,
        "ipv6": f"{_ipv6(7, _GROUP)}|{_ipv6(6, _IPV4)}|({_GROUP}(:{_GROUP}){{0,6}})?::",
        "hostname": rf"{_LABEL}(\.{_LABEL})*\.?",
        "email": rf'({_ATOM}(\.{_ATOM})*|"([ !#-\[\]-~]|\\[ -~])*")@({_LABEL}(\.{_LABEL})*|\[[\w:.]+\])',
        "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:([\w!#$&'()*+,./:;=?@\[\]~-]|%{_HEX}{{2}})*",
    }.items()
}

_LINE_ENDS: Final[Ranges] = ((0xA, 0xA), (0xD, 0xD), (0x2028, 0x2029))
_SPACES: Final = "\t\v\f \xa0\u1680\u202f\u205f\u3000\ufeff"
_CLASSES: Final[dict[str, Ranges]] = {  # as in ECMA-262, which JSON Schema names
    "d": ((0x30, 0x39),),
    "w": ((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)),
    "s": union([*_LINE_ENDS, (0x2000, 0x200A), *((ord(space),) * 2 for space in _SPACES)]),
}
_CONTROLS: Final = dict(zip("0btnvfr", "\0\b\t\n\v\f\r", strict=True))
_CODE: Final = re.compile(
    rf"\\u([dD][89abAB]{_HEX}{{2}})\\u([dD][c-fC-F]{_HEX}{{2}})|\\u({_HEX}{{4}})|\\x({_HEX}{{2}})"
    rf"|\\[ux]\{{((?:10|{_HEX})?{_HEX}{{1,4}})\}}"
)
_COUNT: Final = re.compile(r"([*+?]|\{([0-9]+)(?:,([0-9]*))?\})[?+]?")
_OPENING: Final = re.compile(r"\((?!\?)|\(\?(?::|>|P?<\w+>|(<?[=!]))")


class BrokenPattern(ValueError):
    """No dialect of regular expressions would read it."""


class _Foreign(Exception):
    """It may well mean something, but not here."""


class Translation(NamedTuple):
    terminal: str
    is_exact: bool  # if not, it allows more than the pattern does


class _Piece(NamedTuple):
    text: str
    anchor: str = ""
    branches: "list[list[_Piece]] | None" = None  # of a group that holds an anchor


def translate(pattern: str, quoting: Quoting) -> Translation | None:
    """Look-arounds, word boundaries and back references are left out. None if nothing can be said."""
    if len(pattern) > MAX_PATTERN_CHARACTERS:
        return None
    reader = _Reader(pattern, quoting)
    try:
        branches = reader.branches(0)
    except _Foreign:
        return None
    if reader.at < len(pattern):
        raise BrokenPattern("it has an unopened group")
    return Translation(quoting.around(reader.searched(branches, reader.any_text, reader.any_text)), reader.is_exact)


@cache
def _category(name: str) -> Ranges:
    """Only these of Unicode's properties are read: each takes a search through all characters, and they are few."""
    try:
        runs = regex.compile(rf"\p{{gc={name}}}+").finditer("".join(map(chr, range(sys.maxunicode + 1))))
    except regex.error:
        raise _Foreign from None
    return tuple((run.start(), run.end() - 1) for run in runs)


class _Reader:
    def __init__(self, pattern: str, quoting: Quoting) -> None:
        self._pattern, self._quoting = pattern, quoting
        self.any_text = quoting.character(EVERY) + "*"
        self._characters = 0
        self.at = 0
        self.is_exact = True

    def _take(self, expected: str | re.Pattern[str]) -> re.Match[str] | None:
        if found := re.compile(expected).match(self._pattern, self.at):
            self.at = found.end()
        return found

    def searched(self, branches: list[list[_Piece]], before: str | None, after: str | None) -> str:
        """A pattern may match anywhere: `before` and `after` go where it has no anchor. None where it is no end."""
        texts = []
        for pieces in branches:
            lead, trail = before, after
            while pieces and pieces[0].anchor == "^" and lead is not None:
                pieces, lead = pieces[1:], ""
            while pieces and pieces[-1].anchor == "$" and trail is not None:
                pieces, trail = pieces[:-1], ""
            text = "" if pieces else lead or trail or ""
            for index, piece in enumerate(pieces):
                left, right = lead if index == 0 else None, trail if index == len(pieces) - 1 else None
                self.is_exact &= not piece.anchor
                if piece.branches is None:
                    text += (left or "") + piece.text + (right or "")
                else:
                    text += self.searched(piece.branches, left, right)
            texts.append(text)
        return f"(?:{'|'.join(texts)})"

    def branches(self, depth: int) -> list[list[_Piece]]:
        branches: list[list[_Piece]] = [[]]
        while self.at < len(self._pattern) and self._pattern[self.at] != ")":
            if self._take(r"\|"):
                branches.append([])
            elif (piece := self._repeated(self._piece(depth))) != _Piece(""):
                branches[-1].append(piece)
        return branches

    def _repeated(self, piece: _Piece) -> _Piece:
        if not (count := self._take(_COUNT)):
            return piece
        least, most, spelling = count[2], count[3], count[1]
        if most and int(most) < int(least):
            raise BrokenPattern(f"the count {spelling} is out of order")
        if least and int(most or least) > MAX_REPEAT:
            self.is_exact, spelling = False, f"{{{min(int(least), MAX_REPEAT)},}}"
        return _Piece(f"(?:{self.searched([[piece]], None, None)}){spelling}")

    def _piece(self, depth: int) -> _Piece:
        if self._take(r"\^|\\A"):
            return _Piece("", "^")
        if self._take(r"\$|\\[zZ]"):
            return _Piece("", "$")
        if found := self._take(r"\\[bB]|(\\[1-9][0-9]*|\\k<\w+>)"):
            self.is_exact = False
            return _Piece(self.any_text if found[1] else "")
        if self._pattern[self.at] == "(":
            return self._group(depth)
        if self._take(r"[*+?]"):
            raise BrokenPattern("it has nothing to repeat")
        if self._take(r"\{,"):  # a count in Python, and text in JavaScript
            raise _Foreign
        ranges = complement(_LINE_ENDS) if self._take(r"\.") else self._class() if self._take(r"\[") else self._letter()
        self._characters += len(text := self._quoting.character(ranges))
        if self._characters > MAX_TERMINAL_CHARACTERS:
            raise _Foreign
        return _Piece(text)

    def _group(self, depth: int) -> _Piece:
        if depth > MAX_GROUP_DEPTH or not (opening := self._take(_OPENING)):
            raise _Foreign
        branches = self.branches(depth + 1)
        if not self._take(r"\)"):
            raise BrokenPattern("it has an unclosed group")
        if opening[1]:
            self.is_exact = False
            return _Piece("")
        if any(piece.anchor or piece.branches for pieces in branches for piece in pieces):
            return _Piece("", branches=branches)
        return _Piece(self.searched(branches, None, None))

    def _class(self) -> Ranges:
        is_negated = self._take(r"\^")
        if self._take(r"\](?=[^\[]*\])"):  # a bracket in Python, and the end of an empty class in JavaScript
            raise _Foreign
        members: list[tuple[int, int]] = []
        while not self._take(r"\]"):
            if self.at == len(self._pattern):
                raise BrokenPattern("it has an unclosed character class")
            if self._take(r"\[:\^?\w+:\]|&&\["):
                raise _Foreign
            first = self._letter()
            if _is_single(first) and self._take(r"-(?=[^\]])"):
                last = self._letter()
                if _is_single(last) and last < first:
                    raise BrokenPattern("a range of characters is out of order")
                first = ((first[0][0], last[0][0]),) if _is_single(last) else (*first, (0x2D, 0x2D), *last)
            members += first
        return complement(union(members)) if is_negated else union(members)

    def _letter(self) -> Ranges:
        if found := self._take(r"\\([dwsDWS])"):
            return _CLASSES[found[1]] if found[1].islower() else complement(_CLASSES[found[1].lower()])
        if found := self._take(r"\\([pP])\{([A-Z][a-z]?)\}"):
            return _category(found[2]) if found[1] == "p" else complement(_category(found[2]))
        if found := self._take(_CODE):
            codes = [int(digits, 16) for digits in found.groups() if digits]
            code = codes[0] if len(codes) == 1 else (codes[0] - 0xD7C0) * 1024 + codes[1] - 0xDC00
        elif found := self._take(r"\\(0(?![0-9])|[btnvfr])"):
            code = ord(_CONTROLS[found[1]])
        elif found := self._take(r"[^\\]|\\[^0-9A-Za-z]"):
            code = ord(found[0][-1])
        elif self.at + 1 == len(self._pattern):
            raise BrokenPattern("it ends in a backslash")
        else:
            raise _Foreign
        if 0xD800 <= code <= 0xDBFF and not self._pattern.startswith(r"-\u", self.at):
            raise _Foreign  # the pattern counts UTF-16 units
        return ((code, code),)


def _is_single(ranges: Ranges) -> bool:
    return len(ranges) == 1 and ranges[0][0] == ranges[0][1]
