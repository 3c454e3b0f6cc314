"""Plots of episodes' states as the frames of a video, for an environment that cannot be drawn."""

from collections.abc import Generator, Sequence

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.reporting import canvas

_SHOWN = 3
_DPI = 100


def state_plots(
    episodes: Sequence[Array], steps: Sequence[Sequence[int]], labels: Sequence[str], height: int
) -> list[Generator[Array, None, None]]:
    """For each episode, a frame for each of its `steps`, all on the same axes.

    They show the values that lie farthest, at the first episode's end, from where they mostly are.
    """
    finite = [np.nan_to_num(states, posinf=0, neginf=0) for states in episodes]
    joined = np.vstack(finite)
    shown = {index: labels[index] for index in telling_values(finite[0][-1], joined)}
    longest = max(map(len, finite)) - 1
    plots = [_plot(states, shown, joined, longest, height) for states in finite]
    return [_frames(*plot, own) for plot, own in zip(plots, steps, strict=True)]


def telling_values(last: Array, usual: Array) -> list[int]:
    """Returns the indices at which `last` lies farthest from most of the `usual` states."""
    oddness = np.abs(last - np.median(usual, axis=0)) / (usual.std(axis=0) + 1e-12)
    return sorted(np.argsort(-oddness, kind="stable")[:_SHOWN].tolist())


@canvas.drawing()
def _plot(
    states: Array, shown: dict[int, str], joined: Array, longest: int, height: int
) -> tuple[Array, Array]:
    """Returns the picture, and the column of pixels at which each step lies."""
    figure = canvas.new_figure(height / _DPI)
    figure.set(dpi=_DPI, size_inches=(1.5 * height / _DPI, height / _DPI))
    # Room for the caption.
    figure.suptitle(" ", fontsize=16)
    for axes, index in zip(
        figure.subplots(len(shown), sharex=True, squeeze=False)[:, 0], shown, strict=True
    ):
        axes.plot(states[:, index], color=canvas.BLUE)
        axes.update_datalim([(0, joined[:, index].min()), (longest, joined[:, index].max())])
        axes.autoscale_view()
        axes.set_title(canvas.label(shown[index]), loc="left", pad=2)
    axes.set_xlabel("Step")
    axes.locator_params(axis="x", integer=True)
    (drawn := FigureCanvasAgg(figure)).draw()  # type: ignore[no-untyped-call]
    points = np.column_stack([np.arange(len(states)), np.zeros(len(states))])
    picture = np.array(drawn.buffer_rgba())[:, :, :3]  # type: ignore[no-untyped-call]
    return picture, axes.transData.transform(points)[:, 0].round().astype(int)


def _frames(picture: Array, columns: Array, steps: Sequence[int]) -> Generator[Array, None, None]:
    margin = len(picture) // 8
    for step in steps:
        frame = picture.copy()
        frame[margin:-margin, columns[step]] = 0
        yield frame
