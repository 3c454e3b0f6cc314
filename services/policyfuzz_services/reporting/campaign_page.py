"""The report of one campaign."""

import numpy as np

from policyfuzz_services.metrics.analysis.measures import METRICS
from policyfuzz_services.metrics.analysis.profile import Profile
from policyfuzz_services.metrics.store.evidence import Evidence
from policyfuzz_services.reporting import (
    campaign_text,
    canvas,
    common,
    fall_plots,
    input_plots,
    search_plots,
    subject_text,
)
from policyfuzz_services.reporting.envelope_section import envelope_section
from policyfuzz_services.reporting.estimate_section import estimate_section
from policyfuzz_services.reporting.history_section import history_section
from policyfuzz_services.reporting.page import Page, Section
from policyfuzz_services.reporting.tables import Cell, Table
from policyfuzz_services.reporting.verdicts import Verdicts

_CENTRAL = [0.05, 0.95]


@canvas.drawing()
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
    finding = campaign_text.finding(profile, estimate, first_crash, _place(profile))
    return Page(
        title=subject_text.title(profile.manifest),
        finding=[*verdicts.opening(), *finding],
        verdicts=verdicts.table(),
        gate=verdicts.gate,
        notices=campaign_text.notices(profile, evidence),
        sections=[
            *([envelope_section(envelope)] if envelope else []),
            *([estimate_section(estimate)] if estimate else []),
            *later,
            history_section(evidence),
            subject_text.untested_section(
                profile.manifest, campaign_text.unmeasured(profile, envelope, estimate)
            ),
            Section("The crashes", [*found, _first_crashes(profile)]),
            Section("The search", [campaign_text.outcomes(profile), _metrics(profile), *searched]),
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
