"""Shows how far a benchmark has got, on standard error."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn


class Bar:
    def __init__(self, progress: Progress, total: int) -> None:
        self._progress = progress
        self._task = progress.add_task("", total=total)

    def begin(self, what: str) -> None:
        self._progress.update(self._task, description=what)

    def note(self, outcome: str) -> None:
        """The line stays, so that a log shows progress too."""
        self._progress.console.print(outcome, soft_wrap=True)

    def advance(self) -> None:
        self._progress.advance(self._task)

    def finish(self, outcome: str) -> None:
        self.advance()
        self.note(outcome)


@contextmanager
def progress_bar(total: int) -> Iterator[Bar]:
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    # Drawing takes time from the server under test, so it is rare.
    with Progress(*columns, console=console, transient=True, refresh_per_second=0.5) as progress:
        yield Bar(progress, total)
