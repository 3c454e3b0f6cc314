"""Observation and action spaces as data, and the actions that fit them.

environment.proto specifies each field.
"""

import math
from functools import cached_property
from typing import Literal

import numpy as np
from pydantic import Field

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import EpisodeError, SetupError
from policyfuzz_services.domain.model import Model

OBSERVATION = "observation"
ACTION_MASK = "action_mask"


class TensorSpec(Model):
    """The shape, type and bounds of one observation tensor or of the action, for one episode."""

    name: str
    kind: Literal["box", "discrete", "multi_discrete", "multi_binary"]
    dtype: str
    shape: tuple[int, ...]
    low: list[float]
    high: list[float]

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of one tensor in bytes."""
        return self.size * np.dtype(self.dtype).itemsize

    @cached_property
    def choices(self) -> list[int]:
        """The number of values that each element of a discrete tensor can take."""
        low, high = self.bounds()
        return [int(count) for count in (high - low + 1).ravel()]

    def bounds(self) -> tuple[Array, Array]:
        """Returns the lower and the upper bounds, each in the tensor's shape."""
        return np.resize(self.low, self.shape), np.resize(self.high, self.shape)

    def check(self, batch: Array, count: int) -> None:
        """Raises `SetupError` if the batch is not `count` tensors of this shape."""
        if batch.shape != (count, *self.shape):
            raise SetupError(
                f"The tensor {self.name!r} has shape {batch.shape}, "
                f"but {(count, *self.shape)} was due."
            )

    def __str__(self) -> str:
        if self.kind == "discrete":
            return f"Discrete({self.choices[0]})"
        if self.kind == "multi_discrete":
            return f"MultiDiscrete({self.choices})"
        return f"{'Box' if self.kind == 'box' else 'MultiBinary'}{self.shape}"


class Spaces(Model):
    """What a policy sees and does in an environment."""

    observations: list[TensorSpec] = Field(min_length=1)
    action: TensorSpec
    action_mask: bool = False

    @property
    def is_dict(self) -> bool:
        """Whether the observation is a dictionary of named tensors."""
        return [spec.name for spec in self.observations] != [OBSERVATION]

    def check(self, observations: Arrays, count: int) -> None:
        """Raises `SetupError` if the observations are not those of `count` episodes."""
        for spec in self.observations:
            if spec.name not in observations:
                raise SetupError(f"The tensor {spec.name!r} is missing from the observations.")
            spec.check(observations[spec.name], count)

    def __str__(self) -> str:
        named = ", ".join(f"{spec.name}: {spec}" for spec in self.observations)
        observations = f"{{{named}}}" if self.is_dict else self.observations[0]
        return f"observations {observations} and actions {self.action}"


def check_rows(rows: Array, count: int) -> None:
    """Raises `SetupError` if the rows are not increasing indices among `count` episodes."""
    are_integers = rows.ndim == 1 and rows.dtype.kind == "i" and len(rows)
    if not (are_integers and 0 <= rows[0] <= rows[-1] < count and (rows[1:] > rows[:-1]).all()):
        raise SetupError(
            f"The tensor 'rows' should hold increasing integers from 0 to {count - 1}."
        )


