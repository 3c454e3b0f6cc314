"""Observations and actions that arrive late, or not at all."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError, size_limit_error
from policyfuzz_services.domain.spaces import TensorSpec
from policyfuzz_services.rollout.disturbances.base import Parameter
from policyfuzz_services.rollout.disturbances.elementwise import (
    ActionDisturbance,
    Elementwise,
    ObservationDisturbance,
)

_DELAY = Parameter(least=0, most=limits.DELAY_STEPS, is_time=True, is_delay=True)


def newest_arrivals(delays: Array, per_step: int) -> Array:
    """Returns the age in steps of the newest packet that has arrived, at each substep of a step.

    One packet is sent at the start of each step. `delays` has theirs in substeps, with the axes
    (episodes, age, ...), and the result has the axes (episodes, substep, ...).
    """
    later_axes = (1,) * (delays.ndim - 2)
    sent = -per_step * np.arange(delays.shape[1]).reshape(-1, *later_axes)
    # A packet that comes after a newer one is dropped, so only the earliest arrival counts.
    earliest = np.minimum.accumulate(sent + delays, axis=1)
    substeps = np.arange(per_step).reshape(-1, *later_axes)
    return np.asarray((earliest[:, :, None] > substeps).sum(axis=1))


class _WithHistory(Elementwise):
    """The base class of disturbances that give an earlier observation or action.

    The history holds each episode's last `length` values, by their step modulo that length.
    """

    length = 1

    def prepare(self) -> None:
        """Allocates each episode's history, and refuses one that would be too large."""
        shape = (len(self.starts), self.length, self.elements.size)
        if (size := shape[1] * shape[2] * self.elements.dtype.itemsize) > limits.DELAY_BYTES:
            subject, remedy = "For one episode it would hold", "shorten it, or limit it with `only`"
            raise size_limit_error(subject, size, limits.DELAY_BYTES, remedy)
        self.history = np.zeros(shape, self.elements.dtype)
        self._starts_at_zero = self.noun == "action" and self.context.spaces.action.kind == "box"

    def takes(self, spec: TensorSpec) -> bool:
        """Returns true for any tensor but an action that has a mask."""
        return not (self.noun == "action" and self.context.spaces.action_mask)

    def advice(self) -> str:
        """Returns the end of a refusal, which says why a masked action cannot be repeated."""
        return " with a mask, which may forbid an earlier action"

    def start_history(self, rows: Array, values: Array) -> Array:
        """Fills the history of episodes at their first step, and returns their step numbers."""
        steps: Array = self.context.steps[rows]
        if not (self._starts_at_zero or steps.all()):
            self.history[rows[steps == 0]] = values[steps == 0, None]
        return steps


class _Delay(_WithHistory):
    """Gives the values from some time ago, in whole steps and physics substeps.

    The time is `by`, plus a fresh draw from 0 to `jitter` for each step's values.
    """

    parameters: ClassVar[Mapping[str, Parameter]] = {
        "by": _DELAY,
        "jitter": replace(_DELAY, refuses_too_short=True),
    }

    def prepare(self) -> None:
        """Splits each episode's delay into whole steps and substeps, and sizes the history."""
        self.per_step, self.has_jitter = self.context.substeps_per_step, "jitter" in self.given
        if self.has_jitter and not self.context.has_exact_substeps:
            raise SetupError(
                "A script observes and acts only once in each step, so its delays cannot vary by "
                "physics steps; leave out `jitter`, or use the adapter that policyfuzz init "
                "derives from the script."
            )
        self.delay_steps, self.delay_substeps = np.divmod(self.values["by"], self.per_step)
        longest = (self.values["by"] + self.values["jitter"]).max(initial=0)
        self.length = int(longest) // self.per_step + 1
        self.has_substep_delay = bool(self.delay_substeps.any())
        super().prepare()

    def disturb(self, rows: Array, values: Array) -> Array:
        """Adds the values to the history, and returns those from the delay's whole steps ago."""
        return self.recall(rows, values, self.delay_steps[rows])

    def recall(self, rows: Array, values: Array, ages: Array) -> Array:
        """Adds the values to the history, and returns those from `ages` steps ago."""
        steps = self.start_history(rows, values)
        self.history[rows, steps % self.length] = values
        return np.asarray(self.history[rows, (steps - ages) % self.length])

    def draw_jitter(self, rows: Array, ahead: int = 0) -> Array:
        """Draws the further substeps of delay for the coming step, or the one `ahead` later."""
        draws = self.noise.uniform(rows, 1)[:, 0] * (self.values["jitter"][rows] + 1)
        substeps: Array = draws.astype(np.int64)
        return substeps if self.is_constant else substeps * self.active(rows, ahead)


class _Dropout(_WithHistory):
    """Loses each step's values by chance, and then gives the last that arrived."""

    parameters: ClassVar[Mapping[str, Parameter]] = {"chance": Parameter(least=0, most=1)}

    def disturb(self, rows: Array, values: Array) -> Array:
        """Returns the latest values that arrived, after losing this step's by chance."""
        self.start_history(rows, values)
        is_lost = self.noise.uniform(rows, 1)[:, 0] < self.values["chance"][rows]
        if not self.is_constant:
            is_lost &= self.active(rows)
        latest = values.astype(self.history.dtype)
        latest[is_lost] = self.history[rows[is_lost], 0]
        self.history[rows, 0] = latest
        return latest


