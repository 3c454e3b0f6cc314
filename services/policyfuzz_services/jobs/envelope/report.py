"""An envelope in words and tables: for the terminal, as a report's section, and as a report."""

from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.domain.text import format_percent
from policyfuzz_services.jobs.envelope.models import ENVELOPES, Envelope, Limits, PairMap, Side
from policyfuzz_services.jobs.envelope.screening_report import screening_blocks, screening_lines
from policyfuzz_services.jobs.measurement import Value
from policyfuzz_services.reporting import notice_text, subject_text
from policyfuzz_services.reporting.endings import CrashWords
from policyfuzz_services.reporting.page import Block, Page, Section, SectionSource
from policyfuzz_services.reporting.phrases import format_count, join_words, shell_quote
from policyfuzz_services.reporting.tables import Abridged, Table, fold_if_long

_TITLE = "Safe envelope"
_SEVERITY = (
    "Severity is the largest share of the way from nominal to the end of its range that any "
    "coordinate goes."
)
_MAX_NAMED_CIRCUMSTANCES, _MAX_NAMED_VALUES = 8, 10
# A few fresh cases that pass say little even about a combination that often fails.
_FEWEST_FOR_A_FLUKE = 10


def format_envelope(envelope: Envelope) -> list[str]:
    """Returns the lines that the terminal shows of an envelope."""
    lines = [*envelope_summary(envelope), "", *limit_lines(envelope), ""]
    lines += [pair_sentence(pair, envelope) for pair in envelope.pairs if pair.together.count]
    lines += [*mildest_sentences(envelope), *notice_text.format_notices(envelope.notices)]
    if envelope.report:
        lines.append(f"Report: {shell_quote(envelope.report)}")
    elif envelope.folder:
        lines.append(f"Next: policyfuzz report {shell_quote(envelope.folder)}")
    return lines


def limit_lines(envelope: Envelope) -> list[str]:
    """Returns the terminal's table with its notes: of every limit, or of what matters most."""
    if envelope.screening:
        return screening_lines(envelope)
    table = limits_table(envelope)
    return [table.to_text(), table.note]


def section(source: SectionSource) -> Section | None:
    """Returns the section on the envelope that a report rests on; None if there is no envelope."""
    envelope = source.result(ENVELOPES)
    return envelope_section(envelope) if envelope else None


def envelope_section(envelope: Envelope) -> Section:
    """Returns one envelope as a section of a report or of the dashboard."""
    return Section(_TITLE, [" ".join(envelope_summary(envelope)), *_report_blocks(envelope)])


def envelope_page(envelope: Envelope, manifest: Manifest) -> Page:
    """Returns the report of an envelope that belongs to no campaign."""
    return Page(
        title=subject_text.title(manifest),
        finding=envelope_summary(envelope),
        notices=envelope.notices,
        sections=[
            Section(_TITLE, _report_blocks(envelope)),
            subject_text.suite_section(manifest),
            subject_text.untested_section(manifest),
        ],
    )


def envelope_summary(envelope: Envelope) -> list[str]:
    """Returns two sentences: what the limits claim, and the failures at nominal."""
    tolerable, nominal = format_percent(envelope.tolerate), envelope.nominal
    at_nominal = (
        f"At nominal {nominal.count:,} of {format_count(nominal.of, 'case')} fail. The envelope "
        f"took {format_count(envelope.tests, 'test')}."
    )
    if all(side.limit is None for limits in envelope.limits.values() for side in limits.sides):
        return [f"No value is shown to fail in at most {tolerable} of cases.", at_nominal]
    claim = (
        f"Within these limits at most {tolerable} of cases fail, with one coordinate changed at a "
        "time"
    )
    if varied := envelope.circumstances[:_MAX_NAMED_CIRCUMSTANCES]:
        if len(varied) < len(envelope.circumstances):
            varied.append("others")
        claim += f", and with {join_words(varied)} drawn at random"
    return [f"{claim}. A narrow window of failures may have been missed.", at_nominal]


def limits_table(envelope: Envelope) -> Table:
    """Returns a table of each coordinate's tolerated values, and of what happens beyond them."""
    columns = ["Coordinate", "Nominal", "Tolerated", "Beyond that"]
    words = CrashWords(envelope.endings)
    rows = [
        [
            name,
            format_value(limits.nominal, limits.unit),
            _format_tolerated(limits),
            "; ".join(
                _format_beyond(s, limits.unit, words) for s in limits.sides if not s.beyond_range
            ),
        ]
        for name, limits in envelope.swept_limits.items()
    ]
    claim = "An earlier release found these limits, by a model of the curves and with no guarantee."
    if envelope.window_rate:
        columns += ["Window", "Stretch"]
        for row, limits in zip(rows, envelope.swept_limits.values(), strict=True):
            row.append(_format_widest([side.window for side in limits.sides], limits.unit))
            row.append(_format_widest([side.stretch for side in limits.sides], limits.unit))
        window, tolerable = format_percent(envelope.window_rate), format_percent(envelope.tolerate)
        claim = (
            "Window and Stretch are the narrowest that the tests would have seen. With 95% "
            f"confidence, each limit stops before any such window in which {window} of cases fail, "
            f"and before any such stretch in which more than {tolerable} fail, or one that runs to "
            "the end of the range."
        )
    note = (
        f"{claim} A limit marked * is only the end of the declared range: the agent's own limit "
        "lies beyond it, and is not known."
    )
    return Table("envelope", "Limits", columns, rows, note)


