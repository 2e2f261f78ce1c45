"""Runs a drafter for as long and as deep as it pays, judging by its measured time and by how often it is right."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from statistics import median_low

from manyslot.slots.drafts import MOST_DRAFT_TOKENS
from manyslot.slots.drafts.budget import MARGIN, DraftBudget
from manyslot.slots.drafts.drafter import DraftModel, Guess, Hidden
from manyslot.slots.scheduler import Scheduler
from manyslot.slots.slot import Slot

_log = logging.getLogger(__name__)
# What is assumed until it has been measured.
_FIRST_RATE, _FIRST_PASS_STEPS, _FIRST_REPLY_TOKENS = 0.7, 0.1, 256.0
_PRIOR_GUESSES = 4  # what all requests have shown weighs as much as so many of a request's own guesses
_OWN_DECAY, _COMMON_DECAY = 0.97, 0.99  # per step, so that after a pause a few new guesses outweigh the old
_TRIAL_SHARE = 0.01  # of the time, while drafts do not pay
_TRIAL_STEPS = 8
_LEAST_CHUNK_TOKENS = 64  # smaller ones spend their time reading weights
_PROMPT_TOKENS_PER_NEW_TOKEN = 8  # a head's work on more of a prompt would cost about what the reply gains


@dataclass(slots=True)
class Record:
    """Sums over a drafter's guesses, in which old ones fade."""

    guesses: float = 0.0
    hits: float = 0.0
    confidence: float = 0.0

    def add(self, guess: Guess, is_right: bool) -> None:
        self.guesses += 1
        self.hits += is_right
        self.confidence += guess.confidence

    def fade(self, factor: float) -> None:
        self.guesses, self.hits, self.confidence = self.guesses * factor, self.hits * factor, self.confidence * factor


@dataclass(slots=True)
class Draft:
    position: int
    guesses: list[Guess] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that it is right up to each guess that may be verified


