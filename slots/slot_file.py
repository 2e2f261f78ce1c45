"""The file that a slot is saved to.

Version 2, little-endian. Version 1 lacks the rows marked *, and still opens.

    Bytes       Field
    8           `manyslot`
    4           Version
    4 each      Tokens, bytes of salt, tokens in a page, pages
    8           Bytes in a page
    32          SHA-256 of the fingerprint of the model and arithmetic
    4 *         Pages before the earlier snapshot, or 0. The later one follows the last page
    4, 8 *      Tokens in the window, and bytes in a window page; or 0
    4, 8 *      Recurrent layers, and bytes in one layer's state; or 0
    as given    The salt in UTF-8, then 4 bytes per token
    32          SHA-256 of all the above
    records     The pages
    records *   The window pages that the token after either snapshot can see, in order
    records *   The layers of the earlier state, then those of the later

A record is its content, then the SHA-256 of the head's checksum, its 4-byte index among all records, and its content.
"""

import hashlib
import os
import stat
import struct
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from manyslot.slots.cache.snapshots import window_indices
from manyslot.slots.errors import RequestError
from manyslot.slots.runner import PAGE_TOKENS, Runner

MAGIC = b"manyslot"
VERSION = 2
# Magic, version, tokens, bytes of salt, tokens a page, pages, bytes a page, SHA-256 of the runner's fingerprint.
_HEADER = struct.Struct("<8sIIIIIQ32s")
# Since version 2: pages before the earlier snapshot, then the rest of `Sizes`.
_SNAPSHOT_HEADER = struct.Struct("<IIQIQ")
_TOKEN = np.dtype("<u4")
_DIGEST_BYTES = 32
_MOST_SALT_BYTES = 1 << 20
_ABANDONED_SECONDS = 3600


class Sizes(NamedTuple):
    """Records are of use only to a runner with the same sizes."""

    page_tokens: int
    page_bytes: int
    window_tokens: int = 0
    window_page_bytes: int = 0
    state_layers: int = 0
    layer_bytes: int = 0

    @classmethod
    def of(cls, runner: Runner) -> "Sizes":
        windows = (runner.windows.window_tokens, runner.windows.page_bytes) if runner.windows else (0, 0)
        states = (runner.states.layers, runner.states.layer_bytes) if runner.states else (0, 0)
        return cls(PAGE_TOKENS, runner.page_bytes, *windows, *states)


class Layout(NamedTuple):
    """A file's records are its pages, then the window pages of its snapshots, then the layers of their states."""

    sizes: Sizes
    pages: int = 0  # a model that needs snapshots has one after the last of them
    earlier_pages: int = 0  # and another after so many, unless this is 0

    @property
    def stops(self) -> list[int]:
        return [pages for pages in (self.earlier_pages, self.pages) if pages]

    @property
    def windows(self) -> tuple[range, range]:
        """These pages have a window page too. One that both snapshots see is stored once."""
        first, last = (window_indices(pages, self.sizes.window_tokens) for pages in (self.earlier_pages, self.pages))
        return first, range(max(first.stop, last.start), last.stop)

    @property
    def sections(self) -> list[tuple[int, int]]:
        """Each kind of record has a count, and a size in bytes."""
        counts = self.pages, sum(map(len, self.windows)), len(self.stops) * self.sizes.state_layers
        sizes = self.sizes.page_bytes, self.sizes.window_page_bytes, self.sizes.layer_bytes
        return list(zip(counts, sizes, strict=True))


def _digest(*parts: bytes) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.digest()


def _record_digest(head_digest: bytes, index: int, content: bytes) -> bytes:
    """Also ties the record to its place, and to the tokens that it was computed from."""
    return _digest(head_digest, index.to_bytes(4, "little"), content)


def _stored_bytes(sections: Sequence[tuple[int, int]]) -> int:
    return sum(count * (size + _DIGEST_BYTES) for count, size in sections)


