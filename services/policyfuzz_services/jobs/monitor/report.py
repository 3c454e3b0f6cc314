"""Monitors' evaluations as sentences, tables and a plot, for a terminal and for the report."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.text import format_percent
from policyfuzz_services.jobs.monitor import models
from policyfuzz_services.jobs.monitor.models import EpisodeScores, Evaluation, Evaluations, Warnings
from policyfuzz_services.reporting import notice_text
from policyfuzz_services.reporting.page import Block, Plot, Section, SectionSource
from policyfuzz_services.reporting.phrases import format_count, shell_quote
from policyfuzz_services.reporting.tables import Table

_METHOD = (
    "A monitor sees the agent's observations and actions, and raises an alarm when it expects a "
    "crash. It is scored on episodes whose root inputs and trajectories it has never seen."
)
_WINDOWS = (
    "A window of a crash is its last 25 steps, so accuracy on windows shows that a monitor "
    "recognises a crash under way, not that it warns of one."
)


def monitor_lines(result: Evaluations) -> list[str]:
    """Returns evaluations as text for a terminal: each monitor's findings, and any matrices."""
    findings = [
        "\n  ".join([shell_quote(Path(evaluation.file)), *_finding_sentences(evaluation)])
        for evaluation in result.evaluations
    ]
    matrices = [table.to_text() for table in _strategy_matrices(result.evaluations)]
    return ["\n\n".join([*findings, *matrices])]


def monitor_section(source: SectionSource) -> Section | None:
    """Returns the report's section on the monitors scored on a folder; None without any."""
    evaluations, complaints = [], []
    for name in models.EVALUATIONS.names(source.folder):
        try:
            if evaluation := models.EVALUATIONS.read(source.folder, name):
                evaluations.append(evaluation)
        except SetupError as error:
            # The rest of the report is still worth having.
            complaints.append(str(error))
    if not evaluations and not complaints:
        return None
    # Those of single strategies are many, and the matrix speaks for them.
    leading = [e for e in evaluations if e.trained_on is None] or evaluations[:1]
    blocks: list[Block | None] = [
        _METHOD,
        *complaints,
        *(f"Monitor {e.name}: {' '.join(_finding_sentences(e))}" for e in leading),
        _plot_recall_curves(leading),
        *_strategy_matrices(evaluations),
        _WINDOWS if any(evaluation.windows for evaluation in evaluations) else None,
        _training_table(evaluations) if evaluations else None,
    ]
    return Section("Safety monitor", blocks)


def _finding_sentences(evaluation: Evaluation) -> Iterator[str]:
    """Yields one monitor's scores in sentences, then its baseline's, and the notices."""
    if windows := evaluation.windows:
        scores = windows.overall
        yield (
            f"On one window each of {_sample_text(scores.crashes, scores.passes)}, its accuracy is "
            f"{format_percent(scores.accuracy)} and its false-positive rate "
            f"{format_percent(scores.false_positive_rate)}."
        )
    if episodes := evaluation.episodes:
        overall = episodes.overall
        yield (
            f"Followed through {_sample_text(overall.crashes, overall.passes)}, it "
            f"{_recall_text(overall, evaluation.lead)}."
        )
        if overall.median_warning is not None:
            yield f"The median warning is {format_count(overall.median_warning, 'step')}."
        if unconfirmed := episodes.by_verdict.get("unconfirmed"):
            yield (
                f"Of the crashes, {unconfirmed.crashes:,} are unconfirmed; it warns in time of "
                f"{format_percent(unconfirmed.recall)} of these and "
                f"{format_percent(episodes.by_verdict['confirmed'].recall)} of the others."
            )
    if baseline := evaluation.baseline:
        recall = _recall_text(baseline.episodes.overall, evaluation.lead)
        yield f"The best plain threshold, {baseline.rule}, {recall}."
    yield from notice_text.format_notices(evaluation.notices)


def _sample_text(crashes: int, passes: int) -> str:
    """Returns the size of a test set in words: "N held-out crashes and M passing episodes"."""
    held_out = format_count(crashes, "held-out crash")
    return f"{held_out} and {format_count(passes, 'passing episode')}"


def _recall_text(scores: EpisodeScores, lead: int) -> str:
    """Returns the words "warns of X of crashes ..., with a false alarm in Y of ..."."""
    return (
        f"warns of {format_percent(scores.recall)} of crashes at least "
        f"{format_count(lead, 'step')} ahead, with a false alarm in "
        f"{format_percent(scores.false_alarms)} of passing episodes"
    )


def _strategy_matrices(evaluations: Sequence[Evaluation]) -> Iterator[Table]:
    """Yields tables with a row for each monitor and a column for each strategy it was tested on."""
    on_windows = [
        (e, {k: (s.accuracy, s.false_positive_rate) for k, s in e.windows.by_strategy.items()})
        for e in evaluations
        if e.windows
    ]
    on_episodes = [
        (e, {k: (s.recall, s.false_alarms) for k, s in e.episodes.by_strategy.items()})
        for e in evaluations
        if e.episodes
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
                f"{measures}, by the strategy that found the episodes",
                ["Monitor", *strategies],
                [
                    [
                        e.name,
                        *(
                            " / ".join(map(format_percent, cells.get(s, [None])))
                            for s in strategies
                        ),
                    ]
                    for e, cells in rows
                ],
            )


def _plot_recall_curves(evaluations: list[Evaluation]) -> Plot | None:
    """Plots the recall of monitors and their baselines against the warning time, if any has it."""
    curves: dict[str, tuple[Warnings, str]] = {}
    for evaluation in evaluations:
        if evaluation.episodes and evaluation.episodes.recall_by_lead:
            curves[evaluation.name] = (evaluation.episodes, "-")
            if evaluation.baseline:
                curves[evaluation.baseline.rule] = (evaluation.baseline.episodes, "--")
    if not curves:
        return None
    # Late, since Matplotlib is slow to import.
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    from policyfuzz_services.reporting import canvas

    figure, colours = canvas.new_figure(4.0), canvas.strategy_colours(curves)
    axes, lines, labels = figure.subplots(), [], []
    for name, (scores, style) in curves.items():
        leads, recalls = zip(*sorted(scores.recall_by_lead.items()), strict=True)
        lines += axes.plot(leads, recalls, color=colours[name], ls=style)
        false_alarms = format_percent(scores.overall.false_alarms)
        labels.append(f"{canvas.short_label(name)}\n{false_alarms} false alarms")
    for lead in {evaluation.lead for evaluation in evaluations}:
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
    """Returns a table of each monitor's training data, hyperparameters and threshold."""
    keys = list(dict.fromkeys(key for evaluation in evaluations for key in evaluation.training))
    rows = [
        (
            evaluation.name,
            evaluation.trained_on or "all",
            *(evaluation.training.get(key, math.nan) for key in keys),
            evaluation.threshold,
        )
        for evaluation in evaluations
    ]
    columns = ["Monitor", "Strategy", *(key.replace("_", " ").capitalize() for key in keys)]
    columns.append("Threshold")
    return Table("monitor-training", "How they were trained", columns, rows, folded=True)
