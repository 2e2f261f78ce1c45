"""Saves, restores and erases what a slot last held. A thread waits for the disk, so that streams keep flowing."""

from array import array
from collections.abc import Callable, Generator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

from manyslot.slots.cache.page_pool import SharedPage
from manyslot.slots.events import Ending, Failed, Fault, SlotDone, failure
from manyslot.slots.request import Request, SlotAction, SlotCommand
from manyslot.slots.runner import PAGE_TOKENS, Runner
from manyslot.slots.scheduler import Scheduler
from manyslot.slots.slot import Slot
from manyslot.slots.slot_file import SlotFileReader, SlotFileWriter

SLICE_BYTES = 8 << 20  # copied out of or into the pool in one step

Value = TypeVar("Value")
Coroutine = Generator[None, None, Value]  # yields to let a step run


@dataclass
class Transfer:
    command: SlotCommand
    coroutine: Coroutine[SlotDone] = field(init=False)
    held_pages: list[SharedPage] = field(default_factory=list)


class SlotStore:
    """A restore is scheduled like a request that only fills the cache, so it computes whatever the file lacks."""

    def __init__(
        self, runner: Runner, scheduler: Scheduler, disk: Executor, context_tokens: int, vocabulary_size: int
    ) -> None:
        """`disk` runs its tasks in order."""
        self._runner = runner
        self._scheduler = scheduler
        self._disk = disk
        self._limits = (context_tokens, vocabulary_size)
        # What each slot last held, as a request for it: its pages belong to the prefix cache, and may be gone.
        self._contents: dict[int, Request] = {}
        self.transfers: dict[int, Transfer] = {}

    def remember(self, slot: Slot) -> None:
        request = slot.request
        self._contents[slot.number] = Request(
            request.id,
            slot.tokens[: slot.computed],
            cache_prompt=request.cache_prompt,
            cache_salt=request.cache_salt,
            owner=request.owner,
        )

    def begin(self, command: SlotCommand, arrival: int) -> Ending | None:
        """Returns the ending of an erase or a refusal. A save or a restore goes on in `advance`, until `close`."""
        contents = self._contents.get(command.slot, Request(0, array("I"), owner=command.owner))
        if command.action is not SlotAction.RESTORE and contents.owner != command.owner:
            message = f"Another API key used slot {command.slot} last, and only that key may {command.action} it."
            return Failed(command.request, Fault.FORBIDDEN, message)
        if command.action is SlotAction.ERASE:
            self._contents.pop(command.slot, None)
            self._scheduler.pool.forget(self._cached_pages(contents))
            return SlotDone(command.request, command.slot, len(contents.tokens), 0)
        transfer = self.transfers[command.request] = Transfer(command)
        is_save = command.action is SlotAction.SAVE
        transfer.coroutine = self._save(transfer, contents) if is_save else self._restore(command, arrival)
        return None

    def advance(self) -> Ending | None:
        """Gives one transfer its turn, and returns its ending if that was its last."""
        if not self.transfers:
            return None
        request = next(iter(self.transfers))
        transfer = self.transfers[request] = self.transfers.pop(request)
        try:
            return next(transfer.coroutine)
        except StopIteration as end:
            done: SlotDone = end.value
            return done
        except (OSError, ValueError) as error:  # ValueError: a name that the file system cannot spell
            return _file_failure(transfer.command, error)
        except Exception as error:
            return failure(request, error)

    def close(self, request: int) -> None:
        """Stops the request's transfer, if it has one."""
        if transfer := self.transfers.pop(request, None):
            transfer.coroutine.close()

    def _cached_pages(self, contents: Request) -> list[SharedPage]:
        tokens = array("I", contents.tokens if contents.cache_prompt else ())
        return self._scheduler.pool.longest_prefix(contents.cache_scope, tokens, len(tokens))

    @property
    def _slice_pages(self) -> int:
        return max(1, SLICE_BYTES // max(1, self._runner.page_bytes))

    def _on_disk(self, work: Callable[[], Value]) -> Coroutine[Value]:
        future = self._disk.submit(work)
        try:
            while not future.done():
                yield
        finally:
            future.cancel()
        return future.result()

    def _save(self, transfer: Transfer, contents: Request) -> Coroutine[SlotDone]:
        command, runner, pool = transfer.command, self._runner, self._scheduler.pool
        chain = self._cached_pages(contents) if runner.page_bytes else []
        writer = SlotFileWriter(
            Path(command.path), contents.tokens, contents.cache_salt, runner.fingerprint, len(chain), runner.page_bytes
        )
        pool.hold(chain)
        transfer.held_pages = chain
        try:
            yield from self._on_disk(writer.open)
            for start in range(0, len(chain), self._slice_pages):
                if start:
                    yield
                pages = [runner.read_page(shared.page) for shared in chain[start : start + self._slice_pages]]
                yield from self._on_disk(partial(writer.add_pages, pages))
            yield from self._on_disk(writer.commit)
            return SlotDone(command.request, command.slot, len(contents.tokens), writer.file_bytes)
        finally:
            pool.release(chain)
            self._disk.submit(writer.close)

    def _restore(self, command: SlotCommand, arrival: int) -> Coroutine[SlotDone]:
        reader = SlotFileReader(Path(command.path))
        try:
            yield from self._on_disk(
                partial(reader.open, self._runner.fingerprint, self._runner.page_bytes, *self._limits)
            )
            request = Request(
                command.request, reader.tokens, max_new_tokens=0, cache_salt=reader.salt, owner=command.owner
            )
            slot = Slot(request, command.slot, arrival, len(reader.tokens), is_silent=True)
            if slot.tokens:
                yield from self._fill(slot, reader)
            else:
                self._contents.pop(command.slot, None)
            return SlotDone(command.request, command.slot, len(slot.tokens), reader.file_bytes)
        finally:
            self._disk.submit(reader.close)

    def _fill(self, slot: Slot, reader: SlotFileReader) -> Coroutine[None]:
        stored_pages = min(reader.usable_pages, slot.reusable_tokens // PAGE_TOKENS)
        slot.stored_tokens = stored_pages * PAGE_TOKENS
        self._scheduler.add(slot)
        try:
            while slot.pending_tokens:
                if slot.pages and slot.computed < slot.stored_tokens:
                    indices = range(slot.computed // PAGE_TOKENS, stored_pages)[: self._slice_pages]
                    pages = yield from self._on_disk(partial(reader.pages, indices))
                    for index, content in zip(indices, pages, strict=True):
                        if slot.pages and slot.computed == index * PAGE_TOKENS:  # unless it was preempted meanwhile
                            self._runner.write_page(slot.pages[index], content)
                            self._scheduler.advance_prefill(slot, PAGE_TOKENS)
                yield
            self.remember(slot)
        finally:
            self._scheduler.remove(slot)


def _file_failure(command: SlotCommand, error: OSError | ValueError) -> Failed:
    names_no_file = isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError | ValueError)
    fault = Fault.BAD_REQUEST if names_no_file or command.action is SlotAction.RESTORE else Fault.INTERNAL
    cause = error.strerror if isinstance(error, OSError) else error
    message = (
        f"Cannot {command.action} slot {command.slot} with the file {Path(command.path).name!r}: {cause}. "
        "Check the name and the folder given to --slot-save-path."
    )
    return Failed(command.request, fault, message)