class ActionDecoder:
    """Turns what a policy returns into actions that the environment accepts."""

    def __init__(self, spec: TensorSpec) -> None:
        self._spec = spec
        self._low, self._high = (bound.astype(spec.dtype) for bound in spec.bounds())
        self.is_choice = spec.kind in ("discrete", "multi_discrete")

    def are_scores(self, output: Array) -> bool:
        """Returns whether `output` holds a logit or a value for each choice, not the choices."""
        is_real = output.dtype.kind == "f"
        return self.is_choice and is_real and output.shape[1:] == (sum(self._spec.choices),)

    def from_scores(self, scores: Array, mask: Array | None) -> Array:
        """Returns the actions with the highest scores, among those that the mask allows."""
        if mask is not None:
            scores = np.where(mask, scores, -np.inf)
        if self._spec.kind == "discrete":
            best = scores.argmax(axis=1)
        else:
            groups = np.split(scores, np.cumsum(self._spec.choices)[:-1], axis=1)
            best = np.stack([group.argmax(axis=1) for group in groups], axis=1)
        return np.asarray(best.reshape(-1, *self._spec.shape) + self._low, dtype=self._spec.dtype)

    def from_values(self, output: Array) -> Array:
        """Returns a policy's output as actions, clipping real ones and checking discrete ones."""
        spec = self._spec
        if output.size != len(output) * spec.size:
            raise SetupError(
                f"The policy gives actions of shape {output.shape[1:]}, "
                f"but the environment takes {spec}."
            )
        output = output.reshape(-1, *spec.shape)
        if spec.kind == "box":
            return np.asarray(np.minimum(np.maximum(output, self._low), self._high), spec.dtype)
        invalid = (output < self._low) | (output > self._high) | (output % 1 != 0)
        if invalid.any():
            raise EpisodeError(f"The policy chose {output[invalid][0]}, which is outside {spec}.")
        return output.astype(spec.dtype)


class ActionRescaler:
    """Maps actions linearly from a policy's bounds, by default [-1, 1], to the environment's."""

    def __init__(self, policy_spec: TensorSpec | None, env_spec: TensorSpec) -> None:
        """Keeps both ranges, and refuses actions that are not a Box with finite bounds."""
        low, high = policy_spec.bounds() if policy_spec else (np.array(-1), np.array(1))
        bounds = [bound.astype(env_spec.dtype).ravel() for bound in env_spec.bounds()]
        policy_range = [bound.astype(env_spec.dtype).ravel() for bound in (low, high - low)]
        (self._low, self._high), (self._policy_low, self._policy_span) = bounds, policy_range
        if env_spec.kind != "box" or not np.isfinite([*np.ravel(bounds), *self._policy_span]).all():
            raise SetupError("rescale_actions needs Box actions with finite bounds.")

    def __call__(self, output: Array) -> Array:
        """Returns a batch of actions rescaled, or unchanged if their size is wrong."""
        if output.size != len(output) * self._low.size:
            # `ActionDecoder` has the message for it.
            return output
        share = (output.reshape(len(output), -1) - self._policy_low) / self._policy_span
        return np.asarray(self._low + share * (self._high - self._low))


def refuse_nan(output: Array, observations: Arrays) -> None:
    """Raises `EpisodeError` if a policy's output has a NaN, naming the likely cause."""
    if np.isnan(output).any():
        if all(np.isfinite(batch).all() for batch in observations.values()):
            raise EpisodeError("The policy returned NaN.")
        raise EpisodeError("The environment gave an observation that is NaN or infinite.")


def idle_action(spaces: Spaces, observations: Arrays | None = None) -> Array:
    """Returns a batch of one idle action: zeros within the bounds, or an allowed choice."""
    spec = spaces.action
    if spec.kind == "box":
        return np.asarray(np.clip(np.zeros(spec.shape), *spec.bounds()), spec.dtype)[None]
    return random_action(spec, (observations or {}).get(ACTION_MASK), np.random.default_rng(0))


def random_action(spec: TensorSpec, mask: Array | None, rng: np.random.Generator) -> Array:
    """Returns a batch of one uniformly random action, among those that the mask allows."""
    low, high = spec.bounds()
    if spec.kind == "box":
        is_bounded = np.isfinite(high - low)
        start, span = np.where(is_bounded, low, -1), np.where(is_bounded, high - low, 2)
        uniform = start + rng.random(spec.shape) * span
        return np.asarray(np.clip(uniform, low, high), spec.dtype)[None]
    scores = rng.random(sum(spec.choices))
    if mask is not None and mask.size == scores.size:
        scores += mask.ravel()
    return ActionDecoder(spec).from_scores(scores[None], None)
