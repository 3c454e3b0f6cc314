"""What an envelope found, in sentences and as a table."""

from policyfuzz_services.domain.jobs.envelope import Envelope, Limits, Mildest, PairMap, Side
from policyfuzz_services.domain.jobs.measurement import Value
from policyfuzz_services.reporting import notice_text
from policyfuzz_services.reporting.phrases import counted, listed, percent
from policyfuzz_services.reporting.tables import Table


def shown(value: Value, unit: str = "") -> str:
    return value if isinstance(value, str) else f"{value:.4g}{unit}"


def summary(found: Envelope) -> list[str]:
    varied = listed([*found.circumstances[:8], *["others"] * (len(found.circumstances) > 8)])
    claim = (
        f"Within these limits at most {percent(found.tolerate)} of cases fail, with one coordinate "
        "changed at a time"
    )
    if varied:
        claim += f", and with {varied} drawn at random"
    sentences = [
        f"{claim}. A narrow window of failures may have been missed.",
        f"At nominal {found.nominal.count:,} of {counted(found.nominal.of, 'case')} fail. The "
        f"envelope took {counted(found.tests, 'test')}.",
    ]
    if all(side.limit is None for own in found.limits.values() for side in own.sides):
        sentences[0] = f"No value is shown to fail in at most {percent(found.tolerate)} of cases."
    return sentences


def limits_table(found: Envelope) -> Table:
    columns = ["Coordinate", "Nominal", "Tolerated", "Beyond that"]
    rows = [
        [name, shown(own.nominal, own.unit), _range(own), _beyond(own)]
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
    return shown(max(known), unit) if max(known) else "one value"


def _range(own: Limits) -> str:
    if own.low is not None and own.high is not None:
        ends = [side.end for side in own.sides if side.beyond_range]
        return " to ".join(
            shown(end, own.unit) + "*" * (end in ends) for end in (own.low, own.high)
        )
    choices = [side.end for side in own.sides if side.beyond_range]
    if isinstance(own.nominal, str) and any(side.limit is not None for side in own.sides):
        return ", ".join(map(shown, [own.nominal, *choices]))
    return "not shown"


def _beyond(own: Limits) -> str:
    return "; ".join(_side(side, own.unit) for side in own.sides if not side.beyond_range)


def _side(side: Side, unit: str) -> str:
    what = (
        f"breaks {side.breaks}".replace("breaks crash rule", "crashes") if side.breaks else "fails"
    )
    if side.exceeded_by is not None:
        word = "with" if isinstance(side.exceeded_by, str) else "by"
        return f"{what} too often {word} {shown(side.exceeded_by, unit)}"
    if side.estimate == side.end:
        return f"probably fine to {shown(side.end, unit)}"
    if side.estimate is None:
        return f"in doubt to {shown(side.end, unit)}"
    return f"probably {what} too often past {shown(side.estimate, unit)}"


def pair_sentence(pair: PairMap, found: Envelope) -> str:
    values = [
        f"{name} at {shown(value, found.limits[name].unit)}"
        for name, value in zip(pair.coordinates, pair.at, strict=True)
    ]
    return (
        f"With {listed(values)}, each at its likeliest limit, {pair.together.count:,} of "
        f"{counted(pair.together.of, 'case')} failed."
    )


def mildest_sentences(found: Envelope) -> list[str]:
    if not (mildest := found.mildest):
        return ["No combination that was tried fails."]
    return [
        "The mildest failing combination that the envelope found has a severity of "
        f"{mildest.severity:.2g}: {_combination(mildest, found)}.",
        f"It breaks {listed(mildest.broken).replace('crash rule', 'the crash rule')}, and fails in "
        f"{mildest.recurs.count:,} of {counted(mildest.recurs.of, 'fresh case')} like it.",
    ]


def _combination(mildest: Mildest, found: Envelope) -> str:
    values = [f"{n} {shown(mildest.input[n], found.limits[n].unit)}" for n in mildest.needs]
    return listed(values) or "everything at nominal"


def lines(found: Envelope) -> list[str]:
    table = limits_table(found)
    pairs = [pair_sentence(pair, found) for pair in found.pairs if pair.together.count]
    return [
        *summary(found),
        *("", table.to_text(), table.note, ""),
        *pairs,
        *mildest_sentences(found),
        *notice_text.lines(found.notices),
    ]
