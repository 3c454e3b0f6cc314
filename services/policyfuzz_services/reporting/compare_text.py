"""A ranking of checkpoints, in sentences and tables."""

from policyfuzz_services.domain.jobs.compare import Ranked, Ranking
from policyfuzz_services.reporting import notice_text
from policyfuzz_services.reporting.phrases import counted, listed, number, percent, points, shift
from policyfuzz_services.reporting.tables import Table

_MOST_NAMED = 5
_NOTE = (
    "Differences are from the first agent, on the cases that both ran. Each rate's interval "
    "holds with 95%, and the intervals of a column of differences do so together."
)


def finding(found: Ranking) -> list[str]:
    first, *others = found.ranking
    tied = [own for own in others if not own.worse]
    rate = f"fails in {first.failures:,} of {counted(first.tests, 'case')}"
    if not tied:
        sentences = [f"{first.agent} fails least often.", f"It {rate}; each other is shown worse."]
    else:
        names = found.leaders[:_MOST_NAMED] + ["others"] * (len(found.leaders) > _MOST_NAMED)
        gap = max(own.differences.rate.high for own in tied if own.differences)
        sentences = [
            f"The leaders cannot be told apart by their failures: {listed(names)}.",
            f"{first.agent} {rate}, and the other leaders' rates are at most {points(gap)} higher; "
            "more --tests may separate them.",
        ]
        if all(_return_sign(own) < 0 for own in tied):
            sentences.append(f"Of the leaders, {first.agent} has the highest return.")
    if better := [own.agent for own in others if _return_sign(own) > 0][:_MOST_NAMED]:
        sentences.append(f"The return is higher with {listed(better)}.")
    for name in first.rates if len(first.rates) > 1 else ():
        safer = [o.agent for o in others if o.differences and o.differences.rates[name].high < 0]
        if safer:
            sentences.append(f"On {name} alone, {listed(safer[:_MOST_NAMED])} did better.")
    if dropped := sum(own.dropped for own in others):
        sentences.append(
            f"Dropped early as clearly worse: {counted(dropped, 'agent')}, so that "
            f"{counted(found.episodes, 'episode')} sufficed."
        )
    return sentences


def _return_sign(own: Ranked) -> int:
    change = own.differences and own.differences.mean_return
    return (change.low > 0) - (change.high < 0) if change else 0


def tables(found: Ranking) -> list[Table]:
    rows = [
        [
            own.agent,
            f"{own.failures:,} of {own.tests:,}",
            _rate(own.rate, own.low, own.high),
            shift(own.differences.rate, 100) + " worse" * own.worse if own.differences else "",
            number(own.mean_return),
            shift(change) if (change := own.differences and own.differences.mean_return) else "",
        ]
        for own in found.ranking
    ]
    columns = ["Agent", "Failures", "Rate", "Difference (points)", "Return", "Difference"]
    first = found.ranking[0]
    names = [name for name in first.rates if len(first.rates) > 1 or name in first.mean_margins]
    each = [_of_requirement(found, name, place) for place, name in enumerate(names)]
    return [Table("ranking", "Ranking", columns, rows, _NOTE), *each]


def _of_requirement(found: Ranking, name: str, place: int) -> Table:
    rows = []
    for own in found.ranking:
        rate, differences = own.rates[name], own.differences
        margin = differences and differences.mean_margins.get(name)
        rows.append(
            [
                own.agent,
                _rate(rate.rate, rate.low, rate.high),
                shift(differences.rates[name], 100) if differences else "",
                *(
                    number(m[name]) if name in m else ""
                    for m in (own.least_margins, own.mean_margins)
                ),
                shift(margin) if margin else "",
            ]
        )
    columns = ["Agent", "Broken in", "Difference (points)", "Least margin", "Mean margin"]
    return Table(f"requirement-{place}", f"On {name}", [*columns, "Difference"], rows)


def _rate(rate: float, low: float, high: float) -> str:
    return f"{percent(rate)} ({percent(low)} to {percent(high)})"


def lines(found: Ranking) -> list[str]:
    shown = [part for table in tables(found) for part in (table.to_text(), "")]
    return [*shown, _NOTE, *finding(found), *notice_text.lines(found.notices)]
