"""The HTML report of one campaign."""

import numpy as np

from policyfuzz_services.jobs.envelope.screening_report import ranking_sentences
from policyfuzz_services.jobs.joints.models import JOINTS
from policyfuzz_services.jobs.joints.report import joint_sentences, joints_section
from policyfuzz_services.jobs.report import findings, plots
from policyfuzz_services.jobs.report.evidence import Evidence, Verdicts, history_section
from policyfuzz_services.metrics.analysis.crashes import METRICS
from policyfuzz_services.metrics.analysis.profile import Profile
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.reporting import canvas, subject_text
from policyfuzz_services.reporting.case_text import abridge_case
from policyfuzz_services.reporting.endings import read_ending_counts
from policyfuzz_services.reporting.motion.counts import read_motion_evidence
from policyfuzz_services.reporting.motion.report import (
    motion_section,
    motion_sentences,
    untested_motion_sentences,
)
from policyfuzz_services.reporting.page import Page, Section
from policyfuzz_services.reporting.tables import Cell, Table

_CENTRAL = [0.05, 0.95]


@canvas.plot_style()
def campaign_page(
    directory: CampaignDirectory, profile: Profile, evidence: Evidence, job_sections: list[Section]
) -> Page:
    """Returns a campaign's report: the verdict, then `job_sections`, then the search itself."""
    summary, envelope, estimate = profile.summary, evidence.envelope, evidence.estimate
    verdicts = Verdicts(profile, evidence, read_ending_counts(directory))
    motion = read_motion_evidence(directory, estimate.motion if estimate else None)
    joints = JOINTS.latest(directory.path)
    untested = untested_motion_sentences(motion)
    untested += findings.missing_measurements(profile, envelope, estimate)
    by_strategy = {summary.strategy: [profile]}
    crash_plots = [*plots.plot_crash_inputs(by_strategy), plots.plot_walker_falls(profile)]
    search_plots = [plots.plot_discovery_curves(by_strategy), plots.plot_generations(by_strategy)]
    first_crash = profile.metrics["tests_to_first_crash"]
    place = _crash_location_sentence(profile)
    search = findings.finding_sentences(profile, estimate, first_crash, verdicts.ended, place)
    opening = verdicts.opening()
    causes = [*ranking_sentences(envelope), *motion_sentences(motion), *joint_sentences(joints)]
    finding = [*opening, *search, *causes]
    if evidence.verdict:
        # A sign-off's reader acts on the rate and its causes, so the search's figures come last.
        rate = findings.rate_sentences(profile, estimate)
        search = [sentence for sentence in search if sentence not in rate]
        # Without a gate, whether the search found a failure is the verdict.
        opening = opening or [search.pop(0)]
        finding = [*opening, *rate, *causes, *search]
    return Page(
        title=subject_text.title(profile.manifest),
        finding=finding,
        verdicts=verdicts.table(),
        gate=verdicts.gate,
        notices=findings.campaign_notices(profile, evidence),
        sections=[
            motion_section(motion),
            *job_sections,
            joints_section(joints),
            history_section(evidence),
            subject_text.suite_section(profile.manifest),
            subject_text.untested_section(profile.manifest, untested),
            Section("The crashes", [*crash_plots, _first_crashes_table(profile)]),
            Section(
                "The search",
                [findings.outcomes_table(profile), _metrics_table(profile), *search_plots],
            ),
            Section("Details", findings.setup_tables([profile])),
        ],
    )


def _crash_location_sentence(profile: Profile) -> str:
    """Returns a sentence on the coordinate that confines the crashes most; empty if none does."""
    coordinates = profile.manifest.environment.input_space.coordinates
    numeric = [i for i, c in enumerate(coordinates) if c.kind in ("real", "integer")]
    if not numeric or len(profile.crashing_inputs) < 20 or not len(profile.random_inputs):
        return ""
    low, high = np.quantile(profile.crashing_inputs, _CENTRAL, axis=0, method="nearest")
    shares = ((profile.random_inputs >= low) & (profile.random_inputs <= high)).mean(axis=0)
    index = min(numeric, key=shares.__getitem__)
    if shares[index] > 0.5:
        return ""
    coordinate, drawn = coordinates[index], len(profile.random_inputs)
    first, last = coordinate.show(low[index]), coordinate.show(high[index])
    values = f"between {first} and {last}, a stretch that holds"
    if first == last:
        values = f"at {first}, as do"
    return (
        f" Nine in ten have {coordinate.name} {values} {round(shares[index] * drawn):,} "
        f"of the {drawn:,} inputs that were drawn at random."
    )


def _metrics_table(profile: Profile) -> Table:
    """Returns the table of the campaign's metrics, with the meaning of each."""
    rows: list[list[Cell]] = [
        [metric.title, profile.metrics[key], metric.meaning]
        for key, metric in METRICS.items()
        if key in profile.metrics
    ]
    note = findings.diversity_note([profile])
    return Table("metrics", "Metrics", ["Metric", "Value", "Meaning"], rows, note)


def _first_crashes_table(profile: Profile) -> Table | None:
    """Returns the table of the first distinct crashes, or None if there is no crash."""
    crashes, info = profile.first_crashes, profile.manifest.environment
    rows: list[list[Cell]] = [
        [
            str(test),
            int(crashes.steps[row]),
            abridge_case(info.show_case(crashes.cases, row), values, info.input_space),
        ]
        for row, (test, values) in enumerate(
            zip(crashes.cases.ids, crashes.cases.inputs, strict=True)
        )
    ]
    if not rows:
        return None
    note = f"To watch one: policyfuzz replay DIR {rows[0][0]} --video crash.gif"
    return Table("crashes", "The first distinct crashes", ["Test", "Steps", "Case"], rows, note)
