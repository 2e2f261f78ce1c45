"""The file of --api-key-file. A line holds a key, then perhaps its name and limits: `KEY name=alice requests=4`."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

from manyslot.server.flags.flag import FILE_TEXT, Kind, integer

_NAME: Final = re.compile(r"[\w.@+-]{1,64}")
_SETTING: Final = re.compile(r"""\s+(\w+)\s*=\s*(?:"([^"]*)"|'([^']*)'|(\S*))""")


@dataclass(frozen=True)
class KeyLine:
    secret: str = field(repr=False)
    name: str = ""
    requests: int | None = None
    tokens: int | None = None


class KeyFile(NamedTuple):
    path: str | None  # None for a pipe, which can be read only once
    lines: tuple[KeyLine, ...]


def _read_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError("up to 64 letters, digits and . _ @ + -")
    return name


_READERS: Final[Mapping[str, Callable[[str], Any]]] = {
    "name": _read_name,
    "requests": integer(1).read,
    "tokens": integer(1).read,
}


def read_key_file(path: str) -> KeyFile:
    """Raises `ValueError` with what it wanted. That never quotes the file, any word of which may be a key."""
    texts = enumerate(map(str.strip, FILE_TEXT.read(path).split("\n")), 1)
    lines = tuple(_read_line(text, count) for count, text in texts if text and not text.startswith("#"))
    if not lines:
        raise ValueError("a file with at least one key")  # an empty file must not leave the server open
    return KeyFile(path if os.path.isfile(os.path.expanduser(path)) else None, lines)


def _read_line(text: str, count: int) -> KeyLine:
    secret = text.split()[0]
    rest = text.removeprefix(secret)
    if not secret.isprintable() or _SETTING.sub("", rest):
        raise ValueError(
            "a file with each comment on a line of its own, and after a key only name=, requests= and tokens= "
            f"(no blank space or invisible character inside a key, and line {count} has some)"
        )
    if rest and secret.partition("=")[0].lower() in _READERS:  # or `name=alice` would open the server
        raise ValueError(f"a file whose lines begin with their key (line {count} begins with a setting)")
    settings: dict[str, Any] = {}
    for written, *values in _SETTING.findall(rest):
        if (setting := written.lower()) not in _READERS or setting in settings:
            raise ValueError(f"a file with name=, requests= and tokens= once each at most (line {count} has another)")
        try:
            settings[setting] = _READERS[setting]("".join(values))
        except ValueError as wanted:
            raise ValueError(f"a file in which {setting}= is {wanted} (see line {count})") from None
    return KeyLine(secret, **settings)


KEY_FILE: Final = Kind("FILE", lambda path: (read_key_file(path),))
