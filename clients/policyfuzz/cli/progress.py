"""Shows how far a long command has come."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from policyfuzz.cli.command import say

_LOG_SECONDS = 10.0


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """Yields a callback for a text and a share: a bar on a terminal, else a line now and then."""
    if not sys.stderr.isatty():
        due = time.monotonic() + _LOG_SECONDS

        def log(text: str, share: float) -> None:
            nonlocal due
            if time.monotonic() >= due:
                due = time.monotonic() + _LOG_SECONDS
                say(f"{share:4.0%}  {text}")

        yield log
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = (BarColumn(16), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("checking the set-up", total=None)
        yield lambda text, share: bar.update(task, total=1, completed=share, description=text)
