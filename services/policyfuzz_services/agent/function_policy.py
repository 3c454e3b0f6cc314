"""Runs a policy that is a Python function or class."""

import sys
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import EpisodeError, SetupError, describe
from policyfuzz_services.domain.services import PolicyStart
from policyfuzz_services.domain.spaces import OBSERVATION, ActionDecoder, Spaces, refuse_nan


class FunctionPolicy:
    """A policy given as a function from one observation to one action.

    A class of such functions is instantiated once for each episode.
    """

    def __init__(self, target: Any, check: Callable[[Spaces], None] = lambda _: None) -> None:
        """Wraps a function or class. `check` raises for spaces that do not fit it."""
        self._check = check
        if not callable(target):
            raise SetupError(
                f"A policy in Python is a function or a class, not a {type(target).__name__}."
            )
        self._target = target

    def open(self, start: PolicyStart) -> "FunctionSession":
        """Starts a session for a batch of episodes."""
        self._check(start.spaces)
        return FunctionSession(self._target, start)


class FunctionSession:
    """Calls a Python policy once for each running episode of a batch."""

    def __init__(self, target: Any, start: PolicyStart) -> None:
        self._target = target
        self._instances: dict[int, Callable[[Any], Any]] = {}
        self._is_single_episode = len(start.seeds) == 1
        self._is_dict = start.spaces.is_dict
        self._spec = start.spaces.action
        self._actions = ActionDecoder(self._spec)

    def act(self, rows: Array, observations: Arrays) -> Array:
        """Returns the action for each episode in `rows`, given its observation."""
        # The policy gets copies, because the caller records these arrays.
        copies = {name: batch.copy() for name, batch in observations.items()}
        inputs: Iterable[Any] = copies.get(OBSERVATION, ())
        if self._is_dict:
            inputs = [{key: copies[key][index] for key in copies} for index in range(len(rows))]
        try:
            if isinstance(self._target, type):
                pairs = zip(rows.tolist(), inputs, strict=True)
                chosen = [self._instance_for(row)(observation) for row, observation in pairs]
            else:
                chosen = [self._target(observation) for observation in inputs]
        except Exception as error:
            raise EpisodeError(f"The policy raised {describe(error)}.") from error
        output = _as_float_array(chosen)
        # None converts to NaN.
        if output is None or output.size != len(rows) * self._spec.size or np.isnan(output).any():
            output = np.array([self._extract_action(returned) for returned in chosen])
            refuse_nan(output, observations)
        return self._actions.from_values(output)

    def close(self) -> None:
        """Drops the episodes' instances of the policy class."""
        self._instances.clear()

    def _extract_action(self, returned: Any) -> Array:
        """Returns the flat action in an array, a tensor or the pair that `predict` returns."""
        if returned is None:
            raise EpisodeError("The policy returned None instead of an action.")
        value, size = returned, self._spec.size
        if isinstance(returned, tuple) and len(returned) == 2:
            first, state = (_as_float_array(part) for part in returned)
            # Of two parts that both look like actions, either could be meant.
            is_state = state is None or state.size != size or isinstance(returned[1], tuple)
            if first is not None and first.size == size and is_state:
                value = first
        action = _as_float_array(value)
        if action is None or action.size != size:
            shape = "" if action is None else f" of shape {action.shape}"
            text = " ".join(repr(returned).split())
            raise SetupError(
                f"The policy returned the {type(returned).__name__} {text:.80}{shape}, but the "
                f"environment takes {self._spec}; return the action alone."
            )
        return action.ravel()

    def _instance_for(self, row: int) -> Callable[[Any], Any]:
        """Returns the instance of the policy class for one episode, and creates it on first use."""
        if row not in self._instances:
            torch = None if self._is_single_episode else sys.modules.get("torch")
            # New layers draw initial weights, which would look like state that the episodes share.
            with torch.random.fork_rng(devices=[]) if torch else nullcontext():
                self._instances[row] = self._target()
        return self._instances[row]


def _as_float_array(value: Any) -> Array | None:
    """Converts a value to a float64 array, or returns None if it is not an array of numbers."""
    if value is None:
        return None
    try:
        # A tensor may carry a gradient, or lie on a GPU.
        return np.array(value.tolist() if hasattr(value, "detach") else value, dtype=np.float64)
    except (TypeError, ValueError, RuntimeError):
        return None
