"""Writes episodes side by side as a GIF, an MP4 or an archive of frames."""

import importlib.util
import itertools
import os
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import Footage, Shots
from policyfuzz_services.domain.errors import SetupError, missing_extra
from policyfuzz_services.runtime.files import atomically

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
        raise missing_extra("An .mp4 file", "video")


def shots_for(longest: int) -> Shots:
    return Shots(most_per_second=MOST_FPS, least_gap=max(1, -(-longest // _MOST_FRAMES)))


def write_side_by_side(panes: Sequence[Pane], shots: Shots, file: Path) -> None:
    speed = panes[0].footage.frames_per_second
    fps = min(speed / shots.gap(speed), MOST_FPS)
    steps = shots.steps(max(pane.steps for pane in panes), speed)
    frames = map(np.hstack, zip(*(_captioned(pane, shots) for pane in panes), strict=True))
    with atomically(file) as partial:
        if file.suffix.lower() == ".zip":
            _write_frames(zip(steps, frames, strict=False), partial)
        else:
            _write(itertools.islice(frames, len(steps) + int(fps * _HOLD_SECONDS)), fps, partial)


def _captioned(pane: Pane, shots: Shots) -> Iterator[Array]:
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
