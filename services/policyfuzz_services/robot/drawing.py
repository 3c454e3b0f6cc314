"""Draws one robot, with a camera that follows it and arrows for pushes and kicks."""

import copy
import time
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import Step
from policyfuzz_services.domain.errors import CannotDrawError, WindowClosedError
from policyfuzz_services.robot.batch import Kick, RobotBatch
from policyfuzz_services.robot.episodes import RobotEpisodes
from policyfuzz_services.robot.scene import terrain
from policyfuzz_services.robot.terms.frames import ObservationFrame

_WIDTH, _HEIGHT = 480, 360
_ARROW_SECONDS = 0.4
_RED = np.array([0.9, 0.1, 0.1, 1], np.float32)
_TILES_SHOWN = 18
_UNTURNED = np.eye(3).ravel()
_SHOWN_GROUPS = 3


class Canvas:
    """A place to draw a robot, with its own copy of the scene as the file has it.

    The simulated scene has lost its groups and colours.
    """

    def __init__(self, scene: Any) -> None:
        self.model = copy.copy(scene)
        self.data = mujoco.MjData(self.model)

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
        camera, options = mujoco.MjvCamera(), mujoco.MjvOption()
        robot.set_view(camera, options)
        robot.follow(camera)
        self._renderer.update_scene(self.data, camera, options)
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
            if not self._shown_at:
                robot.set_view(viewer.cam, viewer.opt)
            robot.follow(viewer.cam)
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
        self._level: float | None = None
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

    def set_view(self, camera: Any, options: Any) -> None:
        """Sets the camera's distance and angles to suit the robot, and makes its geoms visible."""
        model = self._canvas.model
        camera.distance = 0.7 + 2.8 * self.robot.stance.height
        camera.azimuth, camera.elevation = 130 + np.degrees(self.robot.stance.heading), -25
        # A scene without visual meshes may keep its shapes in a group that is hidden.
        groups = model.geom_group[model.body_rootid[model.geom_bodyid] == self.robot.base.root]
        options.geomgroup[groups.min()] |= groups.min() >= _SHOWN_GROUPS

    def follow(self, camera: Any) -> None:
        """Points the camera at the robot, smoothing changes in the height of the ground."""
        x, y, z = self.batch.state.trunk_position[0]
        ground = z - self.batch.state.height[0]
        self._level = ground if self._level is None else ground + 0.8 * (self._level - ground)
        camera.lookat = x, y, self._level + 0.8 * self.robot.stance.height

    def decorate(self, scene: Any) -> None:
        """Adds the terrain's tiles and arrows for recent pushes and kicks to a drawn scene."""

        def add_geom(kind: Any, size: Array, place: Array, colour: Array) -> Any:
            """Appends a shape to the drawn scene, and returns it."""
            scene.ngeom += 1
            geom = scene.geoms[scene.ngeom - 1]
            mujoco.mjv_initGeom(geom, kind, size, place, _UNTURNED, colour)
            return geom

        data = self._canvas.data
        if self.batch.setup.scene.has_terrain:
            position = data.xpos[self.robot.base.body, None]
            for centre in self.batch.terrain.tiles(np.arange(1), position, _TILES_SHOWN)[0]:
                if (height := self.batch.terrain.top(centre)) > 0:
                    shade = 1.1 + 0.2 * np.sin(150 * height)
                    colour = np.multiply(terrain.TILE_COLOUR, [shade] * 3 + [1], dtype=np.float32)
                    tile = add_geom(mujoco.mjtGeom.mjGEOM_BOX, terrain.TILE_SIZE, centre, colour)
                    tile.mat = self.batch.terrain.rotation.reshape(3, 3)
        size, arrow = self.robot.stance.height, mujoco.mjtGeom.mjGEOM_ARROW
        for body, (vector, when) in self._arrows.items():
            if self.batch.state.time[0] - when <= _ARROW_SECONDS:
                strength = float(np.linalg.norm(vector))
                half = size * (0.9 + 0.5 * min(strength, 1.5)) * vector / strength
                # Above the base, which would hide it.
                lift = 0.4 * size if body == self.robot.trunk else 0.0
                middle = data.xipos[body] + np.array([0, 0, lift])
                geom = add_geom(arrow, np.zeros(3), np.zeros(3), _RED)
                # MuJoCo draws an arrow half as long as it is told.
                mujoco.mjv_connector(geom, arrow, 0.04 * size, middle - half, middle + 3 * half)

    def _note_arrows(self, kicks: list[Kick]) -> None:
        """Records an arrow for the kicks that have just come, and for each current push."""
        robot, time_now = self.robot, float(self.batch.state.time[0])
        forces = self.batch.physics.state("xfrc_applied")[0, :, :3]
        weight = 9.81 * robot.model.body_subtreemass[robot.base.root]
        for body in np.flatnonzero(forces.any(axis=1)).tolist():
            self._arrows[body] = 2 * forces[body] / weight, time_now
        axes = robot.base.slide_axes
        velocity = sum(change * axes[dof] for kick in kicks for dof, change in kick.changes.items())
        if np.any(velocity):
            self._arrows[robot.trunk] = np.asarray(velocity) / 2, time_now