def _remove_abandoned(folder: Path) -> None:
    """What a killed server left. A living one, which may share the folder, keeps writing to its file."""
    for path in folder.glob(".slot-*.partial"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()


class SlotFileWriter:
    """Writes beside `path`, which changes only at `commit`. Every method but the constructor waits for the disk."""

    def __init__(self, path: Path, tokens: Sequence[int], salt: str, fingerprint: str, layout: Layout) -> None:
        salt_bytes = salt.encode(errors="surrogatepass")
        assert len(salt_bytes) <= _MOST_SALT_BYTES
        page_tokens, page_bytes, *snapshot_sizes = layout.sizes
        sizes = (len(tokens), len(salt_bytes), page_tokens, layout.pages, page_bytes)
        head = _HEADER.pack(MAGIC, VERSION, *sizes, _digest(fingerprint.encode()))
        head += _SNAPSHOT_HEADER.pack(layout.earlier_pages, *snapshot_sizes)
        head += salt_bytes + np.array(tokens, _TOKEN).tobytes()
        self._path = path
        self._head_digest = _digest(head)
        self._head = head
        self._records_added = 0
        self._partial_path = ""
        self.file_bytes = 0

    def open(self) -> None:
        _remove_abandoned(self._path.parent)
        descriptor, self._partial_path = tempfile.mkstemp(prefix=".slot-", suffix=".partial", dir=self._path.parent)
        self._file = os.fdopen(descriptor, "wb")
        self._file.writelines((self._head, self._head_digest))

    def add_records(self, records: Sequence[bytes]) -> None:
        for content in records:
            self._file.writelines((content, _record_digest(self._head_digest, self._records_added, content)))
            self._records_added += 1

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
    """Checks every size before it is used. `layout` has no pages if the KV came from other arithmetic."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor = -1

    def pages(self, indices: range) -> list[tuple[bytes, bytes | None]]:
        """Returns each page, and its window page if the file has that."""
        return [(self._record(0, index), self._window_page(index)) for index in indices]

    def _window_page(self, index: int) -> bytes | None:
        first, last = self.layout.windows
        if index in first:
            return self._record(1, first.index(index))
        return self._record(1, len(first) + last.index(index)) if index in last else None

    def state_layers(self, stop: int, layers: range) -> list[bytes]:
        """Returns part of the state after `stop` pages."""
        before = self.layout.stops.index(stop) * self.layout.sizes.state_layers
        return [self._record(2, before + layer) for layer in layers]

    def _record(self, section: int, index: int) -> bytes:
        *before, (_, size) = self.layout.sections[: section + 1]
        offset = self._records_offset + _stored_bytes([*before, (index, size)])
        record = os.pread(self._descriptor, size + _DIGEST_BYTES, offset)
        content, number = record[:size], sum(count for count, _ in before) + index
        if record[size:] != _record_digest(self._head_digest, number, content):
            raise self._unusable(f"is damaged: record {number} fails its checksum. Save the slot again")
        return content

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)

    def open(self, fingerprint: str, sizes: Sizes, context_tokens: int, vocabulary: int) -> None:
        self._descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)  # a named pipe must not hang the thread
        status = os.fstat(self._descriptor)
        header = os.pread(self._descriptor, _HEADER.size, 0) if stat.S_ISREG(status.st_mode) else b""
        if len(header) < _HEADER.size or not header.startswith(MAGIC):
            raise self._unusable("is not a slot file of manyslot's. Name one that this server has saved")
        _, version, tokens, salt_bytes, page_tokens, pages, page_bytes, made_by = _HEADER.unpack(header)
        if not 1 <= version <= VERSION:
            raise self._unusable(
                f"has format version {version}, but this server reads up to {VERSION}. Save the slot again"
            )
        if version > 1:
            header += os.pread(self._descriptor, _SNAPSHOT_HEADER.size, _HEADER.size).ljust(_SNAPSHOT_HEADER.size)
        earlier_pages, *snapshot_sizes = _SNAPSHOT_HEADER.unpack_from(header, _HEADER.size) if version > 1 else (0,)
        layout = Layout(Sizes(page_tokens, page_bytes, *snapshot_sizes), pages, earlier_pages)
        self._records_offset: int = len(header) + salt_bytes + tokens * _TOKEN.itemsize + _DIGEST_BYTES
        self.file_bytes: int = self._records_offset + _stored_bytes(layout.sections)
        is_possible = pages * page_tokens <= tokens and earlier_pages < max(pages, 1) and salt_bytes <= _MOST_SALT_BYTES
        if self.file_bytes != status.st_size or not is_possible:
            raise self._unusable(
                f"is cut short or damaged: its header does not describe its {status.st_size:,} bytes. "
                "Save the slot again"
            )
        if tokens >= context_tokens:
            raise self._unusable(
                f"has {tokens:,} tokens, but a request's context holds {context_tokens:,} with its answer. "
                "Start the server with a larger -c"
            )
        head = os.pread(self._descriptor, self._records_offset, 0)
        self._head_digest = head[-_DIGEST_BYTES:]
        if not head.startswith(header) or self._head_digest != _digest(head[:-_DIGEST_BYTES]):
            raise self._unusable("is damaged: its tokens fail their checksum. Save the slot again")
        try:
            self.salt = head[len(header) : len(header) + salt_bytes].decode(errors="surrogatepass")
        except UnicodeDecodeError:
            raise self._unusable("is damaged: its cache_salt is not UTF-8. Save the slot again") from None
        self.tokens: list[int] = np.frombuffer(head, _TOKEN, tokens, len(header) + salt_bytes).tolist()
        if max(self.tokens, default=0) >= vocabulary:
            raise self._unusable(
                f"holds token {max(self.tokens):,}, but the vocabulary has {vocabulary:,}. "
                "Restore it with the model that saved it"
            )
        is_ours = sizes.page_bytes and (made_by, layout.sizes) == (_digest(fingerprint.encode()), sizes)
        self.layout: Layout = layout if is_ours else Layout(sizes)

    def _unusable(self, defect: str) -> RequestError:
        return RequestError(f"The file {self._path.name!r} {defect}.")
