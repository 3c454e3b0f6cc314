"""Runs the episodes of many robots side by side in one `mujoco.batch.Batch`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import mujoco
import numpy as np
from mujoco.batch import Batch, SimulationError

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.environment import Episodes, Step, Substeps
from policyfuzz_services.domain.errors import EpisodeError
from policyfuzz_services.domain.randomness import EpisodeNoise, splitmix64
from policyfuzz_services.domain.records import Outcome
from policyfuzz_services.domain.robot import FALLEN_TILT
from policyfuzz_services.domain.spaces import OBSERVATION
from policyfuzz_services.simulation.environments.robot import signals, terrain
from policyfuzz_services.simulation.environments.robot.ground import ALL_GROUND_GROUPS
from policyfuzz_services.simulation.environments.robot.model import RobotModel
from policyfuzz_services.simulation.environments.robot.observations import (
    ObservationHistory,
    ObservationTerms,
)
from policyfuzz_services.simulation.environments.robot.scene import Scene
from policyfuzz_services.simulation.environments.robot.state import RobotState, rotate_vectors
from policyfuzz_services.simulation.physics import mujoco_warnings
from policyfuzz_services.simulation.physics.mujoco_contacts import UP

_DOWN = np.array([0.0, 0.0, -1.0])
_TRACKING_SPREAD = 0.25
_KEPT_TARGETS = limits.DISTURBANCES + 1


@dataclass(frozen=True, kw_only=True)
class RobotSetup:
    """The model, the observation terms and the settings that all episodes of one robot share."""

    robot: RobotModel
    terms: ObservationTerms
    scene: Scene
    horizon: int
    action_offset: Array
    action_scale: Array
    target_bounds: list[Array]
    """The lowest and the highest target of each joint; empty if targets are not clipped."""
    start_noise: float
    reads_sensors: bool
    counters: signals.ContactCounters


class RobotEpisodes(Episodes, Substeps):
    """A batch of robot episodes. Disturbances get their `Physics` first, and then it is `reset`."""

    step_signals: signals.StepSignals
    """The values at the end of the last step, from which signals are computed."""

    def __init__(self, setup: RobotSetup, commands: Array, seeds: Array) -> None:
        """Allocates the MuJoCo batch and the buffers for one episode per command."""
        self.setup, self.robot, self.scene = setup, setup.robot, setup.scene
        self.commands = commands
        count, joints, model = len(commands), len(self.robot.joints), self.robot.model
        mujoco_warnings.log_warnings()
        self.batch = batch = Batch(model, count, nthread=1)
        self.expanded: Arrays = {}
        """The fields of the model that disturbances have given a row for each episode."""
        self.terrain = terrain.Terrain(count, self.robot.stance)
        self.heights = HeightMeter(batch, self.robot, self.scene.has_terrain)
        origin = self.robot.stance.origin
        self.level_frames = terrain.LevelFrames(batch, origin) if self.scene.has_slope else None
        self.kicks: list[Callable[[], None]] = []
        """Each changes a velocity at the end of the reset, or of the coming step."""
        self.substeps, self.per_step = self, self.robot.decimation
        self.sensors = np.zeros((count, model.nsensordata))
        self._qpos, self._qvel, self._ctrl = batch.qpos, batch.qvel, batch.ctrl
        self._torques, self._sensors = batch.qfrc_actuator, batch.sensordata
        self._motions = (batch.cvel, batch.subtree_com) if self.scene.feet else ()
        self._needs_forces = np.repeat(
            model.sensor_needstage == mujoco.mjtStage.mjSTAGE_ACC.value, model.sensor_dim
        )
        self._seeds, self._steps = seeds, np.zeros(count, np.int64)
        self._last_actions = np.zeros((count, joints))
        self._history = ObservationHistory(setup.terms.layout, count)
        self._targets = np.tile(setup.action_offset, (count, _KEPT_TARGETS, 1))
        self._lags: Array | None = None
        self._late_controls = np.empty((count, self.per_step, model.nu))
        self._records: dict[object, Array] = {}
        self._is_recorded = False
        self._shaking_meter = cache(partial(signals.ShakingMeter, self.robot, count))
        self._nearest_fall, self._fell = np.full(count, np.inf), np.zeros(count)

    def reset(self) -> None:
        """Puts every robot in its start pose, applies the kicks at time 0, and sets `first`."""
        robot, rows = self.robot, np.arange(len(self.commands))
        batch, start, mocaps = self.batch, robot.start, slice(self.scene.own_mocaps)
        self._qpos[:], self._qvel[:], self._ctrl[:] = start.qpos, start.qvel, start.ctrl
        batch.act[:] = start.act
        batch.mocap_pos[:, mocaps] = start.mocap_pos[mocaps]
        batch.mocap_quat[:, mocaps] = start.mocap_quat[mocaps]
        self._ctrl[:, robot.motors] = self.setup.action_offset
        if self.scene.has_terrain:
            batch.mocap_quat[:, -terrain.TILE_COUNT :] = self.terrain.quaternion
            place = slice(robot.base_position, robot.base_position + 3)
            self._qpos[:, place] += self.terrain.start_heights()[:, None] * self.terrain.normal
        if noise := self.setup.start_noise:
            draws = EpisodeNoise(splitmix64(~self._seeds.astype(np.uint64)))
            shares = draws.uniform(rows, len(robot.joints))
            self._qpos[:, robot.positions] += noise * (2 * shares - 1)
        self._lay_tiles(rows)
        self._apply_kicks()
        self.batch.forward()
        self.sensors[:] = self._level_sensors(rows, self._sensors)
        self._state = self._make_state(rows, self._qpos[rows], self._qvel[rows], self.sensors[rows])
        self.first = self._make_step(np.zeros(len(rows), np.int8), np.zeros(len(rows)))

    def expand(self, field: str) -> Array:
        """Returns a field of the model with a row for each episode, for disturbances to change."""
        if field not in self.expanded:
            self.expanded[field] = self.batch.expand(field)
        return self.expanded[field]

    def note_actions(self, rows: Array, actions: Array) -> None:
        """Keeps the policy's undisturbed actions, which an observation may include."""
        self._last_actions[rows] = actions

    def present(self, rows: Array, observations: Arrays) -> Arrays:
        """Adds the observations to each episode's history, and returns the policy's input."""
        return {OBSERVATION: self._history.add(rows, observations[OBSERVATION])}

    def step(self, rows: Array, actions: Array) -> Step:
        """Turns actions into joint targets, simulates one policy step, and updates the signals."""
        setup, robot, steps = self.setup, self.robot, self._steps[rows]
        targets = setup.action_offset + setup.action_scale * actions
        if setup.target_bounds:
            targets = targets.clip(*setup.target_bounds)
        # From the start pose to the first target is no movement of the policy's.
        previous_targets = self._targets[rows, (steps - 1) % _KEPT_TARGETS]
        changes = (targets - previous_targets) * (steps > 0)[:, None]
        self._targets[rows, steps % _KEPT_TARGETS] = targets
        self._lay_tiles(rows)
        self._simulate_step(rows, targets)
        self._steps[rows] += 1
        # These are of the last physics step, and the next call on the batch overwrites them.
        torques = self._torques[rows[:, None], robot.velocities]
        motions = [field[rows] for field in (self._sensors, *self._motions)]
        self._apply_kicks()
        if setup.reads_sensors:
            self.batch.forward(rows, mujoco.mjtStage.mjSTAGE_VEL.value)
            sensors = np.where(self._needs_forces, motions[0], self._sensors[rows])
            self.sensors[rows] = self._level_sensors(rows, sensors)
        state = self._make_state(rows, self._qpos[rows], self._qvel[rows], self.sensors[rows])
        self._state = state
        self.step_signals = signals.StepSignals(
            rows=rows,
            state=state,
            torques=torques,
            torque_limits=self._torque_limits(rows),
            target_changes=changes,
            foot_speeds=partial(_foot_speeds, robot.base, self.scene.feet, *motions),
            sensors=motions[0],
            counters=setup.counters,
            shaking_meter=self._shaking_meter,
        )
        distances = np.minimum(FALLEN_TILT - state.tilt, state.height - robot.fallen_height)
        self._nearest_fall[rows] = np.minimum(self._nearest_fall[rows], distances)
        self._fell[rows] = fell = distances < 0
        if fell.any():
            mujoco_warnings.refuse_diverging_speeds(rows[fell], state.qvel[fell])
        ended = np.where(steps + 1 == setup.horizon, Outcome.PASS.value, Outcome.RUNNING.value)
        rewards = robot.step_seconds * np.exp(-(signals.speed_error(state) ** 2) / _TRACKING_SPREAD)
        return self._make_step(np.where(fell, Outcome.CRASH.value, ended).astype(np.int8), rewards)

    def extras(self) -> Arrays:
        """Returns each robot's distance from its start, whether it fell, and its fall margin."""
        place = slice(self.robot.base_position, self.robot.base_position + 2)
        moved = self._qpos[:, place] - self.robot.start_qpos[place]
        return {
            "distance": np.hypot(*moved.T),
            "fell": self._fell.copy(),
            "fall_margin": self._nearest_fall.copy(),
        }

    def delay_actions(self, rows: Array, columns: Array, substeps: Array) -> None:
        """Adds `substeps` physics steps of lag to these joints' targets in the coming step."""
        if self._lags is None:
            self._lags = np.zeros(self._last_actions.shape, np.int64)
        self._lags[rows[:, None], columns] += substeps[:, None]

    def earlier_observations(self, rows: Array, substeps: Array) -> Arrays:
        """Returns the observations from `substeps` physics steps ago, built from saved states."""
        self._is_recorded = True
        current, late = self._state, np.flatnonzero(substeps)
        if not (len(late) and self._records):
            return {OBSERVATION: self._frames}
        # A record holds the state after its physics step, and the sensors of before it.
        substeps_done = self.per_step - substeps[late]
        qpos, qvel = (self._records[name][late, substeps_done - 1] for name in ("qpos", "qvel"))
        sensors = self._level_sensors(rows[late], self._records["sensordata"][late, substeps_done])
        state = self._make_state(rows[late], qpos, qvel, sensors)
        state.time = current.time[late] - substeps[late] * self.robot.model.opt.timestep
        frames = self._frames.copy()
        frames[late] = self.setup.terms.frame(state)
        return {OBSERVATION: frames}

    def close(self) -> None:
        """Drops all attributes, so that the MuJoCo batch is freed at once."""
        # Its own references would keep the batch's memory until the garbage collector runs.
        vars(self).clear()

    def _simulate_step(self, rows: Array, targets: Array) -> None:
        """Sets the joints' targets, and runs the physics steps of one policy step."""
        batch, motors, lags = self.batch, self.robot.motors, self._lags
        self._ctrl[rows[:, None], motors] = targets
        try:
            if lags is None and not self._is_recorded:
                batch.step(rows, self.per_step)
            else:
                record = ("qpos", "qvel", "sensordata") if self._is_recorded else ()
                controls = self._delayed_controls(rows)
                self._records = batch.rollout(self.per_step, controls, record=record, ids=rows)
        except SimulationError as error:
            raise EpisodeError(f"MuJoCo failed: {batch.error(error.ids[0])}") from error
        if (counts := batch.warning[rows, :, 1]).any():
            mujoco_warnings.refuse_warnings(rows, counts)

    def _delayed_controls(self, rows: Array) -> Array | None:
        """Returns the controls for each physics step under action delays, or None with no delay."""
        if self._lags is None:
            return None
        lags, self._lags = self._lags[rows], None
        model, steps = self.robot.model, self._steps[rows, None]
        whole_steps, extra_substeps = np.divmod(lags, self.per_step)
        # Within one step a late target changes at most once.
        two_targets = np.repeat(self._ctrl[None, rows], 2, axis=0)
        switches = np.zeros((len(rows), 1, model.nu), np.int64)
        joints, motors = np.arange(lags.shape[1]), self.robot.motors
        for age, controls in enumerate(two_targets):
            slots = (steps - whole_steps - age) % _KEPT_TARGETS
            controls[:, motors] = self._targets[rows[:, None], slots, joints]
        switches[:, 0, motors] = extra_substeps
        # In a buffer that is kept, since memory of this size would come fresh from the system.
        controls = self._late_controls[: len(rows)]
        controls[:] = two_targets[0, :, None]
        is_before_switch = np.arange(self.per_step)[:, None] < switches
        np.copyto(controls, two_targets[1, :, None], where=is_before_switch)
        return controls

    def _apply_kicks(self) -> None:
        """Applies the velocity changes that are waiting."""
        while self.kicks:
            self.kicks.pop(0)()

    def _lay_tiles(self, rows: Array) -> None:
        """Moves the terrain's tiles to surround each robot's current position."""
        if self.scene.has_terrain:
            places = self.heights.centres(self._qpos[rows])
            self.batch.mocap_pos[rows, -terrain.TILE_COUNT :] = self.terrain.tiles(rows, places)

    def _level_sensors(self, rows: Array, sensors: Array) -> Array:
        """Returns sensor data as it would read on a real slope; unchanged if there is no slope."""
        return self.level_frames.level_sensors(rows, sensors) if self.level_frames else sensors

    def _make_state(self, rows: Array, qpos: Array, qvel: Array, sensors: Array) -> RobotState:
        """Returns the `RobotState` of these episodes, given their coordinates and sensor data."""
        gravity = self.expanded.get("opt.gravity")
        pull = self.robot.model.opt.gravity[None] if gravity is None else gravity[rows]
        strength = np.sqrt((pull * pull).sum(axis=1, keepdims=True))
        return RobotState(
            robot=self.robot,
            time=self._steps[rows] * self.robot.step_seconds,
            qpos=qpos,
            qvel=qvel,
            sensordata=sensors,
            down=np.where(strength > 0, pull / np.maximum(strength, 1e-300), _DOWN),
            height=self.heights.measure(rows, qpos),
            level=self.level_frames.poses(rows) if self.level_frames else None,
            command=self.commands[rows],
            last_action=self._last_actions[rows],
        )

    def _torque_limits(self, rows: Array) -> Array:
        """Returns each joint's torque limit, which shrinks if a disturbance weakens its motor."""
        robot = self.robot
        if (gains := self.expanded.get("actuator_forcerange")) is None:
            return robot.torque_limits
        by_joint = robot.model.jnt_actfrcrange[robot.joints]
        if (ranges := self.expanded.get("jnt_actfrcrange")) is not None:
            by_joint = ranges[rows[:, None], robot.joints]
        return robot.joint_torque_limits(gains[rows[:, None], robot.motors], by_joint)

    def _make_step(self, outcomes: Array, rewards: Array) -> Step:
        """Returns the `Step` with the observations of the current state."""
        self._frames = frames = self.setup.terms.frame(self._state)
        states = frames[:, : limits.STATE_SIZE]
        return Step(
            outcomes=outcomes, observations={OBSERVATION: frames}, states=states, rewards=rewards
        )


