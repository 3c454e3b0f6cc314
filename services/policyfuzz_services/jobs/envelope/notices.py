"""Notices about an envelope. None blocks a gate, since each limit claims only what was shown."""

from policyfuzz_services.domain.notices.notice import NoticeKind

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
