"""Lets each process of a script take many steps in a row, if all disturbances are known beforehand.

The disturbances are rehearsed on a spare batch, and each process gets the result as its `Pilot`.
The pipeline then runs as ever, on the steps that the processes have recorded.
"""

from collections.abc import Iterator

import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.environment import Rehearsal, Substeps
from policyfuzz_services.domain.errors import PolicyfuzzError, RestartError
from policyfuzz_services.robot.physics.disturbances import RobotPhysics
from policyfuzz_services.robot.scripts.environment.batch import ScriptBatch
from policyfuzz_services.robot.scripts.harness.messages import Changes
from policyfuzz_services.robot.scripts.harness.pilot import ActionDelays, Pilot

# Few at first, since the preflight stops many episodes there, and never so many that a robot goes
# on for long after its fall.
_FIRST_STEPS, _LATER_STEPS = 20, 40


class _RecordedDelays(Substeps):
    """Notes the delays of part of a step that a rehearsal asks for."""

    def __init__(self, per_step: int, shape: tuple[int, ...]) -> None:
        self.per_step, self.shares, self.step = per_step, np.zeros(shape), 0

    def delay_actions(self, rows: Array, columns: Array, substeps: Array) -> None:
        self.shares[rows[:, None], self.step, columns] = substeps[:, None] / self.per_step

    def earlier_observations(self, rows: Array, columns: Array, substeps: Array) -> Arrays:
        raise NotImplementedError("Disturbances of the observation are never rehearsed.")


class RecordedSteps:
    """The steps that the processes of a batch have taken ahead of the pipeline."""

    def __init__(self, batch: ScriptBatch, rehearsal: Rehearsal) -> None:
        self._live, self._setup = batch.live, batch.setup
        self._pilots = dict(enumerate(_rehearse(batch, rehearsal)))
        self._reports = np.empty((_LATER_STEPS, *self._live.table.shape))
        self._step = self._first = self._end = 0

    def advance(self, rows: Array) -> None:
        """Shows the next step of these episodes, after running them further if need be."""
        if self._step == self._end:
            steps = _LATER_STEPS if self._step else _FIRST_STEPS
            steps = min(steps, self._setup.horizon - self._step)
            self._first, self._end = self._step, self._step + steps
            try:
                for row in rows.tolist():
                    pilot = self._pilots.pop(row, None)
                    self._reports[:steps, row] = self._live.run_ahead(row, steps, pilot)
            except PolicyfuzzError as error:
                # The script may have failed only after its episode was over, as after a fall.
                self._setup.can_run_ahead = False
                raise RestartError(str(error)) from error
        self._live.table[rows] = self._reports[self._step - self._first, rows]
        self._step += 1


def _rehearse(batch: ScriptBatch, rehearsal: Rehearsal) -> Iterator[Pilot]:
    """Yields a pilot for each episode of a batch, which has not taken a step yet."""
    setup, rows = batch.setup, np.arange(len(batch.steps))
    spare = ScriptBatch(setup, batch.amounts, rows)
    shape = (len(rows), setup.horizon, batch.live.actions.shape[1])
    delays, taken = _RecordedDelays(setup.robot.decimation, shape), np.zeros(shape, np.int32)
    commands, changes = np.zeros((*shape[:2], 3)), [dict[int, Changes]() for _ in rows]
    disturb = rehearsal(RobotPhysics(spare, rows), delays)
    # The processes have had these at their start.
    spare.take_changes(rows)
    for step in range(setup.horizon):
        delays.step = step
        # Each action is the number of its step, so what comes back says which one is taken.
        taken[:, step] = disturb(np.full(shape[::2], step + 1, np.float32))
        commands[:, step] = spare.commands.values
        for row, change in spare.take_changes(rows).items():
            changes[row][step] = change
    spare.close()
    columns, own_steps = setup.survey.columns, np.arange(1, setup.horizon + 1)[:, None]
    for row in rows.tolist():
        late = ActionDelays(
            steps=taken[row],
            shares=delays.shares[row],
            last_action=columns.last_action,
            inputs=columns.last_action_columns,
        )
        yield Pilot(
            changes=changes[row],
            commands=commands[row].tolist() if setup.gives_commands else None,
            delays=late if late.shares.any() or (late.steps != own_steps).any() else None,
        )
