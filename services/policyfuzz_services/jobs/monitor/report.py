"""The report's section on the monitors that were evaluated on a campaign or a study.

Evaluations as sentences and tables, for the terminal and for the report.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from matplotlib.ticker import MaxNLocator, PercentFormatter

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.jobs.monitor.models import (
    EpisodeScores,
    Evaluation,
    Evaluations,
    Warnings,
    monitor_files,
    read_evaluation,
)
from policyfuzz_services.reporting import canvas, notice_text
from policyfuzz_services.reporting.page import Block, Plot, Section
from policyfuzz_services.reporting.phrases import NO_VALUE, format_count, shell_quote
from policyfuzz_services.reporting.tables import Table


def percent(share: float | None) -> str:
    return NO_VALUE if share is None else f"{share:.1%}"


def findings(evaluation: Evaluation) -> Iterator[str]:
    if windows := evaluation.windows:
        scores = windows.overall
        yield (
            f"On one window each of {_held_out(scores.crashes, scores.passes)}, its accuracy is "
            f"{percent(scores.accuracy)} and its false-positive rate "
            f"{percent(scores.false_positive_rate)}."
        )
    if episodes := evaluation.episodes:
        whole = episodes.overall
        yield (
            f"Followed through {_held_out(whole.crashes, whole.passes)}, it "
            f"{_record(whole, evaluation.lead)}."
        )
        if whole.median_warning is not None:
            yield f"The median warning is {format_count(whole.median_warning, 'step')}."
        if unconfirmed := episodes.by_verdict.get("unconfirmed"):
            yield (
                f"Of the crashes, {unconfirmed.crashes:,} are unconfirmed; it warns in time of "
                f"{percent(unconfirmed.recall)} of these and "
                f"{percent(episodes.by_verdict['confirmed'].recall)} of the others."
            )
    if baseline := evaluation.baseline:
        record = _record(baseline.episodes.overall, evaluation.lead)
        yield f"The best plain threshold, {baseline.rule}, {record}."
    yield from notice_text.lines(evaluation.notices)


def matrices(evaluations: Sequence[Evaluation]) -> Iterator[Table]:
    """A row for each monitor, and a column for each strategy whose episodes it was tested on."""
    on_windows = [
        (own, {k: (s.accuracy, s.false_positive_rate) for k, s in own.windows.by_strategy.items()})
        for own in evaluations
        if own.windows
    ]
    on_episodes = [
        (own, {k: (s.recall, s.false_alarms) for k, s in own.episodes.by_strategy.items()})
        for own in evaluations
        if own.episodes
    ]
    for name, measures, rows in (
        ("windows", "Accuracy / false-positive rate on windows", on_windows),
        ("episodes", "Crashes warned of in time / false alarms", on_episodes),
    ):
        # Rows are in the order of the columns, which puts each own score on the diagonal.
        strategies = list(dict.fromkeys(strategy for _, cells in rows for strategy in cells))
        places = {strategy: place for place, strategy in enumerate(strategies)}
        rows.sort(key=lambda row: (row[0].model, places.get(row[0].trained_on or "", len(places))))
        if len(strategies) > 1:
            yield Table(
                f"monitor-{name}",
                f"{measures} (%), by the strategy that found the episodes",
                ["Monitor", *strategies],
                [[own.name, *(_pair(cells.get(s)) for s in strategies)] for own, cells in rows],
            )


def _pair(shares: tuple[float | None, float | None] | None) -> str:
    return " / ".join(percent(share).removesuffix("%") for share in shares or (None,))


def _held_out(crashes: int, passes: int) -> str:
    return (
        f"{format_count(crashes, 'held-out crash')} and {format_count(passes, 'passing episode')}"
    )


def _record(scores: EpisodeScores, lead: int) -> str:
    return (
        f"warns of {percent(scores.recall)} of crashes at least {format_count(lead, 'step')} ahead, "
        f"with a false alarm in {percent(scores.false_alarms)} of passing episodes"
    )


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
    with canvas.plot_style():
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
    figure, colours = canvas.new_figure(4.0), canvas.strategy_colours(curves)
    axes, lines, labels = figure.subplots(), [], []
    for name, (warnings, style) in curves.items():
        leads, recalls = zip(*sorted(warnings.recall_by_lead.items()), strict=True)
        lines += axes.plot(leads, recalls, color=colours[name], ls=style)
        labels.append(
            f"{canvas.short_label(name)}\n{percent(warnings.overall.false_alarms)} false alarms"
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
    return canvas.embed_figure(figure, "Recall against warning time", caption)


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


def monitor_lines(done: Evaluations) -> list[str]:
    from policyfuzz_services.jobs.monitor.report import findings, matrices

    parts = ["\n  ".join([shell_quote(Path(own.file)), *findings(own)]) for own in done.evaluations]
    return ["\n\n".join([*parts, *(table.to_text() for table in matrices(done.evaluations))])]
