"""Progress for long work: a bar with the time left on a terminal, plain log lines elsewhere."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

log = logging.getLogger("embedsmith")

_SECONDS_BETWEEN_LINES = 15


@cache
def console() -> "Console":
    """Standard error, shared by bars and logs so that neither garbles the other."""
    from rich.console import Console

    return Console(stderr=True, markup=False, highlight=False, emoji=False)


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the units of work just finished. Silent unless INFO is logged."""
    if not total or not log.isEnabledFor(logging.INFO):
        yield lambda _: None
    elif console().is_terminal:
        from rich import progress as bars

        columns = (
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TaskProgressColumn(),
            bars.TimeRemainingColumn(),
            "left",
        )
        with bars.Progress(*columns, console=console(), transient=True, refresh_per_second=2) as bar:
            task = bar.add_task(label, total=total)
            yield lambda units: bar.advance(task, units)
    else:
        yield _line_logger(label, total)


def _line_logger(label: str, total: int) -> Callable[[int], None]:
    start = last = time.monotonic()
    done = 0

    def advance(units: int) -> None:
        nonlocal done, last
        done += units
        now = time.monotonic()
        if now - last >= _SECONDS_BETWEEN_LINES and 0 < done < total:
            last = now
            left = (now - start) * (total - done) / done
            log.info("%s: %d%%, %s left", label, 100 * done // total, duration(left))

    return advance
