"""Draws the reference motion beside a robot, as a translucent copy of it."""

from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.robot.batch import RobotBatch
from policyfuzz_services.robot.tasks.tracking.task import Tracking

_COLOUR = (0.1, 0.9, 0.35, 0.35)
# In standing heights.
_FARTHEST = 1.0


class Ghost:
    """The pose that the reference motion has at the robot's frame."""

    def __init__(self, batch: RobotBatch, task: Tracking, model: Any) -> None:
        """Makes a ghost for the batch's one robot, in the model that is drawn."""
        self._batch, self._task, self._model = batch, task, model
        self.data = mujoco.MjData(model)
        self._options = mujoco.MjvOption()
        self._options.sitegroup[:] = self._options.tendongroup[:] = 0
        self._is_robot = model.body_rootid[model.geom_bodyid] == batch.robot.base.root

    @classmethod
    def of(cls, batch: RobotBatch, model: Any) -> "Ghost | None":
        """Returns the ghost of a robot that follows a recorded motion, and None for any other."""
        task, motion = batch.setup.task, batch.setup.spec.motion
        has_poses = motion is not None and not motion.duration
        return cls(batch, task, model) if has_poses and isinstance(task, Tracking) else None

    def add_to(self, scene: Any) -> None:
        """Puts the ghost into the reference's pose, and adds its geoms to a drawn scene."""
        self._take_pose()
        first, moving = scene.ngeom, mujoco.mjtCatBit.mjCAT_DYNAMIC.value
        mujoco.mjv_addGeoms(
            self._model, self.data, self._options, mujoco.MjvPerturb(), moving, scene
        )
        for geom in scene.geoms[first : scene.ngeom]:
            is_shown = geom.objtype == mujoco.mjtObj.mjOBJ_GEOM and self._is_robot[geom.objid]
            geom.rgba = _COLOUR if is_shown else (0, 0, 0, 0)
            geom.matid, geom.transparent = -1, True
            # A decoration casts no shadow.
            geom.category = mujoco.mjtCatBit.mjCAT_DECOR.value

    def _take_pose(self) -> None:
        """Sets the ghost's pose, and draws it along if it would otherwise leave the picture.

        Most policies cannot see where on the floor they are, and drift in a long motion.
        """
        batch, reference = self._batch, self._task.reference
        frames, origins = self._task.frames(batch.state), self._task.origins(batch)
        gap = (reference.base_positions[frames] + origins - batch.state.base_pose.position)[0]
        gap[2], farthest = 0, _FARTHEST * batch.robot.stance.height
        excess = gap * (1 - farthest / max(float(np.linalg.norm(gap)), farthest))
        qpos = reference.qpos[frames]
        batch.robot.base.translate(qpos, origins - excess)
        self.data.qpos[:] = qpos[0]
        mujoco.mj_kinematics(self._model, self.data)
