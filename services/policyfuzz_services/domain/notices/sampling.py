"""Notices about the random cases behind a rate."""

from policyfuzz_services.domain.notices.notice import NoticeKind

FEW_CASES = NoticeKind(
    "few-cases",
    "caution",
    "The space has fewer cases than were asked for",
    "The number of different cases is only {cases:,}, and none is counted twice.",
)
IDENTICAL_EPISODES = NoticeKind(
    "identical-episodes",
    "blocks-pass",
    "The evidence suffices only if identical episodes are counted more than once",
    "Among {cases:,} cases the number of different episodes is only {episodes:,}, which is too "
    "few, since identical episodes count once.",
    "Give a range to an input or a disturbance that changes the episodes.",
)
ONE_ENV_SEED = NoticeKind(
    "one-env-seed",
    "blocks-pass",
    "Every case had the same environment seed",
    "Every case has the environment seed {seed}, so this holds for that seed alone.",
    "Run the campaign file with --env-seed vary, which draws a new one for each.",
)
CASES_REFUSED = NoticeKind(
    "cases-refused",
    "caution",
    "The environment refused some cases",
    "The environment refused {refused:,} of the cases, and the result says nothing of those.",
)
