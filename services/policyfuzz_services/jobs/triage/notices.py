"""The notices of a triage."""

from policyfuzz_services.domain.notices.notice import NoticeKind

SHARED_CRASHES = NoticeKind(
    "shared-crashes",
    "caution",
    "Some failure modes are the validator's too",
    "The validator does not succeed on {crashes:,} of the unique crashes either, so no policy may "
    "be able to. Their modes are marked, and ranked last.",
)
REPEATED_CASES = NoticeKind(
    "repeated-cases",
    "caution",
    "A triage's fresh cases were mostly repeats",
    "The {cases:,} fresh cases are repeats of {different:,}, so the rates say nothing of other "
    "environment seeds.",
    "For those, run with --env-seed vary.",
)
CAUSES_UNCONFIRMED = NoticeKind(
    "causes-unconfirmed",
    "caution",
    "Fresh cases did not confirm some suspected causes",
    "Fresh cases did not confirm {causes:,} of the suspected causes, whose crashes are among the "
    "unexplained.",
    "policyfuzz triage with a larger --cases may confirm them.",
)
EXAMPLE_NOT_REPEATED = NoticeKind(
    "example-not-repeated",
    "caution",
    "A mode's example did not crash again",
    "The example from test {test} did not crash once more.",
)
CAUSE_BUDGET_SPENT = NoticeKind(
    "cause-budget-spent",
    "caution",
    "The search for causes ran out of episodes",
    "The search for causes ended at its budget of {episodes:,} episodes, so the unexplained "
    "crashes may hold more.",
    "policyfuzz triage with a larger --cases searches longer.",
)
CAUSE_LIMIT_REACHED = NoticeKind(
    "cause-limit-reached",
    "caution",
    "The search for causes found as many as it keeps",
    "The search for causes ended at its limit of {limit}; the crashes of any further ones are "
    "among the unexplained.",
)
TRIAGE_ERRORS = NoticeKind(
    "triage-errors",
    "blocks-pass",
    "Episodes of a triage ended in an error",
    "{errors:,} of the episodes ended in an error, and were left out. The first: {first}",
    "Mend its cause, since errors may hide failures.",
)
