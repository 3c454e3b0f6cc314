"""Turns a policy's actions into the targets of its joints, and delivers them with any delay."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.robot.spec import RobotSpec
from policyfuzz_services.robot.state import RobotState
from policyfuzz_services.robot.terms.registry import ACTIONS, ActionFunction
from policyfuzz_services.robot.terms.spec import ActionTerm
from policyfuzz_services.robot.values import PerJoint, match_names, per_joint
from policyfuzz_services.rollout.disturbances.delays import newest_arrivals

if TYPE_CHECKING:
    from policyfuzz_services.robot.scene.model import RobotModel

_PLAIN_TERM = "position"
_FOLLOWING_TERMS = ("relative", "incremental")
# Each disturbance can add less than one step of lag, unless it has called `keep_longer`, and
# `target_delay` up to one.
_KEPT_TARGETS = limits.DISTURBANCES + 2


def joint_order(spec: RobotSpec, actuated: Sequence[str]) -> Sequence[str]:
    """Returns the policy's joints in its order; none if they are simply the scene's actuators."""
    if spec.joints or not all(term.joints for term in spec.actions):
        return spec.joints
    matches = (
        match_names(term.joints, actuated, "robot.actions", "joint") for term in spec.actions
    )
    return [actuated[index] for indices in matches for index in indices]


@dataclass(frozen=True)
class _AssignedTerm:
    """An action term with its function, and the columns of its joints in the action."""

    keys: ActionTerm
    registered: ActionFunction
    columns: Array


class ActionLayout:
    """The term, the scale, the offset and the bounds of each element of the action."""

    def __init__(self, spec: RobotSpec, joints: Sequence[str], all_joints: Sequence[str]) -> None:
        """Gives each of the policy's `joints` exactly one term. The scene has `all_joints`."""
        self._spec, self._joints, self._all_joints = spec, joints, all_joints
        self.terms = _assign_terms(spec.actions or [ActionTerm(term=_PLAIN_TERM)], joints)
        self.controls = np.empty(len(joints), object)
        """What each joint's target is: "angle", "speed" or "torque"."""
        self.is_plain, self.is_relative = np.zeros((2, len(joints)), bool)
        self.follows_angle = np.zeros(len(joints), bool)
        """Marks the joints whose targets are built on their own measured angles."""
        for term in self.terms:
            self.follows_angle[term.columns] = term.keys.term in _FOLLOWING_TERMS
            self.controls[term.columns] = term.registered.control
            self.is_plain[term.columns] = term.keys.term == _PLAIN_TERM
            self.is_relative[term.columns] = term.registered.is_relative
        self.scale = self._setting("scale", spec.action_scale, np.full(len(joints), np.nan))
        if np.isnan(self.scale).any():
            raise SetupError("Give robot.action_scale, by which an action moves a joint's target.")
        sides = zip(*spec.target_clip, strict=True)
        self.bounds = [per_joint(side, joints, "target_clip") for side in sides]
        """The lowest and the highest target of each joint; empty if targets are not clipped."""

    def offsets(self, robot: "RobotModel") -> Array:
        """Returns each joint's value at a zero action: as stated, its default pose, or 0."""
        defaults = np.where(robot.has_angle_target & ~self.is_relative, robot.default_pose, 0)
        return self._setting("offset", self._spec.action_offset, defaults)

    def _setting(self, key: str, for_all: PerJoint, defaults: Array) -> Array:
        """Returns a number for each joint: its term's `key`, or else `for_all`, or its default."""
        values, has_own = defaults.copy(), np.zeros(len(defaults), bool)
        for term in self.terms:
            if stated := getattr(term.keys, key):
                joints = [self._joints[column] for column in term.columns]
                values[term.columns] = per_joint(
                    stated, joints, f"actions.{key}", values[term.columns]
                )
                has_own[term.columns] = True
        if not for_all:
            return values
        shared = per_joint(for_all, self._joints, f"action_{key}", values, self._all_joints)
        return np.where(has_own, values, shared)


