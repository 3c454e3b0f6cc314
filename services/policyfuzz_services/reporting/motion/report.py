"""Says and plots where in its motion a policy is weakest, and what no episode reached."""

from collections.abc import Iterator

from policyfuzz_services.domain.failures import FOLLOWS_MOTION, ending_verb
from policyfuzz_services.reporting.motion.counts import MotionCounts, MotionEvidence, Stretch
from policyfuzz_services.reporting.page import Plot, Section
from policyfuzz_services.reporting.phrases import format_count, join_words
from policyfuzz_services.reporting.tables import Cell, Table

_TITLE = "Along the motion"
_MOST_NAMED, _NEGLIGIBLE_SECONDS = 3, 0.2


def motion_sentences(evidence: MotionEvidence | None) -> list[str]:
    """Returns a sentence on where the policy is weakest, and one on any frames left unreached."""
    if not evidence:
        return []
    sentences = [_weakest_sentence(evidence)]
    if evidence.unreached_seconds > _NEGLIGIBLE_SECONDS:
        sentences.append(f"No episode reached {_format_unreached(evidence)}.")
    return list(filter(None, sentences))


def untested_motion_sentences(evidence: MotionEvidence | None) -> list[str]:
    """Returns the entry of "What was not tested" for the frames that no episode reached, if any."""
    if not (evidence and evidence.unreached):
        return []
    return [
        f"What no episode reached: {_format_unreached(evidence)}. More tests, and a range for "
        "robot.motion.start_frame, spread the episodes over the motion."
    ]


def motion_section(evidence: MotionEvidence | None) -> Section:
    """Returns the report's section on the failures along the motion; empty without a motion."""
    if not evidence:
        return Section(_TITLE, [])
    finding = " ".join(motion_sentences(evidence))
    return Section(_TITLE, [finding, _plot_failures(evidence), _parts_table(evidence.random)])


def _weakest_sentence(evidence: MotionEvidence) -> str:
    """Returns one sentence on where the failures lie; empty if there are none.

    Random episodes speak first. A search has chosen its tests, so it gives counts and no share.
    """
    random, search = evidence.random, _guided_search(evidence)
    if stretches := _weak_stretches(random):
        (kind, first), *others = stretches
        sentence = (
            f"The policy is weakest {_format_stretch(first)} of the motion: it {_verb(kind)} there "
            f"in {_format_share(first, 'of the random episodes that pass through')}"
        )
        if more := [f"{_verb(k)} {_format_stretch(s)} in {_format_share(s)}" for k, s in others]:
            sentence += f"; it also {join_words(more)}"
        return f"{sentence}."
    if search and (stretches := _weak_stretches(search)):
        parts = [
            f"{_verb(kind)} {_format_stretch(stretch)} ({stretch.failed:,} of "
            f"{format_count(sum(search.failures[kind].failed), 'such failure')})"
            for kind, stretch in stretches
        ]
        return (
            f"In the search the policy most often {join_words(parts)}; a search "
            "chooses its tests, so these are no rates, and other parts may be as weak."
        )
    counts, noun = (random, "random episode") if random.has_failures else (search, "test")
    if not (counts and counts.has_failures):
        return ""
    parts = [
        f"{_verb(kind)} in {format_count(span.failed, noun)} {_format_stretch(span)}"
        for kind, span in ((k, counts.span(k)) for k, c in counts.failures.items() if any(c.failed))
    ]
    return f"No part of the motion is shown to be the weakest: the policy {join_words(parts)}."


def _guided_search(evidence: MotionEvidence) -> MotionCounts | None:
    """Returns the search's counts, unless they are just those of the random episodes."""
    return None if evidence.search == evidence.random else evidence.search


def _weak_stretches(counts: MotionCounts) -> list[tuple[str, Stretch]]:
    """Returns the few stretches to name with their kinds of failure, each kind's weakest first."""
    ranked = [
        (rank, kind, stretch)
        for kind in counts.failures
        for rank, stretch in enumerate(counts.weak_stretches(kind))
    ]
    ranked.sort(key=lambda entry: entry[0])
    return [(kind, stretch) for _, kind, stretch in ranked[:_MOST_NAMED]]


def _verb(kind: str) -> str:
    """Returns what a policy does that fails in this way."""
    return "loses the motion" if kind == FOLLOWS_MOTION else ending_verb(kind)


def _format_times(start: float, end: float) -> str:
    """Returns two times of the motion as text, such as "from 2.2 to 2.6 s"."""
    return f"from {round(start, 2):g} to {round(end, 2):g} s"


