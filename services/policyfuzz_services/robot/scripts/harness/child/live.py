"""The episode that waits for the parent at each policy step."""

import os
import sys
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.robot.scripts.harness.child import places
from policyfuzz_services.robot.scripts.harness.child.calls import NetworkCall
from policyfuzz_services.robot.scripts.harness.child.episode import PlannedEpisode
from policyfuzz_services.robot.scripts.harness.messages import TORQUE_SQUARES, Changes, LiveRequest
from policyfuzz_services.robot.scripts.harness.pilot import Pilot, RunAhead

if TYPE_CHECKING:
    from policyfuzz_services.robot.scripts.harness.child.control import Control

_FORCE_FIELDS = ("xfrc_applied", "qfrc_applied")
_STEPS_PER_CHECK = 16


class LiveEpisode(PlannedEpisode):
    """Reports each policy step, and makes the changes that the parent answers with."""

    def __init__(self, control: "Control", request: LiveRequest) -> None:
        super().__init__(control, request)
        self._stops, self._row = request.stops, np.zeros(request.report.size)
        self._fields, self._inputs, self._action, self._was_moved = request.report.split(self._row)
        self._squares, self._squared_steps = self._fields.pop(TORQUE_SQUARES, None), 0
        self._views: list[tuple[Array, Array]] = []
        """For each reported array of the data, its part of the row and the array itself."""
        self._scalars: list[str] = []
        self._changes = self._first_changes = request.changes
        self._written: dict[str, tuple[Array, Array, Array]] = {}
        """Each changed array of the model, with its changed places and their values."""
        self._forces: Arrays = {}
        """Added to the script's own for each physics step, since it may clear or set those."""
        self._own_forces: Arrays = {}
        self._kick: Array | None = None
        self._kick_substep = 0
        self._answer: tuple[Any, ...] | None = None
        self._pilot: Pilot | None = None
        self._steps_ahead, self._unsent_rows = 0, list[bytes]()
        self._qpos: Any = None
        self._qpos_left: bytes | None = None
        if sys.platform == "linux":
            # A message then does not interrupt the parent, which has more of them to send.
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        control.command.records_reads = False
        control.command.give(request.command)

    def before_step(self, model: Any) -> None:
        if self._qpos_left and self._qpos.tobytes() != self._qpos_left:
            self._was_moved[0] = 1
        if self._changes:
            self._make_changes(model, self._changes)
        if self._forces:
            for name, forces in self._forces.items():
                field = getattr(self.data, name)
                self._own_forces[name] = field.copy()
                field += forces

    def after_step(self) -> None:
        while self._own_forces:
            name, forces = self._own_forces.popitem()
            getattr(self.data, name)[...] = forces
        if self._squares is not None:
            self._squared_steps += 1
            squares = (self.data.qfrc_actuator + self.data.qfrc_applied) ** 2
            self._squares += (squares - self._squares) / self._squared_steps
        if self._kick is not None and self.substeps >= self._kick_substep:
            self.data.qvel += self._kick
            self._kick = None
        if self.calls:
            self._qpos_left = self._qpos.tobytes()

    def call_planned(self, call: NetworkCall, place: int, *, is_actor: bool) -> None:
        if not place:
            if self._written and not self.calls % _STEPS_PER_CHECK:
                self._keep_model_changed()
            self._read_state()
        for part, values in zip(self._inputs[place].values(), call.inputs.values(), strict=True):
            part[:] = values.ravel()
        changed = None
        if self._pilot:
            changed = self._pilot.changed_inputs(place, self._inputs[place])
        elif place in self._stops and self._answer is None:
            if isinstance(answer := self._report(), tuple):
                self._answer = answer
            else:
                changed = {name: np.frombuffer(values) for name, values in answer.items()}
        call.run(changed)
        if not is_actor:
            return
        self._action[:] = call.outputs[self.plan.action_output].ravel()
        self._squared_steps = 0
        (action, command, changes), self._answer = self._answer or self._report(), None
        if action is not None and action != self._action.tobytes():
            call.replace_output(self.plan.action_output, np.frombuffer(action))
        self.control.command.give(command)
        if changes:
            if self._changes:
                self._make_changes(self.data.model, self._changes)
            self._changes, self._kick_substep = changes, self.substeps + self.plan.decimation

    def _report(self) -> Any:
        """Sends the row and returns the parent's answer, or keeps it and returns the pilot's."""
        self._unsent_rows.append(self._row.tobytes())
        if not self._steps_ahead:
            self.control.link.send(b"".join(self._unsent_rows))
            self._unsent_rows.clear()
            if not isinstance(answer := self.control.receive(), RunAhead):
                return answer
            self._steps_ahead, self._pilot = answer.steps, answer.pilot or self._pilot
        assert self._pilot
        self._steps_ahead -= 1
        return self._pilot.answer(self._action)

    def _read_state(self) -> None:
        """Copies the reported fields of the data into the row."""
        data = self.data
        if not self.calls:
            self.stack, self._qpos = places.stack_of(sys._getframe()), data.qpos
            for name, part in self._fields.items():
                field = data.warning.number if name == "warning" else getattr(data, name)
                if isinstance(field, np.ndarray):
                    self._views.append((part.reshape(field.shape), field))
            self._scalars = [n for n in self._fields if np.isscalar(getattr(data, n))]
        for part, field in self._views:
            part[...] = field
        for name in self._scalars:
            self._fields[name][0] = getattr(data, name)
        if self._qpos_left and self._qpos.tobytes() != self._qpos_left:
            self._was_moved[0] = 1

    def _keep_model_changed(self) -> None:
        """Sees to it that the script does not undo a disturbance, which would then test nothing."""
        for path, (field, changed, values) in self._written.items():
            if np.array_equal(field[changed], values):
                continue
            if self.calls or not self._first_changes:
                self.control.fail(
                    f"overwrites {path} as it runs, which undoes a disturbance; remove that one."
                )
            # The script has gone on setting its model up after its first physics step.
            self._make_changes(self.data.model, replace(self._first_changes, data={}, kick=None))
            return

    def _make_changes(self, model: Any, changes: Changes) -> None:
        """Writes fields of the model and the data, and makes the kick if it is due."""
        for owner, fields in ((model, changes.model), (self.data, changes.data)):
            for path, values in fields.items():
                parent, _, name = path.rpartition(".")
                holder = attrgetter(parent)(owner) if parent else owner
                field = getattr(holder, name)
                if name in _FORCE_FIELDS:
                    self._forces[name] = np.reshape(values, field.shape)
                    if not self._forces[name].any():
                        del self._forces[name]
                elif isinstance(field, np.ndarray):
                    values = np.reshape(values, field.shape)
                    if owner is model:
                        changed = field != values
                        changed |= self._written[path][1] if path in self._written else False
                        self._written[path] = field, changed, values[changed]
                    field[...] = values
                else:
                    setattr(holder, name, type(field)(np.asarray(values).item()))
        if changes.set_constants:
            # This overwrites the state of the data that it is given.
            mujoco.mj_setConst(model, mujoco.MjData(model))
        if changes.kick is not None and self.substeps >= self._kick_substep:
            self.data.qvel += changes.kick
        elif changes.kick is not None:
            self._kick = changes.kick if self._kick is None else self._kick + changes.kick
        self._changes = self._qpos_left = None
