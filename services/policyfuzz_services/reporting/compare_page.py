"""The report of a comparison of checkpoints."""

import numpy as np
from matplotlib.axes import Axes

from policyfuzz_services.domain.intervals import Difference
from policyfuzz_services.domain.jobs.compare import Ranking
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.reporting import canvas, compare_text, subject_text
from policyfuzz_services.reporting.canvas import BLUE, ORANGE, Plot
from policyfuzz_services.reporting.page import Page, Section


@canvas.drawing()
def compare_page(found: Ranking, manifest: Manifest) -> Page:
    ranking, *each = compare_text.tables(found)
    return Page(
        title=f"{len(found.ranking)} agents on {subject_text.environment_name(manifest.spec.env)}",
        finding=compare_text.finding(found),
        notices=found.notices,
        sections=[
            Section("Which to ship", [ranking, _intervals(found)]),
            Section("Requirements", each),
            subject_text.untested_section(manifest),
        ],
    )


def _intervals(found: Ranking) -> Plot:
    figure = canvas.new_figure(1.1 + 0.3 * len(found.ranking))
    rates, changes, returns = figure.subplots(1, 3, sharey=True)
    for row, own in enumerate(found.ranking):
        colour = ORANGE if own.worse else BLUE
        _bar(rates, row, Difference(estimate=own.rate, low=own.low, high=own.high), 100, colour)
        if own.differences:
            _bar(changes, row, own.differences.rate, 100, colour)
            _bar(returns, row, own.differences.mean_return, 1, colour)
    # Checkpoints differ at the ends of their names.
    names = [canvas.label(own.agent[::-1])[::-1] for own in found.ranking]
    rates.set_yticks(np.arange(len(names)), names)
    rates.set(ylim=(len(names) - 0.5, -0.5), xlabel="cases that fail (%)")
    for axes, label in (
        (changes, "failures minus the first's (points)"),
        (returns, "return minus the first's"),
    ):
        axes.axvline(0, color="grey", linewidth=1)
        axes.set_xlabel(label)
    caption = "The intervals of the table. Orange agents are shown to fail more often than another."
    return canvas.embed(figure, "Rates and differences", caption)


def _bar(axes: Axes, row: int, own: Difference | None, factor: float, colour: str) -> None:
    if own:
        axes.plot([factor * own.low, factor * own.high], [row, row], color=colour)
        axes.plot(factor * own.estimate, row, "o", color=colour, markersize=5)
