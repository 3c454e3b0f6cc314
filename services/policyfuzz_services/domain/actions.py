"""Turns what a policy returns into actions that the environment accepts."""

import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import EpisodeError, SetupError
from policyfuzz_services.domain.spaces import TensorSpec


class Actions:
    def __init__(self, spec: TensorSpec) -> None:
        self._spec = spec
        self._low, self._high = (bound.astype(spec.dtype) for bound in spec.bounds())
        self.is_choice = spec.kind in ("discrete", "multi_discrete")

    def are_scores(self, output: Array) -> bool:
        """Whether `output` holds a logit or a value for each choice, rather than the choices."""
        return (
            self.is_choice
            and output.dtype.kind == "f"
            and output.shape[1:] == (sum(self._spec.choices),)
        )

    def from_scores(self, scores: Array, mask: Array | None) -> Array:
        if mask is not None:
            scores = np.where(mask, scores, -np.inf)
        if self._spec.kind == "discrete":
            best = scores.argmax(axis=1)
        else:
            groups = np.split(scores, np.cumsum(self._spec.choices)[:-1], axis=1)
            best = np.stack([group.argmax(axis=1) for group in groups], axis=1)
        return np.asarray(best.reshape(-1, *self._spec.shape) + self._low, dtype=self._spec.dtype)

    def from_values(self, output: Array) -> Array:
        spec = self._spec
        if output.size != len(output) * spec.size:
            raise SetupError(
                f"The policy gives actions of shape {output.shape[1:]}, "
                f"but the environment takes {spec}."
            )
        output = output.reshape(-1, *spec.shape)
        if spec.kind == "box":
            return np.asarray(np.minimum(np.maximum(output, self._low), self._high), spec.dtype)
        wrong = (output < self._low) | (output > self._high) | (output % 1 != 0)
        if wrong.any():
            raise EpisodeError(f"The policy chose {output[wrong][0]}, which is outside {spec}.")
        return output.astype(spec.dtype)


class Rescaling:
    """Maps actions linearly from a policy's bounds, by default [-1, 1], to the environment's."""

    def __init__(self, own: TensorSpec | None, due: TensorSpec) -> None:
        self._low, self._high = (bound.astype(due.dtype).ravel() for bound in due.bounds())
        low, high = own.bounds() if own else (np.array(-1), np.array(1))
        self._own_low, self._own_span = (x.astype(due.dtype).ravel() for x in (low, high - low))
        if due.kind != "box" or not np.isfinite([*self._low, *self._high, *self._own_span]).all():
            raise SetupError("rescale_actions needs Box actions with finite bounds.")

    def __call__(self, output: Array) -> Array:
        if output.size != len(output) * self._low.size:
            # `Actions` has the message for it.
            return output
        share = (output.reshape(len(output), -1) - self._own_low) / self._own_span
        return np.asarray(self._low + share * (self._high - self._low))


def refuse_nan(output: Array, observations: Arrays) -> None:
    if np.isnan(output).any():
        if all(np.isfinite(batch).all() for batch in observations.values()):
            raise EpisodeError("The policy returned NaN.")
        raise EpisodeError("The environment gave an observation that is NaN or infinite.")
