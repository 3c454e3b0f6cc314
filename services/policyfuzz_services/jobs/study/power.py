"""What a study's number of repeats can show, which is known before it runs."""

import itertools
import math

from policyfuzz_services.domain.statistics import ALPHA
from policyfuzz_services.reporting.phrases import format_count


def power_warning(pairs: int, strategies: int) -> str:
    """Says so if the repeats are too few for significance, wholly or after the correction."""
    tests = math.comb(strategies, 2)
    least, needed = smallest_p_value(pairs), pairs_needed(tests)
    if least > ALPHA:
        return (
            f"With {format_count(pairs, 'repeat')}, no difference can be significant: the smallest "
            f"possible p is {least:.3g}. That takes at least {pairs_needed(1)} "
            f"repeats{f', and {needed} for one difference to stand alone' * (tests > 1)}."
        )
    if pairs < needed:
        return (
            f"With {pairs} repeats, a difference can be significant only if at least "
            f"{math.ceil(least * tests / ALPHA)} of the {tests} pairs of strategies "
            f"differ clearly. It takes {needed} repeats for one difference to stand alone."
        )
    return ""


def smallest_p_value(pairs: int) -> float:
    """The p of a strategy that wins every pair."""
    return min(1.0, 2 * 0.5**pairs)


def pairs_needed(comparisons: int) -> int:
    """The fewest pairs with which one difference alone can survive the correction."""
    return next(
        pairs for pairs in itertools.count(1) if smallest_p_value(pairs) * comparisons <= ALPHA
    )
