"""Answers for the parent inside a script's process, so that it can take many steps in a row.

Switching between processes at every step empties the caches, which doubles the cost of a step.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.robot.scripts.harness.messages import Changes


def delayed_by_share(shares: Array, values: Array, previous: Array, last_result: Array) -> Array:
    """Returns the next values of a sequence that is delayed by these shares of a step.

    This is Thiran's all-pass filter of the first order. Linear interpolation would also smooth the
    actions, and so hide the shaking and many of the falls that a real delay causes.
    """
    filtered = previous + (1 - shares) / (1 + shares) * (values - last_result)
    return np.where(shares > 0, filtered, values)


@dataclass(frozen=True, kw_only=True)
class LastActionValues:
    """The values by which a script shows its last action to its networks."""

    elements: Array
    """The element of the action that each value shows."""
    scales: Array
    offsets: Array
    bound: float

    def restored(self, chosen: Array, given: Array) -> Array:
        """Returns the values for the `chosen` actions; NaN where those were `given` unchanged."""
        chosen, given = chosen.take(self.elements, -1), given.take(self.elements, -1)
        is_unchanged = chosen == given
        if self.bound < np.inf:
            chosen = np.minimum(np.maximum(chosen, -self.bound), self.bound)
        values: Array = self.scales * chosen + self.offsets
        values[is_unchanged] = np.nan
        return values


@dataclass(frozen=True)
class LastActionColumns:
    """The columns of one input that show a last action, with the age and the value of each."""

    columns: Array
    ages: Array
    values: Array


@dataclass(frozen=True, kw_only=True)
class ActionDelays:
    """Which of its earlier actions a script is given. Each array is (steps, elements)."""

    steps: Array
    """The step, counted from 1, whose action is taken; 0 for a zero action."""
    shares: Array
    """The further delay, as a share of a step."""
    last_action: LastActionValues
    inputs: list[dict[str, LastActionColumns]]
    """For each network, the inputs in which the policy's own last action is put back."""


@dataclass(kw_only=True)
class Pilot:
    """All that happens to one episode in each step, which must not depend on its state."""

    changes: dict[int, Changes]
    commands: list[list[float]] | None
    delays: ActionDelays | None
    _step: int = field(default=0, init=False)

    def answer(self, action: Array) -> tuple[Any, ...]:
        """Returns what the parent would answer to the actor's action in the coming step."""
        step, self._step = self._step, self._step + 1
        given = self._delay(self.delays, step, action).tobytes() if self.delays else None
        return given, self.commands[step] if self.commands else None, self.changes.get(step)

    def changed_inputs(self, network: int, inputs: Arrays) -> Arrays:
        """Returns those of a network's flat inputs that the parent would change."""
        changed = {}
        for name, shown in self.delays.inputs[network].items() if self.delays else ():
            restored = self._restored[np.maximum(self._step - shown.ages, 0), shown.values]
            changed[name] = values = inputs[name].copy()
            values[shown.columns] = np.where(np.isnan(restored), values[shown.columns], restored)
        return changed

    def _delay(self, delays: ActionDelays, step: int, action: Array) -> Array:
        """Keeps an action, and returns the one that the script is given."""
        if not step:
            self._chosen = np.zeros((len(delays.steps) + 1, len(action)))
            self._restored = np.full((len(self._chosen), len(delays.last_action.elements)), np.nan)
            self._taken = self._given = self._chosen[0]
            self._elements = np.arange(len(action))
        self._chosen[step + 1] = action
        previous, self._taken = self._taken, self._chosen[delays.steps[step], self._elements]
        self._given = delayed_by_share(delays.shares[step], self._taken, previous, self._given)
        self._restored[step + 1] = delays.last_action.restored(action, self._given)
        return np.asarray(self._given)


@dataclass(frozen=True)
class RunAhead:
    """Tells a live episode to take so many steps by itself, and then to send all their rows."""

    steps: int
    pilot: Pilot | None
    """Sent with the first step of the episode, and kept from then on."""
