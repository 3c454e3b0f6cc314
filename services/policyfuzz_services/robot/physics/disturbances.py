"""The disturbances and signals of the robots of a batch."""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.physics import Amount, Number, Only, Rows, Vector
from policyfuzz_services.physics import mujoco_model
from policyfuzz_services.physics.attributes import AttributePath
from policyfuzz_services.physics.mujoco_contacts import ContactFriction
from policyfuzz_services.physics.mujoco_dc_motors import DcMotors
from policyfuzz_services.physics.mujoco_physics import MujocoPhysics, slope_axis
from policyfuzz_services.physics.mujoco_soft_ground import SoftGround
from policyfuzz_services.robot.batch import Kick, RobotBatch
from policyfuzz_services.robot.physics.fields import BatchFields
from policyfuzz_services.robot.scene.stability import unstable_joint
from policyfuzz_services.robot.scene.terrain import CONTACT_FIELDS
from policyfuzz_services.robot.sensors.errors import SensorErrors
from policyfuzz_services.robot.terms.commands import has_speed_commands

_PLAIN_MOTOR_FIELDS = {"actuator_gear", "actuator_ctrlrange"}
_POSE_FIELDS = {"geom_pos", "geom_quat", "body_pos", "body_quat"}
_DERIVE = "use the adapter that policyfuzz init derives from it"
_TILE_FIELDS = {f"geom_{name}" for name in CONTACT_FIELDS}


