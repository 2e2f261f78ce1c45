"""Saves, restores and erases what a slot last held. A thread waits for the disk, so that streams keep flowing."""

from array import array
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

from manyslot.slots.cache.page_pool import SharedPage
from manyslot.slots.events import Ending, Failed, Fault, SlotDone, failure
from manyslot.slots.fairness.request_queue import Ticket
from manyslot.slots.request import Request, SlotAction, SlotCommand
from manyslot.slots.runner import PAGE_TOKENS, Runner
from manyslot.slots.scheduler import Scheduler
from manyslot.slots.slot import Slot
from manyslot.slots.slot_file import Layout, Sizes, SlotFileReader, SlotFileWriter

SLICE_BYTES = 8 << 20  # copied out of or into the pool in one step

Value = TypeVar("Value")
Coroutine = Generator[None, None, Value]  # yields to let a step run


@dataclass
class Transfer:
    command: SlotCommand
    coroutine: Coroutine[SlotDone] = field(init=False)
    held_pages: list[SharedPage] = field(default_factory=list)
    held_window_pages: list[int] = field(default_factory=list)
    held_states: list[int] = field(default_factory=list)


class SlotStore:
    """A restore is scheduled like a request that only fills the cache, so it computes whatever the file lacks."""

    def __init__(
        self, runner: Runner, scheduler: Scheduler, disk: Executor, context_tokens: int, vocabulary_size: int
    ) -> None:
        """`disk` runs its tasks in order."""
        self._runner, self._sizes = runner, Sizes.of(runner)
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

    def begin(self, command: SlotCommand, ticket: Ticket) -> Ending | None:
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
        transfer.coroutine = self._save(transfer, contents) if is_save else self._restore(command, ticket)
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

    def _on_disk(self, work: Callable[[], Value]) -> Coroutine[Value]:
        future = self._disk.submit(work)
        try:
            while not future.done():
                yield
        finally:
            future.cancel()
        return future.result()

    def _save(self, transfer: Transfer, contents: Request) -> Coroutine[SlotDone]:
        command, fingerprint, snapshots = transfer.command, self._runner.fingerprint, self._scheduler.snapshots
        layout = self._choose_records(transfer, self._cached_pages(contents) if self._runner.page_bytes else [])
        writer = SlotFileWriter(Path(command.path), contents.tokens, contents.cache_salt, fingerprint, layout)
        self._scheduler.pool.hold(transfer.held_pages)
        if snapshots:
            snapshots.pin(transfer.held_window_pages, transfer.held_states)
        try:
            yield from self._on_disk(writer.open)
            for turn, reads in enumerate(self._reads_by_step(transfer)):
                if turn:
                    yield
                yield from self._on_disk(partial(writer.add_records, [read() for read in reads]))
            yield from self._on_disk(writer.commit)
            return SlotDone(command.request, command.slot, len(contents.tokens), writer.file_bytes)
        finally:
            if snapshots:
                snapshots.unpin(transfer.held_window_pages, transfer.held_states)
            self._scheduler.pool.release(transfer.held_pages)
            self._disk.submit(writer.close)

    def _choose_records(self, transfer: Transfer, chain: list[SharedPage]) -> Layout:
        """Takes the last snapshot, and the one at the prompt's end, for a template that rewrites the reply."""
        if not (cache := self._scheduler.snapshots):
            transfer.held_pages = chain
            return Layout(self._sizes, len(chain))
        transfer.held_pages = chain = cache.longest_hit(chain)
        found = [cache.snapshots.get(shared.prefix) for shared in chain]
        kept_pages = max((pages for pages, each in enumerate(found, 1) if each and each.is_kept), default=0)
        layout = Layout(self._sizes, len(chain), kept_pages if kept_pages < len(chain) else 0)
        transfer.held_window_pages = [cache.window_page_of[chain[at].prefix] for part in layout.windows for at in part]
        transfer.held_states = [state for stop in layout.stops if (each := found[stop - 1]) for state in each.states]
        return layout

    def _reads_by_step(self, transfer: Transfer) -> Iterator[list[Callable[[], bytes]]]:
        runner, layers = self._runner, range(self._sizes.state_layers)
        sections = [([partial(runner.read_page, shared.page) for shared in transfer.held_pages], runner.page_bytes)]
        if windows := runner.windows:
            sections.append(([partial(windows.read, page) for page in transfer.held_window_pages], windows.page_bytes))
        if states := runner.states:
            reads = [partial(states.read, state, layer) for state in transfer.held_states for layer in layers]
            sections.append((reads, states.layer_bytes))
        for reads, record_bytes in sections:
            for part in _slices(range(len(reads)), record_bytes):
                yield [reads[index] for index in part]

    def _restore(self, command: SlotCommand, ticket: Ticket) -> Coroutine[SlotDone]:
        reader = SlotFileReader(Path(command.path))
        try:
            yield from self._on_disk(partial(reader.open, self._runner.fingerprint, self._sizes, *self._limits))
            request = Request(
                command.request, reader.tokens, max_new_tokens=0, cache_salt=reader.salt, owner=command.owner
            )
            slot = Slot(request, command.slot, ticket.arrival, len(reader.tokens), is_silent=True, shares=ticket.shares)
            if slot.tokens:
                yield from self._fill(slot, reader)
            else:
                self._contents.pop(command.slot, None)
            return SlotDone(command.request, command.slot, len(slot.tokens), reader.file_bytes)
        finally:
            self._disk.submit(reader.close)

    def _fill(self, slot: Slot, reader: SlotFileReader) -> Coroutine[None]:
        slot.stored_tokens = reader.layout.pages * PAGE_TOKENS
        self._scheduler.add(slot)
        try:
            while slot.pending_tokens:
                if slot.pages and slot.computed < slot.stored_tokens:
                    stop = next(pages for pages in reader.layout.stops if pages * PAGE_TOKENS > slot.computed)
                    yield from self._fill_to(slot, reader, stop)
                yield
            self.remember(slot)
        finally:
            self._scheduler.remove(slot)

    def _fill_to(self, slot: Slot, reader: SlotFileReader, stop: int) -> Coroutine[None]:
        """Reads the state after `stop` pages, then the pages that the slot lacks. A preemption ends this early."""
        sequence, sizes = slot.sequence, self._sizes

        def was_preempted() -> bool:
            return not slot.pages or slot.sequence != sequence

        for layers in _slices(range(sizes.state_layers), sizes.layer_bytes):
            contents = yield from self._on_disk(partial(reader.state_layers, stop, layers))
            if was_preempted() or not self._runner.states:
                return
            for layer, content in zip(layers, contents, strict=True):
                self._runner.states.write(slot.holdings.state, layer, content)
            yield
        missing = range(slot.computed // PAGE_TOKENS, stop)
        for turn, indices in enumerate(_slices(missing, sizes.page_bytes + sizes.window_page_bytes)):
            if turn:
                yield
            for page, window_page in (yield from self._on_disk(partial(reader.pages, indices))):
                while not was_preempted() and not self._scheduler.room_for_chunk(slot):
                    yield
                if was_preempted():
                    return
                self._write_next_page(slot, page, window_page)
        if self._scheduler.snapshots and not was_preempted():
            self._scheduler.snapshots.take_stored(slot.holdings, is_kept=stop < reader.layout.pages)

    def _write_next_page(self, slot: Slot, page: bytes, window_page: bytes | None) -> None:
        index = slot.computed // PAGE_TOKENS
        self._runner.write_page(slot.pages[index], page)
        if self._runner.windows and window_page is not None:
            self._scheduler.make_room(slot, slot.computed + PAGE_TOKENS)
            self._runner.windows.write(slot.holdings.window_pages[index], window_page)
        self._scheduler.advance_stored(slot, has_window_page=window_page is not None)


def _slices(records: range, record_bytes: int) -> list[range]:
    """Cuts records into what one step may copy."""
    count = max(1, SLICE_BYTES // max(1, record_bytes))
    return [records[start : start + count] for start in range(0, len(records), count)]


def _file_failure(command: SlotCommand, error: OSError | ValueError) -> Failed:
    names_no_file = isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError | ValueError)
    fault = Fault.BAD_REQUEST if names_no_file or command.action is SlotAction.RESTORE else Fault.INTERNAL
    cause = error.strerror if isinstance(error, OSError) else error
    message = (
        f"Cannot {command.action} slot {command.slot} with the file {Path(command.path).name!r}: {cause}. "
        "Check the name and the folder given to --slot-save-path."
    )
    return Failed(command.request, fault, message)
