"""Draws a token from each row of logits, all rows at once on the workers."""

import mmap
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from manyslot.native.sampling import layout
from manyslot.native.sampling.guide import Guide
from manyslot.native.sampling.object_code import host_code
from manyslot.native.sampling.side_threads import SideThreads
from manyslot.native.sampling.state import RequestState
from manyslot.native.tokeniser.vocabulary import Vocabulary
from manyslot.slots.errors import RequestError
from manyslot.slots.events import Scores
from manyslot.slots.request import Request
from manyslot.slots.runner import Drawn

_drawn: Callable[[tuple[int, None]], Drawn] = partial(tuple.__new__, Drawn)  # twice as fast as `Drawn(...)`


class TileRunner(Protocol):
    """The threads that computed the logits: our workers, or ggml's. A second pool would spin on the same cores."""

    count: int

    def run_tiles(self, kernel: int, arguments: NDArray[np.int64], tiles: int) -> None: ...


def _failure(result: int) -> Exception:
    if result == layout.NOT_FINITE:
        return FloatingPointError(
            "The model's logits are not finite. Its file may be damaged, or its numbers overflow."
        )
    return RequestError("No token is left to draw: logit_bias, ignore_eos and the grammar together ban them all.")


def _row_addresses(rows: NDArray[np.generic]) -> NDArray[np.int64]:
    return rows.ctypes.data + rows.strides[0] * np.arange(len(rows))


class NativeSampler:
    """A `Sampler` and `Scorer`. Plain requests take one call of the kernel; the others have a `Guide` each."""

    def __init__(self, workers: TileRunner, vocabulary: Vocabulary) -> None:
        self._workers, self._vocabulary = workers, vocabulary
        self._kernel = host_code().address
        self._side_threads = SideThreads()
        self._states: dict[int, RequestState] = {}
        self._guides: dict[int, Guide] = {}
        self._reporting: set[int] = set()
        self._results = array("q")
        self._scratch = np.zeros(0, np.uint8)
        self._row_tokens = 0

    def open(self, request: Request) -> None:
        state = self._states[request.id] = RequestState(request)
        sampling = request.sampling
        if sampling.constraint or sampling.thinking_budget or "d" in state.chain or "i" in state.chain:
            self._guides[request.id] = Guide(request, state, self._vocabulary, self._side_threads)
        if sampling.n_probs is not None:
            self._reporting.add(request.id)

    def is_ready(self, request: int) -> bool:
        return request not in self._guides or self._guides[request].is_ready()

    def draw(self, logits: NDArray[np.float32], requests: Sequence[int]) -> Sequence[Drawn | Exception]:
        if not requests:
            return []
        assert logits.dtype == np.float32 and logits.strides[1] == 4 and len(logits) >= len(requests)
        states = self._states
        addresses = [states[request].address for request in requests]
        if self._guides or self._reporting:
            return self._draw_guided_or_reporting(logits, requests, addresses)
        return [_drawn((token, None)) if token >= 0 else _failure(token) for token in self._run(logits, addresses)]

    def score(self, logits: NDArray[np.float32], tokens: Sequence[int], alternatives: int) -> Scores:
        """Each row is a draw that is forced to its token, so its report is a generated token's, bit for bit."""
        assert logits.dtype == np.float32 and logits.strides[1] == 4 and len(logits) == len(tokens)
        assert min(tokens) >= 0 and max(tokens) < logits.shape[1] and alternatives >= 0
        shape = len(tokens), min(alternatives, logits.shape[1])
        top_tokens, top_logprobs = np.empty(shape, np.int64), np.empty(shape, np.float64)
        states = np.zeros(len(tokens), layout.STATE)
        states["forced_token"], states["proposed_token"] = tokens, layout.NO_TOKEN
        states["report"], states["report_wanted"], states["wants_rank"] = layout.RAW_REPORT, shape[1], True
        states["report_tokens"], states["report_scores"] = _row_addresses(top_tokens), _row_addresses(top_logprobs)
        if (lowest := min(self._run(logits, _row_addresses(states).tolist()))) < 0:
            raise _failure(lowest)
        return Scores(states["drawn_score"].copy(), states["rank"].copy(), top_tokens, top_logprobs)

    def close(self, request: int) -> None:
        self._states.pop(request, None)
        self._reporting.discard(request)
        if guide := self._guides.pop(request, None):
            guide.cancel()

    def _draw_guided_or_reporting(
        self, logits: NDArray[np.float32], requests: Sequence[int], addresses: list[int]
    ) -> list[Drawn | Exception]:
        guides = {row: self._guides[request] for row, request in enumerate(requests) if request in self._guides}
        for row, guide in guides.items():
            if not guide.wait(logits.shape[1]):
                addresses[row] = 0
        tokens = self._run(logits, addresses)
        doubtful = [row for row in guides if addresses[row]]
        while doubtful := [row for row in doubtful if guides[row].refuses(tokens[row])]:
            tokens = self._run(logits, [address if row in doubtful else 0 for row, address in enumerate(addresses)])
        outcomes: list[Drawn | Exception] = []
        for row, (request, token) in enumerate(zip(requests, tokens, strict=True)):
            if row in guides and (error := guides[row].error):
                outcomes.append(error)
            elif token < 0:
                outcomes.append(_failure(token))
            else:
                outcomes.append(Drawn(token, self._states[request].probabilities() if self._reporting else None))
                if row in guides:
                    guides[row].accept(token)
        return outcomes

    def _run(self, logits: NDArray[np.float32], addresses: list[int]) -> list[int]:
        """A row whose address is 0 keeps its last result."""
        rows = len(addresses)
        if rows > len(self._results) or logits.shape[1] != self._row_tokens:
            self._make_room(2 * rows, logits.shape[1])
        cells = self._cells
        cells[layout.LOGITS], cells[layout.ROW_BYTES] = logits.ctypes.data, logits.strides[0]
        cells[layout.STATES : layout.STATES + rows] = array("q", addresses)
        self._workers.run_tiles(self._kernel, self._arguments, rows)
        return self._results[:rows].tolist()

    def _make_room(self, rows: int, row_tokens: int) -> None:
        if row_tokens != self._row_tokens:
            # Not numpy's allocator, which asks for huge pages: most of this is never touched.
            scratch_bytes = self._workers.count * layout.SCRATCH_ARRAYS * 8 * (row_tokens + layout.ARRAY_SPARE_TOKENS)
            self._scratch = np.frombuffer(mmap.mmap(-1, scratch_bytes, flags=mmap.MAP_PRIVATE), np.uint8)
            self._row_tokens = row_tokens
        self._results, self._cells = array("q", [0] * rows), array("q", [0] * (layout.STATES + rows))
        self._arguments = np.frombuffer(self._cells, np.int64)  # a step writes the cells, which is quicker than numpy
        self._arguments[layout.VOCABULARY_SIZE] = row_tokens
        self._arguments[layout.SCRATCH] = self._scratch.ctypes.data
        self._arguments[layout.RESULTS] = self._results.buffer_info()[0]
