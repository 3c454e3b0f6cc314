"""The forces on a robot's links, their heights above the ground, and their time in the air.

A *link* is a body with all that are welded to it.
"""

import itertools
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.robot.rotations import last_axis_sums, norms, rotate_vectors
from policyfuzz_services.robot.state import RobotState

if TYPE_CHECKING:
    from policyfuzz_services.robot.scene.model import RobotModel

LINK_VALUES = ("clearance", "air_time", "impact_force")
_UP = np.array([0.0, 0.0, 1.0])
_TOUCHING_GAP = 0.001
# Rays start so far above a point, as a share of the robot's height, since it may be in the ground.
_RAY_LIFT = 0.3
# With one iteration, as many scenes for MJX have, a trotting robot's peak was 35 times too high.
_LEAST_ITERATIONS = 4
_RIM_POINTS, _MESH_DIRECTIONS = 48, 256


class Links:
    """The shapes and the force sensors of one robot's links, which are found when first needed."""

    def __init__(self, robot: "RobotModel") -> None:
        self._robot, self._model = robot, robot.model
        self._outlines: dict[int, tuple[Array, Array, Array]] = {}

    @cached_property
    def feet(self) -> list[int]:
        """The outermost links that have a foot or a wheel."""
        # Late, since the signals are listed without MuJoCo.
        from policyfuzz_services.robot.scene.contacts import body_geoms

        model = self._model
        geoms = np.setdiff1d(self._robot.ground.robot_geoms, body_geoms(self._robot))
        links = np.unique(model.body_weldid[model.geom_bodyid[geoms]])
        # An ankle may lie low enough to count as part of a foot, and yet never touch the ground.
        return list(np.setdiff1d(links, model.body_weldid[model.body_parentid[links]]).tolist())

    @cached_property
    def force_columns(self) -> dict[int, Array]:
        """The columns in `sensordata` of the contact forces on each link, as (bodies, 3)."""
        from policyfuzz_services.robot.scene.compiling import FORCE_SENSOR

        model, columns = self._model, dict[int, list[Array]]()
        for sensor in map(model.sensor, range(model.nsensor)):
            if sensor.name.startswith(FORCE_SENSOR):
                link = int(model.body_weldid[sensor.objid[0]])
                columns.setdefault(link, []).append(sensor.adr[0] + np.arange(3))
        return {link: np.array(of_link) for link, of_link in columns.items()}

    @cached_property
    def of_robot(self) -> list[int]:
        """The robot's own links that collide, without any object's."""
        roots = self._model.body_rootid
        driven = roots[self._model.jnt_bodyid[self._robot.joints]]
        return [link for link in self.force_columns if roots[link] in driven]

    def outline(self, link: int) -> tuple[Array, Array, Array]:
        """Returns the bodies, centres and radii of spheres that outline what touches the ground."""
        if link not in self._outlines:
            model, geoms = self._model, self._robot.ground.robot_geoms
            geoms = geoms[model.body_weldid[model.geom_bodyid[geoms]] == link]
            if not len(geoms):
                raise SetupError(
                    f"No geom of {self._robot.body_names[link]!r} can touch the ground; the feet "
                    f"are {', '.join(self._robot.body_names[foot] for foot in self.feet):.300}."
                )
            bodies, centres, radii = [], [], []
            for geom in geoms:
                points, radius = _geom_outline(model, geom)
                centres.append(model.geom_pos[geom] + rotate_vectors(model.geom_quat[geom], points))
                bodies += [model.geom_bodyid[geom]] * len(points)
                radii += [radius] * len(points)
            self._outlines[link] = np.array(bodies), np.vstack(centres), np.array(radii)
        return self._outlines[link]


def read_link(state: RobotState, body: int, value: str) -> Array:
    """Returns one of the `LINK_VALUES` of the link that a body belongs to."""
    link = int(state.robot.model.body_weldid[body])
    if value == "impact_force":
        return impact_force(state, link)
    return clearance(state, link) if value == "clearance" else air_time(state, link)


