"""Films one case, the agent beside the validator, as a GIF, an MP4 or an archive of frames."""

import importlib.util
import itertools
import math
import os
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image, ImageDraw, ImageFont

from policyfuzz_services.domain import records
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import Footage, FrameSelection
from policyfuzz_services.domain.errors import EpisodeError, SetupError, missing_extra_error
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.records import Cases, Needs, Outcome, Results, Trajectories
from policyfuzz_services.domain.spec import PolicySpec
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.jobs.replay.notices import NO_PICTURES
from policyfuzz_services.metrics.store import segments
from policyfuzz_services.reporting.endings import episode_failures, extras_in_row, stored_extras
from policyfuzz_services.rollout.evaluator import Evaluator
from policyfuzz_services.rollout.observation_names import state_labels
from policyfuzz_services.runtime.files import atomic_path

_HEIGHT = 320
_MOST_FPS = 30
_MOST_FRAMES = 1_000
_HOLD_SECONDS = 1


@dataclass(frozen=True)
class Pane:
    """One policy's episode, which fills one part of a video."""

    role: str
    """"agent" or "validator"."""
    policy: PolicySpec
    trajectory: Trajectories
    outcome: str
    failures: Sequence[str] = ()
    """How a crash failed, such as "falls"."""

    @classmethod
    def from_results(cls, role: str, manifest: Manifest, results: Results) -> "Pane":
        """Returns the pane of an episode that has just run with its trajectory kept."""
        if results.errors[0] or results.trajectories is None:
            raise EpisodeError(f"The {role} cannot be filmed. {results.errors[0]}")
        outcome = Outcome(results.outcomes[0]).name.lower()
        failures = episode_failures(manifest, extras_in_row(results.extras))
        return cls(role, getattr(manifest.spec, role), results.trajectories, outcome, failures)

    @property
    def ending(self) -> str:
        """The words on the last frame: a line for each failure, or else the outcome."""
        return ",\n".join(self.failures if self.outcome == "crash" else ()) or self.outcome

    @property
    def steps(self) -> int:
        """The length of the episode."""
        return len(self.trajectory.actions) - 1


def refuse_unknown_formats(video: str | None, plot: str | None) -> None:
    """Raises `SetupError` if a video or a plot cannot be written under the name that it has."""
    if video:
        suffix = Path(video).suffix.lower()
        if suffix not in (".gif", ".mp4", ".zip"):
            raise SetupError(
                f"The video {video} should end in .gif or .mp4, or in .zip for frames."
            )
        if suffix == ".mp4" and not importlib.util.find_spec("imageio_ffmpeg"):
            raise missing_extra_error("An .mp4 file", "video")
    if plot and Path(plot).suffix.lower() != ".png":
        raise SetupError(f"A plot is written as .png, not as {Path(plot).name!r}.")


def stored_test_pane(evaluator: Evaluator, test: pa.Table) -> Pane:
    """Returns the agent's episode to film for a stored test: its recording, or else a new run."""
    info, agent = evaluator.info, evaluator.manifest.spec.agent
    row = test.drop_columns(list(segments.TRAJECTORY_COLUMNS)).to_pylist()[0]
    failures = episode_failures(evaluator.manifest, stored_extras(row))
    if (recorded := segments.trajectories_from_table(test, info)).lengths[0]:
        return Pane("agent", agent, recorded, row["outcome"], failures)
    results = evaluator.run(segments.cases_from_table(test, info), needs=Needs(trajectories="all"))
    (actions,) = segments.actions_from_table(test, info)
    repeats = results.trajectory_hashes[0] == test["trajectory_hash"].to_numpy()[0]
    if actions is not None and not repeats:
        trajectory = records.trajectory_from_actions(actions, info.state_size)
        return Pane("agent", agent, trajectory, "crash", failures)
    return Pane.from_results("agent", evaluator.manifest, results)


