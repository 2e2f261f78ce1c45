"""The engine's process: loads the model, then trades commands for reports until the server goes."""

import faulthandler
import gc
import os
import pickle
import pkgutil
import select
import socket
import sys
from collections import deque
from contextlib import suppress
from dataclasses import replace
from typing import Any

from manyslot.native.errors import StartupError
from manyslot.native.host.heap import trim_heap, unmap_large_buffers
from manyslot.native.host.topology import read_host
from manyslot.server.ipc.frames import Ready, Unframer, frame, pack
from manyslot.server.ipc.lifeline import Lifeline
from manyslot.server.logs import configure_logging
from manyslot.server.model.backend import Backend, engine_settings, scored_rows
from manyslot.slots.engine import Engine
from manyslot.slots.events import Failed, Load, Report
from manyslot.slots.request import Request
from manyslot.slots.runner import Runner

IDLE_MS = 250


class Link:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._poll = select.poll()
        self._poll.register(descriptor, select.POLLIN)
        self._unframer = Unframer()
        self._messages: deque[Any] = deque()
        self.unsent: tuple[Report, Load | None] | None = None  # with the load that the server knows

    def has_message(self) -> bool:
        while not self._messages and self._poll.poll(0):
            self._read()
        return bool(self._messages)

    def receive(self) -> Any:
        if not self._messages and not self._poll.poll(IDLE_MS):
            trim_heap()
        while not self._messages:
            self._read()
        return self._messages.popleft()

    def _read(self) -> None:
        if not (data := self._socket.recv(1 << 16)):
            raise ConnectionResetError
        self._messages.extend(map(pickle.loads, self._unframer.feed(data)))

    def send(self, message: object) -> None:
        self._socket.sendall(frame(message))

    def send_report(self) -> None:
        unsent, self.unsent = self.unsent, None
        if unsent:
            with suppress(ConnectionError):  # it must not fail a pass; the next read finds the server gone
                self.send(pack(*unsent))


def _warm_up(engine: Engine) -> None:
    engine.accept(Request(id=0, tokens=(0,), max_new_tokens=1, cache_prompt=False))
    while engine.busy:
        for event in engine.step().events:
            if isinstance(event, Failed):
                raise StartupError(f"The model failed its first pass. {event.message}")


def _cache_bytes(runner: Runner) -> int:
    """Returns what the runner's pools take once they are full."""
    windows, states = runner.windows, runner.states
    window_bytes = windows.pages * windows.page_bytes if windows else 0
    state_bytes = states.count * states.layers * states.layer_bytes if states else 0
    return runner.pool_pages * runner.page_bytes + window_bytes + state_bytes


def _start(link: Link, lifeline: Lifeline) -> tuple[Engine, Backend]:
    config, backend_name = link.receive()
    configure_logging(config, sys.stderr)
    load = pkgutil.resolve_name(backend_name)  # the slow imports, while the server finds and checks the model
    backend: Backend = load(link.receive(), config)
    lifeline.pulse = backend.pulse
    settings = engine_settings(config, backend)
    if config.slot_save_path:
        _ = backend.runner.fingerprint  # reads every weight, which would otherwise stall the streams at the first save
    if config.warmup:
        # On an engine of its own: the first pass is slow, and must not count as the cost of a step.
        _warm_up(Engine(backend.runner, backend.sampler, settings))
    cache_bytes = _cache_bytes(backend.runner) + backend.draft_cache_bytes
    spare_bytes = read_host().available_bytes - cache_bytes
    settings = replace(settings, scored_rows=scored_rows(spare_bytes, backend.vocabulary_size))
    engine = Engine(backend.runner, backend.sampler, settings)
    gc.freeze()  # or each full collection would walk the libraries' objects in mid-step
    drafts, slots = backend.draft_types, settings.running_slots
    link.send(Ready(settings.context_tokens, engine.load, backend.description, drafts, slots, spare_bytes, cache_bytes))
    return engine, backend


def _run(link: Link, lifeline: Lifeline) -> None:
    try:
        engine, backend = _start(link, lifeline)
    except StartupError as error:
        link.send(StartupError(str(error)))
        return
    load = None
    while True:
        while not engine.busy or link.has_message():
            lifeline.idle = True
            commands = link.receive()
            lifeline.idle = False
            for command in commands:
                engine.accept(command)
        report = engine.step()
        lifeline.note_step(is_waiting=not report.step.slots and engine.busy)
        link.send_report()  # the one before, if this step ran nothing
        if report.events or report.step.slots or report.load != load or report.preempted or report.resumed:
            link.unsent = report, load
        load = report.load
        # Sending wakes the server, which may take this thread's core. Other workers had better be busy by then.
        if backend.during_next_run and report.step.slots and engine.busy:
            backend.during_next_run(link.send_report)
        else:
            link.send_report()


def main() -> None:
    faulthandler.enable()
    unmap_large_buffers()
    lifeline = Lifeline(sys.stdin.fileno())
    try:
        _run(Link(int(sys.argv[1])), lifeline)
    except ConnectionError:
        os._exit(0)
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
    os._exit(1)  # a plain exit would wait for the workers


if __name__ == "__main__":
    main()
