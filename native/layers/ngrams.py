"""Embeddings of hashed n-grams of tokens, which join the streams of one layer. Their table stays in the file."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from manyslot.native.files.keys import Keys, Unsupported
from manyslot.native.kernels.attention.kv_layout import PageArea
from manyslot.native.kernels.recurrent.convolution import Convolve, FilterLayout
from manyslot.native.kernels.streams import GateNgrams
from manyslot.native.layers.forward import Forward, Shapes, beside
from manyslot.native.layers.graph import Rows
from manyslot.native.layers.mixers.convolution import convolve, filter_limit
from manyslot.native.layers.streams import Streams
from manyslot.native.runtime.file_rows import NGRAM_TABLE
from manyslot.native.runtime.table import Label
from manyslot.slots.runner import PAGE_TOKENS, BatchPlan

TABLE_SCALE = "per_layer_token_embd.scale"
WORD = (1 << 64) - 1
# A span has only its own tokens, so every page keeps the ids of its tokens for the n-grams that follow.
TOKEN_IDS = PageArea(4 * PAGE_TOKENS)


@dataclass(frozen=True)
class Ngrams:
    """For each length from 2 up, some heads each look up one row, in a range of the table that is theirs alone."""

    layer: int
    width: int
    filter: FilterLayout  # over all streams
    multipliers: tuple[int, ...]  # from the newest token back
    ranges: tuple[range, ...]
    end_token: int  # an n-gram reaches back to no token before it
    table_shape: tuple[int, int]
    is_scaled: bool

    @classmethod
    def read(cls, keys: Keys) -> Self:
        def numbers(key: str, count: int) -> list[int]:
            values = keys.get(f"ple.{key}")
            if not isinstance(values, np.ndarray) or values.dtype.kind not in "iu" or len(values) < count:
                raise keys.error(f"is damaged: {keys.architecture}.ple.{key} is missing or too short")
            return [int(value) for value in values[:count]]

        length, (layer,) = keys.count("ple.ngram_size"), numbers("layers", 1)
        if len(keys.get("ple.layers")) > 1 or length < 2:
            raise Unsupported("has n-gram embeddings in several layers, or of single tokens")
        heads, size = (length - 1) * keys.count("ple.heads_per_ngram"), keys.count("embedding_length_per_layer_input")
        bounds = zip(numbers("head_offsets", heads), numbers("head_vocab_sizes", heads), strict=True)
        ranges = tuple(range(first, first + count) for first, count in bounds)
        if not all(0 <= own.start < own.stop < 1 << 31 for own in ranges):
            raise keys.error("is damaged: a head of its n-grams has no rows")
        rows = max(keys.tensors.get(NGRAM_TABLE, (0,))[0], *(own.stop for own in ranges))  # the converter pads it
        channels = keys.count("hyper_connection.count") * keys.width
        return cls(
            *(layer, keys.width, FilterLayout(channels, keys.count("ple.conv_kernel"), dilation=length)),
            *(tuple(numbers("layer_multipliers", length)), ranges, keys.count("ple.eos_token_id", 0)),
            table_shape=(rows, size),
            is_scaled=TABLE_SCALE in keys.tensors,
        )

    def rows_for(self, tokens: list[int]) -> list[int]:
        """`tokens` has one token, and then those before it."""
        rows, each, is_cut = [], len(self.ranges) // (len(self.multipliers) - 1), False
        mixed = tokens[0] * self.multipliers[0]
        for back, multiplier in enumerate(self.multipliers[1:], 1):
            is_cut = is_cut or back >= len(tokens) or tokens[back] == self.end_token
            mixed = (mixed ^ (self.end_token if is_cut else tokens[back]) * multiplier) & WORD
            rows += [own[mixed % len(own)] for own in self.ranges[(back - 1) * each : back * each]]
        return rows

    def look_up(self, g: Forward) -> Rows:
        """Call it outside any layer."""
        rows, table = g.rows("n-grams", self.width, g.inputs.tokens.count), g.in_file(NGRAM_TABLE)
        floats, ids = g.view(rows), g.pools[0].area(beside(self.layer)).view(np.int32)

        def write(spans: BatchPlan) -> None:
            wanted: list[int] = []
            for span in spans:
                first, earlier = span.first_position, len(self.multipliers) - 1
                before = range(first - 1, max(first - earlier, 0) - 1, -1)
                tokens = [ids.item(span.pages[at // PAGE_TOKENS], at % PAGE_TOKENS) for at in before]
                for at, token in enumerate(span.tokens, first):
                    ids[span.pages[at // PAGE_TOKENS], at % PAGE_TOKENS] = token
                    tokens = [int(token), *tokens[:earlier]]
                    wanted += self.rows_for(tokens)
            floats[: rows.count.get()] = table.read(wanted).reshape(-1, self.width)

        g.writers.append(write)
        return rows.scaled(float(g.vector(TABLE_SCALE)[0])) if self.is_scaled else rows

    def add_to(self, g: Forward, x: Streams, looked_up: Rows) -> None:
        normed, keys = (
            x.normed("ple_norm_query"),
            g.project("n-gram keys", looked_up, g.matrices("ple_key", "ple_value")),
        )
        arguments = x.arguments("ple_norm_conv", keys.columns(normed.width, self.width), keys)
        arguments = arguments._replace(key_norm=g.vector("ple_norm_key").ctypes.data)
        g.run(Label.ACTIVATION, GateNgrams(x.count), arguments, keys.count, x.count, is_light=True)
        convolve(g, Convolve(self.filter, "added"), beside(self.layer), g.vector("ple_conv1d"), normed, x.rows)

    def tensors(self) -> Shapes:
        values, width = self.filter.channels, self.width
        norms: Shapes = {f"ple_norm_{part}": (values,) for part in ("key", "query", "conv")}
        return {
            "ple_key": (values, width),
            "ple_value": (width, width),
            "ple_conv1d": (values, self.filter.taps),
        } | norms

    @property
    def own_tensors(self) -> Shapes:
        """These go by their whole names."""
        return {NGRAM_TABLE: self.table_shape, **({TABLE_SCALE: (1,)} if self.is_scaled else {})}

    def limits(self) -> dict[str, bool]:
        values = len(self.ranges) * self.table_shape[1]
        return {
            f"has n-gram embeddings of {values} values in a width of {self.width}": values == self.width
        } | filter_limit(self.filter)

    def buffer_floats(self, widest_row: int) -> int:
        return self.filter.channels + 2 * self.width
