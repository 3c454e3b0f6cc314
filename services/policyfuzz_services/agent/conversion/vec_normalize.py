"""VecNormalize's observation statistics, and the signs in a model that it was trained with them.

The signs are the last observations that a Stable-Baselines3 model keeps. `_last_obs` is what the
network saw last. Under VecNormalize, `_last_original_obs` is the same observation before
normalising for an off-policy algorithm, and the first one of training for the others. Without
VecNormalize it is the previous observation for the former and None for the latter.
"""

import base64
import json
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from policyfuzz_services.agent.bundle import Bundle, Normalisation
from policyfuzz_services.agent.conversion import safe_unpickling
from policyfuzz_services.agent.conversion.formats import refuse_on_error
from policyfuzz_services.agent.conversion.safe_unpickling import Placeholder, restore_numpy
from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.spaces import OBSERVATION, Spaces

_ROUNDING = 1e-5


@dataclass(frozen=True)
class NormStats:
    """The running mean and variance that a VecNormalize holds for each observation key."""

    # None if only rewards were normalised.
    settings: Normalisation | None = None
    means: Arrays = field(default_factory=dict)
    variances: Arrays = field(default_factory=dict)
    # How many observations they summarise, and the last of them, not normalised.
    count: float = 0
    latest: Arrays = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "NormStats":
        """Reads a vecnormalize.pkl as data, without running any of its code."""
        with refuse_on_error(f"{path} is incomplete, or was not saved by VecNormalize"):
            return cls.from_attributes(safe_unpickling.loads(path.read_bytes()).state)

    @classmethod
    def from_attributes(cls, attributes: Mapping[str, Any]) -> "NormStats":
        """Builds the statistics from the attributes of a VecNormalize, live or safely unpickled."""
        latest = _observations_by_key(attributes.get("old_obs"))
        if not attributes["norm_obs"]:
            return cls(latest=latest)
        running = attributes["obs_rms"]
        by_key = running if isinstance(running, dict) else {OBSERVATION: running}
        means, variances, count = {}, {}, 0.0
        for key, moments in by_key.items():
            fields = moments.state if isinstance(moments, Placeholder) else vars(moments)
            means[key] = np.array(restore_numpy(fields["mean"]), np.float64)
            variances[key] = np.array(restore_numpy(fields["var"]), np.float64)
            count = max(count, float(restore_numpy(fields["count"])))

        clip, epsilon = restore_numpy(attributes["clip_obs"]), restore_numpy(attributes["epsilon"])
        settings = Normalisation(keys=list(by_key), clip=clip, epsilon=epsilon)
        return cls(settings, means, variances, count, latest)

    def normalise(self, key: str, batch: Array) -> Array:
        """Standardises and clips a batch of the observation `key`, as VecNormalize would."""
        if not self.settings or key not in self.means:
            return batch
        scaled = (batch - self.means[key]) / np.sqrt(self.variances[key] + self.settings.epsilon)
        return np.asarray(np.clip(scaled, -self.settings.clip, self.settings.clip))

    def attach_to(self, bundle: Bundle) -> Bundle:
        """Returns the bundle with these statistics in place of any that it has."""
        prefixes = ("mean/", "variance/")
        arrays = {key: bundle.arrays[key] for key in bundle.arrays if not key.startswith(prefixes)}
        for key in self.means:
            arrays |= {f"mean/{key}": self.means[key], f"variance/{key}": self.variances[key]}
        return replace(bundle, arrays=arrays).with_description(normalisation=self.settings)


