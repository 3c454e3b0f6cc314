"""The report of one campaign."""

import numpy as np

from policyfuzz_services.domain.jobs.envelope import Envelope
from policyfuzz_services.domain.jobs.estimate import Estimate
from policyfuzz_services.metrics.analysis.measures import METRICS
from policyfuzz_services.metrics.analysis.profile import Profile, has_coordinates
from policyfuzz_services.reporting import (
    canvas,
    common,
    fall_plots,
    input_plots,
    search_plots,
    subject_text,
)
from policyfuzz_services.reporting.envelope_section import envelope_section
from policyfuzz_services.reporting.estimate_section import estimate_section
from policyfuzz_services.reporting.estimate_text import rate_text
from policyfuzz_services.reporting.page import Page, Section
from policyfuzz_services.reporting.phrases import counted, number
from policyfuzz_services.reporting.search_text import last_new_kind, least_margins
from policyfuzz_services.reporting.tables import Cell, Table
from policyfuzz_services.reporting.verdicts import Verdicts

_CENTRAL = [0.05, 0.95]


@canvas.drawing()
def campaign_page(
    profile: Profile, envelope: Envelope | None, estimate: Estimate | None, later: list[Section]
) -> Page:
    """For the person who decides: what rates the search itself comes last.

    `later` holds the sections of a triage, of repairs and of monitors.
    """
    summary, verdicts = profile.summary, Verdicts(profile, envelope, estimate)
    alone = {summary.strategy: [profile]}
    found = [*input_plots.crash_places(alone), fall_plots.concept_heatmaps(profile)]
    searched = [search_plots.discovery_curves(alone), search_plots.generation_boxes(alone)]
    measured = [own for own in (envelope, estimate) if own]
    cautions = [*_cautions(profile, estimate), *(c for own in measured for c in own.cautions)]
    return Page(
        title=subject_text.title(profile.manifest),
        finding=[*verdicts.opening(), *_finding(profile, estimate)],
        verdicts=verdicts.table(),
        cautions=list(dict.fromkeys(cautions)),
        information=summary.information,
        sections=[
            *([envelope_section(envelope)] if envelope else []),
            *([estimate_section(estimate)] if estimate else []),
            *later,
            subject_text.untested_section(
                profile.manifest, _unmeasured(profile, envelope, estimate)
            ),
            Section("The crashes", [*found, _first_crashes(profile)]),
            Section("The search", [_outcomes(profile), _metrics(profile), *searched]),
            Section("Details", common.setup_tables([profile])),
        ],
    )


def _unmeasured(
    profile: Profile, envelope: Envelope | None, estimate: Estimate | None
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


def _finding(profile: Profile, estimate: Estimate | None) -> list[str]:
    summary, metrics = profile.summary, profile.metrics
    effort = f"{counted(summary.tests, 'test')} ({number(summary.seconds)} s)"
    if not summary.unique_crashes:
        found = f"{summary.strategy} found no crash{' that counts' * bool(summary.crashes)}"
        sentences = [f"{found} in {effort}. That does not show that the agent never fails."]
    else:
        sentences = [
            f"The agent fails: {summary.strategy} found "
            f"{counted(summary.distinct_crashes, 'distinct crash')} in {effort}.",
            f"They come from {counted(summary.unique_crashes, 'different case')}, and the first "
            f"took {counted(metrics['tests_to_first_crash'], 'test')} to find.{_place(profile)}",
        ]
    if estimate:
        sentences.append(f"On random cases the failure rate is {rate_text(estimate)}.")
    if each := [f"{name} in {counted(n, 'test')}" for name, n in summary.broken.items() if n]:
        sentences.append(f"Requirements broken: {', '.join(each)}.")
    if summary.crashes and profile.manifest.spec.validator:
        sentences.append(
            f"The validator succeeds on {summary.valid:,} of {counted(summary.crashes, 'crash')}, "
            "which shows that those could be avoided."
        )
    if summary.unconfirmed:
        sentences[-1] += f" The {summary.unconfirmed:,} on which it fails too are not counted."
    if ago := last_new_kind(summary):
        sentences.append(f"The last failure of a new kind came {ago}.")
    if least := least_margins(summary):
        sentences.append(f"The least margins reached without a failure: {least}.")
    return sentences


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
    coordinate = coordinates[index]
    return (
        f" Nine in ten have {coordinate.name} between {coordinate.show(low[index])} and "
        f"{coordinate.show(high[index])}, a stretch that holds {100 * shares[index]:.2g}% of the "
        "inputs drawn at random."
    )


def _cautions(profile: Profile, estimate: Estimate | None) -> list[str]:
    summary, cautions = profile.summary, []
    if summary.status != "finished":
        state = f"is still {summary.status}" if summary.active else f"stopped ({summary.status})"
        cautions.append(
            f"The campaign {state}, with {summary.progress:.0%} of its budget spent. This is what "
            "it had stored by its last checkpoint."
        )
    cautions += [*summary.cautions, *common.validity_cautions([profile])]
    if summary.crashes and not estimate:
        cautions.append(
            "These counts rate the search, and do not say how often the agent fails; "
            "the estimate command measures that."
        )
    return cautions


def _outcomes(profile: Profile) -> Table:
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
