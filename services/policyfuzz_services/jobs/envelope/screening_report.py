"""An envelope's screening in words and tables: what matters, and what was set aside."""

from policyfuzz_services.domain.text import format_percent
from policyfuzz_services.jobs.envelope.models import Effect, Envelope, Screening
from policyfuzz_services.jobs.measurement import Share
from policyfuzz_services.reporting.coordinate_words import format_amount
from policyfuzz_services.reporting.endings import CrashWords
from policyfuzz_services.reporting.page import Block
from policyfuzz_services.reporting.phrases import format_count
from policyfuzz_services.reporting.tables import Table

_MAX_ROWS_IN_TERMINAL, _MAX_IN_SENTENCE = 10, 3
_OTHER_EVIDENCE = {"inside": "fails inside the range", "search": "a cause in the search"}


def screening_lines(envelope: Envelope) -> list[str]:
    """Returns the lines that the terminal shows of a screened envelope, in place of its limits."""
    assert envelope.screening
    table = _ranking_table(envelope, envelope.screening, _MAX_ROWS_IN_TERMINAL)
    return [table.to_text(), table.note, *_set_aside_sentences(envelope.screening)]


def screening_blocks(envelope: Envelope) -> list[Block | None]:
    """Returns a report's ranking and its table of every side; nothing without a screening."""
    if not (screening := envelope.screening):
        return []
    rows = [
        [
            effect.coordinate,
            effect.meaning,
            format_amount(effect.end, effect.unit),
            *(f"{share.count:,} of {share.of:,}" for share in (effect.at_end, effect.at_nominal)),
            _format_limit(effect, envelope),
        ]
        for effect in screening.effects
    ]
    columns = ["Coordinate", "Meaning", "End", "Failures there", "At nominal", "Tolerated alone"]
    caption = "The screening of every side, with those that were set aside"
    return [
        _ranking_table(envelope, screening, len(screening.effects)),
        " ".join(_set_aside_sentences(screening)) or None,
        Table("screening", caption, columns, rows, folded=True),
    ]


def ranking_sentences(envelope: Envelope | None) -> list[str]:
    """Returns the sentence that names what matters most, if a screening has found anything."""
    effects = envelope.screening.effects if envelope and envelope.screening else []
    causes = list(dict.fromkeys(format_effect(effect) for effect in effects if effect.matters))
    return [f"What matters most: {'; '.join(causes[:_MAX_IN_SENTENCE])}."] if causes else []


def format_effect(effect: Effect) -> str:
    """Returns a side in a few words, such as "action delay at 20 ms"."""
    return f"{effect.meaning or effect.coordinate} at {format_amount(effect.end, effect.unit)}"


def _ranking_table(envelope: Envelope, screening: Screening, most: int) -> Table:
    """Returns the table of up to `most` sides that matter or were swept, the strongest first."""
    words = CrashWords(envelope.endings)
    shown = [effect for effect in screening.effects if effect.matters or effect.swept]
    rows = [
        [
            format_effect(effect),
            effect.coordinate,
            f"{_format_rate(effect.at_nominal)} -> {_format_rate(effect.at_end)}",
            words.failures([effect.breaks])[0]
            if effect.breaks
            else _OTHER_EVIDENCE.get(effect.matters or "", "no effect shown"),
            _format_limit(effect, envelope),
        ]
        for effect in shown[:most]
    ]
    note = (
        "Failures are from the coordinate at nominal to it at this end, in "
        f"{format_count(screening.at_ends.of, 'episode')} with about "
        f"{screening.coordinates_at_ends:.0f} random coordinates at their ends; they are not the "
        f"failure rate. Up to a limit at most {format_percent(envelope.tolerate)} fail with the "
        "others at nominal, though a narrow window may be missed."
    )
    if len(shown) > most:
        note += f" The report has {len(shown) - most:,} more."
    columns = ["Disturbance", "Coordinate", "Failures", "Effect", "Tolerated alone"]
    return Table("ranking", "What matters most", columns, rows, note)


def _set_aside_sentences(screening: Screening) -> list[str]:
    """Returns what was shown about the sides that have no limit; nothing if all were swept."""
    if not (together := screening.set_aside):
        return []
    count = sum(not effect.swept for effect in screening.effects)
    return [
        f"No limit was measured on {count:,} of the {len(screening.effects):,} sides of the "
        "coordinates. With those varying together and the others at nominal, "
        f"{together.count:,} of {format_count(together.of, 'episode')} failed."
    ]


def _format_rate(share: Share) -> str:
    """Returns a share in whole percent, which is as precise as a screening is."""
    if 0 < share.rate < 0.01 or 0.99 < share.rate < 1:
        return f"{share.rate:.1%}"
    return f"{share.rate:.0%}" if share.of else "untried"


def _format_limit(effect: Effect, envelope: Envelope) -> str:
    """Returns how far a side is shown to be tolerated by itself."""
    side = next(s for s in envelope.limits[effect.coordinate].sides if s.end == effect.end)
    if side.limit is None:
        return "not measured" if side.set_aside else "not shown"
    if side.beyond_range:
        return "all the way"
    limit = f"to {format_amount(side.limit, effect.unit)}"
    if side.exceeded_by is not None:
        return limit
    # Here the limit is only where the evidence ends.
    return f"at least {limit}{', probably all the way' if side.estimate == side.end else ''}"
