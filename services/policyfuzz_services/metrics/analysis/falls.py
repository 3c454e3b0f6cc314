"""The walker's last steps before a fall, as six concepts read from its observations."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import pdist, squareform

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.spec import EnvironmentSpec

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
    """A cluster of falls, shown by its most typical member and by a near one unlike that."""

    size: int
    heatmaps: dict[int, Array]
    """By test id, the typical one first."""


def heatmap(states: Array) -> Array:
    """Returns (concepts, steps) with the fall last; not a number before the episode began."""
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
    """Returns the two clusters whose median heatmaps are farthest apart, or the only one."""
    if not len(ids):
        return []
    maps = np.array([heatmap(states) for states in episodes])
    rows = maps.reshape(len(maps), -1)
    groups = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    profiles = np.array([_median(rows[members]) for members in groups])
    apart = squareform(pdist(profiles))
    kinds = []
    for index in sorted(set(np.unravel_index(apart.argmax(), apart.shape))):
        members = groups[index]
        shown = members[_examples(np.nan_to_num(rows[members]), profiles[index])]
        kinds.append(FallKind(len(members), {int(ids[row]): maps[row] for row in shown}))
    return kinds


def _median(rows: Array) -> Array:
    """Of the rows that have a value in each column; 0 where none has."""
    return np.asarray(np.nanmedian(np.where(np.isnan(rows).all(axis=0), 0, rows), axis=0))


def _examples(rows: Array, profile: Array) -> Array:
    order = np.argsort(np.linalg.norm(rows - profile, axis=1), kind="stable")
    # Many inputs give one and the same fall, and a copy of the typical one would show nothing.
    others = order[(rows[order] != rows[order[0]]).any(axis=1)]
    near = others[: max(1, int(np.ceil(_NEAREST_SHARE * len(rows))) - 1)]
    unlike = np.argsort(-np.linalg.norm(rows[near] - rows[order[0]], axis=1), kind="stable")
    return np.concatenate([order[:1], near[unlike[:1]]])


def crash_is_fall(env: EnvironmentSpec) -> bool:
    """Whether the crash rule is known to mean that the body has fallen."""
    if env.is_robot or env.name == WALKER:
        return True
    is_termination = not env.crash or env.crash.is_termination_alone
    is_usual = is_termination and not (env.arguments or env.wrappers)
    return is_usual and env.name.rpartition("-v")[0] in ("Hopper", "Walker2d", "Humanoid")
