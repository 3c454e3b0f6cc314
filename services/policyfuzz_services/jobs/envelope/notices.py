"""What an envelope's limits leave out.

Notices about an envelope. None blocks a gate, since each limit claims only what was shown.
"""

from collections.abc import Iterator

from policyfuzz_services.domain.notices.notice import Notice, NoticeKind
from policyfuzz_services.jobs.envelope.curves import Curves
from policyfuzz_services.jobs.envelope.models import Envelope
from policyfuzz_services.reporting.phrases import percent

FAILS_AT_NOMINAL = NoticeKind(
    "fails-at-nominal",
    "caution",
    "The agent fails too often at nominal to have an envelope",
    "At nominal the agent fails in {failures:,} of {cases:,} cases, more than the tolerable "
    "{tolerable}, so it has no envelope.",
    "Raise --tolerate to see limits.",
)
LIMITS_NOT_SHOWN = NoticeKind(
    "limits-not-shown",
    "caution",
    "An envelope's tests did not suffice for some limits",
    "The tests do not show a rate of at most {tolerable} on every side of {coordinates}.",
    "Run the envelope with --tests {needed}, or raise --tolerate.",
)
WINDOWS_WIDE = NoticeKind(
    "windows-wide",
    "caution",
    "An envelope's tests rule out only wide windows of failures",
    "Within the limits of {coordinates}, the tests rule out only wide windows of failures.",
    "Run the envelope with --tests {needed} to see narrower ones.",
)
LIMITS_WITHHELD = NoticeKind(
    "identical-episodes-in-envelope",
    "caution",
    "Limits are nearer because different values gave identical episodes",
    "Different values of {coordinates} gave identical episodes. Those count once, so less is shown "
    "to be tolerated.",
    "Give a range to something that changes the episodes; or to count them all, pass --accept "
    "identical-episodes-in-envelope.",
)
LIMITS_ON_REPEATS = NoticeKind(
    "limits-on-few-episodes",
    "caution",
    "A limit rests on values that have only a few episodes each",
    "Most tests of {coordinates} repeated an episode, so the limits say nothing of what the other "
    "inputs and the environment seed leave unchanged.",
)
VALUES_REFUSED = NoticeKind(
    "values-refused",
    "caution",
    "The environment refused some of an envelope's cases",
    "The environment refused {cases}; the limits say nothing of the values that it refuses.",
)
PAIRS_UNTRIED = NoticeKind(
    "pairs-untried",
    "caution",
    "An envelope's budget left some pairs untried",
    "The budget left {pairs} of sides untried.",
    "Raise --tests.",
)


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
