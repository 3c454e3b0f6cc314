"""Shows a slope to a robot's sensors.

A slope tilts gravity and leaves the ground where it is, so MuJoCo's world frame tilts with the
ground. A mocap body stays level, and stands for the world in all that the robot senses.
"""

from typing import Any

import mujoco
import numpy as np
from mujoco.batch import Batch

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.physics import Undo
from policyfuzz_services.simulation.environments.robot import rotations

_LEVEL = "policyfuzz level"
_BODY, _BODY_FRAME, _SITE = (
    getattr(mujoco.mjtObj, f"mjOBJ_{name}").value for name in ("BODY", "XBODY", "SITE")
)


def _types(*names: str) -> list[int]:
    return [getattr(mujoco.mjtSensor, f"mjSENS_{name}").value for name in names]


_WITH_REFERENCE = _types(
    *("FRAMEPOS", "FRAMEQUAT", "FRAMEXAXIS", "FRAMEYAXIS", "FRAMEZAXIS"),
    *("FRAMELINVEL", "FRAMEANGVEL"),
)
_WORLD_POINTS = _types("SUBTREECOM", "GEOMFROMTO")
_WORLD_VECTORS = _types(
    "FRAMELINACC", "FRAMEANGACC", "SUBTREELINVEL", "SUBTREEANGMOM", "GEOMNORMAL"
)


def add_level_body(spec: Any, model: Any) -> None:
    """Adds the mocap body, with a copy of each site of the world body."""
    body = spec.worldbody.add_body(name=_LEVEL, mocap=True)
    for site in np.flatnonzero(model.site_bodyid == 0):
        body.add_site(pos=model.site_pos[site], quat=model.site_quat[site], group=5)


def refer_to_level_body(model: Any) -> None:
    """Makes the frame sensors that name the world, or no reference at all, name the mocap body."""
    level = model.body(_LEVEL).id
    sites, copies = (np.flatnonzero(model.site_bodyid == body).tolist() for body in (0, level))
    copy_of = dict(zip(sites, copies, strict=True))
    ends = ((model.sensor_objtype, model.sensor_objid), (model.sensor_reftype, model.sensor_refid))
    for sensor in np.flatnonzero(np.isin(model.sensor_type, _WITH_REFERENCE)):
        for types, ids in ends:
            if ids[sensor] < 0 or (ids[sensor] == 0 and types[sensor] in (_BODY, _BODY_FRAME)):
                types[sensor], ids[sensor] = _BODY_FRAME, level
            elif types[sensor] == _SITE:
                ids[sensor] = copy_of.get(ids[sensor], ids[sensor])


class LevelFrames:
    """The level frame of each episode of a batch. A slope turns it about the point `pivot`."""

    def __init__(self, batch: Batch, pivot: Array) -> None:
        model = batch.model
        mocap = model.body_mocapid[model.body(_LEVEL).id]
        self._pivot = pivot
        self._origins, self._quaternions = batch.mocap_pos[:, mocap], batch.mocap_quat[:, mocap]
        types = np.repeat(model.sensor_type, model.sensor_dim)
        self._points = np.flatnonzero(np.isin(types, _WORLD_POINTS)).reshape(-1, 3)
        self._vectors = np.flatnonzero(np.isin(types, _WORLD_VECTORS)).reshape(-1, 3)

    def turn(self, row: int, axis: Array, angle: float) -> Undo:
        def put(quaternion: Array) -> None:
            self._quaternions[row] = quaternion
            self._origins[row] = self._pivot - rotations.rotated(quaternion, self._pivot)

        before, turn = self._quaternions[row].copy(), np.empty(4)
        mujoco.mju_axisAngle2Quat(turn, axis, angle)
        put(rotations.product(turn, before))
        return lambda: put(before)

    def poses(self, rows: Array) -> rotations.Frames:
        return rotations.Frames(self._origins[rows], self._quaternions[rows])

    def levelled(self, rows: Array, sensors: Array) -> Array:
        """Returns sensor data in which the sensors that take no reference frame are level too."""
        if not (len(self._points) or len(self._vectors)):
            return sensors
        frames, sensors = self.poses(rows), sensors.copy()
        for columns in self._points:
            sensors[:, columns] = frames.points(sensors[:, columns])
        for columns in self._vectors:
            sensors[:, columns] = frames.vectors(sensors[:, columns])
        return sensors
