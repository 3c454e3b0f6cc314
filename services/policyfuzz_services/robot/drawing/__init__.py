"""Draws one robot, with arrows for pushes and kicks, and any reference motion as a ghost."""

import copy
import time
from collections import defaultdict
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import Step
from policyfuzz_services.domain.errors import CannotDrawError, WindowClosedError
from policyfuzz_services.physics.mujoco_model import base_body, base_slide_axes
from policyfuzz_services.robot.batch import Kick, RobotBatch
from policyfuzz_services.robot.drawing import appearance
from policyfuzz_services.robot.drawing.cameras import FollowingCamera, WorkspaceCamera
from policyfuzz_services.robot.drawing.ghost import Ghost
from policyfuzz_services.robot.episodes import RobotEpisodes
from policyfuzz_services.robot.scene import terrain
from policyfuzz_services.robot.terms.frames import ObservationFrame

_WIDTH, _HEIGHT = 480, 360
_ARROW_SECONDS = 0.4
_RED = np.array([0.9, 0.1, 0.1, 1], np.float32)
_TILES_SHOWN = 18
_BOX, _ARROW = mujoco.mjtGeom.mjGEOM_BOX, mujoco.mjtGeom.mjGEOM_ARROW
_UNTURNED = np.eye(3).ravel()
_GRID_COLOUR = np.array([0.3, 0.3, 0.3, 1], np.float32)
_GRID_LINES = 8


class Canvas:
    """A place to draw a robot, with its own copy of the scene as the file has it.

    The simulated scene has lost its groups and colours.
    """

    def __init__(self, scene: Any) -> None:
        self.model = copy.copy(scene)
        self.data = mujoco.MjData(self.model)
        appearance.make_readable(self.model, self.model.body_rootid[base_body(self.model)])

    def draw(self, robot: "DrawnRobot") -> Array:
        """Draws the robot in its current pose, and returns the RGB picture."""
        raise NotImplementedError


class OffScreenCanvas(Canvas):
    """A canvas that renders pictures for a video, with no screen."""

    def __init__(self, scene: Any) -> None:
        super().__init__(scene)
        self.model.vis.global_.offwidth, self.model.vis.global_.offheight = _WIDTH, _HEIGHT
        self.model.vis.quality.offsamples = 0
        self._renderer = mujoco.Renderer(self.model, _HEIGHT, _WIDTH)

    def draw(self, robot: "DrawnRobot") -> Array:
        """Renders the robot without shadows or reflections, and returns the RGB picture."""
        camera = mujoco.MjvCamera()
        robot.aim(camera)
        self._renderer.update_scene(self.data, camera)
        robot.decorate(self._renderer.scene)
        # They would take most of the time of a renderer with no GPU.
        for flag in (mujoco.mjtRndFlag.mjRND_REFLECTION, mujoco.mjtRndFlag.mjRND_SHADOW):
            self._renderer.scene.flags[flag] = False
        return np.asarray(self._renderer.render())

    def close(self) -> None:
        self._renderer.close()


class WindowCanvas(Canvas):
    """A canvas that shows the robot in MuJoCo's interactive viewer, in real time."""

    def __init__(self, scene: Any) -> None:
        """Opens MuJoCo's viewer, or raises `CannotDrawError`."""
        from mujoco import viewer

        super().__init__(scene)
        try:
            self._viewer = viewer.launch_passive(
                self.model, self.data, show_left_ui=False, show_right_ui=False
            )
        except RuntimeError as error:
            raise CannotDrawError(f"MuJoCo's viewer does not open: {error}") from error
        self._shown_at = 0.0

    def draw(self, robot: "DrawnRobot") -> Array:
        """Shows the robot in the viewer at real-time speed, and returns a dummy picture."""
        viewer = self._viewer
        if not viewer.is_running():
            raise WindowClosedError("The viewer was closed.")
        with viewer.lock():
            robot.aim(viewer.cam, is_steered=bool(self._shown_at))
            viewer.user_scn.ngeom = 0
            robot.decorate(viewer.user_scn)
        viewer.sync()
        time.sleep(max(0, self._shown_at + robot.robot.step_seconds - time.monotonic()))
        self._shown_at = time.monotonic()
        return np.zeros((1, 1, 3), np.uint8)

    def close(self) -> None:
        self._viewer.close()


