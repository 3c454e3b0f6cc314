"""Notices about the random cases behind a rate."""

from policyfuzz_services.domain.notices.notice import NoticeKind

FEW_CASES = NoticeKind(
    "few-cases",
    "caution",
    "The space has fewer cases than were asked for",
    "The number of different cases is only {cases:,}, and none is counted twice.",
)
ONE_ENV_SEED = NoticeKind(
    "one-env-seed",
    "blocks-pass",
    "Every case had the same environment seed",
    "Every case has the environment seed {seed}, so this holds for that seed alone.",
    "Pass --env-seed vary, which draws a new one for each.",
)
CASES_REFUSED = NoticeKind(
    "cases-refused",
    "caution",
    "The environment refused some cases",
    "The environment refused {refused:,} of the cases, and the result says nothing of those.",
)
