"""What crosses between the server's process and the engine's: commands one way, one report a step the other."""

from enum import StrEnum
from typing import NamedTuple

from manyslot.slots.events import Event
from manyslot.slots.request import Request


class Cancel(NamedTuple):
    """Ends a request with `Finish.CANCELLED`, unless it has ended already."""

    request: int


class SlotAction(StrEnum):
    SAVE = "save"
    RESTORE = "restore"
    ERASE = "erase"


class SlotCommand(NamedTuple):
    """Waits for a busy slot. `request` is an id like any request's."""

    request: int
    action: SlotAction
    slot: int
    path: str = ""
    owner: int = 0


Command = Request | Cancel | SlotCommand


class Load(NamedTuple):
    """The engine's state after a step."""

    running: int = 0
    waiting: int = 0  # queued or preempted
    pool_pages: int = 0
    held_pages: int = 0  # by running requests
    cached_pages: int = 0  # by the prefix cache alone


class StepCost(NamedTuple):
    seconds: float = 0.0
    slots: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0  # one a generating slot
    drafted_tokens: int = 0  # checked beside those


class Report(NamedTuple):
    events: list[Event]
    load: Load
    step: StepCost  # all zero when nothing ran
    preempted: tuple[int, ...] = ()  # requests that lost their pages in this step
    resumed: tuple[int, ...] = ()
