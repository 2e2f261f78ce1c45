"""Runs whole inputs through an encoder on the generated kernels."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from manyslot.native.compiler.library import Library
from manyslot.native.encoders.bert import Bert
from manyslot.native.encoders.graph import EncoderGraph, Floats, PassInputs
from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.host.memory import lock
from manyslot.native.host.placement import place_workers
from manyslot.native.host.topology import read_host
from manyslot.native.kernels.encoders.chunks import CHUNK_TOKENS
from manyslot.native.runtime.isa_choice import proven_library
from manyslot.native.runtime.weights import Weights
from manyslot.native.runtime.workers import Workers
from manyslot.native.settings import NativeSettings
from manyslot.slots.request import Pooling

log = logging.getLogger(__name__)


class Readout(NamedTuple):
    """What is wanted of each input's hidden states."""

    pooling: Pooling
    ranks: bool = False  # the classifier turns the pooled row into one score


class NativeEncoder:
    """The thread that makes it becomes worker 0, and should be the one that runs it."""

    def __init__(
        self, file: GgufFile, model: Bert, readout: Readout, settings: NativeSettings, library: Library | None = None
    ) -> None:
        self._model, self._readout = model, readout
        self.library = library or proven_library(settings.isa)
        self.workers = Workers(self.library, place_workers(read_host(), settings))
        log.info("Kernels: %s, on %d workers.", self.library.description, self.workers.count)
        # More is no faster, and leaves the workers' caches.
        self.pass_tokens = 2 * CHUNK_TOKENS * self.workers.count
        self._inputs = PassInputs(max(self.pass_tokens, model.positions))
        self._graph = g = EncoderGraph(self.library, Weights(file, self.library, self.workers), self._inputs)
        outputs, self._bias = model.forward(g, readout.pooling), np.float32(0)
        if readout.ranks:
            outputs, self._bias = model.classify(g, outputs)
        self._outputs = outputs.floats[:, :1] if readout.ranks else outputs.floats
        separator = file.metadata.get("tokenizer.ggml.seperator_token_id", 102)  # GGUF's spelling, and BERT's [SEP]
        self._separator = separator if readout.ranks and model.token_types > 1 and isinstance(separator, int) else None
        if settings.lock_memory:
            lock(part for matrix in g.weights.matrices for part in matrix.parts)
        self.pulse, self.close = self.workers.pulse, self.workers.close

    def encode(self, inputs: Sequence[Sequence[int]]) -> list[Floats]:
        """Runs one pass. It takes `pass_tokens`, or a single input of any length that the model does."""
        tokens, lengths = np.concatenate(inputs), np.array([len(each) for each in inputs])
        assert 0 < lengths.min() <= lengths.max() <= self._model.positions
        assert 0 <= tokens.min() <= tokens.max() < self._model.vocabulary
        ends = np.cumsum(lengths)
        starts, given = ends - lengths, self._inputs
        given.tokens[: len(tokens)] = tokens
        given.places[: len(tokens)] = positions = np.arange(len(tokens)) - np.repeat(starts, lengths)
        if self._separator is not None:  # what follows the query's separator is of the second type
            is_separator = tokens == self._separator
            before = np.cumsum(is_separator) - is_separator
            given.places[: len(tokens)] += self._model.positions * (before > np.repeat(before[starts], lengths))

        at_once = self.library.isa.tile_rows
        firsts = np.flatnonzero(positions % at_once == 0)
        owners = np.searchsorted(ends, firsts, side="right")
        counts = np.minimum(ends[owners] - firsts, at_once)
        given.queries[: len(firsts)] = np.stack([firsts, counts, starts[owners], lengths[owners]], axis=1)
        bounds = {Pooling.CLS: (starts, starts + 1), Pooling.LAST: (ends - 1, ends)}
        given.pooled_bounds[: len(inputs)] = np.stack(bounds.get(self._readout.pooling, (starts, ends)), axis=1)
        given.token_count.set(len(tokens))
        given.input_count.set(len(inputs))
        given.queries_count.set(len(firsts))

        self.workers.run(self._graph.table)
        if self._readout.pooling is Pooling.NONE:
            return np.split(self._outputs[: len(tokens)].copy(), ends[:-1])
        return list((self._outputs[: len(inputs)] + self._bias)[:, np.newaxis])
