"""Rotations of many vectors and frames at once. Quaternions have w first.

No bit of one row's result depends on the other rows, or on an array's layout in memory.
"""

from dataclasses import dataclass

import numpy as np

from policyfuzz_services.domain.batches import Array

_CONJUGATE = np.array([1.0, -1.0, -1.0, -1.0])


def _places(words: str) -> Array:
    """Returns a row of indices into `_with_negatives` for each word; capitals are negatives."""
    return np.array([["wxyzWXYZ".index(letter) for letter in word] for word in words.split()])


# Tables in place of formulas, since a small batch pays for each call of NumPy and not for its size.
_PRODUCT_FACTORS = _places("wxyz XwZy YzwX ZYxw")
"""What the first quaternion's w, x, y and z are multiplied by, for each part of the product."""
_MATRIX_FACTORS = _places("YyZz xywz xzWy  xyWz XxZz yzwx  xzwy yzWx XxYy").T
"""A rotation matrix is the identity plus 2 (ab + cd), with these factors, column by column."""
# Adding a negative zero changes no bit of any number.
_IDENTITY = np.where(np.eye(3), 1.0, -0.0).reshape(9, 1)


def last_axis_sums(values: Array) -> Array:
    """Returns the sums along the last axis, each added from its first element to its last."""
    return np.asarray(np.cumsum(values, axis=-1)[..., -1])


def norms(vectors: Array) -> Array:
    """Returns the lengths of the vectors along the last axis."""
    return np.asarray(np.sqrt(last_axis_sums(vectors * vectors)))


def conjugate(quaternions: Array) -> Array:
    """Returns the inverses of unit quaternions."""
    return np.asarray(quaternions * _CONJUGATE)


def quaternion_product(first: Array, second: Array) -> Array:
    """Returns the products of two arrays of quaternions that have as many axes, or are single."""
    terms = first[..., None] * _with_negatives(second)[..., _PRODUCT_FACTORS]
    return np.asarray(terms[..., 0, :] + terms[..., 1, :] + terms[..., 2, :] + terms[..., 3, :])


def rotate_vectors(quaternions: Array, vectors: Array) -> Array:
    """Returns the vectors rotated by the unit quaternions."""
    axes = quaternions[..., 1:]
    twice = 2 * np.cross(axes, vectors)
    return np.asarray(vectors + quaternions[..., :1] * twice + np.cross(axes, twice))


def in_frame(quaternions: Array, vectors: Array) -> Array:
    """Converts vectors from the world's frame to frames that have these orientations."""
    return rotate_vectors(conjugate(quaternions), vectors)


def rotation_matrices(quaternions: Array) -> Array:
    """Returns the 3 x 3 matrix of each unit quaternion, on the last two axes."""
    a, b, c, d = _with_negatives(quaternions).T.reshape(8, -1)[_MATRIX_FACTORS]
    columns = _IDENTITY + 2 * (a * b + c * d)
    return np.asarray(columns.reshape(3, 3, *quaternions.T.shape[1:]).T)


def _with_negatives(quaternions: Array) -> Array:
    """Returns w, x, y and z, followed by their negatives."""
    return np.concatenate([quaternions, -quaternions], axis=-1)


def apply_matrices(matrices: Array, vectors: Array) -> Array:
    """Returns the product of each 3 x 3 matrix and its vector."""
    x, y, z = (matrices[..., axis] * vectors[..., axis, None] for axis in range(3))
    return np.asarray(x + y + z)


def rotation_angles(first: Array, second: Array) -> Array:
    """Returns the angle of the shortest rotation between two orientations, in rad."""
    difference = quaternion_product(conjugate(first), second)
    return np.asarray(2 * np.arctan2(norms(difference[..., 1:]), np.abs(difference[..., 0])))


def euler_quaternions(roll: Array, pitch: Array, yaw: Array) -> Array:
    """Returns the quaternions of turns about the fixed x, then y, and then z."""
    turns = np.zeros((3, len(roll), 4))
    for axis, angles in enumerate((roll, pitch, yaw)):
        turns[axis, :, 0], turns[axis, :, 1 + axis] = np.cos(angles / 2), np.sin(angles / 2)
    return quaternion_product(turns[2], quaternion_product(turns[1], turns[0]))


def euler_angles(quaternions: Array) -> Array:
    """Returns the roll, the pitch and the yaw of each quaternion, as `euler_quaternions` takes."""
    matrices = rotation_matrices(quaternions)
    (xx, yx, zx), (_, _, zy), (_, _, zz) = matrices.T
    return np.column_stack([np.arctan2(zy, zz), np.arcsin(np.clip(-zx, -1, 1)), np.arctan2(yx, xx)])


def components_along(axes: Array | None, vectors: Array) -> Array:
    """Returns the components of vectors along the rows of `axes`. None stands for x, y and z."""
    return vectors if axes is None else np.asarray((vectors[..., None, :] * axes).sum(axis=-1))


@dataclass(frozen=True)
class ReferenceFrames:
    """One coordinate frame for each episode, into which world coordinates can be converted."""

    origins: Array
    quaternions: Array

    def vectors(self, vectors: Array) -> Array:
        """Converts directions or velocities from the world's frame to these frames."""
        return in_frame(self.quaternions, vectors)

    def points(self, points: Array) -> Array:
        """Converts positions from the world's frame to these frames."""
        return self.vectors(points - self.origins)

    def orientations(self, quaternions: Array) -> Array:
        """Converts orientations, as quaternions, from the world's frame to these frames."""
        return quaternion_product(conjugate(self.quaternions), quaternions)
