"""Evaluations as sentences and tables, for the terminal and for the report."""

from collections.abc import Iterator, Sequence

from policyfuzz_services.domain.jobs.monitor import EpisodeScores, Evaluation
from policyfuzz_services.reporting import notice_text
from policyfuzz_services.reporting.phrases import NO_VALUE, counted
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
            yield f"The median warning is {counted(whole.median_warning, 'step')}."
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
    return f"{counted(crashes, 'held-out crash')} and {counted(passes, 'passing episode')}"


def _record(scores: EpisodeScores, lead: int) -> str:
    return (
        f"warns of {percent(scores.recall)} of crashes at least {counted(lead, 'step')} ahead, "
        f"with a false alarm in {percent(scores.false_alarms)} of passing episodes"
    )
