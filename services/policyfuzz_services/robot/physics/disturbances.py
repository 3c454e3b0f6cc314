"""The disturbances and signals of one robot of a batch."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from mujoco.batch import DATA_FIELDS, MODEL_FIELDS

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.physics import Only, Undo, Vector
from policyfuzz_services.physics.attributes import parse_path
from policyfuzz_services.physics.mujoco_contacts import ContactFriction
from policyfuzz_services.physics.mujoco_model import base_slide_axes
from policyfuzz_services.physics.mujoco_physics import (
    MujocoPhysics,
    chain_undos,
    slope_axis,
    velocity_changes,
)
from policyfuzz_services.robot.batch import Kick, RobotBatch
from policyfuzz_services.robot.scene.terrain import CONTACT_FIELDS

_PLAIN_MOTOR_FIELDS = {"actuator_gear", "actuator_ctrlrange"}
_POSE_FIELDS = {"geom_pos", "geom_quat", "body_pos", "body_quat"}


class RobotPhysics(MujocoPhysics):
    """The disturbances and signals of the robot in one row of a batch."""

    senses_slopes = True

    def __init__(self, robots: RobotBatch, row: int) -> None:
        """Presents one row of the batch as if it were a MuJoCo model with its data."""
        model = _RowView(robots.physics.model_field, MODEL_FIELDS, row)
        data = _RowView(robots.physics.state, DATA_FIELDS, row)
        super().__init__(SimpleNamespace(model=model, data=data))
        self._robots, self._row = robots, row
        self.signal_names = (*MujocoPhysics.signal_names, *robots.setup.readable_names)

    @property
    def layout(self) -> Any:
        """The model that the batch shares, for names, sizes and all else that never changes."""
        return self._robots.robot.model

    @property
    def base(self) -> int:
        """The id of the body at the root of the robot."""
        return self._robots.robot.base.body

    @property
    def trunk(self) -> int:
        """The id of the body that takes loads and pushes by default."""
        robot = self._robots.robot
        return robot.trunk if robot.object is None else robot.object

    @property
    def contact_friction(self) -> ContactFriction:
        """The object that reads and changes the friction of the robot's contacts."""
        return self._robots.robot.friction

    def geoms(self, only: Only) -> Array:
        """Returns the selected geoms' ids, with the terrain's tiles if the floor is selected."""
        robot, geoms = self._robots.robot, super().geoms(only)
        is_floor = robot.base.can_fall and robot.stance.floor in geoms
        return np.union1d(geoms, robot.ground.tiles) if is_floor else geoms

    @property
    def actuators(self) -> Mapping[str, list[int]]:
        """The ids of the actuators, under their own names and those of their joints."""
        return self._robots.robot.actuators

    @property
    def driven(self) -> Sequence[int]:
        """The id of the actuator of each element of the action."""
        return list(map(int, self._robots.robot.motors))

    def signal_of_all(self, path: Sequence[int | str]) -> Callable[[Array], Array]:
        """Returns a function that reads a robot's or MuJoCo's signal for many rows at once."""
        robots = self._robots
        if path[0] in MujocoPhysics.signal_names:
            field, index = self.locate(path)
            return lambda rows: getattr(robots.state, field)[:, index]
        read = robots.setup.signal_reader(path)
        return lambda rows: read(robots.state)

    def kick(self, velocity: Vector, after_reset: bool) -> None:
        """Queues a jump in the velocity of the object, or else the base, for the coming state."""
        robot = self._robots.robot
        axes = robot.base.slide_axes
        if robot.object is not None:
            axes = base_slide_axes(robot.model, robot.object)
        self._robots.kicks.append(Kick(self._row, velocity_changes(axes, velocity)))

    def set_attribute(self, path: str, value: Any) -> Undo:
        """Sets an attribute, and copies any changed contact setting from the floor to the tiles."""
        robot, steps = self._robots.robot, {step.text for step in parse_path(path)}
        if robot.has_stated_gains and steps & _PLAIN_MOTOR_FIELDS:
            raise SetupError(
                "The PD law has taken the place of the motors' gears and control ranges; to weaken "
                "a motor, use the kind `motor_strength`."
            )
        if steps & _POSE_FIELDS and robot.base.can_fall:
            self._robots.heights.expect_moved_geoms()
        undo = super().set_attribute(path, value)
        names = list(steps & {f"geom_{name}" for name in CONTACT_FIELDS})
        if not (names and self._robots.setup.scene.has_terrain):
            return undo
        field = getattr(self.root.model, names[0])

        def copy_floor_to_tiles() -> None:
            field[robot.ground.tiles] = field[robot.stance.floor]

        copy_floor_to_tiles()
        return chain_undos(undo, copy_floor_to_tiles)

    def tilt_gravity(self, angle: float, heading: float) -> Undo:
        """Tilts gravity as on a slope, whose heading is relative to the robot's at the start."""
        if self._robots.robot.base.can_fall:
            heading += self._robots.robot.stance.heading
        undo, frames = super().tilt_gravity(angle, heading), self._robots.level_frames
        if frames is None:
            return undo
        return chain_undos(frames.turn(self._row, slope_axis(heading), angle), undo)

    def set_constants(self) -> None:
        """Recomputes what MuJoCo derives from masses and geometry, for this episode alone."""
        self._robots.physics.set_constants([self._row])

    def set_command(self, changes: Mapping[str, float]) -> Undo:
        """Changes this episode's commanded velocities, and returns the undo."""
        command = self._robots.commands.values[self._row]
        before = command.copy()
        command[self._robots.commands.columns(list(changes))] = list(changes.values())
        return partial(np.copyto, command, before)

    def roughen(self, height: float, seed: int) -> Undo:
        """Adds `height` to the roughness of this episode's terrain, and returns the undo."""
        ground = self._robots.terrain
        ground.seeds[self._row] = seed
        return self._change_terrain(roughness=ground.roughness[self._row] + height)

    def add_steps(self, height: float, count: int, distance: float, depth: float) -> Undo:
        """Lays this episode's only flight of stairs, and returns the undo."""
        if self._robots.terrain.count[self._row]:
            raise SetupError("There can be only one flight of steps.")
        return self._change_terrain(rise=height, count=count, edge=distance, depth=depth)

    def _change_terrain(self, **changes: float) -> Undo:
        """Sets parameters of this episode's terrain, and returns the undo function."""

        def apply(values: Mapping[str, float]) -> None:
            """Writes the parameters into this episode's row of the terrain."""
            for name, value in values.items():
                getattr(self._robots.terrain, name)[self._row] = value

        before = {name: getattr(self._robots.terrain, name)[self._row] for name in changes}
        apply(changes)
        return partial(apply, before)


class _RowView:
    """Shows one row of a batch's fields as the attributes of a MuJoCo model or of its data."""

    def __init__(
        self, get: Callable[[str], Array], names: frozenset[str], row: int, prefix: str = ""
    ) -> None:
        vars(self).update(_get=get, _names=names, _row=row, _prefix=prefix)

    def __getattr__(self, name: str) -> Any:
        """Returns this row of the named field, or a nested view for `opt`."""
        members = vars(self)
        if name == "opt" and "opt.gravity" in members["_names"]:
            return _RowView(members["_get"], members["_names"], members["_row"], "opt.")
        if members["_prefix"] + name not in members["_names"]:
            raise AttributeError(name)
        return members["_get"](members["_prefix"] + name)[members["_row"]]

    def __setattr__(self, name: str, value: Any) -> None:
        """Writes this row of the named field. An assignment to `opt` itself is ignored."""
        if name != "opt":
            self._get(self._prefix + name)[self._row] = value

    def __dir__(self) -> list[str]:
        prefix = self._prefix
        return [name.removeprefix(prefix) for name in self._names if name.startswith(prefix)]
