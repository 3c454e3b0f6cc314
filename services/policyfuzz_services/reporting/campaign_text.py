"""What a campaign has found, in the same words for its report and the dashboard."""

import itertools

from policyfuzz_services.domain.jobs.envelope import Envelope
from policyfuzz_services.domain.jobs.estimate import Estimate
from policyfuzz_services.domain.margins import OF_CRASH_RULE
from policyfuzz_services.domain.notices.campaigns import (
    CAMPAIGN_UNFINISHED,
    COUNTS_ARE_NO_RATE,
    OTHER_CODE,
)
from policyfuzz_services.domain.notices.notice import Notice, distinct
from policyfuzz_services.domain.notices.stages import joined
from policyfuzz_services.domain.queries import Overview
from policyfuzz_services.metrics.analysis.concepts import crash_is_fall
from policyfuzz_services.metrics.analysis.profile import Profile, has_coordinates
from policyfuzz_services.metrics.store.evidence import Evidence
from policyfuzz_services.reporting import (
    common,
)
from policyfuzz_services.reporting.estimate_text import brief_rate_text, rate_text
from policyfuzz_services.reporting.phrases import counted, number
from policyfuzz_services.reporting.search_text import last_new_kind, least_margins
from policyfuzz_services.reporting.tables import Table


def unmeasured(
    profile: Profile | Overview, envelope: Envelope | None, estimate: Estimate | None
) -> list[str]:
    spec, space = profile.manifest.spec, profile.manifest.environment.input_space
    gaps = {
        "How often the agent fails; policyfuzz estimate DIR measures that.": not estimate,
        "How much it tolerates; policyfuzz envelope DIR measures that.": (
            not envelope and has_coordinates(space)
        ),
        f"In the search, environment seeds other than {spec.env_seed}.": (
            not spec.vary_env_seed and space.coordinates[0].kind != "seed"
        ),
    }
    return [gap for gap, is_open in gaps.items() if is_open]


def finding(
    profile: Profile | Overview, estimate: Estimate | None, first_crash: float, place: str = ""
) -> list[str]:
    """`first_crash` is how many tests it took, and `place` a sentence on where crashes lie."""
    summary = profile.summary
    effort = f"{counted(summary.tests, 'test')} ({number(summary.seconds)} s)"
    if not summary.unique_crashes:
        found = f"{summary.strategy} found no crash{' that counts' * bool(summary.crashes)}"
        sentences = [f"{found} in {effort}. That does not show that the agent never fails."]
    else:
        # After a gate that has passed, "the agent fails" would read as its opposite.
        is_tolerated = estimate and estimate.evidence == "pass"
        opening = "Failures still exist" if is_tolerated else "The agent fails"
        sentences = [
            f"{opening}: {summary.strategy} found "
            f"{counted(summary.distinct_crashes, 'distinct crash')} in {effort}.",
            f"They come from {counted(summary.unique_crashes, 'different case')}, and the first "
            f"took {counted(first_crash, 'test')} to find.{place}",
        ]
    if estimate:
        sentences.append(f"On random cases the failure rate is {rate_text(estimate)}.")
        if len(estimate.rates) > 1 and estimate.failures:
            sentences[-1] += f" {_rates_apart(profile, estimate)}"
    if each := [f"{name} in {counted(n, 'test')}" for name, n in summary.broken.items() if n]:
        sentences.append(f"Requirements broken: {', '.join(each)}.")
    if summary.crashes and profile.manifest.spec.validator:
        shows = ", which shows that those could be avoided" * bool(summary.valid)
        sentences.append(
            f"The validator succeeds on {summary.valid:,} of {counted(summary.crashes, 'crash')}"
            f"{shows}."
        )
    if summary.unconfirmed:
        sentences[-1] += f" The {summary.unconfirmed:,} on which it fails too are not counted."
    if ago := last_new_kind(summary):
        sentences.append(f"The last failure of a new kind came {ago}.")
    if least := least_margins(summary):
        sentences.append(f"The least margins reached without a failure: {least}.")
    return sentences


def _rates_apart(profile: Profile | Overview, estimate: Estimate) -> str:
    """Returns the crash rule's rate beside the requirements', so that those cannot bury it."""
    rule = "Falls" if crash_is_fall(profile.manifest.spec.env) else "The crash rule"
    parts = [f"{rule}: {brief_rate_text(estimate.rates[OF_CRASH_RULE])}"]
    for name, rate in estimate.rates.items():
        if name != OF_CRASH_RULE and rate.rate:
            parts.append(f"{name}: {brief_rate_text(rate)}")
    return f"{'; '.join(parts)}."


def notices(profile: Profile | Overview, evidence: Evidence) -> list[Notice]:
    """Returns those of the sign-off if there is one, and else those of the results shown."""
    summary, manifest = profile.summary, profile.manifest
    results = {"estimate": evidence.estimate, "envelope": evidence.envelope}
    shown = {name: result for name, result in results.items() if result}
    notices = []
    if summary.status != "finished":
        notices.append(CAMPAIGN_UNFINISHED(status=summary.status, progress=summary.progress))
    if evidence.verdict and evidence.verdict.identity:
        notices += evidence.verdict.notices
    else:
        others = [summary.notices, evidence.envelope.notices if evidence.envelope else []]
        if evidence.estimate:
            notices += joined(evidence.estimate.notices, *others)
        else:
            notices += itertools.chain(*others)
    notices += common.validity_notices([profile])
    if summary.crashes and not evidence.estimate:
        notices.append(COUNTS_ARE_NO_RATE())
    for name, result in shown.items():
        if (own := result.identity) and not own.has_code_of(manifest.identity):
            notices.append(OTHER_CODE(result=name))
    return distinct(notices)


def outcomes(profile: Profile | Overview) -> Table:
    summary = profile.summary
    counts = {
        "Valid crashes": summary.valid,
        "Unconfirmed crashes": summary.unconfirmed,
        "Unchecked crashes": summary.crashes - summary.valid - summary.unconfirmed,
        "Stopped early": summary.stopped,
        "Invalid cases": summary.invalid,
        "Errors": summary.errors,
        "All tests": summary.tests,
    }
    return Table("outcomes", "Outcomes", list(counts), [list(counts.values())])