class ObservationDelay(ObservationDisturbance, _Delay):
    """Shows the policy an earlier observation, but never an older one than it saw last."""

    def prepare(self) -> None:
        """Draws the first steps' delays, since a step may show a moment of an earlier one."""
        super().prepare()
        if self.has_jitter:
            rows = np.arange(len(self.starts))
            self._lags = np.full((len(rows), self.length), -self.per_step)
            """The age in substeps of what this step and the next ones show."""
            for ahead in range(self.length - 1):
                self._plan_lag(rows, ahead)

    def disturb(self, rows: Array, values: Array) -> Array:
        """Returns the values delayed by any substeps first, and then by the whole steps."""
        if self.has_jitter:
            return self._with_jitter(rows, values)
        if self.has_substep_delay:
            values = self._earlier(rows, values, self._present(rows), self.delay_substeps[rows])
        return super().disturb(rows, values)

    def _with_jitter(self, rows: Array, values: Array) -> Array:
        """Keeps the moments of the last step that this or a later one shows; returns this one's."""
        planned = self._plan_lag(rows, self.length - 1)
        present = self._present(rows) if self.per_step > 1 else values
        if self.length == 1 and self.per_step > 1:
            return self._earlier(rows, values, present, planned[:, 0])
        steps, (whole, substeps) = self.context.steps[rows], np.divmod(planned, self.per_step)
        is_due = whole == np.arange(self.length)
        # A second pass serves the episodes in which two steps show moments of this one.
        while is_due.any():
            lags = np.where(is_due, substeps, 0).max(axis=1)
            moment = self._earlier(rows, values, present, lags) if lags.any() else values
            places, ahead = np.nonzero(is_due & (substeps == lags[:, None]))
            self.history[rows[places], (steps[places] + ahead) % self.length] = moment[places]
            is_due[places, ahead] = False
        return np.asarray(self.history[rows, steps % self.length])

    def _plan_lag(self, rows: Array, ahead: int) -> Array:
        """Draws the lag of the step that is `ahead` later, and returns the lags up to that step."""
        lags = self._lags[rows]
        drawn = self.values["by"][rows] + self.draw_jitter(rows, ahead)
        newest = np.minimum(drawn, lags[:, -1] + self.per_step)
        lags[:, :-1], lags[:, -1] = lags[:, 1:], newest
        self._lags[rows] = lags
        return np.asarray(lags)

    def _present(self, rows: Array) -> Array:
        """Returns the selected elements as the simulator gives them now."""
        return self._read(rows, np.zeros_like(rows))

    def _read(self, rows: Array, substeps: Array) -> Array:
        """Returns the selected elements as the simulator gave them so many substeps ago."""
        simulator, columns = self.context.substeps, self.elements.indices
        assert simulator
        return self.elements.take(simulator.earlier_observations(rows, columns, substeps))

    def _earlier(self, rows: Array, values: Array, present: Array, substeps: Array) -> Array:
        """Returns the values as they were so many substeps ago."""
        earlier = self._read(rows, substeps)
        # The difference keeps what the disturbances before this one have added.
        return np.where(substeps[:, None] > 0, earlier + (values - present), values)


class ActionDelay(ActionDisturbance, _Delay):
    """Gives the simulator an earlier action: the newest of those that have arrived."""

    def act(self, rows: Array, actions: Array) -> Array:
        """Delays the actions by whole steps, and has the simulator add the remaining substeps."""
        substeps, is_whole = self.context.substeps, self._is_left_to_simulator
        if substeps and (is_whole or self.has_substep_delay):
            delays = self.values["by"] if is_whole else self.delay_substeps
            substeps.delay_actions(rows, self.elements.indices, delays[rows] * self.active(rows))
            if self.has_jitter:
                substeps.jitter_actions(rows, self.elements.indices, self.draw_jitter(rows))
        return super().act(rows, actions) if self.length > 1 and not is_whole else actions

    def disturb(self, rows: Array, values: Array) -> Array:
        """Adds the actions to the history, and returns the newest that have arrived."""
        if not self.has_jitter:
            return super().disturb(rows, values)
        delays = self._delays[rows]
        newest = self.values["by"][rows] + self.draw_jitter(rows)
        self._delays[rows] = delays = np.column_stack([newest, delays[:, :-1]])
        return self.recall(rows, values, newest_arrivals(delays, per_step=1)[:, 0])

    @cached_property
    def _delays(self) -> Array:
        """The delays of each episode's recent actions in steps, with the newest first."""
        return np.repeat(self.values["by"][:, None], self.length, axis=1)

    @cached_property
    def _is_left_to_simulator(self) -> bool:
        """Whether the simulator holds back the whole steps too."""
        substeps = self.context.substeps
        if substeps and self.has_jitter:
            substeps.expect_jitter(self.length)
            return True
        return bool(substeps and self.length > 1 and substeps.take_whole_delay(self.length - 1))


class ObservationDropout(ObservationDisturbance, _Dropout):
    """Shows the policy the previous observation again when one is lost."""


class ActionDropout(ActionDisturbance, _Dropout):
    """Gives the simulator the previous action again when one is lost."""