def clearance(state: RobotState, link: int) -> Array:
    """Returns the least height of a link above the ground beneath it, in m; below 0 if sunk in."""
    if (key := f"clearance of {link}") not in state.values:
        stance = state.robot.stance
        bodies, centres, radii = state.batch.setup.links.outline(link)
        points = state.output("xpos")[:, bodies]
        points = points + rotate_vectors(state.output("xquat")[:, bodies], centres)
        lift, down = _RAY_LIFT * stance.height, np.tile(-_UP[:, None, None], (len(points), 1))
        origins = np.moveaxis(points + lift * _UP, -1, 0)
        heights = state.batch.heights.ray_distances(state, origins, down) - lift
        # Beyond the ground's edge, the level of the start stands for it.
        heights = np.where(np.isinf(heights), points[..., 2] - stance.origin[2], heights)
        state.values[key] = (heights - radii).min(axis=1)
    return state.values[key]


def air_time(state: RobotState, link: int) -> Array:
    """Returns the seconds since a link last touched the ground."""
    gap = _TOUCHING_GAP + state.robot.model.geom_margin[state.robot.ground.robot_geoms].max()
    gap += state.robot.model.geom_margin[state.robot.stance.floor]
    state.batch.setup.links.outline(link)

    def advance(now: RobotState, seconds: Array) -> Array:
        return np.where(clearance(now, link) > gap, seconds + now.robot.step_seconds, 0)

    return state.batch.memory.advanced(f"air time of {link}", state, (), advance)


def impact_force(state: RobotState, link: int) -> Array:
    """Returns the largest net contact force on a link in any physics step of this step, in N."""
    sensors = state.batch.substeps("sensordata", state)
    if (iterations := state.robot.model.opt.iterations) < _LEAST_ITERATIONS:
        raise SetupError(
            f"The scene limits the solver's iterations to {iterations}, which leaves contact "
            "forces far too large; set robot.solver.iterations to 10."
        )
    columns = state.batch.setup.links.force_columns
    if link not in columns:
        name = state.robot.body_names[link]
        raise SetupError(
            f"{name!r} does not move or has no geom that collides, so it has no impact."
        )
    return np.asarray(norms(last_axis_sums(sensors[..., columns[link].T])).max(axis=1))


def _geom_outline(model: Any, geom: int) -> tuple[Array, float]:
    """Returns the centres and the radius of spheres whose hull is a geom, in the geom's frame."""
    import mujoco

    size, kinds = model.geom_size[geom], mujoco.mjtGeom
    match kinds(model.geom_type[geom]):
        case kinds.mjGEOM_SPHERE:
            return np.zeros((1, 3)), float(size[0])
        case kinds.mjGEOM_CAPSULE:
            return np.outer([-1, 0, 1], size[1] * _UP), float(size[0])
        case kinds.mjGEOM_BOX:
            return np.array(list(itertools.product([-1, 1], repeat=3))) * size, 0.0
        case kinds.mjGEOM_CYLINDER:
            angles = np.linspace(0, 2 * np.pi, _RIM_POINTS, endpoint=False)
            rim = size[0] * np.column_stack([np.cos(angles), np.sin(angles), 0 * angles])
            return np.vstack([rim - size[1] * _UP, rim + size[1] * _UP]), 0.0
        case kinds.mjGEOM_ELLIPSOID:
            return _even_directions() * size, 0.0
    mesh = model.mesh(model.geom_dataid[geom])
    vertices = model.mesh_vert[mesh.vertadr[0] :][: mesh.vertnum[0]].astype(np.float64)
    return vertices[np.unique((vertices @ _even_directions().T).argmax(axis=0))], 0.0


def _even_directions() -> Array:
    """Returns unit vectors that cover the sphere evenly, along a Fibonacci spiral."""
    heights = np.linspace(-1, 1, _MESH_DIRECTIONS)
    angles, widths = np.pi * (3 - 5**0.5) * np.arange(len(heights)), np.sqrt(1 - heights**2)
    return np.column_stack([widths * np.cos(angles), widths * np.sin(angles), heights])
