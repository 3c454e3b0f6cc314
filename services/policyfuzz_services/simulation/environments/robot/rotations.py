"""Rotations of many rows at once. No bit of a row's result depends on the other rows."""

from dataclasses import dataclass

import numpy as np

from policyfuzz_services.domain.batches import Array

_CONJUGATE = np.array([1.0, -1.0, -1.0, -1.0])


def product(first: Array, second: Array) -> Array:
    """Multiplies quaternions, with w first."""
    (a, b, c, d), (w, x, y, z) = first.T, second.T
    return np.array(
        [
            a * w - b * x - c * y - d * z,
            a * x + b * w + c * z - d * y,
            a * y - b * z + c * w + d * x,
            a * z + b * y - c * x + d * w,
        ]
    ).T


def rotated(quaternions: Array, vectors: Array) -> Array:
    axes = quaternions[..., 1:]
    twice = 2 * np.cross(axes, vectors)
    return np.asarray(vectors + quaternions[..., :1] * twice + np.cross(axes, twice))


def along(axes: Array | None, vectors: Array) -> Array:
    """Returns the components of vectors along the rows of `axes`. None stands for x, y and z."""
    return vectors if axes is None else np.asarray((vectors[..., None, :] * axes).sum(axis=-1))


@dataclass(frozen=True)
class Frames:
    """One frame for each row. Its methods express in it what is given in the world's frame."""

    origins: Array
    quaternions: Array

    def vectors(self, vectors: Array) -> Array:
        return rotated(self.quaternions * _CONJUGATE, vectors)

    def points(self, points: Array) -> Array:
        return self.vectors(points - self.origins)

    def orientations(self, quaternions: Array) -> Array:
        return product(self.quaternions * _CONJUGATE, quaternions)
