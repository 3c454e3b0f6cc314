"""Runs a script's processes as episodes, and disturbs what its networks are given."""

import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.spaces import OBSERVATION, refuse_nan
from policyfuzz_services.robot.drawing import DrawnRobot
from policyfuzz_services.robot.episodes import RobotEpisodes
from policyfuzz_services.robot.scripts.environment.ahead import RecordedSteps
from policyfuzz_services.robot.scripts.environment.batch import ScriptBatch, blaming_episodes
from policyfuzz_services.robot.scripts.environment.delays import DelayFilter
from policyfuzz_services.robot.scripts.environment.survey import SurveyedScript
from policyfuzz_services.robot.terms.frames import ObservationFrame


class ScriptFrame(ObservationFrame):
    """The observation as a script builds it, with its history, and the inputs of its actor."""

    def __init__(self, survey: SurveyedScript) -> None:
        self.columns, actor = survey.columns, survey.outline.networks[-1]
        self.names, self.groups = self.columns.observation_names()
        self.term_sizes, self.layouts = [], {}
        inputs = self.columns.spans[-1]
        self.input_names = {name: name if len(inputs) > 1 else OBSERVATION for name in inputs}
        """The name by which another agent gets each input of the actor."""
        self._shapes = {
            known_as: tuple(size for size in actor.inputs[name].shape[1:] if size > 1) or (1,)
            for name, known_as in self.input_names.items()
        }

    @property
    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        return self._shapes


class ScriptEpisodes(RobotEpisodes):
    """The episodes of a script. Only values that a disturbance has changed are sent back to it."""

    batch: ScriptBatch
    _frame: ScriptFrame

    def __init__(self, batch: ScriptBatch, frame: ScriptFrame) -> None:
        """Starts the processes, and reads their first observations."""
        self._columns = columns = frame.columns
        count, outline = len(batch.steps), batch.setup.survey.outline
        self._action_type = np.result_type(np.float32, outline.actions.dtype)
        self._own_actions = np.zeros((count, outline.actions.shape[1]))
        sources, self._slots = np.unique([0, *columns.sources], return_inverse=True)
        self._slots = self._slots[1:]
        self._last_action_slots = sources.searchsorted(columns.last_action_sources)
        self._changes = np.full((count, columns.ages.max() + 1, len(sources)), np.nan)
        """A ring of the values that replace each source in recent steps; NaN where none does."""
        self._has_changes = False
        self._chosen: Array | None = None
        self._observation_filters: list[DelayFilter] = []
        self._filters_used = 0
        self._actor_inputs = {
            name: np.zeros((count, span.stop - span.start))
            for name, span in columns.spans[-1].items()
        }
        try:
            super().__init__(batch, frame)
        except BaseException:
            batch.close()
            raise

    def note_actions(self, rows: Array, actions: Array) -> None:
        """Keeps the policy's undisturbed actions, which its next observation may include."""
        batch, self._own_actions[rows] = self.batch, actions
        # Not if another agent acts, or if a job puts noise of its own on the actions.
        is_first_of_own = actions is self._chosen and not batch.steps.any()
        if is_first_of_own and self.rehearsal and batch.setup.can_run_ahead:
            batch.advance_recorded = RecordedSteps(batch, self.rehearsal).advance
        if batch.setup.knows_targets:
            super().note_actions(rows, actions)

    def present(self, rows: Array, observations: Arrays) -> Arrays:
        """Runs the networks before the actor on the disturbed values, and returns its inputs."""
        columns, frames = self._columns, observations[OBSERVATION]
        if frames is not self._frames:
            places = columns.disturbed - columns.observed[0]
            disturbed, steps = frames[:, places], self.batch.steps[rows] % self._changes.shape[1]
            episodes, changed = np.nonzero(disturbed != self._frames[:, places])
            slots = self._slots[columns.disturbed[changed]]
            self._changes[rows[episodes], steps[episodes], slots] = disturbed[episodes, changed]
            self._has_changes = True
        *encoders, actor = range(len(columns.spans))
        for network in encoders[columns.observed_network :]:
            self._call(rows, self._inputs(rows, network))
        seen, shapes = {}, self._frame.input_shapes
        for name, values in self._inputs(rows, actor).items():
            self._actor_inputs[name][rows], known_as = values, self._frame.input_names[name]
            seen[known_as] = values.astype(np.float32).reshape(len(rows), *shapes[known_as])
        return seen

    def own_actions(self, rows: Array) -> Array:
        """Runs the script's actor on the inputs that were presented last."""
        self._call(rows, inputs := {name: of[rows] for name, of in self._actor_inputs.items()})
        refuse_nan(actions := self.batch.live.actions[rows], inputs)
        self._chosen = np.asarray(actions, self._action_type)
        return self._chosen

    def take_whole_delay(self, steps: int) -> bool:
        """Returns false, since the filters delay by less than a step."""
        return False

    def delay_actions(self, rows: Array, columns: Array, substeps: Array) -> None:
        self.batch.delays.delay(rows, columns, substeps)

    def earlier_observations(self, rows: Array, columns: Array, substeps: Array) -> Arrays:
        """Returns the observations as delayed by part of a step, with a filter for each caller."""
        if self._filters_used == len(self._observation_filters):
            self._observation_filters.append(DelayFilter(*self._frames.shape))
        delay_filter = self._observation_filters[self._filters_used]
        self._filters_used += 1
        shares = substeps / self.per_step * (self.batch.steps[rows] > 0)
        delayed = delay_filter.apply(rows, shares[:, None], self._frames)
        return {OBSERVATION: delayed.astype(np.float32)}

    def _read_frames(self) -> Array:
        """Runs the networks before the observed one, and returns its inputs."""
        columns, rows = self._columns, self.batch.state.rows
        self._restore_last_actions(rows)
        for network in range(columns.observed_network):
            self._call(rows, self._inputs(rows, network))
        inputs = self._inputs(rows, columns.observed_network, only_newest=True)
        self._filters_used = 0
        return np.hstack(list(inputs.values())).astype(np.float32)

    def _restore_last_actions(self, rows: Array) -> None:
        """Begins the step's changes with the policy's own last action, where it was disturbed.

        The script keeps the action that it was given, but a real policy remembers what it chose.
        """
        columns, steps = self._columns, self.batch.steps[rows] % self._changes.shape[1]
        if self._has_changes:
            self._changes[rows, steps] = np.nan
        values = columns.last_action.restored(
            self._own_actions[rows], self.batch.delays.given[rows]
        )
        if not np.isnan(values).all():
            self._changes[rows[:, None], steps[:, None], self._last_action_slots] = values
            self._has_changes = True

    def _inputs(self, rows: Array, network: int, only_newest: bool = False) -> Arrays:
        """Returns a network's inputs as the script built them, with the changes so far."""
        columns, inputs = self._columns, {}
        for name, span in columns.spans[network].items():
            values = self.batch.live.inputs[network][name][rows]
            if self._has_changes:
                ages = columns.ages[span]
                steps = (self.batch.steps[rows, None] - ages) % self._changes.shape[1]
                changes = self._changes[rows[:, None], steps, self._slots[span]]
                values = np.where(np.isnan(changes) | (only_newest & (ages > 0)), values, changes)
            inputs[name] = values
        return inputs

    def _call(self, rows: Array, inputs: Arrays) -> None:
        """Runs the network at which these episodes wait, unless they have run ahead."""
        if self.batch.advance_recorded:
            return
        with blaming_episodes():
            self.batch.live.call(rows, inputs if self._has_changes else None)


class DrawnScript(DrawnRobot, ScriptEpisodes):
    """One episode of a script that can be drawn."""
