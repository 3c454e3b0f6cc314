"""The walker's last steps before a fall, as six concepts read from its observations."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import pdist, squareform

from policyfuzz_services.domain.batches import Array

WALKER = "bipedal-walker"
CONCEPTS = (
    "Positive tilt",
    "Negative tilt",
    "Contact loss",
    "Single-leg support",
    "Near obstacle",
    "Low forward speed",
)
STEPS = 50
_TILT, _SPEED, _FEET, _LIDAR = 0, 2, [8, 13], slice(14, 24)
_NEAREST_SHARE = 0.35


@dataclass(frozen=True)
class FallKind:
    """A cluster of falls, with two examples: the most typical, and a near but different one."""

    size: int
    heatmaps: dict[int, Array]
    """The heatmaps of the examples by test id, the typical one first."""


def concept_heatmap(states: Array) -> Array:
    """Returns the strength of each concept over a walker's last steps, as (concepts, steps).

    The fall is the last step. Steps before the episode began are NaN.
    """
    last = states[-STEPS:]
    feet = (last[:, _FEET] >= 0.5).sum(axis=1)
    strengths = [
        last[:, _TILT] / 2.5,
        -last[:, _TILT] / 2.5,
        feet == 0,
        feet == 1,
        (0.3 - last[:, _LIDAR].min(axis=1)) / 0.3,
        (0.3 - last[:, _SPEED]) / 0.6,
    ]
    return np.pad(
        np.clip(strengths, 0, 1), ((0, 0), (STEPS - len(last), 0)), constant_values=np.nan
    )


def contrasting_falls(ids: Array, episodes: Sequence[Array], labels: Array) -> list[FallKind]:
    """Returns the two clusters of falls whose median heatmaps differ most, or the only one."""
    if not len(ids):
        return []
    maps = np.array([concept_heatmap(states) for states in episodes])
    rows = maps.reshape(len(maps), -1)
    groups = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    profiles = np.array([_column_medians(rows[members]) for members in groups])
    apart = squareform(pdist(profiles))
    kinds = []
    for index in sorted(set(np.unravel_index(apart.argmax(), apart.shape))):
        members = groups[index]
        examples = members[_pick_examples(np.nan_to_num(rows[members]), profiles[index])]
        kinds.append(FallKind(len(members), {int(ids[row]): maps[row] for row in examples}))
    return kinds


def _column_medians(rows: Array) -> Array:
    """Returns the median of each column without its NaNs, or 0 if it has only those."""
    return np.asarray(np.nanmedian(np.where(np.isnan(rows).all(axis=0), 0, rows), axis=0))


def _pick_examples(rows: Array, profile: Array) -> Array:
    """Returns the index of the row nearest to `profile`, and that of a near row unlike it."""
    order = np.argsort(np.linalg.norm(rows - profile, axis=1), kind="stable")
    # Many inputs give one and the same fall, and a copy of the typical one would show nothing.
    others = order[(rows[order] != rows[order[0]]).any(axis=1)]
    near = others[: max(1, int(np.ceil(_NEAREST_SHARE * len(rows))) - 1)]
    unlike = np.argsort(-np.linalg.norm(rows[near] - rows[order[0]], axis=1), kind="stable")
    return np.concatenate([order[:1], near[unlike[:1]]])
