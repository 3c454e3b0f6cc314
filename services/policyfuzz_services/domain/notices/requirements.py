"""Notices about how far episodes put the requirements to the test."""

from policyfuzz_services.domain.notices.notice import NoticeKind

REQUIREMENT_UNTESTED = NoticeKind(
    "requirement-untested",
    "blocks-pass",
    "No episode could have broken a requirement, or a part of one",
    "No episode put {subject} to the test: its condition never held, or its window lies beyond "
    "their end.",
    "Make it arise within the horizon, or remove it.",
)
REQUIREMENT_OPEN = NoticeKind(
    "requirement-open",
    "blocks-pass",
    "Too many episodes ended before a requirement was decided",
    "{open:,} of the episodes count as passes, but ended before {subject} was met or broken; "
    "only {breakable:,} could have broken it.",
    "Lengthen env.horizon, or shorten the window, so that it ends within the episode.",
)
REQUIREMENT_SELDOM_TESTED = NoticeKind(
    "requirement-seldom-tested",
    "caution",
    "Most episodes did not put a requirement to the test",
    "Only {tested:,} of {episodes:,} episodes put {subject} to the test, so a low failure rate "
    "says little about how often it holds when it applies.",
)
WINDOW_CUT = NoticeKind(
    "window-cut",
    "caution",
    "A requirement's window is judged only up to the horizon",
    "A window of the requirement {requirement!r} reaches to step {last:,}, but is judged only up "
    "to the horizon of {horizon:,} steps.",
)
BROKEN_UNDISTURBED = NoticeKind(
    "broken-undisturbed",
    "caution",
    "The agent breaks a requirement with no disturbance",
    "Undisturbed, the agent breaks {requirement!r} in {broken} of {cases} random cases{margins}.",
)