def pair_sentence(pair: PairMap, envelope: Envelope) -> str:
    """Returns a sentence on how often a pair of coordinates fails with both at their limits."""
    values = [
        f"{name} at {format_value(value, envelope.limits[name].unit)}"
        for name, value in zip(pair.coordinates, pair.at, strict=True)
    ]
    return (
        f"With {join_words(values)}, each at its likeliest limit, {pair.together.count:,} of "
        f"{format_count(pair.together.of, 'case')} failed."
    )


def mildest_sentences(envelope: Envelope) -> list[str]:
    """Returns sentences on the mildest failing combination, or one that says there is none."""
    if not (mildest := envelope.mildest):
        return ["No combination that was tried fails."]
    values = [
        f"{name} {format_value(mildest.input[name], envelope.limits[name].unit)}"
        for name in mildest.needs
    ]
    if len(values) > _MAX_NAMED_VALUES:
        values = [f"{len(values):,} coordinates off nominal at once"]
    failures = join_words(CrashWords(envelope.endings).failures(mildest.broken, mildest.ended))
    fresh = f"{format_count(mildest.recurs.of, 'fresh case')} like it"
    recurrence = f"and fails in {mildest.recurs.count:,} of {fresh}"
    if not mildest.recurs.count and mildest.recurs.of >= _FEWEST_FOR_A_FLUKE:
        recurrence = f"but that looks like a fluke: it passes all {fresh}"
    return [
        "The mildest failing combination that the envelope found has a severity of "
        f"{mildest.severity:.2g}: {join_words(values) or 'everything at nominal'}.",
        f"The agent {failures} there, {recurrence}.",
    ]


def format_value(value: Value, unit: str = "") -> str:
    """Returns a coordinate's value as text: a number with its unit, or a choice's label."""
    return value if isinstance(value, str) else f"{value:.4g}{unit}"


def _report_blocks(envelope: Envelope) -> list[Block | None]:
    """Returns the table, the plots and the mildest failure, which both kinds of report show."""
    # Late, since Matplotlib is slow to import.
    from policyfuzz_services.jobs.envelope.plots import plot_curves, plot_pair_maps

    mildest = mildest_sentences(envelope)
    folded: list[Block] = []
    if envelope.mildest:
        mildest.append(_SEVERITY)
        case = fold_if_long("The whole case", envelope.mildest.text)
        if isinstance(case, Abridged):
            folded.append(case)
        else:
            mildest.append(f"The whole case: {case}.")
    pairs: Block | None = plot_pair_maps(envelope)
    has_failing_pair = envelope.mildest and len(envelope.mildest.needs) > 1
    if not pairs and not has_failing_pair and len(envelope.limits) > 1:
        pairs = "No pair that was tried fails."
    limits: list[Block] = [limits_table(envelope), plot_curves(envelope)]
    return [*screening_blocks(envelope), *limits, pairs, " ".join(mildest), *folded]


def _format_widest(widths: list[float | None], unit: str) -> str:
    """Returns the largest of the widths that are known, as a cell of the table."""
    known = [width for width in widths if width is not None]
    if not known:
        return ""
    return format_value(max(known), unit) if max(known) else "one value"


def _format_tolerated(limits: Limits) -> str:
    """Returns a coordinate's tolerated range or choices. A * marks the end of its whole range."""
    open_ends = [side.end for side in limits.sides if side.beyond_range]
    if limits.low is not None and limits.high is not None:
        return " to ".join(
            format_value(end, limits.unit) + ("*" if end in open_ends else "")
            for end in (limits.low, limits.high)
        )
    if isinstance(limits.nominal, str) and any(side.limit is not None for side in limits.sides):
        return ", ".join(map(format_value, [limits.nominal, *open_ends]))
    return "not shown"


def _format_beyond(side: Side, unit: str, words: CrashWords) -> str:
    """Returns a phrase for what is known between a coordinate's limit and the end of its range."""
    if side.set_aside:
        return f"not measured toward {format_value(side.end, unit)}"
    verb = words.failures([side.breaks])[0] if side.breaks else "fails"
    if side.exceeded_by is not None:
        word = "with" if isinstance(side.exceeded_by, str) else "by"
        return f"{verb} too often {word} {format_value(side.exceeded_by, unit)}"
    if side.estimate == side.end:
        return f"probably fine to {format_value(side.end, unit)}"
    if side.estimate is None:
        return f"in doubt to {format_value(side.end, unit)}"
    return f"probably {verb} too often past {format_value(side.estimate, unit)}"