class JointTargets:
    """The recent targets of the joints in each episode of a batch.

    A target is in the terms of the joint's encoder. A control is the true angle that it stands for.
    """

    def __init__(self, robot: "RobotModel", count: int) -> None:
        self._robot, self._layout = robot, robot.actions
        self.offsets = robot.actions.offsets(robot)
        self._ring = np.empty((count, _KEPT_TARGETS, len(robot.joints)))
        self._lags: Array | None = None
        self._late_controls = np.empty((count, robot.decimation, robot.model.nu))
        self._encoder_offsets: Array | None = None
        self._coming_jitter: Array | None = None
        self._jitters: Array | None = None
        """The further lag of each target in the ring, in physics steps."""
        self._longest_jitter = 0
        self._are_all_controls = np.array_equal(robot.motors, np.arange(robot.model.nu))

    def reset(
        self, angles: Array, holds_start: bool, encoder_offsets: Array | None = None
    ) -> Array:
        """Sets the targets before the first action, given the start angles; returns their controls.

        They are those of a zero action, or with `holds_start` those that keep the angles.
        """
        self._encoder_offsets = encoder_offsets
        measured = angles if encoder_offsets is None else angles + encoder_offsets
        holds = self._robot.has_angle_target & (self._layout.is_relative | holds_start)
        targets = np.where(holds, measured, self.offsets)
        self._ring[:] = targets[:, None]
        return targets if encoder_offsets is None else np.asarray(targets - encoder_offsets)

    def keep_longer(self, steps: int) -> None:
        """Makes room for `steps` more steps of lag, between `reset` and the first action."""
        self._ring = self._ring[:, :1].repeat(self._ring.shape[1] + steps, axis=1)

    def newest(self, rows: Array, steps: Array) -> Array:
        """Returns the targets that these episodes had after so many steps."""
        return np.asarray(self._ring[rows, (steps - 1) % self._ring.shape[1]])

    def update(self, state: RobotState, actions: Array) -> Array:
        """Computes and keeps the targets for the actions in `state`, and returns their controls."""
        layout = self._layout
        if not layout.is_plain.all():
            state = state.batch.sensor_errors.sense(state)
        targets = self.offsets + layout.scale * actions
        for term in layout.terms:
            keys, columns = term.keys, term.columns
            values = term.registered.function(state, targets[:, columns], columns)
            if keys.smoothing or keys.max_change:
                previous = state.joint_targets[:, columns]
                values = keys.smoothing * previous + (1 - keys.smoothing) * values
                if keys.max_change:
                    values = values.clip(previous - keys.max_change, previous + keys.max_change)
            targets[:, columns] = values
        if layout.bounds:
            targets = targets.clip(*layout.bounds)
        self._ring[state.rows, state.steps % self._ring.shape[1]] = targets
        if self._encoder_offsets is not None:
            targets = targets - self._encoder_offsets[state.rows]
        return np.asarray(targets)

    def delay(self, rows: Array, columns: Array, substeps: Array) -> None:
        """Adds `substeps` physics steps of lag to these joints' targets in the coming step."""
        self._lags = self._added(self._lags, rows, columns, substeps)

    def jitter(self, rows: Array, columns: Array, substeps: Array) -> None:
        """Adds `substeps` physics steps to the way of just the coming step's targets."""
        self._coming_jitter = self._added(self._coming_jitter, rows, columns, substeps)

    def delayed_controls(self, rows: Array, steps: Array, ctrl: Array) -> Array | None:
        """Returns `ctrl` for each physics step of the coming step; None with no delay."""
        if self._lags is None:
            return None
        lags, self._lags = self._lags[rows], None
        robot, ring = self._robot, self._ring
        slots = (steps[:, None, None] - self._ages(rows, steps, lags)) % ring.shape[1]
        if slots.shape[2] == 1:
            targets = ring[rows[:, None], slots[..., 0]]
        else:
            targets = ring[rows[:, None, None], slots, np.arange(slots.shape[2])]
        if self._encoder_offsets is not None:
            targets -= self._encoder_offsets[rows, None]
        if self._are_all_controls:
            return np.asarray(targets)
        # In a buffer that is kept, since memory of this size would come fresh from the system.
        controls = self._late_controls[: len(rows)]
        if len(robot.motors) < robot.model.nu:
            controls[:] = ctrl[rows, None]
        controls[..., robot.motors] = targets
        return controls

    def _ages(self, rows: Array, steps: Array, lags: Array) -> Array:
        """Returns how many steps old the target is that acts, as (rows, physics steps, joints).

        The last axis has the length 1 if all joints are delayed alike.
        """
        decimation, length = self._robot.decimation, self._ring.shape[1]
        if self._coming_jitter is None:
            return np.asarray(-((np.arange(decimation)[:, None] - lags[:, None]) // decimation))
        coming, self._coming_jitter = self._coming_jitter[rows], None
        if self._jitters is None:
            self._jitters = np.zeros((len(self._ring), length, coming.shape[1]), np.int64)
        self._jitters[rows, steps % length] = coming
        self._longest_jitter = max(self._longest_jitter, coming.max())
        ages = np.arange((lags.max() + self._longest_jitter) // decimation + 1)
        jitters = self._jitters[rows[:, None], (steps[:, None] - ages) % length]
        return newest_arrivals(jitters + lags[:, None], decimation)

    def _added(self, lags: Array | None, rows: Array, columns: Array, substeps: Array) -> Array:
        """Returns any lags plus these, as (episodes, joints); one column serves for all joints."""
        count, _, joints = self._ring.shape
        added = np.zeros((count, 1), np.int64)
        added[rows, 0] = substeps
        if len(columns) < joints:
            added = added * np.bincount(columns, minlength=joints)
        return added if lags is None else np.asarray(lags + added)


def _assign_terms(terms: Sequence[ActionTerm], joints: Sequence[str]) -> list[_AssignedTerm]:
    """Returns the terms with the columns of their joints, and refuses a gap or an overlap."""
    named = [match_names(term.joints, joints, "robot.actions", "joint") for term in terms]
    unnamed = [column for column in range(len(joints)) if not any(column in n for n in named)]
    assigned = [
        _AssignedTerm(term, ACTIONS.find(term.term), np.array(columns or unnamed, int))
        for term, columns in zip(terms, named, strict=True)
    ]
    counts = np.bincount(np.concatenate([term.columns for term in assigned]), minlength=len(joints))
    if (counts != 1).any():
        column = int((counts != 1).argmax())
        raise SetupError(
            f"The joint {joints[column]!r} has {counts[column]} terms under robot.actions, and "
            "needs one. A term without `joints` takes all that no other term names."
        )
    return assigned
