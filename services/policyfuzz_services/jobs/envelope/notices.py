"""What an envelope's limits leave out."""

from collections.abc import Iterator

from policyfuzz_services.domain.jobs.envelope import Envelope
from policyfuzz_services.domain.notices.envelopes import (
    FAILS_AT_NOMINAL,
    LIMITS_NOT_SHOWN,
    LIMITS_ON_REPEATS,
    LIMITS_WITHHELD,
    WINDOWS_WIDE,
)
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.jobs.envelope.curves import Curves
from policyfuzz_services.reporting.phrases import percent

# As a share of a side.
_WIDE_WINDOW = 0.1


def limit_notices(found: Envelope, curves: Curves, usual_budget: int) -> Iterator[Notice]:
    """Yields why limits are missing or coarse, with the budget that would help."""
    nominal, tolerable = found.nominal, percent(found.tolerate)
    needed = max(2 * found.tests, usual_budget)
    lacking = [
        name
        for name, limits in found.limits.items()
        if any(side.limit is None for side in limits.sides)
    ]
    if nominal.interval[0] > found.tolerate:
        yield FAILS_AT_NOMINAL(failures=nominal.count, cases=nominal.of, tolerable=tolerable)
    elif lacking:
        yield LIMITS_NOT_SHOWN(coordinates=lacking, tolerable=tolerable, needed=needed)
    coarse = [
        tested.ray.coordinate.name
        for tested in curves.each
        if tested.shown >= 0 and tested.claim.narrow.points > _WIDE_WINDOW * len(tested.tests) + 1
    ]
    if coarse:
        yield WINDOWS_WIDE(coordinates=list(dict.fromkeys(coarse)), needed=needed)


def repeat_notices(curves: Curves) -> Iterator[Notice]:
    """Yields what identical episodes mean for the limits."""
    withheld, alike = [], []
    for tested in curves.each:
        if tested.shown_with_repeats > tested.shown:
            withheld.append(tested.ray.coordinate.name)
        elif tested.shown >= 0 and 2 * len(tested.episodes) < tested.tests.sum():
            alike.append(tested.ray.coordinate.name)
    for kind, names in ((LIMITS_WITHHELD, withheld), (LIMITS_ON_REPEATS, alike)):
        if names:
            yield kind(coordinates=list(dict.fromkeys(names)))