def _format_stretch(stretch: Stretch) -> str:
    """Returns a stretch's times as text."""
    return _format_times(stretch.start, stretch.end)


def _format_share(stretch: Stretch, whole: str = "") -> str:
    """Returns a stretch's share of failures with its counts, such as "23% (71 of 310)"."""
    percent = f"{100 * stretch.share:.{3 if stretch.share > 0.99 else 2}g}% {whole}".strip()
    return f"{percent} ({stretch.failed:,} of {stretch.failed / stretch.share:,.0f})"


def _format_unreached(evidence: MotionEvidence) -> str:
    """Returns how much of the motion no episode reached, and the longest such stretch."""
    gaps, counts = evidence.unreached, evidence.random
    first, last = max(gaps, key=lambda gap: gap[1] - gap[0])
    times = _format_times(first * counts.step_seconds, last * counts.step_seconds)
    longest = f"{times} (frames {first:,} to {last:,})"
    if len(gaps) == 1:
        return f"the motion {longest}"
    amount = f"{evidence.unreached_seconds:.3g} s of the motion's {counts.times[-1]:.4g} s"
    return f"{amount}, in {len(gaps):,} gaps, of which the longest is {longest}"


def _parts_table(counts: MotionCounts) -> Table | None:
    """Returns the folded table of the random episodes in each part; None if there are none."""

    def columns() -> Iterator[tuple[str, list[Cell]]]:
        """Yields each column's title and cells."""
        yield "From (s)", counts.times[:-1].tolist()
        yield "To (s)", counts.times[1:].tolist()
        yield "Reached by", list(counts.reached)
        for kind, failures in counts.failures.items():
            yield f"It {_verb(kind)}", list(failures.failed)
            yield f"It {_verb(kind)} (%)", (100 * failures.shares).tolist()

    titles, cells = zip(*columns(), strict=True)
    note = (
        "A share is of the episodes that pass through the part and have not yet failed in that "
        "way. One that covers only some of the part without failing counts by that fraction."
    )
    caption, rows = "Random episodes in each part of the motion", list(zip(*cells, strict=True))
    return Table("motion", caption, titles, rows, note, folded=True) if counts.episodes else None


def _plot_failures(evidence: MotionEvidence) -> Plot:
    """Returns a plot of the shares that fail, of a search's counts, and of the episodes there."""
    # Late, since Matplotlib is slow to import.
    from policyfuzz_services.reporting import canvas

    random, search = evidence.random, _guided_search(evidence)
    times, panels = random.times, {}
    if random.has_failures:
        panels["Share of the random episodes passing through that fail there (%)"] = (random, True)
    if search and search.has_failures:
        panels["Failures in the search (counts, not rates)"] = (search, False)
    with canvas.plot_style():
        figure = canvas.new_figure(2 + 1.9 * len(panels))
        ratios = [1.4] * len(panels) + [1]
        grid = figure.subplots(len(ratios), sharex=True, squeeze=False, height_ratios=ratios)
        *upper, lowest = grid[:, 0]
        colours = [canvas.ORANGE, canvas.BLUE, canvas.GREEN]
        for axes, (title, (counts, is_rate)) in zip(upper, panels.items(), strict=True):
            for place, (kind, failures) in enumerate(counts.failures.items()):
                values = 100 * failures.shares if is_rate else failures.failed
                colour, label = colours[place % len(colours)], canvas.short_label(_verb(kind))
                axes.stairs(values, times, fill=True, color=colour, alpha=0.25)
                axes.stairs(values, times, color=colour, linewidth=1.5, label=label)
            if is_rate and (stretches := _weak_stretches(counts)):
                span = stretches[0][1].start, stretches[0][1].end
                axes.axvspan(*span, color="#f0e442", alpha=0.3, zorder=0, label="weakest")
            axes.set_title(title, loc="left")
        if random.episodes:
            lowest.stairs(random.reached, times, fill=True, color=canvas.GREY, label="random")
        if search:
            lowest.stairs(search.reached, times, color="#333333", label="in the search")
        lowest.set_title("Episodes that reached each part", loc="left")
        lowest.set(xlabel="Seconds into the motion", xlim=(0, times[-1]))
        for axes in grid[:, 0]:
            axes.locator_params(axis="y", integer=True, nbins=4)
            axes.set_ylim(bottom=0)
            if axes.get_legend_handles_labels()[0]:
                axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=9)
        caption = (
            "A failure is placed where it shows, which is some time after its cause. Where "
            "failures gather also depends on when the disturbances were declared to come."
        )
        if not panels:
            caption = "No episode lost the motion or met an ending."
        return canvas.embed_figure(figure, "Failures along the motion", caption)
