"""What all commands share: --json and --verbose, errors as sentences, and exit statuses."""

import functools
import json
import logging
import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import IO, Any

import click

from policyfuzz_services.core.errors import PolicyfuzzError, SetupError, describe

GATE_FAILED, WRONG_INPUT, BROKEN, INTERRUPTED = 1, 2, 3, 130

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


@dataclass(frozen=True)
class Output:
    """What a command has to say, to programs and to people."""

    document: Any
    text: str
    status: int = 0


@dataclass(frozen=True)
class Terminal:
    stdout: IO[str]
    as_json: bool


def terminal() -> Terminal:
    """The real standard output; while a command runs, `sys.stdout` leads to standard error."""
    found: Terminal = click.get_current_context().obj
    return found


def say(text: str, file: IO[str] | None = None) -> None:
    """Prints, by default to standard error. Users' text cannot steer the terminal."""
    click.echo(
        _CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], text), file or sys.stderr
    )


def command(name: str | None = None) -> Callable[[Callable[..., Output]], click.Command]:
    def decorate(function: Callable[..., Output]) -> click.Command:
        @functools.wraps(function)
        def run(as_json: bool, verbose: bool, **arguments: Any) -> None:
            context = click.get_current_context()
            context.obj = Terminal(sys.stdout, as_json)
            _set_up_process(verbose)
            # What an environment or a library prints must not mix with the answer.
            with redirect_stdout(sys.stderr):
                output = _guarded(functools.partial(function, **arguments), verbose)
            if as_json:
                click.echo(json.dumps(output.document, indent=2))
            elif output.text:
                say(output.text, sys.stdout)
            context.exit(output.status)

        made = click.command(name, cls=_Command)(run)
        made.params += [
            click.Option(["--json", "as_json"], is_flag=True, help="Print one JSON document."),
            click.Option(["--verbose", "-v"], is_flag=True, help="Show tracebacks and debug logs."),
        ]
        return made

    return decorate


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        as_json = "--json" in args
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            if as_json:
                click.echo(json.dumps({"error": error.format_message()}))
            raise


def _set_up_process(verbose: bool) -> None:
    # Arrow's own allocator keeps a heap for each thread that has ever written a segment.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s" if verbose else "%(message)s"
    )
    logging.getLogger("policyfuzz_services").setLevel(logging.DEBUG if verbose else logging.INFO)
    if threading.current_thread() is threading.main_thread():
        # A request to terminate ends things as tidily as Ctrl-C does.
        signal.signal(signal.SIGTERM, signal.default_int_handler)


def _guarded(function: Callable[[], Output], verbose: bool) -> Output:
    try:
        return function()
    except KeyboardInterrupt:
        message, status = "Interrupted.", INTERRUPTED
    except BrokenPipeError:
        raise
    except Exception as error:
        if verbose:
            traceback.print_exc()
        message, status = str(error), WRONG_INPUT if isinstance(error, SetupError) else BROKEN
        if not isinstance(error, PolicyfuzzError):
            message = f"policyfuzz broke with {describe(error)}; --verbose shows where."
    say(message if status == INTERRUPTED else f"Error: {message}")
    return Output({"error": message}, "", status)
