"""Tells the user's code from libraries, and says where in it something has happened."""

import sys
import sysconfig
import traceback
from functools import cache
from pathlib import Path
from types import FrameType

from policyfuzz_services.domain.errors import describe
from policyfuzz_services.robot.scripts.harness.child.stand_ins import missing_modules
from policyfuzz_services.robot.scripts.harness.messages import LoopExit

Stack = tuple[tuple[str, int], ...]
"""The files and lines of the user's code that are running, from the innermost."""

_LIBRARIES = (Path(sysconfig.get_path("stdlib")), Path(__file__).parents[4])


@cache
def is_users(file: str) -> bool:
    """Whether a file is the user's own, and not a library's."""
    path = Path(file)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return not (file.startswith("<") or is_installed or any(map(path.is_relative_to, _LIBRARIES)))


def stack_of(frame: FrameType | None) -> Stack:
    """Returns the user's part of a frame's stack."""
    places = []
    while frame:
        if is_users(frame.f_code.co_filename):
            places.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return tuple(places)


def at(frame: FrameType | None) -> str:
    """Returns words such as " at play.py, line 12" for a frame; none if it is not the user's."""
    return _words(stack_of(frame))


def here() -> str:
    """Returns the words for the line of the user's code that is running."""
    return at(sys._getframe())


def explain_exception(subject: str, error: BaseException) -> str:
    """Returns a sentence with an exception and its place, and for a missing module the way out."""
    place = _raised_at(error)
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        place = _words(((error.filename, error.lineno),))
    if isinstance(error, ModuleNotFoundError) and error.name:
        return (
            f"{subject} imports {error.name}{place}, which is not installed. Install it; or, if "
            f"the simulation does not need it, list it under unneeded_modules, as init does with "
            f"--unneeded {error.name.partition('.')[0]}."
        )
    # TorchScript puts the cause after a long traceback of its own.
    lines = str(error).strip().splitlines()
    text = lines[-1][:400].rstrip(".") if "TorchScript" in str(error) else describe(error)
    return f"{subject} failed{place}: {text}{_without_modules()}."


def explain_exit(error: BaseException | None, loop: LoopExit | None) -> str:
    """Returns words such as "exited at play.py, line 12" for the way in which a script ended."""
    if isinstance(error, SystemExit):
        status = f" ({error.code!s:.200})" if isinstance(error.code, str) else ""
        if isinstance(error.code, int) and error.code:
            status = f" with status {error.code}"
        # Python's argparse prints what is wrong with the arguments, and then exits.
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_globals.get("__name__") == "argparse" and frame.f_code.co_name == "error":
                status = f" ({frame.f_locals.get('message')})"
        return f"exited{_raised_at(error) or here()}{status}"
    if loop:
        return f"left its loop{_words(((loop.file, loop.line),))} and ended"
    return f"ended{_without_modules()}"


def _without_modules() -> str:
    """Returns words for the imported modules that are not installed, which may be the cause."""
    return f" (not installed: {', '.join(names)})" if (names := missing_modules()) else ""


def _raised_at(error: BaseException) -> str:
    """Returns the words for the last line of the user's code in an exception's traceback."""
    frames = traceback.walk_tb(error.__traceback__)
    places = [(frame.f_code.co_filename, line) for frame, line in frames]
    return _words(tuple(place for place in reversed(places) if is_users(place[0])))


def _words(stack: Stack) -> str:
    """Returns the words for the innermost place of a stack."""
    if not stack:
        return ""
    file, line = Path(stack[0][0]), stack[0][1]
    shown = file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file
    return f" at {shown}, line {line}"
