"""Writes the disturbances that act into the pictures of an episode."""

from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.input_space import InputSpace
from policyfuzz_services.rollout.disturbances.base import Disturbance

_LEAST_SECONDS = 0.4
_PASSING, _CONSTANT, _WHITE = (200, 30, 30), (60, 60, 60), (255, 255, 255)


class Captions:
    """One that acts throughout is grey. Any other is red, with a frame around the picture."""

    def __init__(
        self,
        space: InputSpace,
        inputs: Array,
        disturbances: Mapping[str, Disturbance],
        steps_per_second: float,
    ) -> None:
        # A video leaves out steps, and one picture is too short to read.
        least_steps = round(_LEAST_SECONDS * steps_per_second)
        self._lines = []
        for name, each in disturbances.items():
            amounts = [
                f"{coordinate.name.partition('.')[2]} {coordinate.show(value, digits=3)}"
                for coordinate, value in zip(space.coordinates, inputs.tolist(), strict=True)
                if coordinate.role == "disturbance" and coordinate.name.startswith(f"{name}.")
            ]
            text = ": ".join(filter(None, (name, ", ".join(amounts))))
            start, end = int(each.starts[0]), int(each.ends[0])
            if end > start and each.matters[0]:
                steps = range(start, max(end, start + least_steps) + 1)
                self._lines.append((text, steps, _CONSTANT if each.is_constant else _PASSING))

    def draw(self, picture: Array, step: int) -> Array:
        shown = [(text, colour) for text, steps, colour in self._lines if step in steps]
        if not shown or picture.ndim != 3 or picture.shape[2] not in (3, 4):
            return picture
        image = Image.fromarray(picture[:, :, :3].astype(np.uint8))
        size = max(10, image.height // 26)
        pen, font = ImageDraw.Draw(image), ImageFont.load_default(size)
        if any(colour == _PASSING for _, colour in shown):
            pen.rectangle((0, 0, image.width - 1, image.height - 1), None, _PASSING, size // 4)
        for line, (text, colour) in enumerate(shown, -len(shown)):
            corner = (size * 0.75, image.height + size * (1.4 * line - 0.4))
            left, top, right, bottom = pen.textbbox(corner, text, font)
            pen.rectangle((left - 3, top - 2, right + 3, bottom + 2), colour)
            pen.text(corner, text, _WHITE, font)
        return np.asarray(image)
