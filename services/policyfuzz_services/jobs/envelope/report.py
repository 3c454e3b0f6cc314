"""What an envelope found, in sentences and as a table."""

from policyfuzz_services.jobs.envelope.models import Envelope, Limits, Mildest, PairMap, Side
from policyfuzz_services.jobs.measurement import Value
from policyfuzz_services.reporting import notice_text
from policyfuzz_services.reporting.phrases import format_count, join_words, percent, shell_quote
from policyfuzz_services.reporting.tables import Table


def format_value(value: Value, unit: str = "") -> str:
    return value if isinstance(value, str) else f"{value:.4g}{unit}"


def envelope_summary(found: Envelope) -> list[str]:
    varied = join_words([*found.circumstances[:8], *["others"] * (len(found.circumstances) > 8)])
    claim = (
        f"Within these limits at most {percent(found.tolerate)} of cases fail, with one coordinate "
        "changed at a time"
    )
    if varied:
        claim += f", and with {varied} drawn at random"
    sentences = [
        f"{claim}. A narrow window of failures may have been missed.",
        f"At nominal {found.nominal.count:,} of {format_count(found.nominal.of, 'case')} fail. The "
        f"envelope took {format_count(found.tests, 'test')}.",
    ]
    if all(side.limit is None for own in found.limits.values() for side in own.sides):
        sentences[0] = f"No value is shown to fail in at most {percent(found.tolerate)} of cases."
    return sentences


def limits_table(found: Envelope) -> Table:
    columns = ["Coordinate", "Nominal", "Tolerated", "Beyond that"]
    rows = [
        [name, format_value(own.nominal, own.unit), _range(own), _beyond(own)]
        for name, own in found.limits.items()
    ]
    claim = "An earlier release found these limits, by a model of the curves and with no guarantee."
    if found.window_rate:
        columns += ["Window", "Stretch"]
        for row, own in zip(rows, found.limits.values(), strict=True):
            row.append(_widest([side.window for side in own.sides], own.unit))
            row.append(_widest([side.stretch for side in own.sides], own.unit))
        claim = (
            "Window and Stretch are the narrowest that the tests would have seen. With 95% "
            f"confidence, each limit stops before any such window in which "
            f"{percent(found.window_rate)} of cases fail, and before any such stretch in which "
            f"more than {percent(found.tolerate)} fail, or one that runs to the end of the range."
        )
    note = (
        f"{claim} A limit marked * is only the end of the declared range: the agent's own limit "
        "lies beyond it, and is not known."
    )
    return Table("envelope", "Limits", columns, rows, note)


def _widest(widths: list[float | None], unit: str) -> str:
    known = [width for width in widths if width is not None]
    if not known:
        return ""
    return format_value(max(known), unit) if max(known) else "one value"


def _range(own: Limits) -> str:
    if own.low is not None and own.high is not None:
        ends = [side.end for side in own.sides if side.beyond_range]
        return " to ".join(
            format_value(end, own.unit) + "*" * (end in ends) for end in (own.low, own.high)
        )
    choices = [side.end for side in own.sides if side.beyond_range]
    if isinstance(own.nominal, str) and any(side.limit is not None for side in own.sides):
        return ", ".join(map(format_value, [own.nominal, *choices]))
    return "not shown"


def _beyond(own: Limits) -> str:
    return "; ".join(_side(side, own.unit) for side in own.sides if not side.beyond_range)


def _side(side: Side, unit: str) -> str:
    what = (
        f"breaks {side.breaks}".replace("breaks crash rule", "crashes") if side.breaks else "fails"
    )
    if side.exceeded_by is not None:
        word = "with" if isinstance(side.exceeded_by, str) else "by"
        return f"{what} too often {word} {format_value(side.exceeded_by, unit)}"
    if side.estimate == side.end:
        return f"probably fine to {format_value(side.end, unit)}"
    if side.estimate is None:
        return f"in doubt to {format_value(side.end, unit)}"
    return f"probably {what} too often past {format_value(side.estimate, unit)}"


def pair_sentence(pair: PairMap, found: Envelope) -> str:
    values = [
        f"{name} at {format_value(value, found.limits[name].unit)}"
        for name, value in zip(pair.coordinates, pair.at, strict=True)
    ]
    return (
        f"With {join_words(values)}, each at its likeliest limit, {pair.together.count:,} of "
        f"{format_count(pair.together.of, 'case')} failed."
    )


def mildest_sentences(found: Envelope) -> list[str]:
    if not (mildest := found.mildest):
        return ["No combination that was tried fails."]
    return [
        "The mildest failing combination that the envelope found has a severity of "
        f"{mildest.severity:.2g}: {_combination(mildest, found)}.",
        f"It breaks {join_words(mildest.broken).replace('crash rule', 'the crash rule')}, and fails in "
        f"{mildest.recurs.count:,} of {format_count(mildest.recurs.of, 'fresh case')} like it.",
    ]


def _combination(mildest: Mildest, found: Envelope) -> str:
    values = [f"{n} {format_value(mildest.input[n], found.limits[n].unit)}" for n in mildest.needs]
    return join_words(values) or "everything at nominal"


def envelope_lines(found: Envelope) -> list[str]:
    table = limits_table(found)
    pairs = [pair_sentence(pair, found) for pair in found.pairs if pair.together.count]
    return [
        *envelope_summary(found),
        *("", table.to_text(), table.note, ""),
        *pairs,
        *mildest_sentences(found),
        *notice_text.lines(found.notices),
    ]


def format_envelope(found: Envelope) -> list[str]:
    from policyfuzz_services.jobs.envelope import report as envelope_text

    step = f"Next: policyfuzz report {shell_quote(found.folder)}"
    last = f"Report: {shell_quote(found.report)}" if found.report else step * bool(found.folder)
    return [*envelope_text.envelope_lines(found), *filter(None, [last])]
