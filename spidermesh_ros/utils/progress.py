"""Progress reporting on standard error."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

Item = TypeVar("Item")
LOG_INTERVAL = 60  # seconds


def create_progress_bar(visible: bool = True) -> Progress:
    """Create a transient progress bar, disabled unless `visible` and stderr is a terminal."""
    enabled = visible and sys.stderr.isatty()
    return Progress(console=Console(stderr=True), transient=True, disable=not enabled)


def track_progress(items: Iterable[Item], description: str, total: int | None) -> Iterator[Item]:
    """Yield `items` while showing a progress bar, or a line per minute if stderr is redirected.

    `total` is the number of items, or None if it is unknown.
    """
    started = last_line = time.monotonic()
    with create_progress_bar() as bar:
        for done, item in enumerate(bar.track(items, total, description=description)):
            if bar.disable and done and time.monotonic() - last_line > LOG_INTERVAL:
                last_line, line = time.monotonic(), f"{description}: {done}"
                if total:
                    remaining = (last_line - started) * (total / done - 1)
                    line += f" of {total}, {remaining / 60:.0f} min left"
                print(line, file=sys.stderr, flush=True)
            yield item
