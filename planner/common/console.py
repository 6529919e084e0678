"""Messages and progress, on standard error so that standard output can be JSON."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

LOG_EVERY_S = 20


def say(message: str) -> None:
    print(f"{message}\n", end="", file=sys.stderr, flush=True)  # one write, since threads say things too


@contextmanager
def progress(title: str) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes the share done. Draws a bar on a terminal, and logs lines elsewhere."""
    first: tuple[float, float] | None = None
    logged, bar = time.monotonic(), _bars()
    task = bar.add_task(title, total=1, state="")

    def update(done: float) -> None:
        nonlocal first, logged
        now = time.monotonic()
        first = first or (now, done)  # resumed work does not start at zero
        state = f"{done:.0%}"
        if done - first[1] > 0.01:
            minutes, seconds = divmod(round((now - first[0]) * (1 - done) / (done - first[1])), 60)
            state += f", about {minutes}:{seconds:02} left"
        bar.update(task, completed=done, state=state)
        if bar.disable and now - logged > LOG_EVERY_S:
            logged = now
            say(f"{title}: {state}")

    if bar.disable:
        say(title)
    else:
        bar.start()
    try:
        yield update
    finally:
        if len(bar.tasks) == 1 and not bar.disable:
            bar.stop()
        bar.remove_task(task)


@cache
def _bars() -> "Progress":
    """A terminal has room for one live display, and a download and the compiler may run at once."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[state]}")
    return Progress(*columns, console=Console(stderr=True), disable=not sys.stderr.isatty(), transient=True)
