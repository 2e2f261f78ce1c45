"""Draft runners that check every cell of KV that they read, and guess right as often as they are told to."""

from random import Random

import numpy as np

from manyslot.slots.drafts.drafter import Guess
from manyslot.slots.drafts.heads import AssistantDrafter, HeadDrafter
from manyslot.slots.drafts.model import ModelDrafter
from manyslot.slots.runner import PAGE_TOKENS
from tests.slots.fakes import (
    CELL_BYTES,
    EXACT_IN_FLOAT32,
    POISON,
    FakeStates,
    Machine,
    SnapshotRunner,
    attend,
    pick,
    read_cells,
)

DRAFTERS = ("model", "recurrent model", "head", "assistant")
OWN_HIDDEN = -1.0  # stands for a head's own hidden state


class FakeDraftRunner:
    """It notes defects and raises nothing, since the engine would take that for a failure of the drafter."""

    states = None

    def __init__(self, target, machine, accuracy, random, error_rate):
        self.target, self.machine, self.accuracy = target, machine, accuracy
        self.random, self.error_rate = random, error_rate
        self.scheduler, self.defects, self.tokens, self.guesses = None, [], 0, 0
        self._drafts, self._hashes = {}, {}

    def run(self, plan, hidden=None, positions=()):
        began = self.machine.now
        self.machine.charge(plan)
        self.target.machine.now += self.machine.now - began
        running = {slot.sequence: slot for slot in self.scheduler.prefilling + self.scheduler.decoding}
        guesses, first_row = [], 0
        for span in plan:
            slot, rows = running[span.sequence], slice(first_row, first_row + len(span.tokens))
            given = [] if hidden is None else hidden[rows, 0].tolist()
            is_failing, first_row = self.random.random() < self.error_rate, rows.stop
            if not self.compute(slot, span, given, positions[rows], is_failing):
                self.defects.append(f"{type(self).__name__} has read what is not its slot's")
            if is_failing:
                raise RuntimeError("the drafter broke down")
            guesses += [self._guess(slot) for _ in range(span.logit_rows)]
        self.tokens += first_row
        self.guesses += len(guesses)
        return guesses, np.full((len(guesses), 2), OWN_HIDDEN, np.float32)

    def draft_of(self, slot):
        """Returns what has been guessed for the slot in this step."""
        return self._drafts.setdefault((slot.sequence, len(slot.tokens)), [])

    def hashes(self, slot):
        """Returns the target's hash after each count of the slot's tokens."""
        known = self._hashes.setdefault(slot, [0])
        known += attend(known[-1], slot.tokens[len(known) - 1 :])[1]
        return known

    def hash_after(self, slot, tokens):
        guessed = self.draft_of(slot)[: max(tokens - len(slot.tokens), 0)]
        return attend(self.hashes(slot)[-1], guessed)[1][-1] if guessed else self.hashes(slot)[tokens]

    def _guess(self, slot):
        tokens = len(slot.tokens) + len(self.draft_of(slot))
        logit, drawn = self.hash_after(slot, tokens) & EXACT_IN_FLOAT32, tokens - len(slot.request.tokens)
        token = pick(logit, slot.request.sampling.seed, drawn)
        self.draft_of(slot).append(token if self.random.random() < self.accuracy else (token + 1) % POISON)
        return Guess(self.draft_of(slot)[-1], self.random.uniform(0.6, 0.8))


class FakeModel(FakeDraftRunner):
    def __init__(self, target, *arguments, states=None):
        super().__init__(target, *arguments)
        self.states, self._cache = states, SnapshotRunner(target.pool_pages, states=states)

    def compute(self, slot, span, given, positions, is_failing):
        cells, hashes = attend(self._cache.hash_before(span), span.tokens)
        self._cache.extend_sequence(span, bytes(len(cells)) if is_failing else cells)
        return hashes[-1] == self.hash_after(slot, span.first_position + len(span.tokens))


class FakeHead(FakeDraftRunner):
    """A cell holds its position, its token and the hidden state that came with it."""

    def __init__(self, target, *arguments):
        super().__init__(target, *arguments)
        self._cells, self.blind_cells = [[(-1, -1, 0)] * PAGE_TOKENS for _ in range(target.pool_pages)], 0

    def compute(self, slot, span, given, positions, is_failing):
        for at, cell in enumerate(zip(positions, span.tokens, given, strict=True), span.first_position):
            self._cells[span.pages[at // PAGE_TOKENS]][at % PAGE_TOKENS] = (-1, -1, 0) if is_failing else cell
        if is_failing or not span.logit_rows:
            return True
        seen = [cell for page in span.pages for cell in self._cells[page]][: span.first_position + len(span.tokens)]
        text, hashes = [*slot.tokens, *self.draft_of(slot)], self.hashes(slot)
        hidden = [*(each & EXACT_IN_FLOAT32 for each in hashes[:-1]), *[OWN_HIDDEN] * len(self.draft_of(slot))]
        places = [position for position, _, _ in seen]
        self.blind_cells += len(text) - 1 - sum(state != 0 for _, _, state in seen)
        return (
            places == sorted(set(places))
            and seen[-1] == (len(text) - 1, text[-1], hidden[-1])
            and all(token == text[position] and state in (0, hidden[position]) for position, token, state in seen)
        )


class FakeAssistant(FakeDraftRunner):
    def compute(self, slot, span, given, positions, is_failing):
        draft, end, windows = self.draft_of(slot), span.first_position + 1, self.target.windows
        cells = attend(0, slot.tokens[:-1])[0]
        start = max(end + 1 - windows.window_tokens, 0) if windows else end
        hidden = OWN_HIDDEN if draft else self.hashes(slot)[-2] & EXACT_IN_FLOAT32
        return (
            (span.tokens, given, positions) == ([(draft or slot.tokens)[-1]], [hidden], [len(slot.tokens) - 1])
            and read_cells(self.target.memory, span.pages, 0, end) == cells
            and (
                not windows or read_cells(windows.memory, span.window_pages, start, end) == cells[start * CELL_BYTES :]
            )
        )


def fake_drafter(kind, target, machine=None, accuracy=1.0, random=None, error_rate=0.0, states=16):
    """Returns it with its runner, which must be given the engine's scheduler. `machine` prices its passes."""
    arguments = target, machine or Machine(0, 0, 0), accuracy, random or Random(0), error_rate
    if kind == "head":
        return HeadDrafter(runner := FakeHead(*arguments)), runner
    if kind == "assistant":
        return AssistantDrafter(runner := FakeAssistant(*arguments)), runner
    runner = FakeModel(*arguments, states=FakeStates(states) if kind == "recurrent model" else None)
    return ModelDrafter(runner), runner
