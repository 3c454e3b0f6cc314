"""Films one test: the agent beside the validator, on the same case."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from policyfuzz_services.campaign.crew import Crew
from policyfuzz_services.core.batches import Array
from policyfuzz_services.core.code import CodeAccess
from policyfuzz_services.core.errors import EpisodeError, SetupError, missing_extra
from policyfuzz_services.core.files import atomically
from policyfuzz_services.core.records import Needs, Outcome
from policyfuzz_services.core.services import Job
from policyfuzz_services.metrics.directory import CampaignDirectory
from policyfuzz_services.metrics.segments import cases_of, trajectories_of
from policyfuzz_services.simulation.failures import blamed_on_environment
from policyfuzz_services.simulation.registry import make_environment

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


def film(
    directory: CampaignDirectory, test: pa.Table, crew: Crew, code: CodeAccess, file: Path
) -> None:
    # Environments draw with pygame, which needs neither a screen nor a sound card for this.
    for variable in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        os.environ.setdefault(variable, "dummy")
    spec, info = directory.manifest.spec, directory.manifest.environment
    cases, recorded = cases_of(test, info), trajectories_of(test, info)
    reels, longest = [], 0
    for role, policy in zip(("agent", "validator"), spec.policies, strict=False):
        env = spec.env.seen_by(policy)
        results = crew.run(
            Job(env=env, policy=policy, cases=cases, needs=Needs(trajectories="all"))
        )
        if results.errors[0] or results.trajectories is None:
            raise EpisodeError(f"The {role} cannot be filmed. {results.errors[0]}")
        actions, ending = (
            results.trajectories.actions[1:],
            Outcome(results.outcomes[0]).name.lower(),
        )
        if role == "agent" and recorded.lengths[0]:
            actions, ending = recorded.actions[1:], test["outcome"][0].as_py()
        environment = make_environment(env, code)
        pictures = environment.film(cases.inputs[0], int(cases.env_seeds[0]), actions)
        reels.append(_captioned(pictures, role, len(actions), ending))
        longest = max(longest, len(actions))
    every = max(
        int(np.ceil(environment.frames_per_second / _MOST_FPS)), -(-longest // _MOST_FRAMES)
    )
    fps = min(environment.frames_per_second / every, _MOST_FPS)
    with atomically(file) as partial:
        _write(_side_by_side(reels, longest, every, int(fps * _HOLD_SECONDS)), fps, partial)


def _captioned(pictures: Iterator[Array], role: str, steps: int, ending: str) -> Iterator[Array]:
    """Repeats the last picture without end."""
    font = ImageFont.load_default(18)
    for step, picture in enumerate(pictures):
        height, width = picture.shape[:2]
        # Video codecs want both sides to be multiples of 16.
        size = (16 * max(1, round(width * _HEIGHT / height / 16)), _HEIGHT)
        image = Image.fromarray(picture).resize(size)
        caption = f"{role}, step {step}" + (f": {ending}" if step == steps else "")
        colour = "darkred" if caption.endswith("crash") else "black"
        draw = ImageDraw.Draw(image)
        draw.text((10, 8), caption, colour, font, stroke_width=2, stroke_fill="white")
        draw.line([(0, 0), (0, _HEIGHT)], "gray")
        yield (frame := np.asarray(image))
    while True:
        yield frame


def _side_by_side(
    reels: list[Iterator[Array]], steps: int, every: int, hold: int
) -> Iterator[Array]:
    with blamed_on_environment():
        for step, frames in zip(range(steps + 1), zip(*reels, strict=True), strict=False):
            if step == steps:
                yield from [np.hstack(frames)] * max(hold, 1)
            elif step % every == 0:
                yield np.hstack(frames)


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
