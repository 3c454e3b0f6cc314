"""A study as text for a terminal: its result, and a warning if it has too few repeats."""

import itertools
import math

from policyfuzz_services.domain.statistics import ALPHA
from policyfuzz_services.jobs.report.report import report_lines
from policyfuzz_services.jobs.study.models import Study
from policyfuzz_services.reporting.phrases import format_count


def study_lines(study: Study) -> list[str]:
    """Returns the findings, the notices and the paths of a study's report, a line each."""
    return report_lines(study.report)


def power_warning(pairs: int, strategies: int) -> str:
    """Returns a warning if `pairs` repeats are too few to compare so many strategies, or ""."""
    tests = math.comb(strategies, 2)
    least, needed = smallest_p_value(pairs), pairs_needed(tests)
    if least > ALPHA:
        alone = f", and {needed} for one difference to stand alone" if tests > 1 else ""
        return (
            f"With {format_count(pairs, 'repeat')}, no difference can be significant: the smallest "
            f"possible p is {least:.3g}. That takes at least {pairs_needed(1)} repeats{alone}."
        )
    if pairs < needed:
        return (
            f"With {pairs} repeats, a difference can be significant only if at least "
            f"{math.ceil(least * tests / ALPHA)} of the {tests} pairs of strategies "
            f"differ clearly. It takes {needed} repeats for one difference to stand alone."
        )
    return ""


def smallest_p_value(pairs: int) -> float:
    """Returns Wilcoxon's two-sided p for a strategy that wins all of so many paired repeats."""
    return min(1.0, 2 * 0.5**pairs)


def pairs_needed(comparisons: int) -> int:
    """Returns the fewest repeats with which one difference among so many can be significant."""
    return next(n for n in itertools.count(1) if smallest_p_value(n) * comparisons <= ALPHA)
