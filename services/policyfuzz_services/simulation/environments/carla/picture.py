"""Draws an observation from above, with the ego facing up. It needs no camera."""

import numpy as np
from PIL import Image, ImageDraw

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.simulation.environments.carla import driving

_SIDE, _PIXELS_PER_METRE = 320, 6
_EGO_PIXEL = (_SIDE / 2, 0.75 * _SIDE)
_LANE_WIDTH = 4
_CAR = np.array([[2.4, 1.0], [2.4, -1.0], [-2.4, -1.0], [-2.4, 1.0]])


def draw(observations: Arrays) -> Array:
    image = Image.new("RGB", (_SIDE, _SIDE), "white")
    pen = ImageDraw.Draw(image)
    route = _pixels(observations[driving.ROUTE][0])
    pen.line(route, "lightgray", _LANE_WIDTH * _PIXELS_PER_METRE, "curve")
    for x, y, x_rate, y_rate, present in observations[driving.VEHICLES][0]:
        if present:
            # A car that stands has no heading here, and is drawn like the ego.
            heading = np.arctan2(y_rate, x_rate) if np.hypot(x_rate, y_rate) > 0.1 else 0.0
            cos, sin = np.cos(heading), np.sin(heading)
            pen.polygon(_pixels(_CAR @ [[cos, sin], [-sin, cos]] + (x, y)), "steelblue")
    pen.polygon(_pixels(_CAR), "darkorange")
    return np.asarray(image)


def _pixels(points: Array) -> list[float]:
    pixels: list[float] = (
        (points[:, ::-1] * (1, -1) * _PIXELS_PER_METRE + _EGO_PIXEL).ravel().tolist()
    )
    return pixels
