"""The cameras that keep a robot in the picture."""

import math
from typing import Any

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.robot.batch import RobotBatch
from policyfuzz_services.robot.drawing.appearance import FIELD_OF_VIEW

_AZIMUTH = 130


class FollowingCamera:
    """Follows a robot over the ground, at the height at which it stands, even while it lies."""

    def __init__(self, batch: RobotBatch) -> None:
        self._batch, self._stance = batch, batch.robot.stance
        self.size = self._stance.height
        """The length to which arrows and other marks are scaled."""
        self._level: float | None = None

    def aim(self, camera: Any, model: Any, data: Any, is_steered: bool) -> None:
        """Points MuJoCo's camera. One that a person steers keeps its distance and its angles."""
        x, y, z = self._batch.state.trunk_position[0]
        ground = z - self._batch.state.height[0]
        # Smoothed, or the picture would jump at each stair.
        self._level = ground if self._level is None else ground + 0.8 * (self._level - ground)
        camera.lookat = x, y, self._level + 0.8 * self.size
        if not is_steered:
            camera.distance = 0.7 + 2.8 * self.size
            camera.azimuth, camera.elevation = _AZIMUTH + np.degrees(self._stance.heading), -25


class WorkspaceCamera:
    """Shows all the space that a fixed robot and its object have taken up so far."""

    size: float
    """The length to which arrows and other marks are scaled."""

    def __init__(self, batch: RobotBatch) -> None:
        robot, model = batch.robot, batch.robot.model
        roots = [robot.base.root]
        if robot.object is not None:
            roots.append(model.body_rootid[robot.object])
        self._geoms = np.flatnonzero(np.isin(model.body_rootid[model.geom_bodyid], roots))
        self._low, self._high = self._bounds(model, robot.start)
        self.size = float(np.linalg.norm(self._high - self._low) / 4)
        # Such as a goal, unless it is far away.
        markers = np.flatnonzero(model.body_mocapid[model.geom_bodyid] >= 0)
        gaps = robot.start.geom_xpos[markers] - (self._low + self._high) / 2
        self._geoms = np.union1d(self._geoms, markers[np.linalg.norm(gaps, axis=1) < 4 * self.size])

    def aim(self, camera: Any, model: Any, data: Any, is_steered: bool) -> None:
        """Points MuJoCo's camera. One that a person steers is left alone."""
        if is_steered:
            return
        low, high = self._bounds(model, data)
        self._low, self._high = np.minimum(self._low, low), np.maximum(self._high, high)
        radius = np.linalg.norm(self._high - self._low) / 2
        camera.lookat = (self._low + self._high) / 2
        camera.distance = 0.9 * radius / math.tan(math.radians(FIELD_OF_VIEW / 2))
        camera.azimuth, camera.elevation = _AZIMUTH, -30

    def _bounds(self, model: Any, data: Any) -> tuple[Array, Array]:
        """Returns the lowest and the highest corner of the box around the geoms in the picture."""
        centres, radii = data.geom_xpos[self._geoms], model.geom_rbound[self._geoms, None]
        return (centres - radii).min(axis=0), (centres + radii).max(axis=0)
