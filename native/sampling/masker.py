"""Makes each draw the one that the chain would make if a grammar's mask came first, often without that mask.

A whole mask can cost milliseconds. But a chain that opens with top-k sees only the k best tokens allowed. So the kernel
lists the best as it draws, and if the grammar allows them all, the draw stands. Else it is repeated without the others.
"""

import numpy as np

from manyslot.native.grammar.parser import Parser
from manyslot.native.sampling import layout
from manyslot.native.sampling.state import RequestState

MAX_SHORTLIST_TOKENS = 128  # asking about more takes longer than most masks
MAX_PASSES, MAX_PASSES_BEFORE_THE_START = 4, 64


class Masker:
    """For each token, its user calls `begin`, and then draws again while it `refuses`."""

    def __init__(self, parser: Parser, state: RequestState, stop_tokens: frozenset[int]) -> None:
        self._parser, self._record, self._stop_tokens = parser, state.record, stop_tokens
        self._shortlist = np.empty(MAX_SHORTLIST_TOKENS, np.int64)
        self._record["shortlist"] = self._shortlist.ctypes.data
        first_cut = {"k": int(state.record["top_k"]), "g": 1}.get(state.chain.lstrip("ed")[:1], 0)
        every_token_counts = state.record["report"] == layout.RAW_REPORT or first_cut > MAX_SHORTLIST_TOKENS
        self._deciding_tokens = 0 if every_token_counts else first_cut
        self._allowed: set[int] = set()
        self._passes = 0
        self._is_settled = False

    def begin(self, *, ahead: bool) -> None:
        """`ahead` says that there is time for the whole mask, which spares the step all parsing."""
        parser, record = self._parser, self._record
        self._allowed.clear()
        self._passes, self._is_settled = 0, False
        record["mask"] = record["redraws"] = record["shortlist_wanted"] = 0
        if record["forced_token"] != layout.NO_TOKEN and not parser.allows(int(record["forced_token"])):
            record["forced_token"] = layout.NO_TOKEN
        if parser.has_started and (ahead or not self._deciding_tokens):
            self._settle()
        elif parser.has_started:
            record["shortlist_wanted"] = self._deciding_tokens
        else:
            record["mask"] = parser.mask_without(parser.early_ends).ctypes.data if parser.early_ends else 0
            record["shortlist_wanted"] = (self._deciding_tokens or MAX_SHORTLIST_TOKENS) * parser.answers_quickly

    def refuses(self, token: int) -> bool:
        """If the kernel's result cannot stand, withdraws it and prepares the next try."""
        record = self._record
        if record["forced_token"] != layout.NO_TOKEN:
            return False
        if token == layout.NOTHING_LEFT:  # a bias cannot carry a reply past the end of its grammar
            if (end := self._parser.end_token(self._stop_tokens)) is not None:
                record["forced_token"] = end
            return end is not None
        if token < 0 or self._is_settled:
            return False
        listed = self._shortlist[: record["shortlist_count"] if record["shortlist_wanted"] else 0].tolist()
        refused = self._refused(listed)
        if not refused:
            refused = self._refused([token])
            record["redraws"] += len(refused)  # the same random number would favour the refused token's neighbours
        if not refused:
            return False
        record["proposed_token"] = layout.NO_TOKEN
        self._passes += 1
        if self._parser.has_started:
            is_hopeless = self._passes >= MAX_PASSES or 2 * len(refused) > len(listed)
        else:
            is_hopeless = self._passes >= MAX_PASSES_BEFORE_THE_START
        record["mask"] = self._parser.mask_without(refused).ctypes.data
        if is_hopeless:
            self._settle()
        return True

    def _refused(self, tokens: list[int]) -> list[int]:
        self._allowed.update([token for token in tokens if token not in self._allowed and self._parser.allows(token)])
        return [token for token in tokens if token not in self._allowed]

    def _settle(self) -> None:
        self._record["mask"], self._record["shortlist_wanted"] = self._parser.mask().ctypes.data, 0
        self._is_settled = True
