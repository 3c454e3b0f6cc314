"""Finds a robot's contacts with the ground from its pose, since a script has no such sensors."""

import copy
from dataclasses import dataclass

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.physics.mujoco_contacts import is_ground
from policyfuzz_services.robot.scene.contacts import body_geoms
from policyfuzz_services.robot.scene.model import RobotModel
from policyfuzz_services.robot.state import RobotState

SHAPE_FIELDS = frozenset(
    (
        *(f"geom_{name}" for name in ("pos", "quat", "size", "margin", "contype", "conaffinity")),
        *("body_pos", "body_quat", "jnt_pos", "jnt_axis", "qpos0"),
    )
)
"""The fields of a model that decide which geoms touch."""


@dataclass(frozen=True)
class GroundContacts:
    """The contacts of some robots with the ground, one in each row."""

    episodes: Array
    """The place of each contact's episode in its state."""
    geoms: Array
    """The robot's geom in each contact."""
    points: Array


class ContactFinder:
    """Runs MuJoCo's collision detection on the poses that a script's episodes have reached."""

    def __init__(self, robot: RobotModel) -> None:
        self._robot, self._model = robot, robot.model
        self._data, self._is_ground = mujoco.MjData(self._model), is_ground(robot.model)
        self._is_robot = robot.model.body_rootid[robot.model.geom_bodyid] == robot.base.root
        self._is_body = np.zeros(robot.model.ngeom, bool)
        if robot.base.can_fall:
            self._is_body[body_geoms(robot)] = True

    def find(self, state: RobotState, shapes: Arrays, with_points: bool) -> GroundContacts:
        """Returns the contacts in a state. `shapes` has the `SHAPE_FIELDS` that episodes vary."""
        if shapes and self._model is self._robot.model:
            self._model = copy.copy(self._model)
        model, data, physics = self._model, self._data, state.batch.physics
        names = ("qpos", "mocap_pos", "mocap_quat") if model.nmocap else ("qpos",)
        inputs = [(getattr(data, name), physics.state(name)) for name in names]
        inputs += [(getattr(model, name), values) for name, values in shapes.items()]
        pairs, gaps, points = [], [], []
        for row in state.rows.tolist():
            for of_one, of_all in inputs:
                of_one[:] = of_all[row]
            mujoco.mj_kinematics(model, data)
            mujoco.mj_collision(model, data)
            contact = data.contact
            pairs.append(contact.geom.copy())
            gaps.append(contact.exclude.copy())
            if with_points:
                points.append(contact.pos.copy())
        episodes = np.repeat(np.arange(len(pairs)), list(map(len, pairs)))
        first, second = np.concatenate(pairs).T
        geoms = np.where(self._is_ground[first], second, first)
        counts = self._is_robot[geoms] & (self._is_ground[first] | self._is_ground[second])
        counts &= np.concatenate(gaps) == 0
        places = np.concatenate(points)[counts] if with_points else np.empty((0, 3))
        return GroundContacts(episodes[counts], geoms[counts], places)

    def count(self, signal: str, contacts: GroundContacts, episodes: int) -> Array:
        """Returns the signal `ground_contacts` or `body_contacts` of each episode."""
        weights = self._is_body[contacts.geoms] if signal == "body_contacts" else None
        return np.bincount(contacts.episodes, weights, episodes).astype(np.float64)

    def foot_slip(self, contacts: GroundContacts, state: RobotState) -> Array:
        """Returns the fastest that a foot slides, each at its slowest contact, in m/s."""
        is_foot = ~self._is_body[contacts.geoms]
        episodes, points = contacts.episodes[is_foot], contacts.points[is_foot]
        bodies = self._model.geom_bodyid[contacts.geoms[is_foot]]
        motions = state.output("cvel")[episodes, bodies]
        arms = points - state.output("subtree_com")[episodes, self._robot.base.root]
        velocities = motions[:, 3:] + np.cross(motions[:, :3], arms)
        speeds = np.full((len(state.rows), self._model.nbody), np.inf)
        np.minimum.at(speeds, (episodes, bodies), np.hypot(velocities[:, 0], velocities[:, 1]))
        return np.asarray(np.where(np.isinf(speeds), 0, speeds).max(axis=1))
