"""Evaluates a declared adapter on the states of a trace, with the code that campaigns run."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.input_space import Varying
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.robot.batch import RobotBatch
from policyfuzz_services.robot.files import store_motion, store_scene
from policyfuzz_services.robot.scripts.trace import Trace
from policyfuzz_services.robot.setup import RobotSetup
from policyfuzz_services.robot.spec import ROBOT, SPEED_COMMANDS, RobotSpec
from policyfuzz_services.robot.state import RobotState
from policyfuzz_services.robot.tasks.tracking.spec import START_FRAME
from policyfuzz_services.robot.terms.frames import ObservationFrame, ObservationHistory
from policyfuzz_services.runtime.user_code import CodeAccess


def load_setup(spec: RobotSpec, agent: Path | None = None) -> RobotSetup:
    """Sets a robot up from the files that its keys name. The file `agent` may hold its motion."""
    files: list[bytes] = []

    def keep(data: bytes) -> str:
        """Keeps a packed file, and returns its place in the form of a hash."""
        files.append(data)
        return f"{len(files):064x}"

    spec = store_motion(store_scene(spec, keep), agent, keep)
    motion = files[1] if files[1:] else None
    return RobotSetup(EnvironmentSpec(name=ROBOT, robot=spec), spec, files[0], motion, CodeAccess())


def new_batch(setup: RobotSetup, count: int) -> RobotBatch:
    """Returns a batch that is not yet reset, in which all that could vary is 0."""
    amounts = {
        name: np.full(count, 0.0 if isinstance(amount, Varying) else amount)
        for name, amount in setup.amounts.items()
    }
    return RobotBatch(setup, amounts, np.zeros(count, np.int64))


def first_steps(trace: Trace, count: int) -> Trace:
    """Returns the first `count` policy steps of a trace."""
    if count >= len(trace.actions):
        return trace

    def cut(arrays: Arrays, length: int = count) -> Arrays:
        """Returns the first rows of each array."""
        return {name: values[:length] for name, values in arrays.items()}

    return replace(
        trace,
        networks=[replace(n, inputs=cut(n.inputs), outputs=cut(n.outputs)) for n in trace.networks],
        actions=trace.actions[:count],
        commands=None if trace.commands is None else trace.commands[:count],
        at_calls=cut(trace.at_calls),
        before_substeps=cut(trace.before_substeps, trace.substep_of_call[count]),
        substep_of_call=trace.substep_of_call[:count],
    )


def joint_torques(model: Any, qpos: Array, qvel: Array, ctrl: Array, limited: bool = True) -> Array:
    """Returns the torque of a model's joint actuators on each degree of freedom, for each row.

    With `limited` off, the model's ranges of controls and of forces are passed over.
    """
    motors = np.flatnonzero(model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT.value)
    joints, gears = model.actuator_trnid[motors, 0], model.actuator_gear[motors, 0]
    dofs, ctrl = model.jnt_dofadr[joints], ctrl[:, motors]
    if limited and not model.opt.disableflags & mujoco.mjtDisableBit.mjDSBL_CLAMPCTRL.value:
        ctrl = _clip(ctrl, model.actuator_ctrlrange[motors], model.actuator_ctrllimited[motors])
    has_bias = model.actuator_biastype[motors] == mujoco.mjtBias.mjBIAS_AFFINE.value
    constant, by_angle, by_speed = model.actuator_biasprm[motors, :3].T * has_bias
    forces = model.actuator_gainprm[motors, 0] * ctrl + constant
    forces += gears * (by_angle * qpos[:, model.jnt_qposadr[joints]] + by_speed * qvel[:, dofs])
    if limited:
        ranges = model.actuator_forcerange[motors]
        forces = _clip(forces, ranges, model.actuator_forcelimited[motors])
    torques = np.zeros_like(qvel)
    np.add.at(torques.T, dofs, (gears * forces).T)
    if limited:
        of_dofs = model.dof_jntid
        return _clip(torques, model.jnt_actfrcrange[of_dofs], model.jnt_actfrclimited[of_dofs])
    return torques


def script_torques(trace: Trace) -> Array:
    """Returns a script's torque on each degree of freedom, in each physics step of its policy."""
    first = trace.substep_of_call[0]
    qpos, qvel, ctrl, applied = (
        trace.before_substeps[name][first:] for name in ("qpos", "qvel", "ctrl", "qfrc_applied")
    )
    return np.asarray(joint_torques(trace.model, qpos, qvel, ctrl) + applied)


