"""Follows one reply through its grammar, which may start only after the thoughts, or at a trigger."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from manyslot.native.grammar.constraints import compile_matcher
from manyslot.native.grammar.matcher import refusal
from manyslot.native.grammar.thinking import Tag
from manyslot.native.grammar.triggers import Part, Triggers
from manyslot.native.tokeniser.vocabulary import Vocabulary
from manyslot.slots.request import Constraint

MASK_SPARE_BYTES = 8  # the sampler reads a mask 64 bits at a time


class Parser:
    def __init__(self, constraint: Constraint, vocabulary: Vocabulary) -> None:
        self.may_trigger = True
        self._vocabulary, self._end_tokens = vocabulary, vocabulary.end_tokens
        self._matcher = compile_matcher(constraint, vocabulary)
        is_lazy = constraint.trigger_patterns or constraint.trigger_tokens
        self._triggers = Triggers(constraint, vocabulary) if is_lazy else None
        self._tag = Tag(constraint.starts_after.encode()) if constraint.starts_after else None
        self._named_ends = {
            token
            for token in self._end_tokens
            if f"<[{token}]>" in constraint.text or self._spelling(token).decode(errors="replace") in constraint.text
        }
        self._mask: NDArray[np.uint8] = np.full(self._matcher.index.mask_bytes + MASK_SPARE_BYTES, 255, np.uint8)
        self._mask_is_whole = False

    @property
    def has_started(self) -> bool:
        return self._tag is None and self._triggers is None

    @property
    def is_in_thoughts(self) -> bool:
        return self._tag is not None

    @property
    def early_ends(self) -> frozenset[int]:
        """These tokens would end the reply before a grammar that it must meet has started."""
        return self._end_tokens if self._tag is not None and self._triggers is None else frozenset()

    @property
    def answers_quickly(self) -> bool:
        """Says whether `allows` takes the same time however long the reply has grown."""
        return self._triggers is None or self._triggers.are_local

    def allows(self, token: int) -> bool:
        if not self.has_started:
            return token not in self.early_ends and not self._overshoots(token)
        if token in self._named_ends:
            return bool(self.mask()[token // 8] >> token % 8 & 1)
        return self._matcher.is_accepting() if token in self._end_tokens else self._matcher.allows(token)

    def mask(self) -> NDArray[np.uint8]:
        """Sets a bit for each token allowed. Before the start, only single bytes are sure not to overshoot it."""
        if self._mask_is_whole:
            return self._mask
        if self.has_started:
            self._matcher.write_mask(self._mask.ctypes.data)
            self._check()
            is_met = self._matcher.is_accepting()
            self._set_bits(self._end_tokens if is_met else self._end_tokens - self._named_ends, is_met)
        else:
            single_bytes = (token for byte in range(255) for token in self._matcher.index.tokens_of(bytes([byte])))
            self._mask[:] = 0
            self._set_bits((*single_bytes, *(self._end_tokens - self.early_ends)), True)
        self._mask_is_whole = True
        return self._mask

    def mask_without(self, tokens: Iterable[int]) -> NDArray[np.uint8]:
        """Lacks these, and all that were left out since the last token."""
        self._set_bits(tokens, False)
        return self._mask

    def end_token(self, stop_tokens: frozenset[int]) -> int | None:
        """Returns a token that ends the request, if the grammar is satisfied."""
        is_met = self.has_started and self._matcher.is_accepting()
        return min(self._end_tokens & stop_tokens, default=None) if is_met else None

    def accept(self, token: int) -> None:
        self._mask[:], self._mask_is_whole = 255, False
        if self.has_started:
            if token not in self._end_tokens:
                self._matcher.consume(token)
        elif (opening := self._opening(token)) is not None:
            self._tag = self._triggers = None
            for earlier in opening:
                self._matcher.consume(earlier)
        elif self._tag is not None:
            if (rest := self._tag.read(self._spelling(token))) is not None:
                assert self._triggers is not None
                self._tag = None
                self._triggers.read(rest)
        elif self._triggers is not None and self.may_trigger:
            self._triggers.read(token)
        self._check()

    def _overshoots(self, token: int) -> bool:
        """Says whether the grammar starts inside the token, and forbids the rest of it.

        A grammar that forbids its own trigger is the user's mistake. `accept` reports that; a ban would hide it.
        """
        opening = self._opening(token)
        if opening is None or self._matcher.allows_all(opening):
            return False
        piece = self._spelling(token)
        shorter = (self._opening(piece[:length]) for length in range(1, len(piece)))
        earliest = next((one for one in shorter if one is not None), None)
        return earliest is not None and self._matcher.allows_all(earliest)

    def _opening(self, part: Part) -> list[int] | None:
        """Returns the tokens that the grammar must take at once, if this part would start it."""
        if self._tag is not None:
            rest = self._tag.rest(part if isinstance(part, bytes) else self._spelling(part))
            if rest is None:
                return None
            part = rest
        elif not self.may_trigger:
            return None
        parts = [part] if self._triggers is None else self._triggers.opening(part)
        if parts is None:
            return None
        tokens: list[int] = []
        for one in parts:  # a grammar may name a control token that triggered it, or only spell it
            if isinstance(one, bytes):
                tokens += self._matcher.index.tokens_of(one)
            elif self._vocabulary.is_control(one) and not self._matcher.allows_all([*tokens, one]):
                tokens += self._matcher.index.tokens_of(self._spelling(one))
            else:
                tokens.append(one)
        return tokens

    def _spelling(self, token: int) -> bytes:
        return self._vocabulary.piece(token, special=True)

    def _set_bits(self, tokens: Iterable[int], allowed: bool) -> None:
        bits = self._mask.data
        for token in tokens:
            bits[token // 8] = bits[token // 8] & ~(1 << token % 8) | allowed << token % 8

    def _check(self) -> None:
        if (reason := self._matcher.error()) is not None:
            raise refusal("The grammar cannot be followed any further; simplify or correct it", reason)
