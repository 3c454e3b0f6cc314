"""The safe envelope as a section of a campaign's report, or as a report of its own."""

from policyfuzz_services.domain.jobs.envelope import Envelope
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.reporting import canvas, envelope_plots, envelope_text, subject_text
from policyfuzz_services.reporting.page import Block, Page, Section

_TITLE = "Safe envelope"
_SEVERITY = (
    "Severity is the largest share of the way from nominal to the end of its range that any "
    "coordinate goes."
)


def envelope_section(found: Envelope) -> Section:
    return Section(_TITLE, [" ".join(envelope_text.summary(found)), *_blocks(found)])


@canvas.drawing()
def envelope_page(found: Envelope, manifest: Manifest) -> Page:
    return Page(
        title=subject_text.title(manifest),
        finding=envelope_text.summary(found),
        notices=found.notices,
        sections=[Section(_TITLE, _blocks(found)), subject_text.untested_section(manifest)],
    )


def _blocks(found: Envelope) -> list[Block | None]:
    mildest = envelope_text.mildest_sentences(found)
    if found.mildest:
        mildest += [_SEVERITY, f"The whole case: {found.mildest.text}."]
    return [
        envelope_text.limits_table(found),
        envelope_plots.curves(found),
        envelope_plots.maps(found) or _no_pair(found),
        " ".join(mildest),
    ]


def _no_pair(found: Envelope) -> str | None:
    """Returns the sentence for an envelope with no map, unless it has found a failing pair."""
    has_failing_pair = found.mildest and len(found.mildest.needs) > 1
    return (
        "No pair that was tried fails." if len(found.limits) > 1 and not has_failing_pair else None
    )
