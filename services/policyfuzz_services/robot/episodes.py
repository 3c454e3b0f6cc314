"""Runs a batch of robots as episodes: their observations, their endings and their rewards."""

import numpy as np

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.environment import Episodes, Step, Substeps
from policyfuzz_services.domain.records import Outcome
from policyfuzz_services.domain.spaces import OBSERVATION
from policyfuzz_services.physics import mujoco_warnings
from policyfuzz_services.robot.batch import RobotBatch
from policyfuzz_services.robot.setup import RobotSetup
from policyfuzz_services.robot.terms.endings import FALL, ending_margin_name
from policyfuzz_services.robot.terms.frames import ObservationFrame, ObservationHistory


def extra_names(setup: RobotSetup) -> list[str]:
    """Returns the names of the extras that a robot's episodes report."""
    fell = ["fell"] if FALL in setup.endings else []
    return ["distance", *fell, *map(ending_margin_name, setup.endings), *setup.task.extra_names]


class RobotEpisodes(Episodes, Substeps):
    """The episodes of a batch of robots, which is reset once the disturbances have prepared it."""

    _frames: Array
    """The frames of the present state: the true ones, until `sense` has added any errors."""

    def __init__(self, batch: RobotBatch, frame: ObservationFrame) -> None:
        """Resets the batch, and observes its start."""
        self.batch, self._frame, count = batch, frame, len(batch.steps)
        self.substeps, self.per_step = self, batch.robot.decimation
        self._histories = {
            name: ObservationHistory(layout, count, len(frame.names))
            for name, layout in frame.layouts.items()
        }
        self._least_margins = {name: np.full(count, np.inf) for name in batch.setup.endings}
        self._start_places = batch.reset().base_pose.position[:, :2].copy()
        self._end_places = self._start_places.copy()
        self.first = self._make_step(np.zeros(count, np.int8), np.zeros(count))

    def note_actions(self, rows: Array, actions: Array) -> None:
        """Keeps the policy's undisturbed actions, which an observation may include."""
        self.batch.last_actions[rows] = actions

    def sense(self, observations: Arrays) -> Arrays:
        """Returns the frames as the sensors give them, with the errors of their calibration."""
        state = self.batch.sensor_errors.sense(self.batch.state)
        if state is self.batch.state:
            return observations
        self._frames = self._frame.reread(state, self._frames, self._frame.measured)
        return {OBSERVATION: self._frames}

    def present(self, rows: Array, observations: Arrays) -> Arrays:
        """Adds the frames to each episode's history, and returns the policy's inputs."""
        frames = observations[OBSERVATION]
        return {name: history.add(rows, frames) for name, history in self._histories.items()}

    def step(self, rows: Array, actions: Array) -> Step:
        """Simulates one policy step, and decides which episodes fail or are over."""
        setup, state = self.batch.setup, self.batch.step(rows, actions)
        has_failed = np.zeros(len(rows), bool)
        for name, ending in setup.endings.items():
            margins, least = ending(state), self._least_margins[name]
            least[rows] = np.minimum(least[rows], margins)
            has_failed |= margins < 0
        if has_failed.any():
            mujoco_warnings.refuse_diverging_speeds(rows[has_failed], state.qvel[has_failed])
        self._end_places[rows] = state.base_pose.position[:, :2]
        is_over = (state.steps == setup.horizon) | setup.task.is_over(state)
        outcomes = np.where(has_failed, Outcome.CRASH.value, is_over * Outcome.PASS.value)
        return self._make_step(outcomes.astype(np.int8), setup.task.rewards(state))

    def extras(self) -> Arrays:
        """Returns the base's distance from its start, the endings' margins and the task's own."""
        extras = {"distance": np.hypot(*(self._end_places - self._start_places).T)}
        if FALL in self._least_margins:
            extras["fell"] = (self._least_margins[FALL] < 0).astype(np.float64)
        extras |= {ending_margin_name(n): least.copy() for n, least in self._least_margins.items()}
        return extras | self.batch.setup.task.extras(self.batch)

    def take_whole_delay(self, steps: int) -> bool:
        """Has the targets delayed, where a late action would not give the same as a late target.

        A late action would be added to a present angle, and a zero one would leave a moving start.
        """
        batch = self.batch
        if not (batch.robot.actions.is_relative.any() or batch.setup.task.starts_moving):
            return False
        batch.targets.keep_longer(steps)
        return True

    def delay_actions(self, rows: Array, columns: Array, substeps: Array) -> None:
        """Adds `substeps` physics steps of lag to these joints' targets in the coming step."""
        self.batch.targets.delay(rows, columns, substeps)

    def expect_jitter(self, steps: int) -> None:
        self.batch.targets.keep_longer(steps)

    def jitter_actions(self, rows: Array, columns: Array, substeps: Array) -> None:
        self.batch.targets.jitter(rows, columns, substeps)

    def earlier_observations(self, rows: Array, columns: Array, substeps: Array) -> Arrays:
        """Returns the frames from `substeps` physics steps ago, built from recorded states."""
        late, state = self.batch.earlier_state(substeps)
        if state is None:
            return {OBSERVATION: self._frames}
        frames = self._frames.copy()
        frames[late] = self._frame.reread(
            self.batch.sensor_errors.sense(state), frames[late], columns
        )
        return {OBSERVATION: frames}

    def close(self) -> None:
        if batch := vars(self).get("batch"):
            batch.close()
        # These episodes are their own `substeps`, and would wait for the garbage collector.
        vars(self).clear()

    def _read_frames(self) -> Array:
        """Returns the frames of the current state."""
        return self._frame.read(self.batch.state)

    def _make_step(self, outcomes: Array, rewards: Array) -> Step:
        """Returns the `Step` with the frames of the current state."""
        self._frames = frames = self._read_frames()
        states = frames[:, : limits.STATE_SIZE]
        return Step(
            outcomes=outcomes, observations={OBSERVATION: frames}, states=states, rewards=rewards
        )