def write_video(evaluator: Evaluator, case: Cases, agent: Pane, file: Path) -> list[Notice]:
    """Writes a video of the agent's episode, beside any validator's on the same case.

    If the environment cannot be drawn, plots of the states stand in, and a notice says so.
    """
    spec, panes = evaluator.manifest.spec, [agent]
    if spec.validator:
        results = evaluator.run(case, policy=spec.validator, needs=Needs(trajectories="all"))
        panes.append(Pane.from_results("validator", evaluator.manifest, results))
    least_gap = max(1, math.ceil(max(pane.steps for pane in panes) / _MOST_FRAMES))
    selection = FrameSelection(most_per_second=_MOST_FPS, least_gap=least_gap)
    try:
        with ExitStack() as opened:
            footage = []
            for pane in panes:
                env, actions = spec.env.with_wrappers_of(pane.policy), pane.trajectory.actions[1:]
                footage.append(evaluator.simulation.film(env, case, actions, selection))
                opened.callback(footage[-1].pictures.close)
            _write_side_by_side(panes, footage, selection, file)
    except (SetupError, EpisodeError) as error:
        # Late, since Matplotlib is slow to import.
        from policyfuzz_services.jobs.replay.plots import state_plot_frames

        steps = [selection.steps(pane.steps, _MOST_FPS) for pane in panes]
        labels = state_labels(spec.agent_env, evaluator.info)
        plots = state_plot_frames([p.trajectory.states for p in panes], steps, labels, _HEIGHT)
        _write_side_by_side(panes, [Footage(_MOST_FPS, p) for p in plots], selection, file)
        return [NO_PICTURES(pictures="pictures", cause=error)]
    return []


def _write_side_by_side(
    panes: Sequence[Pane], footage: Sequence[Footage], selection: FrameSelection, file: Path
) -> None:
    """Writes the panes' footage next to each other, in the format that the file's name asks for."""
    speed = footage[0].frames_per_second
    fps = min(speed / selection.gap(speed), _MOST_FPS)
    steps = selection.steps(max(pane.steps for pane in panes), speed)
    captioned = [_captioned_frames(*pair, selection) for pair in zip(panes, footage, strict=True)]
    frames = map(np.hstack, zip(*captioned, strict=True))
    with atomic_path(file) as partial:
        if file.suffix.lower() == ".zip":
            _write_frame_archive(zip(steps, frames, strict=False), partial)
        else:
            held = itertools.islice(frames, len(steps) + int(fps * _HOLD_SECONDS))
            _write_animation(held, fps, partial)


def _captioned_frames(pane: Pane, footage: Footage, selection: FrameSelection) -> Iterator[Array]:
    """Yields a pane's frames with its role and step written on them, and the last one forever."""
    font = ImageFont.load_default(18)
    steps = selection.steps(pane.steps, footage.frames_per_second)
    for step, picture in zip(steps, footage.pictures, strict=False):
        height, width = picture.shape[:2]
        # Video codecs want both sides to be multiples of 16.
        size = (16 * max(1, round(width * _HEIGHT / height / 16)), _HEIGHT)
        image = Image.fromarray(picture).resize(size)
        caption = f"{pane.role}, step {step}" + (f": {pane.ending}" if step == pane.steps else "")
        colour = "darkred" if step == pane.steps and pane.outcome == "crash" else "black"
        draw = ImageDraw.Draw(image)
        draw.text((10, 8), caption, colour, font, stroke_width=2, stroke_fill="white")
        draw.line([(0, 0), (0, _HEIGHT)], "gray")
        yield (frame := np.asarray(image))
    while True:
        yield frame


def _write_frame_archive(frames: Iterator[tuple[int, Array]], file: Path) -> None:
    """Writes a zip file with a JPEG for each frame, named after its step."""
    with zipfile.ZipFile(file, "w") as archive:
        for step, frame in frames:
            with archive.open(f"{step:06d}.jpg", "w") as picture:
                Image.fromarray(frame).save(picture, "JPEG", quality=85)


def _write_animation(frames: Iterator[Array], fps: float, file: Path) -> None:
    """Writes the frames as a GIF or an MP4, by the file's suffix."""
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
