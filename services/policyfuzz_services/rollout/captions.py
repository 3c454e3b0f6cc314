"""Writes the disturbances that act into the pictures of an episode."""

from collections.abc import Mapping

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.events import OCCURS, TIMING_KEYS, place_of
from policyfuzz_services.domain.input_space import InputSpace
from policyfuzz_services.rollout.disturbances.base import Disturbance

_MIN_SECONDS = 0.4
# More would hide the robot, as the whole of a suite would.
_MOST_GREY_LINES = 4
_RED, _GREY, _WHITE = (200, 30, 30), (60, 60, 60), (255, 255, 255)
_UNSHOWN_KEYS = (*TIMING_KEYS, "lasts", OCCURS)


class Captions:
    """The captions of one episode.

    A disturbance that acts throughout is grey. Any other is red, with a frame around the picture.
    """

    def __init__(
        self,
        space: InputSpace,
        inputs: Array,
        events: Mapping[str, Disturbance],
        steps_per_second: float,
    ) -> None:
        """Prepares each acting event's text, its colour and the steps that show it."""
        # A video leaves out steps, and one picture is too short to read.
        least_steps = round(_MIN_SECONDS * steps_per_second)
        self._lines: list[tuple[str, range, tuple[int, int, int]]] = []
        constant = []
        for name, event in events.items():
            shown = [
                (place.key, coordinate, value)
                for coordinate, value in zip(space.coordinates, inputs.tolist(), strict=True)
                if (place := place_of(coordinate)).event == name and place.key not in _UNSHOWN_KEYS
            ]
            amounts = [f"{key} {c.show(value, digits=3)}" for key, c, value in shown]
            text = ": ".join(filter(None, (name, ", ".join(amounts))))
            start, end = int(event.starts[0]), int(event.ends[0])
            if end > start and event.matters[0]:
                end = min([end, *_starts_of_replacements(name, events)])
                steps = range(start, max(end, start + least_steps) + 1)
                if event.is_constant and end == event.ends[0]:
                    shares = [
                        c.severity(np.array([v]))[0] for _, c, v in shown if c.role == "disturbance"
                    ]
                    constant.append((max(shares, default=1), (text, steps, _GREY)))
                else:
                    self._lines.append((text, steps, _RED))
        grey = [line for _, line in constant]
        if len(grey) > _MOST_GREY_LINES:
            severest = sorted(constant, key=lambda pair: -pair[0])[: _MOST_GREY_LINES - 1]
            rest = f"and {len(grey) - len(severest)} more, no nearer to the ends of their ranges"
            grey = [*(line for _, line in severest), (rest, grey[0][1], _GREY)]
        self._lines[:0] = grey

    def draw(self, picture: Array, step: int) -> Array:
        """Returns the picture of a step with the captions of the disturbances that act then."""
        captions = [(text, colour) for text, steps, colour in self._lines if step in steps]
        if not captions or picture.ndim != 3 or picture.shape[2] not in (3, 4):
            return picture
        # Late, since only a process that films needs it.
        from PIL import Image, ImageDraw, ImageFont

        image = Image.fromarray(picture[:, :, :3].astype(np.uint8))
        size = max(10, image.height // 26)
        pen, font = ImageDraw.Draw(image), ImageFont.load_default(size)
        if any(colour == _RED for _, colour in captions):
            pen.rectangle((0, 0, image.width - 1, image.height - 1), None, _RED, size // 4)
        for line, (text, colour) in enumerate(captions, -len(captions)):
            corner = (size * 0.75, image.height + size * (1.4 * line - 0.4))
            left, top, right, bottom = pen.textbbox(corner, text, font)
            pen.rectangle((left - 3, top - 2, right + 3, bottom + 2), colour)
            pen.text(corner, text, _WHITE, font)
        return np.asarray(image)


def _starts_of_replacements(name: str, events: Mapping[str, Disturbance]) -> list[int]:
    """Returns the steps at which later events of the same disturbance take this one's place."""
    event, prefix = events[name], name.partition(".")[0] + "."
    return [
        int(other.starts[0])
        for other_name, other in events.items()
        if event.replaces and other_name.startswith(prefix)
        if event.starts[0] < other.starts[0] <= other.context.horizon
        if other.ends[0] >= min(event.ends[0], other.context.horizon)
    ]
