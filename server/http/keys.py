"""The API keys in force, which a reload may replace."""

import os
import re
from collections.abc import Iterable, Sequence
from hashlib import sha256
from typing import Final

from manyslot.native.errors import StartupError
from manyslot.server.errors import ApiError
from manyslot.server.flags.config import Config
from manyslot.server.flags.key_file import KeyFile, KeyLine, read_key_file
from manyslot.server.generation.api_key import ApiKey

_DISTINCTIVE_CHARACTERS: Final = 8  # a shorter key may be part of another word by chance


class Keys:
    """Its constructor and `reload` raise `StartupError` if lines contradict each other, and then change nothing."""

    def __init__(self, config: Config) -> None:
        self._from_flags = [KeyLine(secret) for secret in config.api_keys]
        self._are_one_user = config.keys_share
        self._slot_files = config.slot_save_path
        self._numbers: dict[str | bytes, int] = {}  # by name, or an unnamed key's digest; none is ever reused
        self._adopt(config.key_files)

    def __len__(self) -> int:
        return len(self._by_digest)

    def identify(self, headers: Iterable[tuple[bytes, bytes]]) -> ApiKey:
        """Any of the headers may hold the key: a proxy can add an `Authorization` of its own."""
        for name, value in headers:
            if name in (b"x-api-key", b"authorization"):
                given = (value[7:] if value[:7].lower() == b"bearer " else value).strip()
                if key := self._by_digest.get(sha256(given).digest()):  # by digest, so the time taken tells nothing
                    return key
        raise ApiError(401, "Invalid API Key")

    def hidden_in(self, text: str) -> str:
        return self._any_secret.sub("[key]", text) if self._by_digest else text

    def reload(self) -> None:
        self._adopt([_read_again(file.path) if file.path else file for file in self._files])

    def _adopt(self, files: Sequence[KeyFile]) -> None:
        lines = _one_line_a_key([*self._from_flags, *(line for file in files for line in file.lines)])
        any_secret = re.compile("|".join(_pattern(line.secret) for line in sorted(lines, key=_longest_first)))
        if any(any_secret.search(line.name) for line in lines if line.name):
            raise StartupError("A name in --api-key-file holds a key, which logs and metrics would show. Rename it.")
        _check_namesakes(lines)
        self._files, self._any_secret = files, any_secret
        self._by_digest = {_digest(line): self._key(line, is_alone=len(lines) == 1) for line in lines}

    def _key(self, line: KeyLine, *, is_alone: bool) -> ApiKey:
        number = self._numbers.setdefault(line.name or _digest(line), len(self._numbers) + 1)
        owner = 0 if self._are_one_user else number
        return ApiKey(line.name or f"#{number}", owner, line.requests, line.tokens, self._slot_folder(line, is_alone))

    def _slot_folder(self, line: KeyLine, is_alone: bool) -> str:
        """No file collides with a folder, since its name cannot hold a colon. A key's number may change at a restart.

        A lone unnamed key saves where llama-server does, unless it has a folder from when there were others.
        """
        if self._are_one_user or self._slot_files is None:
            return ""
        folder = f"key:{line.name or '#' + _digest(line).hex()[:16]}"
        is_kept_apart = line.name or not is_alone or os.path.isdir(os.path.join(self._slot_files, folder))
        return folder if is_kept_apart else ""


def _digest(line: KeyLine) -> bytes:
    return sha256(line.secret.encode(errors="surrogateescape")).digest()


def _longest_first(line: KeyLine) -> int:
    return -len(line.secret)


def _pattern(secret: str) -> str:
    escaped = re.escape(secret)
    return escaped if len(secret) >= _DISTINCTIVE_CHARACTERS else rf"(?<!\w){escaped}(?!\w)"


def _read_again(path: str) -> KeyFile:
    try:
        return read_key_file(path)
    except ValueError as wanted:
        raise StartupError(f"--api-key-file {path} must be {wanted}.") from None


def _one_line_a_key(lines: Iterable[KeyLine]) -> list[KeyLine]:
    """A key may be given twice. The line with its name and limits counts."""
    chosen: dict[str, KeyLine] = {}
    for line in lines:
        bare = KeyLine(line.secret)
        if chosen.get(line.secret, bare) == bare:
            chosen[line.secret] = line
        elif line not in (bare, chosen[line.secret]):
            raise StartupError("--api-key-file gives one key twice, with different names or limits. Keep one line.")
    return list(chosen.values())


def _check_namesakes(lines: Iterable[KeyLine]) -> None:
    limits: dict[str, tuple[int | None, int | None]] = {}
    for line in lines:
        if line.name and limits.setdefault(line.name, (line.requests, line.tokens)) != (line.requests, line.tokens):
            raise StartupError(
                f"The keys named {line.name} in --api-key-file are one user, but their limits differ. Make them equal."
            )
