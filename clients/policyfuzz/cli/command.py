"""What all commands share: --json and --verbose, errors as sentences, and exit statuses."""

import functools
import json
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NoReturn

import click

from policyfuzz.cli.standard_streams import best_effort, checked_writes, reserve_stdout
from policyfuzz_services.domain.errors import PolicyfuzzError, SetupError, describe
from policyfuzz_services.domain.exit_status import BROKEN, INTERRUPTED, WRONG_INPUT
from policyfuzz_services.domain.text import escape_control_characters
from policyfuzz_services.runtime.files import expand_user_path

_WAKING_SECONDS = 0.2


@dataclass(frozen=True)
class Output:
    """A command's answer: the document for `--json`, the text for people, and the exit status."""

    document: Any
    text: str
    status: int = 0


@dataclass(frozen=True)
class Terminal:
    """The real standard output of the running command, and whether `--json` was given."""

    stdout: IO[str] | None
    as_json: bool


def terminal() -> Terminal:
    """Returns the running command's `Terminal`, which holds the real standard output.

    While a command runs, `sys.stdout` is redirected to standard error.
    """
    current: Terminal = click.get_current_context().obj
    return current


def say(text: str) -> None:
    """Prints a message to standard error, with its control characters escaped."""
    with best_effort(sys.stderr):
        click.echo(escape_control_characters(text, keep="\n"), sys.stderr)


def wait_for_interrupt() -> NoReturn:
    """Waits until Ctrl-C or a request to terminate raises `KeyboardInterrupt`."""
    # A signal may reach another thread, which would not wake this one from an endless wait.
    while True:
        time.sleep(_WAKING_SECONDS)


def command(name: str | None = None) -> Callable[[Callable[..., Output]], click.Command]:
    """Returns a decorator that makes a click command of a function which returns an `Output`.

    The command gets `--json` and `--verbose`, and turns exceptions into messages and statuses.
    """

    def decorate(function: Callable[..., Output]) -> click.Command:
        """Builds the click command, and adds `--json` and `--verbose` to it."""

        @functools.wraps(function)
        def run(as_json: bool, verbose: bool, **arguments: Any) -> None:
            """Calls the function, prints its answer, and exits with its status."""
            context = click.get_current_context()
            _set_up_process(verbose)
            context.obj = Terminal(sys.stdout, as_json)
            arguments = {name: _expand_home(value) for name, value in arguments.items()}
            # What an environment or a library prints must not mix with the answer.
            with best_effort(sys.stderr), redirect_stdout(sys.stderr):
                output = _run_guarded(functools.partial(function, **arguments), verbose)
            context.exit(_run_guarded(lambda: _print_answer(output, as_json), verbose).status)

        built = click.command(name, cls=_Command)(run)
        built.params += [
            click.Option(["--json", "as_json"], is_flag=True, help="Print one JSON document."),
            click.Option(["--verbose", "-v"], is_flag=True, help="Show tracebacks and debug logs."),
        ]
        return built

    return decorate


class _Command(click.Command):
    """A command that under `--json` also prints a usage error as a JSON document."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Parses the arguments. With `--json`, a usage error is also printed as JSON."""
        as_json = "--json" in args
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            if as_json and sys.stdout:
                with best_effort(sys.stdout):
                    click.echo(json.dumps({"error": error.format_message()}))
            raise


def _expand_home(value: Any) -> Any:
    """Returns an argument with `~` expanded in its paths; the shell leaves `--out=~/runs` alone."""
    if isinstance(value, tuple):
        return tuple(map(_expand_home, value))
    return expand_user_path(value) if isinstance(value, Path) else value


def _print_answer(output: Output, as_json: bool) -> Output:
    """Prints a command's text or JSON document to standard output, and returns the output."""
    if as_json:
        text = json.dumps(output.document, indent=2)
    else:
        text = escape_control_characters(output.text, keep="\n")
    if text:
        with checked_writes(sys.stdout) as stdout:
            click.echo(text, stdout)
    return output


def _set_up_process(verbose: bool) -> None:
    """Sets up the streams, the logging and the signal handling of a command's process."""
    reserve_stdout()
    # Arrow's own allocator keeps a heap for each thread that has ever written a segment.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s" if verbose else "%(message)s"
    )
    logging.getLogger("policyfuzz_services").setLevel(logging.DEBUG if verbose else logging.INFO)
    if threading.current_thread() is threading.main_thread():
        # A request to terminate ends things as tidily as Ctrl-C does.
        signal.signal(signal.SIGTERM, signal.default_int_handler)


def _run_guarded(function: Callable[[], Output], verbose: bool) -> Output:
    """Returns the function's output, or prints its exception and returns the output for that."""
    try:
        return function()
    except KeyboardInterrupt:
        message, status = "Interrupted.", INTERRUPTED
    except BaseException as error:
        if verbose:
            with best_effort(sys.stderr):
                traceback.print_exc()
        message, status = str(error), WRONG_INPUT if isinstance(error, SetupError) else BROKEN
        if isinstance(error, SystemExit):
            message = (
                f"Code that policyfuzz ran for you called sys.exit({error.code!r:.80}) before the "
                "work was done; --verbose shows where."
            )
        elif not isinstance(error, PolicyfuzzError):
            message = f"policyfuzz broke with {describe(error)}; --verbose shows where."
    say(message if status == INTERRUPTED else f"Error: {message}")
    return Output({"error": message}, "", status)
