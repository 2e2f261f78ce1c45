"""Runs batches on a llama.cpp context, and edits its KV cache."""

import ctypes
from collections.abc import Sequence
from contextlib import ExitStack, closing
from ctypes import c_void_p
from itertools import chain
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from manyslot.gpu_offload.ggml.threads import Threads
from manyslot.gpu_offload.model import Model
from manyslot.gpu_offload.products.takeover import our_products
from manyslot.native.host.shares import Seat
from manyslot.native.tokeniser.llama_library import c_function
from manyslot.slots.errors import RunnerLost
from manyslot.slots.runner import Span

NO_FREE_CELLS, INVALID_BATCH = 1, -1  # the two failures of llama_decode that leave the cache as it was


class Context:
    """This is also the `KvCache` of `Sequences`. Here a span's `sequence` is one of llama.cpp's ids."""

    def __init__(self, model: Model, seats: Sequence[Seat]) -> None:
        self._model, self._address = model, model.context
        self._memory: Any = llama_cpp.llama_get_memory(self._address)
        self._ids = np.arange(model.ids, dtype=np.int32)
        self._open = ExitStack()
        self.threads = threads = self._open.enter_context(closing(Threads(seats)))
        threads.attach(self._address)
        if model.settings.repacks:
            self._open.enter_context(our_products(model, threads))
        # After each operation ggml asks a callback whether to stop. ftime notes the time and says no, without Python.
        self._last_operation_at = ctypes.create_string_buffer(32)
        set_callback = c_function("llama_set_abort_callback", None, c_void_p, c_void_p, c_void_p)
        set_callback(self._address, ctypes.cast(ctypes.CDLL(None).ftime, c_void_p), self._last_operation_at)
        # Hidden states come from one pass, which also computes those tokens' logits, and has room for a row per id.
        self.hidden_tokens: int = min(llama_cpp.llama_n_ubatch(self._address), model.ids)
        self.window_tokens = model.window_tokens
        self.rewinds = not model.is_recurrent and self._can_cut()

    def _can_cut(self) -> bool:
        """Some caches that do not call themselves recurrent refuse too."""
        self.logits([Span(0, 0, (0,), ())])
        self.logits([Span(0, 1, (0,), ())])
        agrees: bool = llama_cpp.llama_memory_seq_rm(self._memory, 0, 1, -1)
        self.cut(0, 0)
        return agrees

    def logits(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        """The rows are valid until the next batch."""
        self._decode(spans)
        shape = sum(span.logit_rows for span in spans), self._model.vocabulary_size
        rows = llama_cpp.llama_get_logits(self._address)  # waits for the devices
        return np.ctypeslib.as_array(rows, shape) if shape[0] else np.empty(shape, np.float32)

    def hidden(self, span: Span) -> NDArray[np.float32]:
        """Returns the hidden states of a span of at most `hidden_tokens`."""
        states = self._model.hidden_states
        assert states, "The model was not opened for embeddings."
        self._decode([span._replace(logit_rows=len(span.tokens))])
        return states.of_last_pass(self._address, len(span.tokens), self._model.hidden_width)

    def _decode(self, spans: Sequence[Span]) -> None:
        ids, starts, lengths, rows = np.array(
            [(s.sequence, s.first_position, len(s.tokens), s.logit_rows) for s in spans]
        ).T
        tokens = np.fromiter(chain.from_iterable(span.tokens for span in spans), np.int32)
        offsets = np.arange(len(tokens)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        columns = {
            "token": tokens,
            "pos": (np.repeat(starts, lengths) + offsets).astype(np.int32),
            "n_seq_id": np.ones(len(tokens), np.int32),
            "seq_id": np.repeat(self._ids.ctypes.data + self._ids.itemsize * ids, lengths),
            "logits": (offsets >= np.repeat(lengths - rows, lengths)).astype(np.int8),
        }
        batch = llama_cpp.llama_batch(len(tokens))
        for name, column in columns.items():
            setattr(batch, name, ctypes.cast(column.ctypes.data, type(getattr(batch, name))))
        status = llama_cpp.llama_decode(self._address, batch)
        if status in (NO_FREE_CELLS, INVALID_BATCH):
            raise RuntimeError(f"llama.cpp refused the batch with status {status}")
        if status:
            raise RunnerLost(f"llama.cpp failed in mid-batch with status {status}: its device is lost or full.")

    def pulse(self) -> bytes:
        return self._last_operation_at.raw

    def copy(self, source: int, target: int, tokens: int) -> None:
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, 0, tokens if self.rewinds else -1)

    def cut(self, id: int, tokens: int) -> None:
        if not llama_cpp.llama_memory_seq_rm(self._memory, id, tokens, -1):
            raise RunnerLost("llama.cpp refused to shorten a sequence, so its cache can no longer be trusted.")

    def first_position(self, id: int) -> int:
        return int(llama_cpp.llama_memory_seq_pos_min(self._memory, id))

    def close(self) -> None:
        self._model.close()
        self._open.close()