class DrawnRobot(RobotEpisodes):
    """One robot's episode that can be drawn, with its terrain and arrows for pushes and kicks."""

    def __init__(self, batch: RobotBatch, frame: ObservationFrame, window: Canvas | None) -> None:
        self.robot, kicks = batch.robot, list(batch.kicks)
        super().__init__(batch, frame)
        self._canvas = window or OffScreenCanvas(batch.setup.scene.model)
        self._arrows: dict[int, tuple[Array, float]] = {}
        self._camera = (FollowingCamera if self.robot.base.can_fall else WorkspaceCamera)(batch)
        self._ghost = Ghost.of(batch, self._canvas.model)
        self._plain_floors = appearance.plain_floors(self._canvas.model)
        self._note_arrows(kicks)

    def step(self, rows: Array, actions: Array) -> Step:
        """Takes a step, and notes the arrows for its pushes and kicks."""
        kicks = list(self.batch.kicks)
        step = super().step(rows, actions)
        self._note_arrows(kicks)
        return step

    def picture(self) -> Array:
        """Copies the robot's pose to the canvas, and returns what the canvas draws."""
        data = self._canvas.data
        for name in ("qpos", "mocap_pos", "mocap_quat"):
            getattr(data, name)[:] = self.batch.physics.state(name)[0]
        mujoco.mj_fwdPosition(self._canvas.model, data)
        return self._canvas.draw(self)

    def close(self) -> None:
        """Releases the episode and an off-screen canvas. A window stays open."""
        if isinstance(self._canvas, OffScreenCanvas):
            self._canvas.close()
        super().close()

    def aim(self, camera: Any, is_steered: bool = False) -> None:
        """Points MuJoCo's camera at the robot. `is_steered` keeps the view that a person chose."""
        self._camera.aim(camera, self._canvas.model, self._canvas.data, is_steered)

    def decorate(self, scene: Any) -> None:
        """Adds a background, the terrain, a grid, the arrows and the ghost to a drawn scene."""
        scene.flags[mujoco.mjtRndFlag.mjRND_FOG] = not appearance.has_sky(self._canvas.model)
        if self.batch.setup.scene.has_terrain:
            self._add_tiles(scene)
        for floor in self._plain_floors:
            self._add_grid(scene, floor)
        for body, (vector, when) in self._arrows.items():
            if self.batch.state.time[0] - when <= _ARROW_SECONDS:
                self._add_arrow(scene, body, vector)
        if self._ghost:
            self._ghost.add_to(scene)

    def _add_grid(self, scene: Any, floor: int) -> None:
        """Adds lines that are fixed to a plane, on the part of it that is near the robot."""
        data, size = self._canvas.data, self._camera.size
        origin, axes = data.geom_xpos[floor], data.geom_xmat[floor].reshape(3, 3).T
        middle = size * np.round(axes[:2] @ (data.xpos[self.robot.base.body] - origin) / size)
        for along, across in ((0, 1), (1, 0)):
            half_sizes = np.full(3, size / 150)
            half_sizes[along], half_sizes[2] = _GRID_LINES * size, size / 1_000
            for line in range(-_GRID_LINES, _GRID_LINES + 1):
                centre = origin + middle @ axes[:2] + line * size * axes[across]
                _add_geom(scene, _BOX, half_sizes, centre, _GRID_COLOUR).mat = axes.T

    def _add_tiles(self, scene: Any) -> None:
        """Adds the raised tiles of the terrain around the robot."""
        ground, position = self.batch.terrain, self._canvas.data.xpos[self.robot.base.body, None]
        for centre in ground.tiles(np.arange(1), position, _TILES_SHOWN)[0]:
            if (height := ground.top(centre)) > 0:
                shade = 1.1 + 0.2 * np.sin(150 * height)
                colour = np.multiply(terrain.TILE_COLOUR, [shade] * 3 + [1], dtype=np.float32)
                tile = _add_geom(scene, _BOX, terrain.TILE_SIZE, centre, colour)
                tile.mat = ground.rotation.reshape(3, 3)

    def _add_arrow(self, scene: Any, body: int, vector: Array) -> None:
        """Adds an arrow at a body, which grows with the strength of its push or kick."""
        size, strength = self._camera.size, float(np.linalg.norm(vector))
        half = size * (0.9 + 0.5 * min(strength, 1.5)) * vector / strength
        # Above a trunk or an object, which would hide it.
        lift = size * {self.robot.trunk: 0.4, self.robot.object: 0.8}.get(body, 0)
        middle = self._canvas.data.xipos[body] + np.array([0, 0, lift])
        geom = _add_geom(scene, _ARROW, np.zeros(3), np.zeros(3), _RED)
        # MuJoCo draws an arrow half as long as it is told.
        mujoco.mjv_connector(geom, _ARROW, 0.04 * size, middle - half, middle + 3 * half)

    def _note_arrows(self, kicks: list[Kick]) -> None:
        """Records an arrow for each body that has just been kicked, and for each current push."""
        robot, model, now = self.robot, self._canvas.model, float(self.batch.state.time[0])
        forces = self.batch.physics.state("xfrc_applied")[0, :, :3]
        for body in np.flatnonzero(forces.any(axis=1)).tolist():
            weight = 9.81 * model.body_subtreemass[model.body_rootid[body]]
            self._arrows[body] = 2 * forces[body] / weight, now
        velocities: dict[int, Array] = defaultdict(lambda: np.zeros(3))
        for dof, change in (item for kick in kicks for item in kick.changes.items()):
            body, axes = robot.trunk, robot.base.slide_axes
            if dof not in axes:
                body = int(model.dof_bodyid[dof])
                axes = base_slide_axes(model, body)
            velocities[body] += change * axes.get(dof, 0)
        self._arrows |= {body: (v / 2, now) for body, v in velocities.items() if v.any()}


def _add_geom(scene: Any, kind: Any, size: Array, place: Array, colour: Array) -> Any:
    """Appends a shape to a drawn scene, and returns it."""
    scene.ngeom += 1
    geom = scene.geoms[scene.ngeom - 1]
    mujoco.mjv_initGeom(geom, kind, size, place, _UNTURNED, colour)
    return geom