def steps_of_substeps(trace: Trace) -> Array:
    """Returns the policy step to which each physics step belongs, from the first call on."""
    ends = [*trace.substep_of_call, len(trace.before_substeps["qpos"])]
    return np.repeat(np.arange(len(trace.actions)), np.diff(ends))


class Replay:
    """What a robot's adapter computes on the states, the commands and the actions of a trace."""

    def __init__(self, setup: RobotSetup, trace: Trace) -> None:
        """Builds the states. The trace must come from a scene with the same joints."""
        self.setup, self.trace, self._robot = setup, trace, setup.robot
        self._rows = np.arange(len(trace.actions))
        self._actions = np.asarray(trace.actions, np.float64)
        if bounds := setup.spec.action_clip:
            self._actions = self._actions.clip(bounds[0], bounds[1])
        self._batch = new_batch(setup, len(self._rows))
        self._start = self._batch.reset()
        self._first_targets = self._start.joint_targets[0]
        self.state = self._state_at(self._batch, trace.at_calls["qpos"], trace.at_calls["qvel"])
        """The robot at each policy step, as one row each."""
        self.targets = self._follow_actions()
        """The joints' targets for the action of each policy step."""
        self.state.read_stale = self._stale_state
        if len(trace.before_substeps.get("ctrl", ())):
            self.state.last_substep["qfrc_actuator"][1:] = self.torques()[self._last_substeps[1:]]

    @cached_property
    def frame(self) -> ObservationFrame:
        """The adapter's terms, and the layout of each input."""
        return ObservationFrame(self.setup.spec, self._batch._make_state(self._rows[:1]))

    @cached_property
    def live_steps(self) -> int:
        """The number of policy steps that an episode would take before it failed or was over."""
        has_ended = np.zeros(len(self._rows), bool) | self.setup.task.is_over(self.state)
        for ending in self.setup.endings.values():
            has_ended |= ending(self.state) < 0
        # No ending is judged before the first action.
        return int(np.append(has_ended[1:], True).argmax()) + 1

    def inputs(self) -> Arrays:
        """Returns each of the policy's inputs with its history, flat, with a row for each step."""
        frames, row, inputs = self.frame.read(self.state), self._rows[:1], {}
        for name, layout in self.frame.layouts.items():
            history = ObservationHistory(layout, 1, frames.shape[1])
            inputs[name] = np.array([history.add(row, frame[None]).ravel() for frame in frames])
        return inputs

    def controls(self) -> Array:
        """Returns the `ctrl` of the adapter's model in each physics step from the first call on."""
        ctrl = np.tile(self._robot.start.ctrl, (len(self._rows) + 1, 1))
        ctrl[:, self._robot.motors] = np.vstack([self._first_targets, self.targets])
        steps = 1 + steps_of_substeps(self.trace)
        return np.asarray(ctrl[np.pad(steps, (self.setup.spec.target_delay, 0))[: len(steps)]])

    def torques(self) -> Array:
        """Returns the adapter's torques, in the layout of `script_torques`."""
        first, states = self.trace.substep_of_call[0], self.trace.before_substeps
        qpos, qvel = states["qpos"][first:], states["qvel"][first:]
        return joint_torques(self._robot.model, qpos, qvel, self.controls())

    def state_after(self, steps: int) -> RobotState:
        """Returns the robot so many policy steps after the trace, if its last targets remain."""
        batch, row = new_batch(self.setup, 1), self._rows[:1]
        batch.reset()
        for name in ("qpos", "qvel"):
            batch.physics.state(name)[:] = self.trace.before_substeps[name][-1]
        batch.physics.state("ctrl")[:] = self.controls()[-1]
        batch.physics.step(row, steps * self._robot.decimation)
        batch.steps[:] = len(self._rows) + steps
        return batch._make_state(row)

    @property
    def _last_substeps(self) -> Array:
        """The last physics step before each policy step, counted from the first call."""
        return np.asarray(self.trace.substep_of_call - self.trace.substep_of_call[0] - 1)

    def _state_at(self, batch: RobotBatch, qpos: Array, qvel: Array) -> RobotState:
        """Puts the rows of a batch into these coordinates, and returns their state."""
        trace, physics, robot = self.trace, batch.physics, self._robot
        physics.state("qpos")[:], physics.state("qvel")[:] = qpos, qvel
        if START_FRAME in self.setup.amounts:
            # An episode moves its motion to the scene's start, wherever the script has them both.
            shift = self._start.base_pose.position[:1] - self._script_start
            robot.base.translate(physics.state("qpos"), shift * [1, 1, 0])
        for name in {"mocap_pos", "mocap_quat"} & trace.at_calls.keys():
            own = trace.at_calls[name]
            physics.state(name)[:, : own.shape[1]] = own
        batch.steps[:] = self._rows
        batch.last_actions[1:] = self._actions[:-1]
        if trace.commands is not None:
            batch.commands.values[:, : len(SPEED_COMMANDS)] = trace.commands
        for keys in (term.parameters for term in self.setup.spec.terms if term.term == "phase"):
            threshold, speeds = (
                keys.get("zero_below") or 0.0,
                batch.commands.read(self._rows, SPEED_COMMANDS),
            )
            is_resting = np.linalg.norm(speeds, axis=1) <= threshold
            batch.commands.rests(threshold)[1:] = np.cumsum(is_resting)[:-1]
        physics.forward()
        state = batch._make_state(self._rows)
        if (sensors := trace.at_calls.get("sensordata")) is not None:
            # Those that need forces cannot be computed from a state, and are equally old here.
            state.last_substep["sensordata"][:, : sensors.shape[1]] = sensors
        return state

    @property
    def _script_start(self) -> Array:
        """The position of a free base at the script's first physics step."""
        if (first := self._robot.base.free_position) is None:
            return np.asarray(self._start.base_pose.position[0])
        states = self.trace.before_substeps.get("qpos", np.empty(0))
        qpos = states[0] if len(states) else self.trace.at_calls["qpos"][0]
        return np.asarray(qpos[first : first + 3])

    def _follow_actions(self) -> Array:
        """Returns the targets of all steps, and leaves each row with those that it observes."""
        batch, ring = self._batch, self._batch.targets._ring
        targets = np.empty((len(self._rows), len(self._robot.joints)))
        for step in self._rows.tolist():
            row = self._rows[step : step + 1]
            targets[step] = batch.targets.update(batch._make_state(row), self._actions[row])
            ring[step + 1 : step + 2] = ring[step]
        return targets

    def _stale_state(self) -> RobotState:
        """Returns the robot one physics step before each policy step."""
        calls, states = self.trace.substep_of_call, self.trace.before_substeps
        qpos, qvel = (self.trace.at_calls[name].copy() for name in ("qpos", "qvel"))
        if len(states.get("qpos", ())):
            earlier = calls[calls > 0] - 1
            qpos[calls > 0], qvel[calls > 0] = states["qpos"][earlier], states["qvel"][earlier]
        batch = new_batch(self.setup, len(self._rows))
        batch.reset()
        batch.targets = self._batch.targets
        state = self._state_at(batch, qpos, qvel)
        state.time = state.time - (calls > 0) * self._robot.model.opt.timestep
        state.last_substep["qfrc_actuator"] = self.state.last_substep["qfrc_actuator"]
        return state


def _clip(values: Array, ranges: Array, is_limited: Array) -> Array:
    """Returns columns of values, each within its range if it is limited."""
    return np.where(is_limited, values.clip(ranges[:, 0], ranges[:, 1]), values)
