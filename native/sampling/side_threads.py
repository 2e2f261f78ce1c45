"""Threads for work that must not hold up a step. Unlike an executor's, one that hangs is left behind and replaced."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

SIDE_THREADS = 8  # several, so that a slow grammar leaves threads for the others
REPLACED_AFTER_SECONDS = 1.0  # a thread that has been at one task for so long no longer counts among them


class Task:
    """`work` must not raise."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work: Callable[[], None] | None = work
        self.done = threading.Event()
        self.started_at: float | None = None

    def run(self) -> None:
        assert self._work is not None
        self._work()
        self.forget()
        self.done.set()

    def forget(self) -> None:
        """The work refers to its task's owner. That cycle would keep megabytes of parser until a full collection."""
        self._work = None

    @property
    def running_seconds(self) -> float:
        """Its time in the queue is not its fault, and does not count."""
        return 0.0 if self.started_at is None else time.monotonic() - self.started_at


class SideThreads:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: deque[Task] = deque()
        self._running: set[Task] = set()

    def submit(self, work: Callable[[], None]) -> Task:
        task = Task(work)
        self._waiting.append(task)
        self.start_waiting()
        return task

    def cancel(self, task: Task) -> None:
        with self._lock, suppress(ValueError):
            self._waiting.remove(task)
            task.forget()

    def start_waiting(self) -> None:
        """Whoever waits for a task calls this now and then, since a thread that hangs cannot say so."""
        while self._waiting and (task := self._take()):
            try:
                threading.Thread(target=self._run, args=(task,), name="grammar", daemon=True).start()
            except RuntimeError:  # the host has no thread to spare just now
                with self._lock:
                    self._running.remove(task)
                    self._waiting.appendleft(task)
                return

    def _take(self, finished: Task | None = None) -> Task | None:
        with self._lock:
            self._running.discard(finished)
            busy = sum(task.running_seconds < REPLACED_AFTER_SECONDS for task in self._running)
            if not self._waiting or busy >= SIDE_THREADS:
                return None
            task = self._waiting.popleft()
            task.started_at = task.started_at or time.monotonic()
            self._running.add(task)
            return task

    def _run(self, task: Task | None) -> None:
        with suppress(AttributeError, OSError):  # a thread inherits its creator's CPUs, and the engine's is pinned
            os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))
        while task is not None:
            task.run()
            task = self._take(finished=task)