class HeightMeter:
    """Measures how high the trunk of each robot of a batch is above the ground."""

    def __init__(self, batch: Batch, robot: RobotModel, has_terrain: bool) -> None:
        self._batch, self._robot = batch, robot
        self._needs_rays = has_terrain or not robot.ground.is_planes
        self._geom_poses: tuple[Array, ...] = ()

    def expect_moved_geoms(self) -> None:
        """Makes later heights follow the ground's planes wherever a disturbance moves them."""
        self._geom_poses = (self._batch.geom_xpos, self._batch.geom_xmat)

    def centres(self, qpos: Array) -> Array:
        """Returns the point of each trunk whose height is measured."""
        pose, offset = qpos[:, self._robot.base_position :], self._robot.stance.offset
        if offset is None:
            return pose[:, :3]
        return np.asarray(pose[:, :3] + rotate_vectors(pose[:, 3:7], offset))

    def measure(self, rows: Array, qpos: Array) -> Array:
        """Returns the height of each robot's trunk above the ground beneath it."""
        ground, points = self._robot.ground, self.centres(qpos)
        if self._geom_poses:
            positions, rotations = self._geom_poses
            heights = ground.moved_plane_heights(points, positions[rows], rotations[rows])
        else:
            heights = ground.plane_heights(points)
        if self._needs_rays:
            below = self._batch.ray(points[:, None], -UP, ALL_GROUND_GROUPS, ids=rows)[0][:, 0]
            heights = np.where(below < 0, heights, np.minimum(heights, below))
            # A robot that has left the ground's edge falls once it is low enough.
            is_off = np.isinf(heights)
            heights[is_off] = points[is_off, 2] - self._robot.stance.origin[2]
        return heights


def _foot_speeds(
    base: int, feet: list[int], sensors: Array, motions: Array, centres: Array
) -> Array:
    """Returns how fast each foot slides at its strongest contact; 0 if it has none."""
    contacts = sensors[:, -4 * len(feet) :].reshape(len(sensors), -1, 4)
    arms = contacts[..., 1:] - centres[:, base, None]
    velocities = motions[:, feet, 3:] + np.cross(motions[:, feet, :3], arms)
    return np.asarray(np.hypot(velocities[..., 0], velocities[..., 1]) * (contacts[..., 0] > 0))
