"""What the last observations that a model keeps say about how it was trained.

`_last_obs` is what the network saw last. Under VecNormalize, `_last_original_obs` is the same
observation before normalising for an off-policy algorithm, and the first one of training for the
others. Without VecNormalize it is the previous observation for the former and None for the latter.

VecNormalize's observation statistics: reading them, and freezing them into a bundle.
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
from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import SetupError, describe
from policyfuzz_services.domain.spaces import OBSERVATION, Spaces


@dataclass(frozen=True)
class Statistics:
    # None if only rewards were normalised.
    settings: Normalisation | None = None
    means: Arrays = field(default_factory=dict)
    variances: Arrays = field(default_factory=dict)
    # How many observations they summarise, and the last of them, not normalised.
    count: float = 0
    latest: Arrays = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Statistics":
        """Reads a vecnormalize.pkl as data."""
        try:
            return cls.of(safe_unpickling.read(path.read_bytes()).state)
        except Exception as error:
            raise SetupError(
                f"{path} is incomplete, or was not saved by VecNormalize ({describe(error):.200})."
            ) from error

    @classmethod
    def of(cls, attributes: Mapping[str, Any]) -> "Statistics":
        """Takes the attributes of a VecNormalize, live or inert."""
        latest = observations_by_key(attributes.get("old_obs"))
        if not attributes["norm_obs"]:
            return cls(latest=latest)
        running = attributes["obs_rms"]
        by_key = running if isinstance(running, dict) else {OBSERVATION: running}
        fields = {
            k: m.state if isinstance(m, safe_unpickling.Inert) else vars(m)
            for k, m in by_key.items()
        }

        def column(name: str) -> Arrays:
            return {
                k: np.array(safe_unpickling.numbers(f[name]), np.float64) for k, f in fields.items()
            }

        settings = Normalisation(
            keys=list(by_key),
            clip=safe_unpickling.numbers(attributes["clip_obs"]),
            epsilon=safe_unpickling.numbers(attributes["epsilon"]),
        )
        count = max(map(float, column("count").values()), default=0)
        return cls(settings, column("mean"), column("var"), count, latest)

    def normalise(self, key: str, batch: Array) -> Array:
        if not self.settings or key not in self.means:
            return batch
        scaled = (batch - self.means[key]) / np.sqrt(self.variances[key] + self.settings.epsilon)
        return np.asarray(np.clip(scaled, -self.settings.clip, self.settings.clip))

    def frozen_into(self, bundle: Bundle) -> Bundle:
        """Replaces any statistics that the bundle has."""
        arrays = {
            k: v for k, v in bundle.arrays.items() if not k.startswith(("mean/", "variance/"))
        }
        for key in self.means:
            arrays |= {f"mean/{key}": self.means[key], f"variance/{key}": self.variances[key]}
        description = bundle.description.replace(normalisation=self.settings)
        return replace(bundle, description=description, arrays=arrays)


def observations_by_key(value: Any) -> Arrays:
    """Takes a batch of observations, live or inert; anything else gives no keys."""
    parts = value if isinstance(value, dict) else {OBSERVATION: value}
    arrays = {key: safe_unpickling.numbers(part) for key, part in parts.items()}
    return {key: part for key, part in arrays.items() if isinstance(part, np.ndarray) and part.size}


_ROUNDING = 1e-5


@dataclass(frozen=True)
class LastStep:
    seen: Arrays = field(default_factory=dict)
    original: Arrays = field(default_factory=dict)
    off_policy: bool = False
    steps: int = 0
    start_time: float | None = None

    @classmethod
    def of(cls, attributes: Mapping[str, Any]) -> "LastStep":
        """Takes the attributes of a model, live or as a checkpoint stores them."""
        seen, original = (_decoded(attributes.get(k)) for k in ("_last_obs", "_last_original_obs"))
        steps, start_time = attributes.get("num_timesteps"), attributes.get("start_time")
        off_policy = "buffer_size" in attributes
        return cls(seen, original, off_policy, steps if isinstance(steps, int) else 0, start_time)

    @classmethod
    def read(cls, checkpoint: Path) -> "LastStep":
        """A file that cannot be read says nothing."""
        try:
            with zipfile.ZipFile(checkpoint) as archive, archive.open("data") as data:
                return cls.of(json.loads(data.read(limits.MODEL_BYTES)))
        except Exception:
            return cls()

    def normalised(self, spaces: Spaces) -> Literal["yes", "probably", "unknown", "no"]:
        """Whether the network's observations were normalised; VecNormalize may do rewards only."""
        if not self.original:
            return "no" if self.seen else "unknown"
        pairs = [(raw, seen) for _, raw, seen in self._pairs(self.original)]
        is_whole = len(pairs) == len(self.original)
        if is_whole and all(np.array_equal(raw, seen) for raw, seen in pairs):
            return "no"
        # VecNormalize gives a type of its own.
        if any(raw.dtype != seen.dtype for raw, seen in pairs):
            return "yes"
        kept = list(self._keeps_angles())
        if kept and not any(kept):
            return "yes"
        # Of a Dict, other keys may have been normalised.
        if kept and not spaces.is_dict:
            return "no"
        outside = self._leaves_bounds(spaces)
        if not self.off_policy:
            return "yes" if outside else "probably"
        return "probably" if outside or any(_is_rescaled(*pair) for pair in pairs) else "unknown"

    def was_saved_with(self, statistics: Statistics) -> bool:
        """Whether they turn a raw observation, theirs or the model's, into the one it saw last."""
        # Without VecNormalize, the model's own two observations can be equal by chance.
        raws = [statistics.latest, *[self.original] * bool(statistics.means)]
        return any(self._distance(raw, statistics) < _ROUNDING for raw in raws)

    def speaks_against(self, statistics: Statistics) -> bool:
        """Whether normalising takes the raw observation further from what the network saw."""
        if not (self.off_policy and statistics.means):
            return False
        raw, normalised = (self._distance(self.original, s) for s in (Statistics(), statistics))
        return raw < normalised

    def is_same_run(self, other: "LastStep") -> bool:
        if self.start_time and self.start_time == other.start_time:
            return True
        # Continued training starts the clock again, but keeps the first observation.
        return (
            not self.off_policy
            and self.steps != other.steps
            and bool(self.original)
            and all(np.array_equal(v, other.original.get(k, ())) for k, v in self.original.items())
        )

    def _distance(self, raw: Arrays, statistics: Statistics) -> float:
        distances = [
            np.abs(statistics.normalise(key, batch.astype(np.float64)) - seen).max()
            for key, batch, seen in self._pairs(raw)
            if key not in statistics.means or statistics.means[key].shape == batch.shape[1:]
        ]
        return float(max(distances, default=np.inf))

    def _pairs(self, raw: Arrays) -> Iterator[tuple[str, Array, Array]]:
        """Each raw batch with the one seen, or with its newest frame if a stack came between."""
        for key in raw.keys() & self.seen.keys():
            batch, seen = raw[key], self.seen[key]
            if seen.ndim > 1:
                seen = seen[..., -batch.shape[-1] :]
            if seen.shape == batch.shape:
                yield key, batch, seen

    def _keeps_angles(self) -> Iterator[bool]:
        """For each cosine and sine in the raw observation, whether those seen are such a pair."""
        for _, raw, seen in self._pairs(self.original):
            if raw.dtype.kind != "f" or not 2 <= raw[0].size <= limits.STATE_SIZE:
                continue
            before, after = (sliding_window_view(b[0].ravel(), 2) for b in (raw, seen))
            on_circle = np.abs(np.hypot(*before.T) - 1) < _ROUNDING / 50
            # A number near 1 beside one near 0 is common, and a frame stack is zero after a reset.
            telling = (np.abs(before).min(axis=1) > 0.01) & after.any(axis=1)
            yield from np.abs(np.hypot(*after[on_circle & telling].T) - 1) < _ROUNDING

    def _leaves_bounds(self, spaces: Spaces) -> bool:
        """By a wide margin, since many environments overstep the bounds that they declare."""
        for spec in spaces.observations:
            seen, raw = self.seen.get(spec.name), self.original.get(spec.name)
            if spec.kind != "box" or seen is None or raw is None or seen.shape[1:] != spec.shape:
                continue
            lows, highs = zip(*_readings(*spec.bounds()), strict=True)
            low, high = np.min(lows, axis=0), np.max(highs, axis=0)
            margin = (high - low) / 10
            is_outside = (seen < low - margin) | (seen > high + margin)
            if raw.shape != seen.shape:
                low, high = low.min(), high.max()
            if is_outside.any() and (raw >= low).all() and (raw <= high).all():
                return True
        return False


