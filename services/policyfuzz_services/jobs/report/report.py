"""The report of one campaign."""

from pathlib import Path

import numpy as np

from policyfuzz_services.jobs.envelope.plots import envelope_section
from policyfuzz_services.jobs.estimate.report import estimate_section
from policyfuzz_services.jobs.report import findings as campaign_text
from policyfuzz_services.jobs.report import findings as common
from policyfuzz_services.jobs.report import plots as fall_plots
from policyfuzz_services.jobs.report import plots as input_plots
from policyfuzz_services.jobs.report import plots as search_plots
from policyfuzz_services.jobs.report.evidence import Evidence, Verdicts, history_section
from policyfuzz_services.jobs.report.models import Report
from policyfuzz_services.metrics.analysis.crashes import METRICS
from policyfuzz_services.metrics.analysis.profile import Profile
from policyfuzz_services.reporting import canvas, notice_text, subject_text
from policyfuzz_services.reporting.page import Page, Section
from policyfuzz_services.reporting.phrases import shell_quote
from policyfuzz_services.reporting.tables import Cell, Table

_CENTRAL = [0.05, 0.95]


@canvas.plot_style()
def campaign_page(profile: Profile, evidence: Evidence, later: list[Section]) -> Page:
    """For the person who decides: what rates the search itself comes last.

    `later` holds the sections of a triage, of repairs and of monitors.
    """
    summary, verdicts = profile.summary, Verdicts(profile, evidence)
    envelope, estimate = evidence.envelope, evidence.estimate
    alone = {summary.strategy: [profile]}
    found = [*input_plots.crash_places(alone), fall_plots.concept_heatmaps(profile)]
    searched = [search_plots.discovery_curves(alone), search_plots.generation_boxes(alone)]
    first_crash = profile.metrics["tests_to_first_crash"]
    finding = campaign_text.finding_sentences(profile, estimate, first_crash, _place(profile))
    return Page(
        title=subject_text.title(profile.manifest),
        finding=[*verdicts.opening(), *finding],
        verdicts=verdicts.table(),
        gate=verdicts.gate,
        notices=campaign_text.campaign_notices(profile, evidence),
        sections=[
            *([envelope_section(envelope)] if envelope else []),
            *([estimate_section(estimate)] if estimate else []),
            *later,
            history_section(evidence),
            subject_text.untested_section(
                profile.manifest, campaign_text.missing_measurements(profile, envelope, estimate)
            ),
            Section("The crashes", [*found, _first_crashes(profile)]),
            Section(
                "The search", [campaign_text.outcomes_table(profile), _metrics(profile), *searched]
            ),
            Section("Details", common.setup_tables([profile])),
        ],
    )


def _place(profile: Profile) -> str:
    """Names the coordinate along which the crashes are most confined, if any confines them."""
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
    return (
        f" Nine in ten have {coordinate.name} between {coordinate.show(low[index])} and "
        f"{coordinate.show(high[index])}, a stretch that holds {round(shares[index] * drawn):,} of "
        f"the {drawn:,} inputs that were drawn at random."
    )


def _metrics(profile: Profile) -> Table:
    rows: list[list[Cell]] = [
        [metric.title, profile.metrics[key], metric.meaning]
        for key, metric in METRICS.items()
        if key in profile.metrics
    ]
    note = common.diversity_note([profile])
    return Table("metrics", "Metrics", ["Metric", "Value", "Meaning"], rows, note)


def _first_crashes(profile: Profile) -> Table | None:
    crashes, info = profile.first_crashes, profile.manifest.environment
    rows: list[list[Cell]] = [
        [str(test), int(crashes.steps[row]), info.show_case(crashes.cases, row)]
        for row, test in enumerate(crashes.cases.ids)
    ]
    if not rows:
        return None
    note = f"To watch one: policyfuzz replay DIR {rows[0][0]} --video crash.gif"
    return Table("crashes", "The first distinct crashes", ["Test", "Steps", "Case"], rows, note)


def report_lines(made: Report) -> list[str]:
    return [
        *made.finding,
        *notice_text.lines(made.notices),
        f"Report: {shell_quote(Path(made.file))}",
        f"Tables: {shell_quote(Path(made.tables))} (CSV and LaTeX)",
    ]