@dataclass(frozen=True)
class LastObservations:
    """The last observations that a model keeps, which show whether and how they were normalised."""

    # `_last_obs` and `_last_original_obs`, by observation key.
    seen: Arrays = field(default_factory=dict)
    original: Arrays = field(default_factory=dict)
    off_policy: bool = False
    steps: int = 0
    start_time: float | None = None

    @classmethod
    def from_attributes(cls, attributes: Mapping[str, Any]) -> "LastObservations":
        """Takes the last observations from the attributes of a live or a saved model."""
        seen = _observations_by_key(attributes.get("_last_obs"))
        original = _observations_by_key(attributes.get("_last_original_obs"))
        steps, start_time = attributes.get("num_timesteps"), attributes.get("start_time")
        off_policy = "buffer_size" in attributes
        return cls(seen, original, off_policy, steps if isinstance(steps, int) else 0, start_time)

    @classmethod
    def read(cls, checkpoint: Path) -> "LastObservations":
        """Reads the last observations of a .zip checkpoint, or none if it is unreadable."""
        try:
            with zipfile.ZipFile(checkpoint) as archive, archive.open("data") as data:
                return cls.from_attributes(json.loads(data.read(limits.MODEL_BYTES)))
        except Exception:
            return cls()

    def were_normalised(self, spaces: Spaces) -> Literal["yes", "probably", "unknown", "no"]:
        """Returns how certain it is that the network was trained on normalised observations.

        The presence of VecNormalize does not settle it, since that may normalise only rewards.
        """
        if not self.original:
            return "no" if self.seen else "unknown"
        pairs = [(raw, seen) for _, raw, seen in self._raw_and_seen_pairs(self.original)]
        has_all_keys = len(pairs) == len(self.original)
        if has_all_keys and all(np.array_equal(raw, seen) for raw, seen in pairs):
            return "no"
        # VecNormalize gives a type of its own.
        if any(raw.dtype != seen.dtype for raw, seen in pairs):
            return "yes"
        angles_intact = list(self._unit_circle_checks())
        if angles_intact and not any(angles_intact):
            return "yes"
        # A Dict observation may have other keys that were normalised.
        if angles_intact and not spaces.is_dict:
            return "no"
        outside = self._seen_exceeds_bounds(spaces)
        if not self.off_policy:
            return "yes" if outside else "probably"
        return "probably" if outside or any(_is_rescaled(*pair) for pair in pairs) else "unknown"

    def was_saved_with(self, statistics: NormStats) -> bool:
        """Whether `statistics` turn a raw observation into the one that the model saw last.

        The raw observation may be theirs or the model's.
        """
        # Without VecNormalize, the model's own two observations can be equal by chance.
        raws = [statistics.latest, self.original] if statistics.means else [statistics.latest]
        return any(self._normalisation_error(raw, statistics) < _ROUNDING for raw in raws)

    def contradicts(self, statistics: NormStats) -> bool:
        """Whether `statistics` move the raw observation away from what the network saw."""
        if not (self.off_policy and statistics.means):
            return False
        raw_error = self._normalisation_error(self.original, NormStats())
        return raw_error < self._normalisation_error(self.original, statistics)

    def is_same_run(self, other: "LastObservations") -> bool:
        """Whether another checkpoint comes from the same training run."""
        if self.start_time and self.start_time == other.start_time:
            return True
        # Continued training starts the clock again, but keeps the first observation.
        if self.off_policy or self.steps == other.steps or not self.original:
            return False
        first, other_first = self.original, other.original
        return all(np.array_equal(first[key], other_first.get(key, ())) for key in first)

    def _normalisation_error(self, raw: Arrays, statistics: NormStats) -> float:
        """Returns the largest difference between `raw`, once normalised, and what was seen."""
        distances = [
            np.abs(statistics.normalise(key, batch.astype(np.float64)) - seen).max()
            for key, batch, seen in self._raw_and_seen_pairs(raw)
            if key not in statistics.means or statistics.means[key].shape == batch.shape[1:]
        ]
        return float(max(distances, default=np.inf))

    def _raw_and_seen_pairs(self, raw: Arrays) -> Iterator[tuple[str, Array, Array]]:
        """Yields each key with its raw batch and the batch that the network saw.

        Of a frame stack, only the newest frame is taken.
        """
        for key in raw.keys() & self.seen.keys():
            batch, seen = raw[key], self.seen[key]
            if seen.ndim > 1:
                seen = seen[..., -batch.shape[-1] :]
            if seen.shape == batch.shape:
                yield key, batch, seen

    def _unit_circle_checks(self) -> Iterator[bool]:
        """Yields whether each raw pair of a cosine and a sine is still one as the network saw it.

        Normalising would have moved the pair off the unit circle.
        """
        for _, raw, seen in self._raw_and_seen_pairs(self.original):
            if raw.dtype.kind != "f" or not 2 <= raw[0].size <= limits.STATE_SIZE:
                continue
            before, after = (sliding_window_view(batch[0].ravel(), 2) for batch in (raw, seen))
            on_circle = np.abs(np.hypot(*before.T) - 1) < _ROUNDING / 50
            # A number near 1 beside one near 0 is common, and a frame stack is zero after a reset.
            telling = (np.abs(before).min(axis=1) > 0.01) & after.any(axis=1)
            yield from np.abs(np.hypot(*after[on_circle & telling].T) - 1) < _ROUNDING

    def _seen_exceeds_bounds(self, spaces: Spaces) -> bool:
        """Whether the network saw values far outside the observation space, unlike the raw ones.

        The margin is wide, since many environments overstep the bounds that they declare.
        """
        for spec in spaces.observations:
            seen, raw = self.seen.get(spec.name), self.original.get(spec.name)
            if spec.kind != "box" or seen is None or raw is None or seen.shape[1:] != spec.shape:
                continue
            lows, highs = zip(*_possible_bounds(*spec.bounds()), strict=True)
            low, high = np.min(lows, axis=0), np.max(highs, axis=0)
            margin = (high - low) / 10
            is_outside = (seen < low - margin) | (seen > high + margin)
            if raw.shape != seen.shape:
                low, high = low.min(), high.max()
            if is_outside.any() and (raw >= low).all() and (raw <= high).all():
                return True
        return False


