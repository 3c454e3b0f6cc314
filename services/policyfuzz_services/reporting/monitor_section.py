"""The report's section on the monitors that were evaluated on a campaign or a study."""

import math
from pathlib import Path

from matplotlib.ticker import MaxNLocator, PercentFormatter

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.jobs.monitor import Evaluation, Warnings
from policyfuzz_services.metrics.store.job_results import monitor_files, read_evaluation
from policyfuzz_services.reporting import canvas
from policyfuzz_services.reporting.canvas import Plot
from policyfuzz_services.reporting.monitor_text import findings, matrices, percent
from policyfuzz_services.reporting.page import Block, Section
from policyfuzz_services.reporting.tables import Table

_METHOD = (
    "A monitor sees the agent's observations and actions, and raises an alarm when it expects a "
    "crash. It is scored on episodes whose root inputs and trajectories it has never seen."
)
_WINDOWS = (
    "A window of a crash is its last 25 steps, so accuracy on windows shows that a monitor "
    "recognises a crash under way, not that it warns of one."
)


def monitor_section(folder: Path) -> Section | None:
    evaluations, complaints = [], []
    for file in monitor_files(folder, ".json"):
        try:
            evaluations.append(read_evaluation(file))
        except SetupError as error:
            # The rest of the report is still worth having.
            complaints.append(str(error))
    if not evaluations and not complaints:
        return None
    # Those of single strategies are many, and the matrix speaks for them.
    leading = [own for own in evaluations if own.trained_on is None] or evaluations[:1]
    with canvas.drawing():
        plot = _recall_curves(leading)
    blocks: list[Block | None] = [
        _METHOD,
        *complaints,
        *(f"Monitor {own.name}: {' '.join(findings(own))}" for own in leading),
        plot,
        *matrices(evaluations),
        _WINDOWS if any(own.windows for own in evaluations) else None,
        _training_table(evaluations) if evaluations else None,
    ]
    return Section("Safety monitor", blocks)


def _recall_curves(evaluations: list[Evaluation]) -> Plot | None:
    curves: dict[str, tuple[Warnings, str]] = {}
    for own in evaluations:
        if own.episodes and own.episodes.recall_by_lead:
            curves[own.name] = (own.episodes, "-")
            if own.baseline:
                curves[own.baseline.rule] = (own.baseline.episodes, "--")
    if not curves:
        return None
    figure, colours = canvas.new_figure(4.0), canvas.colours(curves)
    axes, lines, labels = figure.subplots(), [], []
    for name, (warnings, style) in curves.items():
        leads, recalls = zip(*sorted(warnings.recall_by_lead.items()), strict=True)
        lines += axes.plot(leads, recalls, color=colours[name], ls=style)
        labels.append(
            f"{canvas.label(name)}\n{percent(warnings.overall.false_alarms)} false alarms"
        )
    for lead in {own.lead for own in evaluations}:
        axes.axvline(lead, color="black", ls=":", lw=1)
    axes.set(xlabel="Warning time (steps)", ylabel="Crashes warned of", ylim=(0, 1.02))
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.25)
    figure.legend(lines, labels, loc="outside right center")
    caption = (
        "The share of held-out crashes whose first alarm came at least so many steps before the "
        "end. A dashed line is the best plain threshold on one number of the observation, and the "
        "dotted line is the warning time that was asked for."
    )
    return canvas.embed(figure, "Recall against warning time", caption)


def _training_table(evaluations: list[Evaluation]) -> Table:
    keys = list(dict.fromkeys(key for own in evaluations for key in own.training))
    rows = [
        (
            own.name,
            own.trained_on or "all",
            *(own.training.get(key, math.nan) for key in keys),
            own.threshold,
        )
        for own in evaluations
    ]
    columns = ["Monitor", "Strategy", *(key.replace("_", " ").capitalize() for key in keys)]
    return Table(
        "monitor-training", "How they were trained", [*columns, "Threshold"], rows, folded=True
    )
