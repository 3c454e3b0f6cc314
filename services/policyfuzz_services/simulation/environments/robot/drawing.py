"""Draws one robot, with a camera that follows it and arrows for pushes and kicks."""

import copy
import time
from contextlib import ExitStack
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import CannotDrawError
from policyfuzz_services.simulation.environments.robot import terrain
from policyfuzz_services.simulation.environments.robot.episodes import Robots, Setup

_WIDTH, _HEIGHT = 480, 360
_ARROW_SECONDS = 0.4
_RED = np.array([0.9, 0.1, 0.1, 1], np.float32)
_TILES_SHOWN = 18
_UNTURNED = np.eye(3).ravel()


class WindowClosedError(CannotDrawError):
    pass


class DrawnRobot(Robots):
    def __init__(
        self, setup: Setup, commands: Array, seeds: Array, scene: Any, on_screen: bool
    ) -> None:
        super().__init__(setup, commands, seeds)
        self._looks, self._on_screen = copy.copy(scene), on_screen
        self._data, self._opened = mujoco.MjData(self._looks), ExitStack()
        self._arrows: dict[int, tuple[Array, float]] = {}
        self._canvas: Any = None
        self._shown_at = time.monotonic()

    def picture(self) -> Array:
        model, data, base = self._looks, self._data, self.robot.base
        data.qpos, data.mocap_pos = self.batch.qpos[0], self.batch.mocap_pos[0]
        mujoco.mj_fwdPosition(model, data)
        if self._on_screen:
            return self._show()
        if self._canvas is None:
            view = model.vis.global_
            view.offwidth, view.offheight = _WIDTH, _HEIGHT
            self._canvas = self._opened.enter_context(mujoco.Renderer(model, _HEIGHT, _WIDTH))
        camera = mujoco.MjvCamera()
        self._aim(camera)
        camera.lookat[:2] = data.xpos[base, :2]
        self._canvas.update_scene(data, camera, self._options(mujoco.MjvOption()))
        self._decorate(self._canvas.scene)
        # They would take most of the time of a renderer with no GPU.
        self._canvas.scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = False
        return np.asarray(self._canvas.render())

    def close(self) -> None:
        self._opened.close()
        super().close()

    def _kick(self) -> None:
        """Comes at the end of each step, so it also notes the pushes."""
        first = self.robot.base_velocity
        velocity, forces = self.batch.qvel[0, first : first + 3], self.batch.xfrc_applied[0, :, :3]
        before, now = velocity.copy(), float(self.batch.time[0])
        super()._kick()
        weight = 9.81 * self._looks.body_subtreemass[self.robot.base]
        for body in np.flatnonzero(forces.any(axis=1)).tolist():
            self._arrows[body] = 2 * forces[body] / weight, now
        if (velocity != before).any():
            self._arrows[self.robot.base] = (velocity - before) / 2, now

    def _show(self) -> Array:
        if self._canvas is None:
            from mujoco import viewer

            self._canvas = self._opened.enter_context(
                viewer.launch_passive(self._looks, self._data)
            )
            self._aim(self._canvas.cam)
            self._canvas.cam.type = mujoco.mjtCamera.mjCAMERA_TRACKING
            self._canvas.cam.trackbodyid = self.robot.base
            self._options(self._canvas.opt)
        if not self._canvas.is_running():
            raise WindowClosedError("The viewer was closed.")
        with self._canvas.lock():
            self._canvas.user_scn.ngeom = 0
            self._decorate(self._canvas.user_scn)
        self._canvas.sync()
        time.sleep(max(0, self._shown_at + self.robot.step_seconds - time.monotonic()))
        self._shown_at = time.monotonic()
        return np.zeros((1, 1, 3), np.uint8)

    def _aim(self, camera: Any) -> None:
        size = self.robot.standing_height
        ground = self._data.xpos[self.robot.base, 2] - self._state.height[0]
        self._level = ground + 0.9 * (getattr(self, "_level", ground) - ground)
        camera.lookat[2] = self._level + 0.8 * size
        camera.distance, camera.azimuth, camera.elevation = 0.7 + 2.8 * size, 115, -15

    def _options(self, options: Any) -> Any:
        """A scene without visual meshes may keep its shapes in a group that is hidden."""
        own = self._looks.body_rootid[self._looks.geom_bodyid] == self.robot.base
        groups = self._looks.geom_group[own]
        if not (groups < 3).any():
            options.geomgroup[groups.min()] = True
        return options

    def _decorate(self, scene: Any) -> None:
        def add(kind: Any, size: Array, place: Array, colour: Array) -> Any:
            scene.ngeom += 1
            mujoco.mjv_initGeom(
                geom := scene.geoms[scene.ngeom - 1], kind, size, place, _UNTURNED, colour
            )
            return geom

        if self.setup.has_terrain:
            place = self._data.xpos[self.robot.base, None]
            for centre in self.terrain.tiles(np.arange(1), place, _TILES_SHOWN)[0]:
                if (height := centre[2] + terrain.SIZE[2] - self.robot.floor) > 0:
                    shade = 0.75 + 0.35 * (height * 23 % 1)
                    colour = np.multiply(terrain.COLOUR, [shade] * 3 + [1], dtype=np.float32)
                    add(mujoco.mjtGeom.mjGEOM_BOX, terrain.SIZE, centre, colour)
        size, arrow = self.robot.standing_height, mujoco.mjtGeom.mjGEOM_ARROW
        for body, (vector, when) in self._arrows.items():
            if self.batch.time[0] - when <= _ARROW_SECONDS:
                strength = float(np.linalg.norm(vector))
                length, start = size * (1.2 + min(strength, 1.5)), self._data.xipos[body]
                geom = add(arrow, np.zeros(3), np.zeros(3), _RED)
                mujoco.mjv_connector(
                    geom, arrow, 0.04 * size, start, start + length * vector / strength
                )
