"""Shows how far a long command has come."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from policyfuzz.cli.command import say

_LOG_SECONDS = 10.0


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """Yields a callback for a text and a share: a bar on a terminal, else a line now and then."""
    if not sys.stderr.isatty():
        with _progress_log() as log:
            yield log
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = (BarColumn(16), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("checking the set-up", total=None)
        yield lambda text, share: bar.update(task, total=1, completed=share, description=text)


@contextmanager
def step_progress(verb: str) -> Iterator[Callable[[str], None]]:
    """Yields a callback for the name of each step: a spinner on a terminal, else a plain line."""
    if not sys.stderr.isatty():
        yield lambda step: say(f"{verb}: {step}")
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status(verb) as status:
        yield lambda step: status.update(Text(f"{verb}: {step}"))


@contextmanager
def _progress_log() -> Iterator[Callable[[str, float], None]]:
    """Yields a callback whose latest text is printed every few seconds, for logs.

    Prints from a thread, since a long stage may report only once, at its start.
    """
    unsaid: deque[str] = deque(maxlen=1)
    ended = threading.Event()

    def say_now_and_then() -> None:
        """Logs the latest unlogged progress at intervals, until the work ends."""
        while not ended.wait(_LOG_SECONDS):
            if unsaid:
                say(unsaid.pop())

    speaker = threading.Thread(target=say_now_and_then, daemon=True)
    speaker.start()
    try:
        yield lambda text, share: unsaid.append(f"{share:4.0%}  {text}")
    finally:
        ended.set()
        speaker.join()