def _observations_by_key(value: Any) -> Arrays:
    """Returns a batch of observations as arrays by key. Any other value gives no keys.

    The batch may be live, safely unpickled, or serialised as a checkpoint stores it.
    """
    if isinstance(value, dict) and ":serialized:" in value:
        value = safe_unpickling.loads(base64.b64decode(value[":serialized:"]))
    parts = value if isinstance(value, dict) else {OBSERVATION: value}
    arrays = {key: restore_numpy(part) for key, part in parts.items()}
    return {key: part for key, part in arrays.items() if isinstance(part, np.ndarray) and part.size}


def _possible_bounds(low: Array, high: Array) -> Iterator[tuple[Array, Array]]:
    """Yields the bounds as declared, and as they would be for each possible frame stack.

    VecFrameStack repeats each bound in place, though it joins whole frames.
    """
    yield low, high
    size, bounds = low.shape[-1] if low.ndim else 0, np.array([low, high])
    for frames in (count for count in range(2, size + 1) if size % count == 0):
        if np.array_equal(bounds, bounds[..., ::frames].repeat(frames, axis=-1)):
            yield np.tile(low[..., ::frames], frames), np.tile(high[..., ::frames], frames)


def _is_rescaled(raw: Array, seen: Array) -> bool:
    """Whether each coordinate of `seen` is `raw` times a positive factor, plus an offset.

    At least three parallel environments are needed to tell.
    """
    if len(raw) < 3 or raw.dtype.kind != "f":
        return False
    before, after = (batch - batch.mean(axis=0, dtype=np.float64) for batch in (raw, seen))
    varying = before.std(axis=0) > 0
    before, after = before[:, varying], after[:, varying]
    slopes = after.std(axis=0) / before.std(axis=0)
    return bool(any(abs(slopes - 1) > 0.1) and np.abs(slopes * before - after).max() < _ROUNDING)
