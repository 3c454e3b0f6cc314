"""Numbers, counts, lists and paths as they read in a sentence."""

import math
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from policyfuzz_services.domain.text import NO_VALUE

if TYPE_CHECKING:
    from policyfuzz_services.domain.statistics import Difference


def format_number(value: float) -> str:
    """Returns a number with three significant digits, or all before the point; "n/a" for NaN."""
    if not math.isfinite(value):
        return NO_VALUE
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def format_percentage_points(share: float) -> str:
    """Returns a difference between two rates as text, such as "2.5 percentage points"."""
    return f"{100 * share:.3g} percentage points"


def format_difference(
    difference: "Difference", factor: float = 1, unit: str = "", level: str = ""
) -> str:
    """Returns a signed difference with its interval, such as "+2 points (-1 to +5)".

    The numbers are multiplied by `factor`, and `level` introduces the interval.
    """
    middle, low, high = (
        f"{'+' if value > 0 else ''}{format_number(factor * value + 0.0)}"
        for value in (difference.estimate, difference.low, difference.high)
    )
    amount, start = f"{middle} {unit}".strip(), f"{level} {low}".strip()
    return f"{amount} ({start} to {high})"


def format_count(count: float, noun: str) -> str:
    """Returns a count with its noun in the singular or the plural, such as "1,200 crashes"."""
    plural = f"{noun}es" if noun.endswith("sh") else f"{noun}s"
    return f"{format_number(count)} {noun if count == 1 else plural}"


def join_words(words: Sequence[str]) -> str:
    """Returns words as a list in a sentence, such as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def shell_quote(path: Path | str) -> str:
    """Returns a path or a name as it should be typed in a command."""
    if isinstance(path, Path) and path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    text = str(path)
    return shlex.quote(f"./{text}" if isinstance(path, Path) and text.startswith("-") else text)


def written_file_lines(*files: str | None) -> list[str]:
    """Returns the line "Wrote FILE." for each file that is not None."""
    return [f"Wrote {shell_quote(Path(file))}." for file in files if file]
