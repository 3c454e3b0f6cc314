"""A difference between a campaign file and a script or a log, and how its values are written."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from policyfuzz_services.domain.batches import Array

_MOST_NAMES, _MOST_NUMBERS = 4, 32
_ROUNDED_SHARE, _OPEN_BOUND = 2e-3, 1e5
FAR_FACTOR = 2
"""A clip is harmless if it is so many times the largest value in ordinary runs."""


@dataclass(frozen=True, kw_only=True)
class Difference:
    """One thing that a campaign file has otherwise than the script or the log."""

    subject: str
    """What differs, such as "the scale of the term gravity"."""
    key: str
    """The key to change, such as "env.robot.kp"."""
    file: str
    """The file's value."""
    script: str
    """The value of the script or the log."""
    names: Sequence[str] = ()
    """The terms, joints, bodies or geoms that are concerned."""
    is_harmless: bool = False
    """Whether a policy is not expected to behave otherwise for it."""


@dataclass(frozen=True)
class Gap:
    """Something that could not be compared, and why."""

    subject: str
    reason: str


def joint_difference(
    noun: str, key: str, names: Sequence[str], own: Array, theirs: Array, differs: Array
) -> Difference:
    """Returns the difference in a setting of some joints, which the mask `differs` selects."""
    chosen = [name for name, is_so in zip(names, differs, strict=True) if is_so]
    whose = "all joints" if differs.all() and chosen[1:] else format_names(chosen)
    return Difference(
        subject=f"{noun} of {whose}",
        key=key,
        file=format_numbers(own[differs]),
        script=format_numbers(theirs[differs]),
        names=chosen,
        is_harmless=is_only_rounded(own[differs], theirs[differs]),
    )


def is_only_rounded(own: Array | float, theirs: Array | float) -> bool:
    """Whether numbers differ no more than if they were written with three digits, as 0.785 is."""
    return bool(np.allclose(own, theirs, rtol=_ROUNDED_SHARE, atol=1e-6))


def format_numbers(values: Array | Sequence[float] | float) -> str:
    """Formats numbers as a campaign file has them: one if all are alike, and else a list."""
    # Fitted values are off by rounding, and adding 0 removes the sign of a zero.
    texts = [f"{round(value, 7) + 0.0:.5g}" for value in np.ravel(values).tolist()]
    if len(set(texts)) == 1:
        return texts[0]
    return f"[{', '.join(texts[:_MOST_NUMBERS])}{', ...' if texts[_MOST_NUMBERS:] else ''}]"


def format_clip(bounds: Sequence[float]) -> str:
    """Formats a clip as a campaign file has it, or says that there is none."""
    if all(abs(bound) > _OPEN_BOUND for bound in bounds):
        return "none"
    return format_numbers(bounds[1] if bounds[0] == -bounds[1] else bounds)


def format_names(names: Sequence[str]) -> str:
    """Formats the first few of some names, with the number of the others."""
    if len(names) > _MOST_NAMES:
        return f"{', '.join(names[: _MOST_NAMES - 1])} and {len(names) - _MOST_NAMES + 1} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def format_list(names: Sequence[str]) -> str:
    """Formats names as a list in a campaign file."""
    return f"[{', '.join(names)}]"
