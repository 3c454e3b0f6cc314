"""The pictures of failure modes: a clip of the example, or else a plot of the last states."""

import io
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
from PIL import Image

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import Footage, FrameSelection
from policyfuzz_services.domain.errors import PolicyfuzzError
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.records import Results
from policyfuzz_services.jobs.replay.notices import NO_PICTURES
from policyfuzz_services.jobs.replay.plots import plot_case
from policyfuzz_services.jobs.triage.models import PICTURES, Example, Trait
from policyfuzz_services.metrics.store.job_results import content_digest
from policyfuzz_services.reporting import canvas
from policyfuzz_services.rollout.evaluator import Evaluator

_CLIP_WIDTH = 420
_HOLD_MILLISECONDS = 1_200
_MOST_LINES = 60
_CLIP_FRAMES = FrameSelection(most_per_second=15, last_seconds=2.5)


class ModePictures:
    """Draws the pictures of a triage's modes, and stores them in the campaign's folder."""

    def __init__(self, evaluator: Evaluator, campaign: Path) -> None:
        self._campaign = campaign
        self.notices: list[Notice] = []
        # The episodes that are run only to be drawn do not count among the triage's.
        self._evaluator = Evaluator(evaluator.manifest, evaluator.runner)

    def add_clip(self, example: Example, results: Results) -> str | None:
        """Films an example's crash, and returns the GIF's name; None if it cannot be filmed."""
        # What could not be filmed once is not tried again.
        if self.notices or not results.crashed[0] or results.trajectories is None:
            return None
        env, actions = self._evaluator.manifest.spec.agent_env, results.trajectories.actions[1:]
        try:
            footage = self._evaluator.simulation.film(env, example.cases, actions, _CLIP_FRAMES)
            return self._add(_encode_gif(footage), ".gif")
        except PolicyfuzzError as error:
            self.notices.append(NO_PICTURES(pictures="clips", cause=error))
            return None

    def add_endings_plot(self, endings: Array, members: Array, traits: Sequence[Trait]) -> str:
        """Plots the endings in the mask `members` among the others, and returns the PNG's name."""
        return self._add(_plot_endings(endings, members, traits), ".png")

    def add_signals_plot(self, example: Example) -> str:
        """Plots an example's signals, and returns the PNG's name; empty if none are recorded."""
        if not self._evaluator.info.recorded_signals:
            return ""
        return self._add(plot_case(self._evaluator, example.cases), ".png")

    def _add(self, picture: bytes, suffix: str) -> str:
        """Stores a picture under a name made of its digest, and returns that name."""
        name = f"mode-{content_digest(picture)}{suffix}"
        PICTURES.add(self._campaign, name, picture)
        return name


def _encode_gif(footage: Footage) -> bytes:
    """Returns the footage as a looping GIF that holds its last frame for a moment."""
    with closing(footage.pictures):
        frames = [Image.fromarray(picture) for picture in footage.pictures]
    fps = footage.frames_per_second
    width, height = frames[0].size
    size = (_CLIP_WIDTH, max(1, height * _CLIP_WIDTH // width))
    first, *later = (f.resize(size).quantize(method=Image.Quantize.FASTOCTREE) for f in frames)
    durations = [round(1_000 * _CLIP_FRAMES.gap(fps) / fps)] * len(later) + [_HOLD_MILLISECONDS]
    gif = io.BytesIO()
    first.save(gif, "GIF", save_all=True, append_images=later, duration=durations, loop=0)
    return gif.getvalue()


@canvas.plot_style()
def _plot_endings(endings: Array, members: Array, traits: Sequence[Trait]) -> bytes:
    """Returns a PNG with a panel for each trait: the members' endings in blue, the others grey."""
    figure = canvas.new_figure(2.6)
    steps = np.arange(1 - endings.shape[1], 1)
    panels = figure.subplots(1, max(1, len(traits)), squeeze=False)[0]
    for axes, trait in zip(panels, traits, strict=False):
        for rows, colour in ((~members, canvas.GREY), (members, canvas.BLUE)):
            lines = endings[rows][:_MOST_LINES, :, trait.index]
            if len(lines):
                axes.plot(steps, lines.T, color=colour, linewidth=0.8, alpha=0.6)
        axes.set(title=canvas.short_label(trait.label), xlabel="Steps from the crash")
        axes.locator_params(axis="x", integer=True)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=90)
    return png.getvalue()