class Pacer:
    """A drafter that does not pay is not called, but for short trials that take a fixed share of the time."""

    def __init__(
        self, model: DraftModel, scheduler: Scheduler, budget: DraftBudget, clock: Callable[[], float]
    ) -> None:
        self._drafter, self._most_tokens, self._least_confidence = model
        self._scheduler, self._budget, self._clock = scheduler, budget, clock
        self._common = Record(_PRIOR_GUESSES, _PRIOR_GUESSES * _FIRST_RATE, _PRIOR_GUESSES * _FIRST_RATE)
        self._records: dict[Slot, Record] = {}
        self._drafts: dict[Slot, Draft] = {}  # this step's
        # Medians, since a first pass or one that was held up would otherwise end all drafting.
        self._pass_steps, self._passes = _FIRST_PASS_STEPS, deque([_FIRST_PASS_STEPS], maxlen=9)
        self._token_seconds, self._chunks = 0.0, deque([0.0], maxlen=5)  # of catching up
        self._reply_tokens = _FIRST_REPLY_TOKENS
        self._trials: dict[Slot, int] = {}  # the steps that each has left
        self._credit_seconds = 0.0
        self._failures = self._resting_steps = 0

    def wants_hidden(self, slot: Slot, end: int) -> bool:
        """Says whether the drafter should hear of the slot's span, which ends there."""
        if self._resting_steps or not slot.samples or not self._drafter.reads_hidden(slot.pending_tokens > 1):
            return False
        users, later_tokens = self._scheduler.running, self._tokens_to_come(slot) - 1
        is_wanted = slot in self._trials or self._rate(slot) > MARGIN * self._token_steps(users)
        return is_wanted and len(slot.tokens) - end < _PROMPT_TOKENS_PER_NEW_TOKEN * later_tokens

    def propose(self, rooms: Mapping[Slot, int], rivals: Mapping[Slot, float]) -> Mapping[Slot, Draft]:
        """`rooms` has all the step's users. Each of `rivals` is the chance of a first token that costs no pass."""
        self._drafts = {}
        self._common.fade(_COMMON_DECAY if self._common.guesses > _PRIOR_GUESSES else 1)
        for record in self._records.values():
            record.fade(_OWN_DECAY)
        if self._resting_steps:
            self._resting_steps -= 1
            return {}
        with self._guarded():
            if ready := self._ready(rooms, rivals):
                self._draft(ready, rooms)
            elif not self._trials:
                self._save_for_trial(rooms)
        return self._drafts

    def follow(self, slots: Iterable[Slot], hidden: Mapping[Slot, Hidden]) -> None:
        """Follows a run. A guess is judged by the token that was drawn, whether or not it was verified."""
        for slot in slots:
            if draft := self._drafts.pop(slot, None):
                for guess, token in zip(draft.guesses, slot.tokens[draft.position :], strict=False):
                    is_right = guess.token == token and guess.confidence >= self._least_confidence
                    self._records.setdefault(slot, Record()).add(guess, is_right)
                    self._common.add(guess, is_right)
                    if not is_right:
                        break
        if hidden:
            with self._guarded():
                self._drafter.follow(hidden)

    def forget(self, slot: Slot) -> None:
        if new_tokens := len(slot.tokens) - len(slot.request.tokens):
            self._reply_tokens += (new_tokens - self._reply_tokens) / 8
        for table in (self._records, self._drafts, self._trials):
            table.pop(slot, None)
        self._drafter.forget(slot)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failures += 1
            self._drafts, self._trials, self._resting_steps = {}, {}, 2**self._failures
            _log.warning("Drafting failed (%r), and pauses for %d steps.", error, self._resting_steps)
            for slot in self._scheduler.prefilling + self._scheduler.decoding:
                self._drafter.forget(slot)

    def _ready(self, rooms: Mapping[Slot, int], rivals: Mapping[Slot, float]) -> list[Slot]:
        """Returns the slots that are worth a first pass. One that lags behind catches up, for about a step's time."""
        users, step_seconds = len(rooms), self._budget.step_seconds
        rates = {slot: self._rate(slot) for slot, room in rooms.items() if room > 0}
        rates = {slot: rate for slot, rate in rates.items() if rate > rivals[slot] or slot in self._trials}
        ready, behind = {}, []
        for slot, rate in self._worth_a_pass(rates, users, users).items():
            if (backlog := self._drafter.backlog(slot)) is None:
                continue
            saved_seconds = self._saving(rate, users) * step_seconds / users * self._tokens_to_come(slot)
            if slot in self._trials or (backlog - 1) * self._token_seconds <= saved_seconds:
                if backlog > 1 + MOST_DRAFT_TOKENS:
                    behind.append((backlog, slot.arrival, slot))
                else:
                    ready[slot] = rate
        if behind:
            backlog, _, slot = min(behind)
            affordable = int(step_seconds / self._token_seconds) if self._token_seconds else 0
            self._catch_up(slot, min(max(affordable, _LEAST_CHUNK_TOKENS), backlog - 1))
        chosen = list(self._worth_a_pass(ready, users, users))
        if not behind:
            self._trials = {slot: steps - 1 for slot, steps in self._trials.items() if steps}
        return chosen

    def _catch_up(self, slot: Slot, tokens: int) -> None:
        began = self._clock()
        self._drafter.catch_up(slot, tokens)
        self._chunks.append((self._clock() - began) / tokens)
        self._token_seconds = median_low(self._chunks)

    def _draft(self, slots: list[Slot], rooms: Mapping[Slot, int]) -> None:
        """Each pass guesses one more token for those whose draft is still likely enough."""
        users, price = len(rooms), self._budget.price(len(rooms))
        self._drafts = {slot: Draft(len(slot.tokens)) for slot in slots}
        expected_tokens, steps, depth = float(users), 1.0, 0
        while slots:
            for slot in slots:
                self._scheduler.make_room(slot, len(slot.tokens) + depth)
            began = self._clock()
            guesses = self._drafter.propose(slots, depth)
            self._passes.append((self._clock() - began) / self._budget.step_seconds)
            self._pass_steps = median_low(self._passes)
            steps, depth, next_chances = steps + self._pass_steps, depth + 1, {}
            for slot, guess in zip(slots, guesses, strict=True):
                draft = self._drafts[slot]
                draft.guesses.append(guess)
                if guess.confidence < self._least_confidence:
                    continue
                chance = self._chance(slot, guess) * (draft.chances[-1] if draft.chances else 1)
                draft.chances.append(1 if slot in self._trials else chance)  # a trial also measures the price
                expected_tokens, steps = expected_tokens + chance, steps + price
                if depth < min(rooms[slot], self._most_tokens) and slot not in self._trials:
                    next_chances[slot] = chance * self._rate(slot)
            slots = list(self._worth_a_pass(next_chances, users, expected_tokens / steps))

    def _worth_a_pass(self, chances: Mapping[Slot, float], users: int, tokens_per_step: float) -> dict[Slot, float]:
        """Keeps the chances that pay for verifying a token, if together they also pay for the pass."""
        least = MARGIN * tokens_per_step * self._budget.price(users)
        kept = {slot: chance for slot, chance in chances.items() if chance > least or slot in self._trials}
        pays = sum(kept.values()) - least * len(kept) > MARGIN * tokens_per_step * self._pass_steps
        return kept if pays or not self._trials.keys().isdisjoint(kept) else {}

    def _save_for_trial(self, rooms: Mapping[Slot, int]) -> None:
        self._credit_seconds += _TRIAL_SHARE * self._budget.step_seconds
        seconds = _TRIAL_STEPS * self._token_steps(len(rooms)) * self._budget.step_seconds
        slots = [slot for slot in rooms if slot.final_length - len(slot.tokens) > _TRIAL_STEPS]
        if slots and seconds <= self._credit_seconds:
            seconds += self._token_seconds * sum(self._drafter.backlog(slot) or 0 for slot in slots)
            if seconds <= self._credit_seconds:
                self._credit_seconds -= seconds
                self._trials = dict.fromkeys(slots, _TRIAL_STEPS)

    def _token_steps(self, users: int) -> float:
        """So many steps are spent on drafting and verifying one token for each user."""
        return self._pass_steps + users * self._budget.price(users)

    def _saving(self, rate: float, users: int) -> float:
        """Returns the share of decoding's time that drafts of the best length would save."""
        depths, token_steps = range(1, self._most_tokens + 1), self._token_steps(users)
        tokens = accumulate(rate**depth for depth in depths)
        return 1 - min((1 + depth * token_steps) / (1 + more) for depth, more in zip(depths, tokens, strict=True))

    def _tokens_to_come(self, slot: Slot) -> float:
        """A reply is expected to be as long as the last few, or else to go on for as long again."""
        new_tokens = len(slot.tokens) - len(slot.request.tokens)
        return min(max(self._reply_tokens - new_tokens, new_tokens), slot.final_length - len(slot.tokens))

    def _rate(self, slot: Slot) -> float:
        own, common = self._records.get(slot) or Record(), self._common
        return (own.hits + _PRIOR_GUESSES * common.hits / common.guesses) / (own.guesses + _PRIOR_GUESSES)

    def _chance(self, slot: Slot, guess: Guess) -> float:
        """A guess is likelier than the slot's usual one by as much as the drafter is surer of it."""
        own, common = self._records.get(slot) or Record(), self._common
        usual = (own.confidence + _PRIOR_GUESSES * common.confidence / common.guesses) / (own.guesses + _PRIOR_GUESSES)
        return min(max(self._rate(slot) + guess.confidence - usual, 0), 1)
