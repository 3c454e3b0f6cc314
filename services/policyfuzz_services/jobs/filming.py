"""Films one test: the agent beside the validator, on the same case."""

import functools
import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import Footage
from policyfuzz_services.domain.errors import EpisodeError, SetupError, missing_extra
from policyfuzz_services.domain.records import Needs, Outcome, Trajectories
from policyfuzz_services.domain.services import Camera, Rollout
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.segments import cases_of, trajectories_of
from policyfuzz_services.reporting.state_plots import state_plots
from policyfuzz_services.rollout.runner import Runner
from policyfuzz_services.runtime.files import atomically

try:
    import imageio.v2 as imageio
    from PIL import Image, ImageDraw, ImageFont
except ImportError as error:
    raise missing_extra("A video", "video") from error

_HEIGHT = 320
_MOST_FPS = 30
_MOST_FRAMES = 1_000
_HOLD_SECONDS = 1


def refuse_unknown_format(file: Path) -> None:
    if file.suffix.lower() not in (".gif", ".mp4"):
        raise SetupError(f"The video {file} should end in .gif or .mp4.")


@dataclass(frozen=True)
class _Take:
    role: str
    env: EnvironmentSpec
    path: Trajectories
    ending: str

    @property
    def steps(self) -> int:
        return len(self.path.actions) - 1


def film(
    directory: CampaignDirectory, test: pa.Table, runner: Runner, camera: Camera, file: Path
) -> list[str]:
    """Returns remarks. Where the environment cannot be drawn, plots of its states stand in."""
    cases = cases_of(test, directory.manifest.environment)
    takes = list(_takes(directory, test, runner))
    longest = max(take.steps for take in takes)
    try:
        with ExitStack() as opened:
            reels = []
            for take in takes:
                steps = functools.partial(_steps, take.steps, longest)
                reels.append(camera.film(take.env, cases, take.path.actions[1:], steps))
                opened.callback(reels[-1].pictures.close)
            _write_side_by_side(takes, reels, file)
    except (SetupError, EpisodeError) as error:
        steps_of = [_steps(take.steps, longest, _MOST_FPS) for take in takes]
        plots = state_plots([take.path.states for take in takes], steps_of, _HEIGHT)
        reels = [Footage(_MOST_FPS, *each) for each in zip(steps_of, plots, strict=True)]
        _write_side_by_side(takes, reels, file)
        return [f"Plots stand in for pictures. {error}"]
    return []


def _takes(directory: CampaignDirectory, test: pa.Table, runner: Runner) -> Iterator[_Take]:
    spec, info = directory.manifest.spec, directory.manifest.environment
    cases, recorded = cases_of(test, info), trajectories_of(test, info)
    for role, policy in zip(("agent", "validator"), spec.policies, strict=False):
        env = spec.env.seen_by(policy)
        if role == "agent" and recorded.lengths[0]:
            yield _Take(role, env, recorded, test["outcome"][0].as_py())
            continue
        job = Rollout(env=env, policy=policy, cases=cases, needs=Needs(trajectories="all"))
        results = runner.run(job)
        if results.errors[0] or results.trajectories is None:
            raise EpisodeError(f"The {role} cannot be filmed. {results.errors[0]}")
        yield _Take(role, env, results.trajectories, Outcome(results.outcomes[0]).name.lower())


def _every(longest: int, fps: float) -> int:
    return max(int(np.ceil(fps / _MOST_FPS)), -(-longest // _MOST_FRAMES))


def _steps(own: int, longest: int, fps: float) -> list[int]:
    return [*range(0, own, _every(longest, fps)), own]


def _write_side_by_side(takes: list[_Take], reels: list[Footage], file: Path) -> None:
    speed = reels[0].frames_per_second
    fps = min(speed / _every(max(take.steps for take in takes), speed), _MOST_FPS)
    count = max(len(reel.steps) for reel in reels) + int(fps * _HOLD_SECONDS)
    panes = zip(*map(_captioned, takes, reels), strict=True)
    with atomically(file) as partial:
        _write(map(np.hstack, itertools.islice(panes, count)), fps, partial)


def _captioned(take: _Take, reel: Footage) -> Iterator[Array]:
    """Repeats the last picture without end."""
    font = ImageFont.load_default(18)
    for step, picture in zip(reel.steps, reel.pictures, strict=False):
        height, width = picture.shape[:2]
        # Video codecs want both sides to be multiples of 16.
        size = (16 * max(1, round(width * _HEIGHT / height / 16)), _HEIGHT)
        image = Image.fromarray(picture).resize(size)
        caption = f"{take.role}, step {step}" + (f": {take.ending}" if step == take.steps else "")
        colour = "darkred" if caption.endswith("crash") else "black"
        draw = ImageDraw.Draw(image)
        draw.text((10, 8), caption, colour, font, stroke_width=2, stroke_fill="white")
        draw.line([(0, 0), (0, _HEIGHT)], "gray")
        yield (frame := np.asarray(image))
    while True:
        yield frame


def _write(frames: Iterator[Array], fps: float, file: Path) -> None:
    if file.suffix.lower() == ".gif":
        # Pillow's default, the median cut, would take most of the time of a replay.
        octree = Image.Quantize.FASTOCTREE
        images = (Image.fromarray(frame).quantize(method=octree) for frame in frames)
        next(images).save(file, save_all=True, append_images=images, duration=1000 / fps, loop=0)
    else:
        # Shielding ffmpeg from Ctrl-C takes a full fork, whose child gRPC's hooks sometimes abort.
        os.environ.setdefault("IMAGEIO_FFMPEG_NO_PREVENT_SIGINT", "1")
        with imageio.get_writer(file, fps=fps) as writer:
            for frame in frames:
                writer.append_data(frame)
