"""What a campaign has found, in the same words for its report, a study's and the dashboard."""

import itertools
import json
from collections.abc import Mapping, Sequence

import numpy as np
from threadpoolctl import threadpool_limits

from policyfuzz_services.domain.failures import CRASH_RULE_MARGIN
from policyfuzz_services.domain.gates import merge_stage_notices
from policyfuzz_services.domain.notices.campaigns import (
    CAMPAIGN_UNFINISHED,
    COUNTS_ARE_NO_RATE,
    ERRORS_IN_SEARCH,
    NO_VALIDATOR,
    OTHER_CODE,
)
from policyfuzz_services.domain.notices.notice import Notice, deduplicate_notices
from policyfuzz_services.domain.spec import PolicySpec
from policyfuzz_services.domain.summary import Overview
from policyfuzz_services.jobs.envelope.models import Envelope
from policyfuzz_services.jobs.estimate.models import Estimate
from policyfuzz_services.jobs.estimate.report import (
    bound_sentences,
    brief_rate_text,
    ending_sentences,
    rate_text,
)
from policyfuzz_services.jobs.report.evidence import Evidence
from policyfuzz_services.metrics.analysis.clustering import measure_diversity
from policyfuzz_services.metrics.analysis.profile import Profile, has_coordinates
from policyfuzz_services.reporting.case_text import has_many_coordinates
from policyfuzz_services.reporting.endings import CrashWords, format_ending_counts
from policyfuzz_services.reporting.phrases import format_count, format_number
from policyfuzz_services.reporting.summary_text import format_last_new_kind, format_least_margins
from policyfuzz_services.reporting.tables import Abridged, Cell, Table


def setup_tables(profiles: Sequence[Profile | Overview]) -> list[Table]:
    """Returns the tables of the set-up of campaigns that differ at most in strategy and seed."""
    manifest = profiles[0].manifest
    spec, specs = manifest.spec, [profile.manifest.spec for profile in profiles]
    settings = {key: value for run in specs for key, value in run.settings.items() if value}
    changed = spec.env.model_dump(mode="json", exclude_defaults=True, exclude={"name"})
    env = f"{spec.env.name} {_compact_json(changed)}".strip()
    is_long = changed and has_many_coordinates(manifest.environment.input_space)
    rows: dict[str, Cell] = {
        "Environment": Abridged(f"{spec.env.name}, with its settings", env) if is_long else env,
        "Horizon": format_count(manifest.environment.horizon, "step"),
        "Agent": _describe_policy(spec.agent),
        "Validator": _describe_policy(spec.validator) if spec.validator else "none",
        "Budget": format_count(spec.tests, "test") if spec.tests else f"{spec.time:,g} s",
        "Seeds": ", ".join(map(str, sorted({run.seed for run in specs}))),
        "Environment seed": "varies" if spec.vary_env_seed else str(spec.env_seed),
        "Initial corpus": format_count(spec.initial_size, "input"),
        "Batches": f"{format_count(spec.batch_size, 'test')}, {spec.lag} in flight",
        "Begun": manifest.created,
        "Versions": ", ".join(f"{key} {value}" for key, value in manifest.versions.items()),
    }
    tables = [Table("setup", "Set-up", ["Setting", "Value"], list(rows.items()))]
    if stated := [(strategy, _compact_json(values)) for strategy, values in settings.items()]:
        title, columns = "Settings of the strategies", ["Strategy", "Settings"]
        tables.append(Table("settings", title, columns, stated, folded=True))
    return tables


def diversity_note(profiles: Sequence[Profile]) -> str:
    """Returns a note on what the cluster counts rest on, and what random inputs would score."""
    sentences = []
    typical = int(np.median([len(profile.crashing_inputs) for profile in profiles]))
    drawn = profiles[0].random_inputs[:typical]
    if len(drawn) > 2 and has_coordinates(profiles[0].manifest.environment.input_space):
        with threadpool_limits(1):
            chance = measure_diversity(drawn)
        sentences.append(
            f"For scale, {len(drawn):,} random inputs, crashing or not, have an Input Diversity of "
            f"{format_number(chance.count)} with a silhouette of "
            f"{format_number(chance.silhouette)}."
        )
    if any(
        len(profile.crashing_inputs) < profile.summary.unique_crashes
        or profile.clustered_outputs < profile.recorded
        for profile in profiles
    ):
        sentences.append(
            "Where crashes are many, clusters and plots of inputs rest on a seeded sample; "
            "the option --exact uses them all."
        )
    if any(profile.recorded < profile.summary.unique_crashes for profile in profiles):
        sentences.append(
            "Crashes beyond keep_megabytes were stored without their states, and take no part in "
            "the clustering of states."
        )
    return " ".join(sentences)


def validity_notices(profiles: Sequence[Profile | Overview]) -> list[Notice]:
    """Returns notices if any of the campaigns had errors, or crashes but no validator."""
    notices = []
    if errors := sum(profile.summary.errors for profile in profiles):
        notices.append(ERRORS_IN_SEARCH(errors=errors))
    if any(profile.summary.crashes and not profile.manifest.spec.validator for profile in profiles):
        notices.append(NO_VALIDATOR())
    return notices


