"""Running totals and histograms, as plain numbers that cost next to nothing to update for each token."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Final

from manyslot.server.generation.choice import Choice
from manyslot.slots.events import Report, StepCost, Token

_SECONDS: Final = (
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.075,
    0.1,
    0.15,
    0.25,
    0.5,
    1,
    2.5,
    5,
    10,
    30,
    60,
    180,
    600,
)
_TOKENS: Final = tuple(2**power for power in range(14))


class Histogram:
    def __init__(self, bounds: Sequence[float] = _SECONDS) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


@dataclass(frozen=True)
class FinishedRequest:
    prompt_tokens: int = 0
    computed_tokens: int = 0
    generated_tokens: int = 0
    first_token_s: float = 0.0  # from arrival, as the next
    end_to_end_s: float = 0.0


@dataclass
class Tally:
    prompt_tokens: int = 0  # computed, again too after a preemption
    cached_tokens: int = 0
    asked_tokens: int = 0  # of prompts, however they were met
    generated_tokens: int = 0
    drafts: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    prompt_seconds: float = 0.0  # summed over requests, as the next
    generating_seconds: float = 0.0
    ended_prompt_tokens: int = 0  # the work done in those two times
    ended_token_gaps: int = 0
    steps: int = 0
    slot_steps: int = 0
    longest_sequence: int = 0
    preemptions: int = 0
    finished: int = 0
    refused: int = 0
    last_step: StepCost = field(default_factory=StepCost)
    last_finished: FinishedRequest = field(default_factory=FinishedRequest)
    queue_s: Histogram = field(default_factory=Histogram)
    first_token_s: Histogram = field(default_factory=Histogram)
    token_gap_s: Histogram = field(default_factory=Histogram)
    end_to_end_s: Histogram = field(default_factory=Histogram)
    step_s: Histogram = field(default_factory=Histogram)
    batch_tokens: Histogram = field(default_factory=lambda: Histogram(_TOKENS))

    def count_step(self, report: Report) -> None:
        self.preemptions += len(report.preempted)
        if (step := report.step).slots:
            self.last_step = step
            self.steps += 1
            self.slot_steps += step.slots
            self.prompt_tokens += step.prompt_tokens
            self.step_s.observe(step.seconds)
            self.batch_tokens.observe(step.prompt_tokens + step.generated_tokens + step.drafted_tokens)

    def count_start(self, choice: Choice) -> None:
        self.asked_tokens += choice.prompt_tokens
        self.cached_tokens += choice.cached_tokens
        self.queue_s.observe(choice.started_at - choice.arrived_at)

    def count_token(self, choice: Choice, token: Token) -> None:
        """Before the choice takes it."""
        self.generated_tokens += 1
        self.drafts += token.drafted_tokens > 0
        self.drafted_tokens += token.drafted_tokens
        self.accepted_tokens += token.was_drafted
        if choice.tokens:
            self.token_gap_s.observe(token.at - choice.last_token_at)
        else:
            self.first_token_s.observe(token.at - choice.arrived_at)

    def count_end(self, choice: Choice, *, finished: bool) -> None:
        timings = choice.timings()
        self.prompt_seconds += timings.prompt_ms / 1000
        self.generating_seconds += timings.predicted_ms / 1000
        gaps = max(timings.predicted_tokens - 1, 0)
        self.ended_prompt_tokens += choice.processed_tokens - choice.cached_tokens
        self.ended_token_gaps += gaps
        self.longest_sequence = max(self.longest_sequence, choice.processed_tokens + gaps)
        if finished:
            first_s, last_s = choice.first_token_at - choice.arrived_at, choice.last_token_at - choice.arrived_at
            self.finished += 1
            self.end_to_end_s.observe(last_s)
            self.last_finished = FinishedRequest(
                choice.prompt_tokens, timings.computed_tokens, timings.predicted_tokens, first_s, last_s
            )
