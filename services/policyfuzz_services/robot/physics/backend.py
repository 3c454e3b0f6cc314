"""The physics back end: many simulations of one model, which differ in some of its fields.

This is the only module that steps MuJoCo for a robot. Fields have MuJoCo's names, and a row for
each episode.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import mujoco
import numpy as np
from mujoco.batch import Batch, SimulationError

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import EpisodeError
from policyfuzz_services.physics import mujoco_warnings
from policyfuzz_services.physics.mujoco_timers import switch_off_timers

_UP_TO_VELOCITIES = mujoco.mjtStage.mjSTAGE_VEL.value
_BODY_POSES = ("xpos", "xquat")
_KINEMATIC_FIELDS = frozenset(("qpos0", "body_pos", "body_quat", "jnt_pos", "jnt_axis"))


class MujocoBackend:
    """Steps a batch of simulations on the CPU, sets fields for some of them, and casts rays."""

    def __init__(self, model: Any, count: int) -> None:
        mujoco_warnings.log_warnings()
        switch_off_timers()
        self.model, self._batch = model, Batch(model, count, nthread=1)
        self._model_fields: Arrays = {}
        self._outputs: Arrays = {}
        self._scratch_model: Any = None
        self._is_current, self._has_current_poses = np.zeros((2, count), bool)

    def state(self, name: str) -> Array:
        """Returns a writable field of the simulations' state, such as `qpos` or `ctrl`."""
        return np.asarray(self._batch.bind(name))

    def model_field(self, name: str) -> Array:
        """Returns a writable field of the model, such as `body_mass` or `opt.gravity`."""
        if name not in self._model_fields:
            self._model_fields[name] = self._batch.expand(name)
        return self._model_fields[name]

    def varied_field(self, name: str) -> Array | None:
        """Returns a field of the model if episodes may differ in it; None if all share it."""
        return self._model_fields.get(name)

    def scratch_model(self, row: int) -> Any:
        """Returns a copy of one episode's model, which the next call overwrites."""
        self._scratch_model = self._batch.get_model(row, self._scratch_model)
        return self._scratch_model

    def set_constants(self, rows: Sequence[int]) -> None:
        """Recomputes what MuJoCo derives from the masses and the geometry of these episodes."""
        self._batch.set_const(rows)

    def output(self, name: str) -> Array:
        """Returns a field that MuJoCo computes, as every later call leaves it.

        After `step` it is one physics step old.
        """
        if name not in self._outputs:
            self._outputs[name] = self._batch.bind(name)
            self._is_current[:] = False
        return self._outputs[name]

    def current_output(self, name: str, rows: Array) -> Array:
        """Returns a copy of a field that depends on positions and velocities, as they are now."""
        if name in _BODY_POSES and _KINEMATIC_FIELDS.isdisjoint(self._model_fields):
            return np.asarray(self._body_poses(rows)[name][rows])
        field = self.output(name)
        if not self._is_current[rows].all():
            self._batch.forward(rows, _UP_TO_VELOCITIES)
            self._is_current[rows] = True
        return np.asarray(field[rows])

    def forward(self) -> None:
        """Computes all outputs of all episodes from their present state, forces included."""
        self._batch.forward()
        self._is_current[:], self._has_current_poses[:] = True, False

    def step(
        self, rows: Array, substeps: int, controls: Array | None = None, record: Sequence[str] = ()
    ) -> Arrays:
        """Takes `substeps` physics steps, and returns the fields in `record` after each of them.

        `controls` has the shape (rows, substeps, actuators); without it `ctrl` stays as it is.
        """
        self._is_current[rows] = self._has_current_poses[rows] = False
        batch, records = self._batch, {}
        try:
            if controls is None and not record:
                batch.step(rows, substeps)
            else:
                records = batch.rollout(substeps, controls, record=record, ids=rows)
        except SimulationError as error:
            raise EpisodeError(f"MuJoCo failed: {batch.error(error.ids[0])}") from error
        if (counts := batch.warning[rows, :, 1]).any():
            mujoco_warnings.refuse_warnings(rows, counts)
        return records

    def take_state(self, rows: Array, fields: Arrays) -> None:
        """Gives these episodes the state that a simulation elsewhere has reached."""
        self._is_current[rows] = self._has_current_poses[rows] = False
        for name, values in fields.items():
            self.state(name)[rows] = values

    def cast_rays(self, rows: Array, origins: Array, direction: Array, groups: Array) -> Array:
        """Returns the distance from each of (rows, rays) origins to a geom of `groups`, or -1."""
        return np.asarray(self._batch.ray(origins, direction, groups, ids=rows)[0])

    @cached_property
    def _kinematics(self) -> tuple[Any, Arrays]:
        """Scratch data for one episode's kinematics, and the bodies' poses in all episodes."""
        data, count = mujoco.MjData(self.model), len(self._is_current)
        return data, {name: np.empty((count, *getattr(data, name).shape)) for name in _BODY_POSES}

    def _body_poses(self, rows: Array) -> Arrays:
        """Brings the bodies' poses in these episodes up to date, and returns those of all.

        A batch can compute them only along with contacts and inertias, at four times the cost.
        """
        model, (data, poses) = self.model, self._kinematics
        if self._has_current_poses[rows].all():
            return poses
        names = ("qpos", "mocap_pos", "mocap_quat") if model.nmocap else ("qpos",)
        inputs = [(getattr(data, name), self.state(name)) for name in names]
        (positions, quaternions), xpos, xquat = poses.values(), data.xpos, data.xquat
        for row in rows.tolist():
            for of_one, of_all in inputs:
                of_one[:] = of_all[row]
            mujoco.mj_kinematics(model, data)
            positions[row], quaternions[row] = xpos, xquat
        self._has_current_poses[rows] = True
        return poses
