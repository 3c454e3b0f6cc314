"""Notices about a sign-off as a whole."""

from policyfuzz_services.domain.notices.notice import NoticeKind

SIGNOFF_MOVED = NoticeKind(
    "signoff-moved",
    "information",
    "A stale sign-off was moved aside for a new one",
    "The folder held an earlier sign-off, since which this has changed: {changed}. That one is "
    "kept beside it as {folder}.",
)
SIGNOFF_OVERRAN = NoticeKind(
    "signoff-overran",
    "caution",
    "A sign-off took more than its budget",
    "The sign-off took {spent:,.0f} {unit} in place of {budget:,.0f}, since each stage keeps its "
    "share.",
)