class RobotPhysics(MujocoPhysics):
    """The disturbances and signals of the robots in some rows of a batch."""

    senses_slopes = True

    def __init__(self, batch: RobotBatch, rows: Rows) -> None:
        super().__init__()
        self.rows, self._batch, self._robot = rows, batch, batch.robot
        self._fields, self.has_stated_gains = BatchFields(batch), batch.robot.has_stated_gains
        self.signal_names = (*MujocoPhysics.signal_names, *batch.setup.readable_names)

    def select(self, rows: Rows) -> "RobotPhysics":
        selected = copy.copy(self)
        selected.rows = rows
        return selected

    def read(self, name: str) -> Array:
        return self._fields.read(name, self.rows)

    def change(self, name: str, index: Any, function: Callable[[Any], Any]) -> None:
        self._fields.change(self.author, name, self.rows, index, function)

    def restore_fields(self, author: Hashable) -> None:
        self._fields.restore(author, self.rows)

    def set_constants(self) -> None:
        self._batch.physics.set_constants(np.atleast_1d(self.rows).tolist())

    @property
    def layout(self) -> Any:
        """The model that the batch shares, for names, sizes and all else that never changes."""
        return self._robot.model

    @property
    def default_body(self) -> int:
        """The id of the manipulated object, or else of the trunk if the base can move."""
        robot = self._robot
        if robot.object is not None:
            return robot.object
        return robot.trunk if self.layout.body_treeid[robot.base.body] >= 0 else robot.base.body

    @property
    def contact_friction(self) -> ContactFriction:
        return self._batch.setup.friction

    @property
    def sensor_errors(self) -> SensorErrors:
        """The errors of the sensors of all the batch's robots."""
        return self._batch.sensor_errors

    def geoms(self, only: Only) -> Array:
        """Returns the selected geoms' ids, with the terrain's tiles if the floor is selected."""
        robot, geoms = self._robot, super().geoms(only)
        is_floor = robot.base.can_fall and robot.stance.floor in geoms
        return np.union1d(geoms, robot.ground.tiles) if is_floor else geoms

    @property
    def actuators(self) -> Mapping[str, list[int]]:
        return self._robot.actuators

    @property
    def driven(self) -> Sequence[int]:
        return list(map(int, self._robot.motors))

    @property
    def is_speed_servo(self) -> Array:
        """Marks the scene's velocity actuators and the servos of the policy's wheels."""
        robot, is_servo = self._robot, super().is_speed_servo
        is_damped = self.layout.actuator_biasprm[robot.motors, 2] != 0
        is_servo[robot.motors] |= robot.wheels & is_damped
        is_servo[robot.motors] &= robot.actions.controls != "torque"
        return is_servo

    def check_motors_act(self) -> None:
        if self._robot.bypasses_motors:
            raise SetupError(f"The script drives its joints past their actuators; {_DERIVE}.")

    def check_stability(self) -> None:
        robot, model = self._robot, self._batch.physics.scratch_model(int(self.rows))
        # A model that is unstable by itself has a notice of its own.
        joint = unstable_joint(model, robot.start)
        if joint and not unstable_joint(robot.model, robot.start):
            raise SetupError(
                f"At its extreme the joint {joint!r} would shake only because the physics step of "
                f"{model.opt.timestep:g} s is too long for it; narrow the range, or shorten "
                "robot.timestep and raise robot.decimation."
            )

    def check_motor_lag(self, only: Only) -> None:
        if self._batch.setup.scene.lag_slots is None:
            raise SetupError(f"A script's model has no state for a lagging torque; {_DERIVE}.")
        if self.layout.opt.integrator == mujoco.mjtIntegrator.mjINT_RK4.value:
            raise SetupError("The integrator RK4 is unstable with a short lag; choose another one.")
        DcMotors(self, only).check()

    def lag_motors(self, seconds: Amount, only: Only) -> None:
        """Has MuJoCo filter the torques, from those of the last physics step on."""
        batch, motors = self._batch, DcMotors(self, only)
        slots, rows = batch.setup.scene.lag_slots, np.atleast_1d(self.rows)
        assert slots is not None
        motors.add_lag(seconds, slots)
        last = batch.state.last_substep["qfrc_actuator"][batch.state.rows.searchsorted(rows)]
        gears = self.read("actuator_gear")[motors.motors, 0].T
        batch.physics.state("act")[np.ix_(rows, slots[motors.motors])] = (
            last[:, motors.dofs] / gears
        )

    @property
    def soft_ground(self) -> SoftGround:
        return self._batch.setup.soft_ground

    def measure_softening(self, ground: SoftGround, sink: Number) -> Number:
        models = map(self._batch.physics.scratch_model, np.ravel(self.rows).tolist())
        factors = list(map(ground.softening, models, np.ravel(sink).tolist()))
        return np.reshape(factors, np.shape(sink))

    def signal(self, path: Sequence[int | str]) -> Callable[[], Array]:
        """Returns a function that reads a robot's or MuJoCo's signal in the running episodes."""
        batch = self._batch
        if path[0] in MujocoPhysics.signal_names:
            field, index = self.locate_signal(path)
            return lambda: getattr(batch.state, field)[:, index]
        read = batch.setup.signal_reader(path)
        return lambda: read(batch.state)

    def kick(self, velocity: Vector, after_reset: bool) -> None:
        """Queues a jump in the velocity of the object, or else the base, for the coming state."""
        body, axes = self._robot.base.body, self._robot.base.slide_axes
        if self._robot.object is not None:
            body = self._robot.object
            axes = mujoco_model.base_slide_axes(self.layout, body)
        self._batch.kicks.append(Kick(int(self.rows), self.velocity_changes(body, axes, velocity)))

    def attribute(self, path: str) -> Any:
        """Returns the field of MuJoCo's model or data, or the part of one, that `path` names."""
        name, index = self._fields.locate(path)
        return self.read(name)[index]

    def set_attribute(self, path: str, value: Any) -> None:
        """Sets a field, and copies any changed contact setting from the floor to the tiles."""
        robot, (name, index) = self._robot, self._fields.locate(path)
        if robot.has_stated_gains and name in _PLAIN_MOTOR_FIELDS:
            raise SetupError(
                "The PD law has taken the place of the motors' gears and control ranges; to weaken "
                "a motor, use the kind `motor_strength`."
            )
        if name in _POSE_FIELDS and robot.base.can_fall:
            self._batch.heights.expect_moved_geoms()
        self.change(name, index, lambda old: AttributePath(path).fit(value, old))
        if mujoco_model.affects_constants(path):
            self.refresh_constants()
        if name in _TILE_FIELDS and self._batch.setup.scene.has_terrain:
            self.assign(name, robot.ground.tiles, self.read(name)[robot.stance.floor])

    def tilt_gravity(self, angle: float, heading: float) -> None:
        """Tilts gravity as on a slope, whose heading is relative to the robot's at the start."""
        if self._robot.base.can_fall:
            heading += self._robot.stance.heading
        super().tilt_gravity(angle, heading)
        if frames := self._batch.level_frames:
            before = self.read("mocap_quat")[frames.mocap]
            origin, quaternion = frames.turned(before, slope_axis(heading), angle)
            self.assign("mocap_pos", frames.mocap, origin)
            self.assign("mocap_quat", frames.mocap, quaternion)

    def set_command(self, changes: Mapping[str, Number]) -> None:
        """Gives the named commands new values, and refuses one that the robot does not have."""
        spec, names = self._batch.setup.spec, self._batch.commands.names
        has_speeds = spec.task_name == "locomotion" or has_speed_commands(spec)
        known = names if has_speeds else list(spec.command)
        for name, value in changes.items():
            if name not in known:
                advice = suggest(name, known) if known else "it has none."
                raise SetupError(f"There is no command {name!r:.60} under robot.command; {advice}")
            self.assign("commands.values", names.index(name), value)

    def roughen(self, height: float, seed: int) -> None:
        """Adds `height` to the roughness of the terrain, whose bumps follow from `seed`."""
        self.assign("terrain.seeds", ..., seed)
        # A robot that may stay where it starts would otherwise never meet a bump.
        self.assign("terrain.has_flat_start", ..., self._batch.setup.spec.task_name == "locomotion")
        self.change("terrain.roughness", ..., lambda old: old + height)

    def add_steps(self, height: float, count: int, distance: float, depth: float) -> None:
        """Lays the only flight of stairs, which begins `distance` ahead of the robot."""
        if self.read("terrain.count").any():
            raise SetupError("There can be only one flight of steps.")
        flight = {"rise": height, "count": count, "edge": distance, "depth": depth}
        for name, value in flight.items():
            self.assign(f"terrain.{name}", ..., value)