def _readings(low: Array, high: Array) -> Iterator[tuple[Array, Array]]:
    """The bounds as they are, and by frames: VecFrameStack repeats each bound in place."""
    yield low, high
    size = low.shape[-1] if low.ndim else 0
    for frames in (count for count in range(2, size + 1) if size % count == 0):
        if all(np.array_equal(b, b[..., ::frames].repeat(frames, axis=-1)) for b in (low, high)):
            yield np.tile(low[..., ::frames], frames), np.tile(high[..., ::frames], frames)


def _is_rescaled(raw: Array, seen: Array) -> bool:
    """Whether, over three environments or more, each coordinate is one rising line of the raw."""
    if len(raw) < 3 or raw.dtype.kind != "f":
        return False
    x, y = ((part - part.mean(axis=0, dtype=np.float64)) for part in (raw, seen))
    varying = x.std(axis=0) > 0
    x, y = x[:, varying], y[:, varying]
    slopes = y.std(axis=0) / x.std(axis=0)
    return bool((np.abs(slopes - 1) > 0.1).any() and np.abs(slopes * x - y).max() < _ROUNDING)


def _decoded(value: Any) -> Arrays:
    if isinstance(value, dict) and ":serialized:" in value:
        value = safe_unpickling.read(base64.b64decode(value[":serialized:"]))
    return observations_by_key(value)
