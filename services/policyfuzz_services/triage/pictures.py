"""A picture of a failure mode: a clip of its last seconds, or else a plot of its last states."""

import io
import os
from collections import deque
from collections.abc import Sequence

import numpy as np
from PIL import Image

from policyfuzz_services.core.batches import Array
from policyfuzz_services.core.environment import Environment
from policyfuzz_services.core.errors import SetupError
from policyfuzz_services.core.records import Cases
from policyfuzz_services.metrics.report import canvas
from policyfuzz_services.simulation.failures import blamed_on_environment
from policyfuzz_services.triage.record import Trait

_SECONDS = 2.5
_MOST_FPS = 15
_WIDTH = 420
_HOLD_MILLISECONDS = 1_200
_MOST_LINES = 60


def clip(environment: Environment, case: Cases, actions: Array) -> bytes:
    """Returns a GIF. It raises a `PolicyfuzzError` if the environment cannot draw."""
    for variable in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        os.environ.setdefault(variable, "dummy")
    fps = environment.frames_per_second
    every = int(np.ceil(fps / _MOST_FPS))
    frames: deque[Image.Image] = deque(maxlen=max(2, round(_SECONDS * fps / every)))
    with blamed_on_environment():
        pictures = environment.film(case.inputs[0], int(case.env_seeds[0]), actions)
        for step, picture in enumerate(pictures):
            if picture.ndim != 3:
                raise SetupError("The environment's render() gives no picture.")
            if (len(actions) - step) % every == 0:
                frames.append(Image.fromarray(picture))
    width, height = frames[0].size
    size = (_WIDTH, max(1, height * _WIDTH // width))
    first, *rest = (f.resize(size).quantize(method=Image.Quantize.FASTOCTREE) for f in frames)
    durations = [round(1_000 * every / fps)] * len(rest) + [_HOLD_MILLISECONDS]
    gif = io.BytesIO()
    first.save(gif, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
    return gif.getvalue()


@canvas.drawing()
def plot(endings: Array, own: Array, traits: Sequence[Trait]) -> bytes:
    """Returns a PNG of the endings marked by `own`, in front of the others."""
    figure = canvas.new_figure(2.6)
    steps = np.arange(1 - endings.shape[1], 1)
    for axes, trait in zip(figure.subplots(1, len(traits), squeeze=False)[0], traits, strict=True):
        for rows, colour in ((~own, canvas.GREY), (own, canvas.BLUE)):
            lines = endings[rows][:_MOST_LINES, :, trait.index]
            if len(lines):
                axes.plot(steps, lines.T, color=colour, linewidth=0.8, alpha=0.6)
        axes.set(title=f"State value {trait.index}", xlabel="Steps from the crash")
        axes.locator_params(axis="x", integer=True)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=90)
    return png.getvalue()
