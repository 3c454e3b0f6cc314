"""Films one test: the agent beside the validator, on the same case.

Writes episodes side by side as a GIF, an MP4 or an archive of frames.
"""

import importlib.util
import itertools
import os
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image, ImageDraw, ImageFont

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import Footage, FrameSelection
from policyfuzz_services.domain.errors import EpisodeError, SetupError, missing_extra_error
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.records import Needs, Outcome, Trajectories, trajectory_from_actions
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.jobs.replay.notices import NO_PICTURES
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.segments import (
    actions_from_table,
    cases_from_table,
    trajectories_from_table,
)
from policyfuzz_services.rollout.observation_names import state_labels
from policyfuzz_services.rollout.runner import Runner
from policyfuzz_services.runtime.files import atomic_path

HEIGHT = 320
MOST_FPS = 30
_MOST_FRAMES = 1_000
_HOLD_SECONDS = 1


@dataclass(frozen=True)
class Pane:
    role: str
    steps: int
    ending: str
    footage: Footage


def refuse_unknown_format(file: Path) -> None:
    if file.suffix.lower() not in (".gif", ".mp4", ".zip"):
        raise SetupError(f"The video {file} should end in .gif or .mp4, or in .zip for frames.")
    if file.suffix.lower() == ".mp4" and not importlib.util.find_spec("imageio_ffmpeg"):
        raise missing_extra_error("An .mp4 file", "video")


def shots_for(longest: int) -> FrameSelection:
    return FrameSelection(most_per_second=MOST_FPS, least_gap=max(1, -(-longest // _MOST_FRAMES)))


def write_side_by_side(panes: Sequence[Pane], shots: FrameSelection, file: Path) -> None:
    speed = panes[0].footage.frames_per_second
    fps = min(speed / shots.gap(speed), MOST_FPS)
    steps = shots.steps(max(pane.steps for pane in panes), speed)
    frames = map(np.hstack, zip(*(_captioned(pane, shots) for pane in panes), strict=True))
    with atomic_path(file) as partial:
        if file.suffix.lower() == ".zip":
            _write_frames(zip(steps, frames, strict=False), partial)
        else:
            _write(itertools.islice(frames, len(steps) + int(fps * _HOLD_SECONDS)), fps, partial)


def _captioned(pane: Pane, shots: FrameSelection) -> Iterator[Array]:
    """Repeats the last picture without end."""
    font = ImageFont.load_default(18)
    steps = shots.steps(pane.steps, pane.footage.frames_per_second)
    for step, picture in zip(steps, pane.footage.pictures, strict=False):
        height, width = picture.shape[:2]
        # Video codecs want both sides to be multiples of 16.
        size = (16 * max(1, round(width * HEIGHT / height / 16)), HEIGHT)
        image = Image.fromarray(picture).resize(size)
        caption = f"{pane.role}, step {step}" + (f": {pane.ending}" if step == pane.steps else "")
        colour = "darkred" if caption.endswith("crash") else "black"
        draw = ImageDraw.Draw(image)
        draw.text((10, 8), caption, colour, font, stroke_width=2, stroke_fill="white")
        draw.line([(0, 0), (0, HEIGHT)], "gray")
        yield (frame := np.asarray(image))
    while True:
        yield frame


def _write_frames(frames: Iterator[tuple[int, Array]], file: Path) -> None:
    """Each is named after its step."""
    with zipfile.ZipFile(file, "w") as archive:
        for step, frame in frames:
            with archive.open(f"{step:06d}.jpg", "w") as picture:
                Image.fromarray(frame).save(picture, "JPEG", quality=85)


def _write(frames: Iterator[Array], fps: float, file: Path) -> None:
    if file.suffix.lower() == ".gif":
        # Pillow's default, the median cut, would take most of the time of a replay.
        octree = Image.Quantize.FASTOCTREE
        images = (Image.fromarray(frame).quantize(method=octree) for frame in frames)
        next(images).save(file, save_all=True, append_images=images, duration=1000 / fps, loop=0)
    else:
        import imageio.v2 as imageio

        # Shielding ffmpeg from Ctrl-C takes a full fork, whose child gRPC's hooks sometimes abort.
        os.environ.setdefault("IMAGEIO_FFMPEG_NO_PREVENT_SIGINT", "1")
        with imageio.get_writer(file, fps=fps) as writer:
            for frame in frames:
                writer.append_data(frame)


@dataclass(frozen=True)
class _Take:
    role: str
    env: EnvironmentSpec
    path: Trajectories
    ending: str

    @property
    def steps(self) -> int:
        return len(self.path.actions) - 1


def refuse_unknown_formats(video_file: str | None, plot_file: str | None) -> None:
    if video_file:
        refuse_unknown_format(Path(video_file))
    if plot_file and Path(plot_file).suffix.lower() != ".png":
        raise SetupError(f"A plot is written as .png, not as {Path(plot_file).name!r}.")


def film(directory: CampaignDirectory, test: pa.Table, runner: Runner, file: Path) -> list[Notice]:
    """Writes a video. If the environment cannot be drawn, plots stand in, as a notice says."""
    case = cases_from_table(test, directory.manifest.environment)
    takes = list(_takes(directory, test, runner))
    shots = shots_for(max(take.steps for take in takes))

    def write(footage: list[Footage]) -> None:
        panes = [Pane(t.role, t.steps, t.ending, f) for t, f in zip(takes, footage, strict=True)]
        write_side_by_side(panes, shots, file)

    try:
        with ExitStack() as opened:
            footage = []
            for take in takes:
                footage.append(runner.simulation.film(take.env, case, take.path.actions[1:], shots))
                opened.callback(footage[-1].pictures.close)
            write(footage)
    except (SetupError, EpisodeError) as error:
        # Late, since Matplotlib is slow to import.
        from policyfuzz_services.jobs.replay.plots import state_plots

        steps = [shots.steps(take.steps, MOST_FPS) for take in takes]
        labels = state_labels(takes[0].env, directory.manifest.environment)
        plots = state_plots([take.path.states for take in takes], steps, labels, HEIGHT)
        write([Footage(MOST_FPS, pictures) for pictures in plots])
        return [NO_PICTURES(pictures="pictures", cause=error)]
    return []


def _takes(directory: CampaignDirectory, test: pa.Table, runner: Runner) -> Iterator[_Take]:
    spec, info = directory.manifest.spec, directory.manifest.environment
    cases, recorded = cases_from_table(test, info), trajectories_from_table(test, info)
    for role, policy in zip(("agent", "validator"), spec.policies, strict=False):
        env = spec.env.seen_by(policy)
        if role == "agent" and recorded.lengths[0]:
            yield _Take(role, env, recorded, test["outcome"][0].as_py())
            continue
        results = runner.run(spec.env, policy, cases, needs=Needs(trajectories="all"))
        (actions,) = actions_from_table(test, info)
        repeats = results.trajectory_hashes[0] == test["trajectory_hash"].to_numpy()[0]
        if role == "agent" and actions is not None and not repeats:
            yield _Take(role, env, trajectory_from_actions(actions, info.state_size), "crash")
            continue
        if results.errors[0] or results.trajectories is None:
            raise EpisodeError(f"The {role} cannot be filmed. {results.errors[0]}")
        yield _Take(role, env, results.trajectories, Outcome(results.outcomes[0]).name.lower())
