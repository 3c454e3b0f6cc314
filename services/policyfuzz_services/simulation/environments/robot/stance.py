"""Puts a robot on the ground, and finds its trunk and which ways are up and forward for it.

A root link may lie at the feet, weigh next to nothing, or have any axis upward.
"""

import math
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.notices import scenes
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.robot import FALLEN_TILT, Start
from policyfuzz_services.simulation.environments.robot.ground import Ground
from policyfuzz_services.simulation.physics import mujoco_parts as parts
from policyfuzz_services.simulation.physics.mujoco_contacts import UP, bottoms

_MOST_LEAN = math.radians(30)
"""An axis of the base that is so near to the vertical is the robot's own up."""
# As shares of the height of the trunk above the feet:
_NEAR_TRUNK, _SUNK, _BURIED = 0.35, 0.25, 0.5


class Stance:
    """The robot as it starts. Making one moves the base in `data` up or down."""

    def __init__(self, model: Any, data: Any, base: int, ground: Ground, start: Start) -> None:
        self._model, self._data, self._base, self._ground = model, data, base, ground
        self._z = model.jnt_qposadr[model.body_jntadr[base]] + 2
        self.notices: list[Notice] = []
        self._move_to(data.qpos[self._z] if start.height is None else start.height)
        turn = data.xmat[base].reshape(3, 3).copy()
        trunk = data.xipos[parts.trunk(model, base)]
        arm, feet = trunk - data.xpos[base], self._lowest()
        is_near = np.linalg.norm(arm) < _NEAR_TRUNK * (trunk[2] - feet)
        self.offset: Array | None = None if is_near else turn.T @ arm
        """The trunk's centre in the base's frame. None if the base's origin can stand for it."""
        legs = float(self._centre()[2] - feet)
        if legs <= 0:
            raise SetupError("The robot's trunk is below all its geoms that can touch the ground.")
        self._place(start, legs)
        surface = ground.beneath(centre := self._centre())
        if surface is None:
            raise SetupError("There is no ground beneath the robot's start; move one of them.")
        level, self.floor = surface
        """The geom that the robot starts on."""
        self.origin = np.array([*centre[:2], level])
        """The point of the ground beneath the start."""
        self.height = min(legs, float(centre[2]) - level)
        normal = ground.normal(self.floor)
        self.axes = self._own_axes(turn, normal)
        """The rows are forward, left and up in the base's frame. None if those are x, y and z."""
        ahead = turn[:, 0] if self.axes is None else turn @ self.axes[0]
        self.heading = math.atan2(ahead[1], ahead[0])
        self.ground_axes = _axes(ahead - ahead[2] * UP, normal)
        """The rows are ahead of the robot, to its left and up, along the ground at the start."""

    def _place(self, start: Start, legs: float) -> None:
        data, ground = self._data, self._ground
        stated, lowest = float(data.qpos[self._z]), self._lowest()
        resting = ground.resting_height(data, self._z, self._centre())
        if start.height is None and start.keyframe is None:
            if resting is None:
                raise SetupError(
                    "There is no ground that the robot can be put on; give robot.start.height."
                )
            self._move_to(resting)
            return
        if resting is None or not (
            surface := ground.beneath(self._centre() + (resting - stated) * UP)
        ):
            return
        # Both, since a wall beside the robot raises the one, and a bump beneath it the other.
        depth, level = min(resting - stated, surface[0] - lowest), surface[0]
        if depth > _SUNK * legs and level > 0 and depth - level < _SUNK * legs:
            self.notices.append(scenes.START_RAISED(stated=stated, level=level))
            self._move_to(max(stated + level, resting))
        elif depth > _BURIED * legs:
            raise SetupError(
                f"The robot would start {depth:.2g} m inside the ground; give {resting:.3g} as "
                "robot.start.height."
            )

    def _own_axes(self, turn: Array, normal: Array) -> Array | None:
        in_file = np.empty(9)
        mujoco.mju_quat2Mat(in_file, self._model.qpos0[self._z + 1 :][:4])
        up = _upward_axis(in_file.reshape(3, 3), normal)
        if (turn @ up)[2] < math.cos(FALLEN_TILT):
            self.notices.append(scenes.UPRIGHT_GUESSED(base=self._model.body(self._base).name))
            up = _upward_axis(turn, normal)
        if (up == UP).all():
            return None
        axes = _axes(turn[0], up)
        forward, _, up = axes.round(2) + 0.0
        self.notices.append(scenes.ROTATED_BASE(up=up, forward=forward))
        return axes

    def _centre(self) -> Array:
        origin, turn = self._data.xpos[self._base], self._data.xmat[self._base].reshape(3, 3)
        return np.array(origin if self.offset is None else origin + turn @ self.offset)

    def _lowest(self) -> float:
        return float(bottoms(self._model, self._data, self._ground.robot_geoms).min())

    def _move_to(self, height: float) -> None:
        self._data.qpos[self._z] = height
        mujoco.mj_kinematics(self._model, self._data)


def _upward_axis(turn: Array, normal: Array) -> Array:
    """Returns up in the base's frame: one of its axes if that is near, or else the vertical."""
    for up in (turn.T @ normal, turn[2]):
        axis = np.abs(up).argmax()
        if abs(up[axis]) > math.cos(_MOST_LEAN):
            return np.asarray(np.eye(3)[axis] * np.sign(up[axis]))
    return np.array(turn[2])


def _axes(ahead: Array, up: Array) -> Array:
    """Returns a right-handed frame as rows, with the first as near to `ahead` as it can be."""
    left = np.cross(up, ahead)
    left /= np.linalg.norm(left)
    return np.array([np.cross(left, up), left, up])
