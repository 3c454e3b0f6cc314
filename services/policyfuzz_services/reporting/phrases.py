"""Numbers, counts and lists as they read in a sentence."""

import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from policyfuzz_services.domain.intervals import Difference

NO_VALUE = "n/a"
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Spells out the characters that would end a line or break a document."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def number(value: float) -> str:
    """Three significant digits, but every digit before the point."""
    if not math.isfinite(value):
        return NO_VALUE
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def percent(share: float, beside: float | None = None) -> str:
    """A very small one reads better as a plain number; `beside` another, it has that one's form."""
    is_small = share and 0 < abs(beside or share) < 1e-4
    return f"{share:.1e}" if is_small else f"{100 * share:.3g}%"


def points(share: float) -> str:
    """A difference between two rates."""
    return f"{100 * share:.3g} percentage points"


def shift(difference: "Difference", factor: float = 1, unit: str = "", level: str = "") -> str:
    """A signed difference with its interval."""
    middle, low, high = (
        f"{'+' * (own > 0)}{number(factor * own + 0.0)}"
        for own in (difference.estimate, difference.low, difference.high)
    )
    return f"{f'{middle} {unit}'.strip()} ({f'{level} {low}'.strip()} to {high})"


def counted(count: float, noun: str) -> str:
    plural = f"{noun}es" if noun.endswith("sh") else f"{noun}s"
    return f"{number(count)} {noun if count == 1 else plural}"


def listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
