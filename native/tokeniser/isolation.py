"""Runs a call into a C library where it cannot harm this process: on a deep stack, or in a forked child."""

import contextlib
import ctypes
import gc
import logging
import os
import resource
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import NoReturn, TypeVar

T = TypeVar("T")
PR_SET_PDEATHSIG = 1
STALLED_SECONDS = 600  # ends a child that waits for a lock which some other thread held at the fork

_stack_size_lock = threading.Lock()  # the size is a setting of the whole process


class Crashed(Exception):
    """The work ran off its stack, aborted, or threw a C++ exception."""


class TookTooLong(Exception):
    pass


def on_deep_stack(work: Callable[[], T], stack_bytes: int) -> T:
    """Only the part of the stack that is used takes memory, and only until the work ends."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="deep stack", daemon=True)
    with _stack_size_lock:
        usual = threading.stack_size(stack_bytes)
        try:
            thread.start()
        finally:
            threading.stack_size(usual)
    return outcome.result()


def in_child(work: Callable[[], bytes], stack_bytes: int, cpu_seconds: float) -> bytes:
    """The child shares our memory until either writes to it, so it starts at once and loads nothing.

    The limit counts the child's own CPU time, which other load does not use up.
    """
    with open(os.memfd_create("result"), "rb") as result:
        if not (child := os.fork()):
            _be_child(work, stack_bytes, cpu_seconds, result.fileno())
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if -status == signal.SIGPROF:
            raise TookTooLong
        if -status in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT):
            raise Crashed
        if status:
            raise ChildProcessError(f"A child process ended with the status {status}. Memory may have run out.")
        result.seek(0)
        return result.read()


def _be_child(work: Callable[[], bytes], stack_bytes: int, cpu_seconds: float, result: int) -> NoReturn:
    global _stack_size_lock
    try:
        # The parent's handlers, connections, log and garbage are the parent's business.
        timers = {signal.SIGPROF, signal.SIGALRM}
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - timers)
        os.closerange(0, result)
        os.closerange(result + 1, os.sysconf("SC_OPEN_MAX"))
        logging.disable()
        gc.disable()
        _stack_size_lock = threading.Lock()
        for timer in timers:
            signal.signal(timer, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        signal.alarm(STALLED_SECONDS)
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        os.putenv("GGML_NO_BACKTRACE", "1")  # or an abort attaches a debugger, which stops the timers
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # if memory runs out, the child goes, and not the largest process
            Path("/proc/self/oom_score_adj").write_text("1000")
        content = on_deep_stack(work, stack_bytes)
        with open(result, "wb") as file:
            file.write(content)
        os._exit(0)
    finally:
        os._exit(1)
