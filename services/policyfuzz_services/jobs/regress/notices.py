"""Notices about the evidence behind a regression gate."""

from policyfuzz_services.agent.notices import NAME_STATISTICS
from policyfuzz_services.domain.notices.notice import NoticeKind

TOO_FEW_CASES = NoticeKind(
    "too-few-cases",
    "caution",
    "`regress` had too few cases to rule out a loss",
    "The fresh cases ({cases:,}) cannot rule out a loss of {points:.3g} percentage points on "
    "{checks}.",
    "Use --cases {needed}.",
)
NEW_AGENT_UNJUDGED = NoticeKind(
    "new-agent-unjudged",
    "blocks-pass",
    "The new agent's episodes could not be judged where the old agent's could",
    "On {cases:,} of the fresh cases the old agent's episode could be judged and the new one's "
    "could not, so those may hide failures.",
    "Run a campaign with the new agent, and mend what makes its episodes invalid.",
)
STATISTICS_DROPPED = NoticeKind(
    "statistics-dropped",
    "blocks-gate",
    "The old agent has normalisation statistics, and the new one has none",
    "The old agent has normalisation statistics and the new one has none.",
    f"To settle it, {NAME_STATISTICS}.",
)
LOWER_RETURN = NoticeKind(
    "lower-return",
    "caution",
    "The new agent's return is lower",
    "The new agent's return is lower, which the gate does not count.",
)
UNCONFIRMED_LEFT_OUT = NoticeKind(
    "unconfirmed-left-out",
    "information",
    "`regress` left out the stored crashes that the validator shares",
    "Left out: {crashes} on which the validator does not succeed either.",
)
UNREPRODUCED = NoticeKind(
    "unreproduced",
    "caution",
    "The old agent no longer repeats some stored cases",
    "Left out: {cases} on which the old agent does not repeat its record here, as can happen on "
    "another kind of CPU.",
)
TRIAGE_UNREADABLE = NoticeKind(
    "triage-unreadable",
    "caution",
    "`regress` could not read the stored failure modes",
    "The campaign's latest triage is damaged, so the changes are not given by failure mode.",
    "Run policyfuzz triage again.",
)