def missing_measurements(
    profile: Profile | Overview, envelope: Envelope | None, estimate: Estimate | None
) -> list[str]:
    """Returns a sentence for each thing that has not been measured on a campaign."""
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


def finding_sentences(
    profile: Profile | Overview,
    estimate: Estimate | None,
    first_crash: float,
    ended: Mapping[str, int],
    place: str = "",
) -> list[str]:
    """Returns the sentences that say what a search has found, the main one first.

    `first_crash` is the number of tests up to the first crash, `ended` the number that met each of
    a robot's endings, and `place` a sentence on where the crashes lie.
    """
    summary = profile.summary
    effort = f"{format_count(summary.tests, 'test')} ({format_number(summary.seconds)} s)"
    if not summary.unique_crashes:
        nothing = "no crash that counts" if summary.crashes else "no crash"
        sentences = [
            f"{summary.strategy} found {nothing} in {effort}. That does not show that the agent "
            "never fails."
        ]
    else:
        # After a gate that has passed, "the agent fails" would read as its opposite.
        is_tolerated = estimate and estimate.evidence == "pass"
        opening = "Failures still exist" if is_tolerated else "The agent fails"
        sentences = [
            f"{opening}: {summary.strategy} found "
            f"{format_count(summary.distinct_crashes, 'distinct crash')} in {effort}.",
            f"The crashes come from {format_count(summary.unique_crashes, 'different case')}, and "
            f"the first took {format_count(first_crash, 'test')} to find.{place}",
        ]
    sentences += rate_sentences(profile, estimate)
    if endings := format_ending_counts(ended, "test"):
        sentences.append(f"In the search the agent {endings}.")
    if broken := [
        f"{name} in {format_count(n, 'test')}" for name, n in summary.broken.items() if n
    ]:
        sentences.append(f"Requirements broken: {', '.join(broken)}.")
    if summary.crashes and profile.manifest.spec.validator:
        shows = ", which shows that those could be avoided" if summary.valid else ""
        sentences.append(
            f"The validator succeeds on {summary.valid:,} of "
            f"{format_count(summary.crashes, 'crash')}{shows}."
        )
    if summary.unconfirmed:
        sentences[-1] += f" The {summary.unconfirmed:,} on which it fails too are not counted."
    if ago := format_last_new_kind(summary):
        sentences.append(f"The last failure of a new kind came {ago}.")
    if least := format_least_margins(summary, CrashWords.of(profile.manifest)):
        sentences.append(f"The least margins reached without a failure: {least}.")
    return sentences


def rate_sentences(profile: Profile | Overview, estimate: Estimate | None) -> list[str]:
    """Returns the sentences on how often random cases fail; none without an estimate."""
    if not estimate:
        return []
    rate = [f"On random cases the failure rate is {rate_text(estimate)}."]
    rate += bound_sentences(estimate)
    if len(estimate.rates) > 1 and estimate.rate:
        rate.append(_separate_rates_sentence(profile, estimate))
    return [" ".join(rate), *ending_sentences(estimate)]


def campaign_notices(profile: Profile | Overview, evidence: Evidence) -> list[Notice]:
    """Returns the notices for a campaign's report: its sign-off's, or else its results' own."""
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
            notices += merge_stage_notices(evidence.estimate.notices, *others)
        else:
            notices += itertools.chain(*others)
    notices += validity_notices([profile])
    if summary.crashes and not evidence.estimate:
        notices.append(COUNTS_ARE_NO_RATE())
    for name, result in shown.items():
        if result.identity and not result.identity.has_same_code_as(manifest.identity):
            notices.append(OTHER_CODE(result=name))
    return deduplicate_notices(notices)


def outcomes_table(profile: Profile | Overview) -> Table:
    """Returns a table of one row that counts the tests by outcome and verdict."""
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


def _describe_policy(policy: PolicySpec) -> str:
    """Returns a policy's source and the start of its hash, and says if it is stochastic."""
    kind = "stochastic, " if policy.stochastic else ""
    return f"{policy.source} ({kind}SHA-256 {policy.policy[:12]})".strip()


def _compact_json(values: object) -> str:
    """Returns values as one line of JSON, or an empty text if there are none."""
    return json.dumps(values, ensure_ascii=False) if values else ""


def _separate_rates_sentence(profile: Profile | Overview, estimate: Estimate) -> str:
    """Returns a sentence with the failure rates of the crash rule and each broken requirement."""
    words, parts = CrashWords.of(profile.manifest), []
    if words.has_rule:
        rule = words.verb[0].upper() + words.verb[1:] if words.endings else "The crash rule"
        parts.append(f"{rule}: {brief_rate_text(estimate.rates[CRASH_RULE_MARGIN])}")
    for name, rate in estimate.rates.items():
        if name != CRASH_RULE_MARGIN and rate.rate:
            parts.append(f"{name}: {brief_rate_text(rate)}")
    return f"{'; '.join(parts)}."
