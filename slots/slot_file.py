"""The file that a slot is saved to. `docs/scheduling.md` has the layout."""

import hashlib
import os
import stat
import struct
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from manyslot.slots.errors import RequestError
from manyslot.slots.runner import PAGE_TOKENS

MAGIC = b"manyslot"
VERSION = 1
# Magic, version, tokens, bytes of salt, tokens a page, pages, bytes a page, SHA-256 of the runner's fingerprint.
_HEADER = struct.Struct("<8sIIIIIQ32s")
_TOKEN = np.dtype("<u4")
_DIGEST_BYTES = 32
_MOST_SALT_BYTES = 1 << 20
_ABANDONED_SECONDS = 3600


def _digest(*parts: bytes) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.digest()


def _page_digest(head_digest: bytes, index: int, content: bytes) -> bytes:
    """Also ties the page to its place, and to the tokens that it was computed from."""
    return _digest(head_digest, index.to_bytes(4, "little"), content)


def _remove_abandoned(folder: Path) -> None:
    """What a killed server left. A living one, which may share the folder, keeps writing to its file."""
    for path in folder.glob(".slot-*.partial"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()


class SlotFileWriter:
    """Writes beside `path`, which changes only at `commit`. Every method but the constructor waits for the disk."""

    def __init__(
        self, path: Path, tokens: Sequence[int], salt: str, fingerprint: str, pages: int, page_bytes: int
    ) -> None:
        salt_bytes = salt.encode(errors="surrogatepass")
        assert len(salt_bytes) <= _MOST_SALT_BYTES
        sizes = (len(tokens), len(salt_bytes), PAGE_TOKENS, pages, page_bytes)
        head = _HEADER.pack(MAGIC, VERSION, *sizes, _digest(fingerprint.encode()))
        head += salt_bytes + np.array(tokens, _TOKEN).tobytes()
        self._path = path
        self._head_digest = _digest(head)
        self._head = head
        self._pages_added = 0
        self._partial_path = ""
        self.file_bytes = 0

    def open(self) -> None:
        _remove_abandoned(self._path.parent)
        descriptor, self._partial_path = tempfile.mkstemp(prefix=".slot-", suffix=".partial", dir=self._path.parent)
        self._file = os.fdopen(descriptor, "wb")
        self._file.writelines((self._head, self._head_digest))

    def add_pages(self, pages: Sequence[bytes]) -> None:
        for content in pages:
            self._file.writelines((content, _page_digest(self._head_digest, self._pages_added, content)))
            self._pages_added += 1

    def commit(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        self.file_bytes = self._file.tell()
        os.replace(self._partial_path, self._path)

    def close(self) -> None:
        if not self._partial_path:
            return
        with suppress(OSError):  # a full disk fails here a second time
            self._file.close()
        with suppress(OSError):
            os.unlink(self._partial_path)


class SlotFileReader:
    """Checks every size before it is used. `usable_pages` is 0 if the KV came from other arithmetic."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor = -1

    def pages(self, indices: range) -> list[bytes]:
        return [self._page(index) for index in indices]

    def _page(self, index: int) -> bytes:
        stride = self._page_bytes + _DIGEST_BYTES
        record = os.pread(self._descriptor, stride, self._pages_offset + index * stride)
        content = record[: self._page_bytes]
        if record[self._page_bytes :] != _page_digest(self._head_digest, index, content):
            raise self._unusable(f"is damaged: page {index} fails its checksum. Save the slot again")
        return content

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)

    def open(self, fingerprint: str, page_bytes: int, context_tokens: int, vocabulary: int) -> None:
        self._descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)  # a named pipe must not hang the thread
        status = os.fstat(self._descriptor)
        header = os.pread(self._descriptor, _HEADER.size, 0) if stat.S_ISREG(status.st_mode) else b""
        if len(header) < _HEADER.size or not header.startswith(MAGIC):
            raise self._unusable("is not a slot file of manyslot's. Name one that this server has saved")
        _, version, tokens, salt_bytes, page_tokens, pages, self._page_bytes, made_by = _HEADER.unpack(header)
        if version != VERSION:
            raise self._unusable(f"has format version {version}, but this server reads {VERSION}. Save the slot again")
        self._pages_offset: int = _HEADER.size + salt_bytes + tokens * _TOKEN.itemsize + _DIGEST_BYTES
        self.file_bytes: int = self._pages_offset + pages * (self._page_bytes + _DIGEST_BYTES)
        if self.file_bytes != status.st_size or pages * page_tokens > tokens or salt_bytes > _MOST_SALT_BYTES:
            raise self._unusable(
                f"is cut short or damaged: its header does not describe its {status.st_size:,} bytes. "
                "Save the slot again"
            )
        if tokens >= context_tokens:
            raise self._unusable(
                f"has {tokens:,} tokens, but a request's context holds {context_tokens:,} with its answer. "
                "Start the server with a larger -c"
            )
        head = os.pread(self._descriptor, self._pages_offset, 0)
        self._head_digest = head[-_DIGEST_BYTES:]
        if not head.startswith(header) or self._head_digest != _digest(head[:-_DIGEST_BYTES]):
            raise self._unusable("is damaged: its tokens fail their checksum. Save the slot again")
        try:
            self.salt = head[_HEADER.size : _HEADER.size + salt_bytes].decode(errors="surrogatepass")
        except UnicodeDecodeError:
            raise self._unusable("is damaged: its cache_salt is not UTF-8. Save the slot again") from None
        self.tokens: list[int] = np.frombuffer(head, _TOKEN, tokens, _HEADER.size + salt_bytes).tolist()
        if max(self.tokens, default=0) >= vocabulary:
            raise self._unusable(
                f"holds token {max(self.tokens):,}, but the vocabulary has {vocabulary:,}. "
                "Restore it with the model that saved it"
            )
        ours = (_digest(fingerprint.encode()), PAGE_TOKENS, page_bytes)
        self.usable_pages: int = pages if page_bytes and (made_by, page_tokens, self._page_bytes) == ours else 0

    def _unusable(self, defect: str) -> RequestError:
        return RequestError(f"The file {self._path.name!r} {defect}.")
