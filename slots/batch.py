"""One step's mixed batch: every generating slot gets its token, and prompts or drafts spend what is left."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from manyslot.slots.cost_model import StepWork, depth_of
from manyslot.slots.draft_budget import DraftBudget
from manyslot.slots.prompt_budget import PromptBudget
from manyslot.slots.runner import Span
from manyslot.slots.scheduler import Scheduler
from manyslot.slots.slot import Slot


class Batch(NamedTuple):
    """`plan` has one span for each of `generating`, then one for each of `prompting`."""

    generating: list[Slot]
    prompting: list[Slot]
    plan: list[Span]

    @classmethod
    def of_next_tokens(cls, generating: Sequence[Slot], is_ready: Callable[[int], bool]) -> "Batch":
        ready = [slot for slot in generating if is_ready(slot.request.id)]
        return cls(ready, [], [Span(slot.sequence, slot.computed, slot.tokens[-1:], slot.pages, 1) for slot in ready])

    def add_prompts(self, prompting: Sequence[Slot], budget: PromptBudget, is_ready: Callable[[int], bool]) -> None:
        newest_answered = -1
        for slot in prompting:
            wanted = slot.pending_tokens
            if slot.samples and not is_ready(slot.request.id):
                wanted -= 1
            if not wanted or slot.computed < slot.stored_tokens:
                continue
            if slot.arrival < newest_answered:
                budget.hurry()  # a prompt that passed this one should not wait for a whole chunk of it after all
            end = slot.computed + budget.take(slot.computed, wanted)
            if end == slot.computed:
                break
            is_last = end == len(slot.tokens)
            if is_last:
                newest_answered = max(newest_answered, slot.arrival)
            wants_hidden = slot.pooler is not None and slot.pooler.wants(end)
            chunk = slot.tokens[slot.computed : end]
            self.plan.append(
                Span(slot.sequence, slot.computed, chunk, slot.pages, int(is_last and slot.samples), wants_hidden)
            )
            self.prompting.append(slot)

    def add_drafts(self, budget: DraftBudget, scheduler: Scheduler, most_tokens: int) -> None:
        drafters = [slot.drafter for slot in self.generating if slot.drafter]
        for drafter in drafters:
            drafter.catch_up()
        rooms = map(scheduler.room_for_draft, self.generating)
        chances = [islice(drafter.chances(), room) for drafter, room in zip(drafters, rooms, strict=True)]
        for index, count in enumerate(budget.share_out(chances, most_tokens)):
            if count:
                scheduler.make_room(self.generating[index], count)
                span = self.plan[index]
                self.plan[index] = span._replace(
                    tokens=[*span.tokens, *drafters[index].draft(count)], logit_rows=1 + count
                )

    @property
    def drafted_tokens(self) -> int:
        return sum([span.logit_rows for span in self.plan[: len(self.generating)]]) - len(self.generating)

    @property
    def chunks(self) -> list[Span]:
        return self.plan[len(self.generating) :]

    def work(self) -> StepWork:
        chunks = self.chunks
        return StepWork(
            generated_tokens=len(self.generating),
            generated_depth=sum([slot.computed for slot in self.generating]),
            prompt_tokens=sum([len(chunk.tokens) for chunk in chunks]),
            prompt_depth=sum([depth_of(chunk.first_position, len(chunk.tokens)) for chunk in chunks]),
        )

    def one_by_one(self) -> Iterator["Batch"]:
        for slot, span in zip(self.generating, self.plan, strict=False):
            yield Batch([slot], [], [span])
        for slot, span in zip(self.prompting, self.chunks, strict=True):
            yield Batch([], [slot], [span])
