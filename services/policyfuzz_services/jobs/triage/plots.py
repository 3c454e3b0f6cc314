"""A picture of a failure mode: a clip of its last seconds, or else a plot of its last states."""

import io
from collections.abc import Sequence
from contextlib import closing

import numpy as np
from PIL import Image

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import Footage, FrameSelection
from policyfuzz_services.jobs.triage.models import Trait
from policyfuzz_services.reporting import canvas

_WIDTH = 420
_HOLD_MILLISECONDS = 1_200
_MOST_LINES = 60
SHOTS = FrameSelection(most_per_second=15, last_seconds=2.5)


def clip(footage: Footage) -> bytes:
    """Returns a GIF of footage that was filmed with `SHOTS`."""
    with closing(footage.pictures):
        frames = [Image.fromarray(picture) for picture in footage.pictures]
    fps = footage.frames_per_second
    width, height = frames[0].size
    size = (_WIDTH, max(1, height * _WIDTH // width))
    first, *rest = (f.resize(size).quantize(method=Image.Quantize.FASTOCTREE) for f in frames)
    durations = [round(1_000 * SHOTS.gap(fps) / fps)] * len(rest) + [_HOLD_MILLISECONDS]
    gif = io.BytesIO()
    first.save(gif, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
    return gif.getvalue()


@canvas.plot_style()
def plot(endings: Array, own: Array, traits: Sequence[Trait]) -> bytes:
    """Returns a PNG of the endings marked by `own`, in front of the others."""
    figure = canvas.new_figure(2.6)
    steps = np.arange(1 - endings.shape[1], 1)
    panels = figure.subplots(1, max(1, len(traits)), squeeze=False)[0]
    for axes, trait in zip(panels, traits, strict=False):
        for rows, colour in ((~own, canvas.GREY), (own, canvas.BLUE)):
            lines = endings[rows][:_MOST_LINES, :, trait.index]
            if len(lines):
                axes.plot(steps, lines.T, color=colour, linewidth=0.8, alpha=0.6)
        axes.set(title=canvas.short_label(trait.label), xlabel="Steps from the crash")
        axes.locator_params(axis="x", integer=True)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=90)
    return png.getvalue()
