"""Progress on standard error: bars on a terminal, and a line now and then in a log."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_SECONDS_BETWEEN_LINES = 20


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    for unit, size in ("days", 86_400), ("hours", 3_600), ("minutes", 60):
        if seconds >= 1.5 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.0f} s"


class Bars:
    """One bar for each loop that is running."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        self._progress = Progress(
            TextColumn("{task.description:<28}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=300,
            disable=not console.is_interactive,
        )

    @contextlib.contextmanager
    def bar(self, title: str, total: int, start: int) -> Iterator[Callable[[int], None]]:
        """Yields a function to call with the steps done."""
        progress = self._progress
        number = progress.add_task(title, total=total, completed=start)
        task = progress.tasks[-1]
        began = told = time.monotonic()

        def update(done: int) -> None:
            nonlocal told
            progress.update(number, completed=done)
            left = task.time_remaining
            if progress.disable and left and time.monotonic() - told > _SECONDS_BETWEEN_LINES:
                say(f"{title}: {done} of {total}, {duration(left)} left")
                told = time.monotonic()

        if start:
            say(f"{title}: resuming at step {start} of {total}")
        progress.start()
        try:
            yield update
        finally:
            progress.remove_task(number)
            if not progress.tasks:
                progress.stop()
        say(f"{title}: done in {duration(time.monotonic() - began)}")
