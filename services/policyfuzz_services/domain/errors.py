"""The errors that every service raises, whether it is local or remote.

A message is a sentence for the user that names the cause and, where there is one, the way out.
"""

import difflib
from collections.abc import Iterable, Sequence

from policyfuzz_services.domain.limits import MIB


class PolicyfuzzError(Exception):
    """Base of all errors that policyfuzz raises on purpose."""


class SetupError(PolicyfuzzError):
    """The set-up or the input is wrong, so trying again will not help."""


class NotFoundError(SetupError):
    """No campaign or policy has that name."""


class ConflictError(SetupError):
    """Something that exists is in the way or in use."""


class LimitError(SetupError):
    """The input is beyond a stated limit."""


class NewerFormatError(SetupError):
    """A later release wrote the file."""


class CannotDrawError(SetupError):
    """The environment gives no pictures."""


class WindowClosedError(PolicyfuzzError):
    """The user has closed the viewer."""


class InfrastructureError(PolicyfuzzError):
    """A service, a process or the disk failed. It says nothing about the agent."""


class UnavailableError(InfrastructureError):
    """A failure that may pass, so the work is worth another try."""


class OverloadedError(UnavailableError):
    """A service is sound but full, and has not begun the work."""


class SessionLostError(UnavailableError):
    """A fuzzer session has gone with its replica; only its last snapshot can bring it back."""


class EpisodeError(InfrastructureError):
    """An environment or a policy broke while episodes were running."""


class HangError(EpisodeError):
    """An environment or a policy stopped answering while episodes were running."""


class UnstableError(EpisodeError):
    """The simulator's numbers have diverged. The process is sound; a rerun would do the same."""

    def __init__(self, message: str, rows: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.rows = rows
        """The places in their batch of the episodes that have diverged."""


class RestartError(EpisodeError):
    """An environment has learnt how it must be called, and its episodes should start again."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Returns advice on an unknown name, to end a sentence: the nearest known name, or a list."""
    by_lower_case = {candidate.lower(): candidate for candidate in sorted(known)}
    if nearest := difflib.get_close_matches(name.lower(), by_lower_case, n=1):
        return f"did you mean {by_lower_case[nearest[0]]!r}?"
    names = list(by_lower_case.values())
    return f"choose from {', '.join(names[:20])}{', ...' if len(names) > 20 else ''}."


def describe(error: BaseException) -> str:
    """Returns an exception's type and message as one short line."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:400].rstrip(".: ")


def size_limit_error(subject: str, size: int, limit: int, remedy: str = "") -> LimitError:
    """Returns the error for something larger than its limit. The sizes are in bytes.

    `subject` starts the message and ends in a verb, such as "big.onnx is".
    """
    # Rounded up, so that a size just past the limit does not read as the limit itself.
    tenths = -(-10 * size // MIB)
    ending = f"; {remedy}." if remedy else "."
    return LimitError(
        f"{subject} {tenths / 10:,.1f} MiB, over the limit of {limit // MIB:,} MiB{ending}"
    )


def missing_extra_error(feature: str, extra: str) -> SetupError:
    """Returns the error that tells the user to install the optional extra that a feature needs."""
    return SetupError(
        f"{feature} needs the {extra} extra; "
        f"install it with `pip install '.[{extra}]'` in a clone of policyfuzz."
    )
