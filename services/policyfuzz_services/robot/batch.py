"""A batch of simulated robots: their start, and one step from actions to the next state."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.physics import Rows
from policyfuzz_services.domain.randomness import EpisodeNoise, splitmix64
from policyfuzz_services.robot.physics.backend import MujocoBackend
from policyfuzz_services.robot.rotations import last_axis_sums
from policyfuzz_services.robot.scene.heights import HeightMeter
from policyfuzz_services.robot.scene.terrain import LevelFrames, Terrain
from policyfuzz_services.robot.sensors.errors import SensorErrors
from policyfuzz_services.robot.setup import RobotSetup
from policyfuzz_services.robot.state import RobotState
from policyfuzz_services.robot.terms.commands import Commands
from policyfuzz_services.robot.terms.memory import SignalMemory
from policyfuzz_services.robot.terms.shaking import ShakingMeter
from policyfuzz_services.robot.terms.targets import JointTargets

# What is recorded of the physics steps before the start, when no term has yet read anything.
_USUAL_OUTPUTS = ("sensordata", "xpos", "xquat", "cvel", "subtree_com")


@dataclass(frozen=True)
class Kick:
    """A jump in the velocities of one episode, by degree of freedom."""

    row: int
    changes: dict[int, float]


@dataclass(frozen=True)
class _Past:
    """The records of some physics steps, which began at `qpos` and `qvel` and led to `now`."""

    now: RobotState
    qpos: Array
    qvel: Array
    records: Arrays
    outputs_read: dict[str, None]

    def state(self, places: Array, done: Array) -> RobotState:
        """Returns the state of these rows of `now` when they had taken `done` of the steps."""
        now, records = self.now, self.records

        def read_output(name: str) -> Array:
            """Returns a recorded output, and notes that the next records need it too."""
            self.outputs_read[name] = None
            values = records[name][places, done] if name in records else now.output(name)[places]
            return np.asarray(values)

        # A record holds the state after its physics step, and the outputs of before it.
        last_substep = {name: values[places] for name, values in now.last_substep.items()}
        if "sensordata" in records:
            last_substep["sensordata"] = records["sensordata"][places, done]
        has_begun, lags = done[:, None] > 0, records["qpos"].shape[1] - done
        return RobotState(
            batch=now.batch,
            robot=now.robot,
            rows=now.rows[places],
            steps=now.steps[places],
            time=now.time[places] - lags * now.robot.model.opt.timestep,
            qpos=np.where(has_begun, records["qpos"][places, done - 1], self.qpos[places]),
            qvel=np.where(has_begun, records["qvel"][places, done - 1], self.qvel[places]),
            read_output=read_output,
            last_substep=last_substep,
            read_stale=partial(self.state, places, np.maximum(done - 1, 0)),
        )


class RobotBatch:
    """The robots of many episodes, which disturbances change before `reset` and between steps."""

    state: RobotState
    """The state after the reset, or of the episodes that took the last step."""

    def __init__(self, setup: RobotSetup, amounts: Arrays, seeds: Array) -> None:
        """Allocates one simulation for each seed. `amounts` has the setup's as columns."""
        self.setup, self.robot, self.amounts, self._seeds = setup, setup.robot, amounts, seeds
        count, robot = len(seeds), setup.robot
        self.physics = physics = MujocoBackend(robot.model, count)
        self.commands = Commands(setup.command_names, amounts)
        self.targets = JointTargets(robot, count)
        self.sensor_errors = SensorErrors(robot, physics, count)
        self.last_actions = np.zeros((count, len(robot.joints)))
        self.steps = np.zeros(count, np.int64)
        self.kicks: list[Kick] = []
        """The kicks that wait for the end of the reset, or of the coming step."""
        self.level_frames = None
        if setup.scene.has_slope:
            pivot = (
                robot.stance.origin if robot.base.can_fall else robot.start.xpos[robot.base.body]
            )
            self.level_frames = LevelFrames(physics, pivot)
        self._qpos, self._qvel, self._ctrl = map(physics.state, ("qpos", "qvel", "ctrl"))
        motions = ("cvel", "subtree_com") if setup.scene.feet else ()
        speeds = ("actuator_velocity",) if setup.has_torque_curve else ()
        self._last_substep = {
            name: physics.output(name).copy()
            for name in ("qfrc_actuator", "sensordata", *motions, *speeds)
        }
        self._outputs_read: dict[str, None] = {}
        self._is_recorded = self._has_stale_terms = any(term.stale for term in setup.spec.terms)
        self._records: Arrays = {}
        self._substeps: Arrays = {}

    @cached_property
    def terrain(self) -> Terrain:
        """The rough ground and the stairs of each episode."""
        return Terrain(len(self.steps), self.robot.stance)

    @cached_property
    def heights(self) -> HeightMeter:
        """The object that measures heights above the ground."""
        return HeightMeter(self.physics, self.robot.stance, self.setup.scene.has_terrain)

    @cached_property
    def shaking_meter(self) -> ShakingMeter:
        """The filters behind the signals of shaking."""
        return ShakingMeter(self.robot, self.start_state.joint_velocities)

    @cached_property
    def memory(self) -> SignalMemory:
        """What signals remember from one step to the next."""
        return SignalMemory(len(self.steps))

    def reset(self) -> RobotState:
        """Puts every robot at its start, applies the kicks at time 0, and returns the state."""
        physics, robot, setup, rows = (
            self.physics,
            self.robot,
            self.setup,
            np.arange(len(self.steps)),
        )
        for name in ("qpos", "qvel", "ctrl", "act"):
            physics.state(name)[:] = getattr(robot.start, name)
        mocaps = slice(setup.scene.own_mocaps)
        for name in ("mocap_pos", "mocap_quat"):
            physics.state(name)[:, mocaps] = getattr(robot.start, name)[mocaps]
        setup.starts.apply(physics, self.amounts)
        setup.task.place(self)
        angles = self._qpos[:, robot.positions]
        offsets = self.sensor_errors.calibrate_servos()
        self._ctrl[:, robot.motors] = self.targets.reset(angles, setup.task.starts_moving, offsets)
        if noise := setup.spec.start.noise:
            draws = EpisodeNoise(splitmix64(~self._seeds.astype(np.uint64)))
            shares = draws.uniform(rows, len(robot.joints))
            self._qpos[:, robot.positions] += noise * (2 * shares - 1)
        if setup.scene.has_terrain:
            physics.state("mocap_quat")[:, -self.terrain.tile_count :] = self.terrain.quaternion
            robot.base.translate(
                self._qpos, self.terrain.start_heights()[:, None] * self.terrain.normal
            )
            self._lay_tiles(self._make_state(rows))
            lifts = self.terrain.clearing_lifts(self._qpos, physics.state("mocap_pos"))
            robot.base.translate(self._qpos, lifts[:, None] * self.terrain.normal)
        if substeps := setup.spec.start.physics_steps:
            self.start_state = self.state = self._take_first_substeps(rows, substeps)
            return self.state
        self._apply_kicks()
        physics.forward()
        self._keep_last_substep(rows)
        self.start_state = self.state = self._make_state(rows)
        return self.state

    def step(self, rows: Array, actions: Array) -> RobotState:
        """Turns actions into targets, simulates one policy step, and returns the new state."""
        before = self.state
        if not np.array_equal(rows, before.rows):
            before = self._make_state(rows)
        self._ctrl[rows[:, None], self.robot.motors] = self.targets.update(before, actions)
        if self.setup.scene.has_terrain:
            self._lay_tiles(before)
        if late := self.setup.spec.target_delay:
            self.targets.delay(rows, np.arange(len(self.robot.joints)), np.full(len(rows), late))
        controls = self.targets.delayed_controls(rows, before.steps, self._ctrl)
        record = ("qpos", "qvel", *self._outputs_read) if self._is_recorded else ()
        fields = tuple(dict.fromkeys([*record, *self.setup.substep_fields]))
        self._substeps = self.physics.step(rows, self.robot.decimation, controls, fields)
        self._records = {name: self._substeps[name] for name in record}
        self.steps[rows] += 1
        self.commands.count_step(rows)
        self._keep_last_substep(rows)
        self._apply_kicks()
        self.state = self._state_after(before, self._records)
        return self.state

    def earlier_state(self, substeps: Array) -> tuple[Array, RobotState | None]:
        """Returns which rows of `state` have a lag in `substeps`, and their state that long ago.

        The first call starts the records, so there is no earlier state before the next step.
        """
        self._is_recorded = True
        late = np.flatnonzero(substeps)
        if not (len(late) and self._records):
            return late, None
        return late, self._past.state(late, self.robot.decimation - substeps[late])

    def substeps(self, name: str, state: RobotState) -> Array:
        """Returns `qvel` or a field of `last_substep` in each physics step that led to a state.

        The axes are (episodes, physics steps, values). A field is recorded once it has been asked
        for, which the set-up's trial of every signal does before any episode runs.
        """
        if not self.setup.sees_substeps:
            raise SetupError(
                "This needs every physics step, and a script is seen only at its policy's steps; "
                "use the adapter that policyfuzz init derives from the script."
            )
        self.setup.substep_fields[name] = None
        if name not in self._substeps:
            last = state.qvel if name == "qvel" else state.last_substep[name]
            return last[:, None].repeat(self.robot.decimation, axis=1)
        records = self._substeps[name]
        return records if state is self.state else records[self.state.rows.searchsorted(state.rows)]

    def mean_square_torques(self, state: RobotState) -> Array:
        """Returns each policy joint's mean square torque over the physics steps up to a state."""
        torques = self.substeps("qfrc_actuator", state)[..., self.robot.velocities].swapaxes(1, 2)
        return np.asarray(last_axis_sums(torques**2) / self.robot.decimation)

    def count_contacts(self, signal: str, state: RobotState) -> Array:
        """Returns the number of contacts that `ground_contacts` or `body_contacts` counts."""
        return self.setup.counters.count(signal, state.last_substep["sensordata"])

    def foot_slip(self, state: RobotState) -> Array:
        """Returns the fastest that a foot slides at its strongest contact, in m/s."""
        feet, fields = self.setup.scene.feet, state.last_substep
        contacts = fields["sensordata"][:, -4 * len(feet) :].reshape(len(state.rows), -1, 4)
        arms = contacts[..., 1:] - fields["subtree_com"][:, state.robot.base.root, None]
        velocities = fields["cvel"][:, feet, 3:] + np.cross(fields["cvel"][:, feet, :3], arms)
        speeds = np.hypot(velocities[..., 0], velocities[..., 1]) * (contacts[..., 0] > 0)
        return np.asarray(speeds.max(axis=1))

    def note_change(self, name: str, rows: Rows) -> None:
        """Receives the name of each field that a disturbance writes, and the episodes."""

    def close(self) -> None:
        """Drops all attributes, so that the simulations are freed at once."""
        # The states refer back to the batch, which would live until the garbage collector runs.
        vars(self).clear()

    def _take_first_substeps(self, rows: Array, substeps: int) -> RobotState:
        """Takes the physics steps that precede the first action, and returns the state."""
        if substeps > 1:
            self.physics.step(rows, substeps - 1)
        before = self._make_state(rows)
        record = ("qpos", "qvel", *_USUAL_OUTPUTS) if self._has_stale_terms else ()
        records = self.physics.step(rows, 1, record=record)
        self._keep_last_substep(rows)
        self._apply_kicks()
        return self._state_after(before, records)

    def _state_after(self, before: RobotState, records: Arrays) -> RobotState:
        """Returns the present state, which the recorded physics steps led to from `before`."""
        state = self._make_state(before.rows)
        if records:
            self._past = _Past(
                replace(state), before.qpos, before.qvel, records, self._outputs_read
            )
            places = np.arange(len(state.rows))
            done = np.full(len(places), records["qpos"].shape[1] - 1)
            state.read_stale = partial(self._past.state, places, done)
        return state

    def _make_state(self, rows: Array) -> RobotState:
        """Returns the present state of these episodes."""
        steps = self.steps[rows]
        return RobotState(
            batch=self,
            robot=self.robot,
            rows=rows,
            steps=steps,
            time=steps * self.robot.step_seconds,
            qpos=self._qpos[rows],
            qvel=self._qvel[rows],
            read_output=partial(self._read_output, rows),
            last_substep={name: values[rows] for name, values in self._last_substep.items()},
        )

    def _read_output(self, rows: Array, name: str) -> Array:
        """Returns a present output of MuJoCo's, and notes that delayed observations need it too."""
        self._outputs_read[name] = None
        return self.physics.current_output(name, rows)

    def _keep_last_substep(self, rows: Array) -> None:
        """Copies the outputs of the last physics step, which the next call would overwrite."""
        for name, values in self._last_substep.items():
            values[rows] = self.physics.output(name)[rows]

    def _apply_kicks(self) -> None:
        """Applies the kicks that are waiting."""
        for kick in self.kicks:
            self._qvel[kick.row, list(kick.changes)] += list(kick.changes.values())
        self.kicks.clear()

    def _lay_tiles(self, state: RobotState) -> None:
        """Moves the terrain's tiles to surround each robot."""
        tiles = self.terrain.tiles(state.rows, state.trunk_position)
        self.physics.state("mocap_pos")[state.rows, -self.terrain.tile_count :] = tiles
