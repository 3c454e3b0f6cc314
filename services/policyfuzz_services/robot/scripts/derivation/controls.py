"""Fits how a script turns its policy's actions into the joints' targets and torques."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.robot.rotations import in_frame
from policyfuzz_services.robot.scripts.derivation.fitting import (
    UNBOUNDED,
    NotDerivedError,
    agree,
    fit_line,
    one_or_each,
    robust_fit,
    shortest,
)
from policyfuzz_services.robot.scripts.derivation.servos import Servo, fit_servos, torque_limits
from policyfuzz_services.robot.scripts.replay import first_steps
from policyfuzz_services.robot.scripts.trace import Trace

_FEWEST_ROWS, _LEAST_UPRIGHTNESS = 12, 0.8


@dataclass(kw_only=True, eq=False)
class _Drive:
    """How one element of the action moves the target of one joint."""

    servo: Servo
    column: int
    term: str = "position"
    scale: float = 0.0
    offset: float = 0.0
    smoothing: float = 0.0
    max_change: float | None = None
    low: float = -UNBOUNDED
    high: float = UNBOUNDED
    reference: Array | float = 0.0
    """The angle to which a `residual` term adds the scaled action in each step."""


def fit_controls(traces: Sequence[Trace]) -> dict[str, Any]:
    """Returns the robot's keys of joints, gains and actions, from the traces of `control_runs`."""
    return ControlFit(traces, traces[0].model).keys()


class ControlFit:
    """The control law of a script. One that no keys can express raises `NotDerivedError`."""

    def __init__(
        self,
        traces: Sequence[Trace],
        scene: Any,
        *,
        clips_actions: bool = True,
        allows_residual: bool = False,
    ) -> None:
        """Fits the law. `scene` is the model as its file has it.

        Without `clips_actions` a clip is put on the targets, so the last action is seen unclipped.
        With `allows_residual`, actions may be added to angles that change with time, as a motion's.
        """
        self._model, self._scene = traces[0].model, scene
        traces = [_while_upright(trace) for trace in traces]
        self.servos = fit_servos(traces, scene)
        self._actions = np.concatenate([trace.actions for trace in traces]).astype(np.float64)
        self._qpos = np.concatenate([trace.at_calls["qpos"] for trace in traces])
        self._first_qpos = traces[0].before_substeps["qpos"][0]
        self._steps = np.concatenate([np.arange(len(trace.actions)) for trace in traces])
        self._is_first = self._steps == 0
        servos = self.servos.servos
        self._held = [s for s in servos if agree(s.targets, np.nanmedian(s.targets)).mean() > 0.9]
        driven = [servo for servo in servos if servo not in self._held]
        self.is_residual = False
        """Whether the actions are added to angles that change with time."""
        try:
            drives = list(map(self._fit, driven))
        except NotDerivedError:
            drives = list(filter(None, map(self._fit_residual, driven))) if allows_residual else []
            if len(drives) < len(driven):
                raise
            self.is_residual = True
        self._drives = self._in_order(drives)
        self.action_clip = self._find_action_clip() if clips_actions else None
        for drive in self._drives:
            self._find_bounds(drive)
        self.joints = [drive.servo.name for drive in self._drives]

    def keys(self, seen_pose: Mapping[str, float] = {}) -> dict[str, Any]:
        """Returns the robot's keys. `seen_pose` has the angles that the observation subtracts."""
        drives, first = self._drives, self._first_qpos[self._model.jnt_qposadr]
        started = [shortest(first[d.servo.joint]) if d.servo.kp else 0.0 for d in drives]
        usual = np.where(
            [d.term == "position" for d in drives], [d.offset for d in drives], started
        )
        pose = np.array([seen_pose.get(n, a) for n, a in zip(self.joints, usual, strict=True)])
        keys: dict[str, Any] = {"joints": self.joints, "default_pose": one_or_each(pose)}
        if not self.servos.keeps_scene_servos:
            for gain in ("kp", "kd"):
                keys[gain] = one_or_each(np.array([getattr(d.servo, gain) for d in drives]))
        keys |= self._held_keys()
        keys["action_scale"] = one_or_each(np.array([drive.scale for drive in drives]))
        offsets = np.array([drive.offset for drive in drives])
        if not agree(offsets, pose * [drive.term == "position" for drive in drives]).all():
            keys["action_offset"] = one_or_each(offsets)
        if self.action_clip:
            keys["action_clip"] = self.action_clip
        if self.servos.delay:
            keys["target_delay"] = self.servos.delay
        return keys | self._target_clip_keys() | self._term_keys() | self._limit_keys()

    def _previous(self, servo: Servo) -> Array:
        """Returns a servo's target in the step before each step; NaN in the first of a run."""
        return np.where(self._is_first, np.nan, np.roll(servo.targets, 1))

    def _fit(self, servo: Servo) -> _Drive:
        """Finds the element of the action that moves a servo's target, and how."""
        targets, previous = servo.targets, self._previous(servo)
        angles = self._qpos[:, self._model.jnt_qposadr[servo.joint]]
        changes, sizes = np.abs(targets - previous), np.abs(self._actions).max(axis=1)
        rows = np.isfinite(changes) & (sizes <= np.quantile(sizes, 0.9))
        for values in (targets, -targets, changes):
            rows &= ~agree(values, np.nanmax(values))
        problem = NotDerivedError(
            f"The target of {servo.name} is no scaled element of the newest action, with or "
            "without a clip and a low-pass filter."
        )
        if rows.sum() < _FEWEST_ROWS:
            raise problem
        others = np.column_stack([previous, angles, np.ones(len(angles))])
        by_action = robust_fit(np.hstack([self._actions, others])[rows], targets[rows])[0][:-3]
        column = int(np.abs(by_action * self._actions[rows].std(axis=0)).argmax())
        actions = self._actions[:, column]
        # The smaller actions are within any clip.
        rows &= np.abs(actions) <= np.quantile(np.abs(actions[rows]), 0.7)
        features = np.column_stack([actions, others])
        (_, by_previous, by_angle, _), kept = robust_fit(features[rows], targets[rows])
        rows[rows] = kept
        drive = _Drive(servo=servo, column=column, smoothing=round(by_previous, 5) + 0.0)
        if drive.smoothing == 1:
            drive.term, drive.smoothing = "incremental", 0.0
        elif abs(by_angle) > (1 - by_previous) / 2:
            drive.term = "relative"
        elif not servo.kp:
            drive.term = "speed" if servo.kd else "torque"
        if not 0 <= drive.smoothing < 1:
            raise problem
        if drive.smoothing and abs(drive.smoothing - by_previous) > 1e-6:
            drive.smoothing = round(by_previous, 7)
        values = self._scaled_actions(drive)
        drive.scale, drive.offset = fit_line(actions[rows], values[rows])
        if not (drive.scale and agree(drive.offset + drive.scale * actions, values)[rows].all()):
            raise problem
        return drive

    def _fit_residual(self, servo: Servo) -> _Drive | None:
        """Returns the drive that adds an element of the action to an angle that all runs share.

        That angle drops out of the differences between each step and the same one of another run.
        """
        rows = np.arange(len(self._steps))
        twins = self._steps.argmax() - self._steps.max() + self._steps
        actions, targets = (v - v[twins] for v in (self._actions, servo.targets))
        sizes, is_usable = np.abs(actions).max(axis=1), np.isfinite(targets) & (twins != rows)
        if is_usable.sum() < _FEWEST_ROWS + actions.shape[1]:
            return None
        # The smaller differences are within any clip.
        rows = rows[is_usable & (sizes <= np.quantile(sizes[is_usable], 0.7))]
        weights, kept = robust_fit(actions[rows], targets[rows])
        column, rows = int(np.abs(weights).argmax()), rows[kept]
        scale = fit_line(actions[rows, column], targets[rows])[0]
        if not (servo.kp and scale and agree(scale * actions[rows, column], targets[rows]).all()):
            return None
        reference = (servo.targets - scale * self._actions[:, column])[twins]
        return _Drive(servo=servo, column=column, term="residual", scale=scale, reference=reference)

    def _added_to(self, drive: _Drive) -> Array | float:
        """Returns the angles to which a drive's term adds the scaled action."""
        if drive.term == "relative":
            return self._qpos[:, self._model.jnt_qposadr[drive.servo.joint]]
        return self._previous(drive.servo) if drive.term == "incremental" else drive.reference

    def _kept(self, drive: _Drive) -> Array | float:
        """Returns what a drive's filter keeps of the previous target."""
        return drive.smoothing * self._previous(drive.servo) if drive.smoothing else 0.0

    def _scaled_actions(self, drive: _Drive) -> Array:
        """Returns the offset plus the scaled action that would give each of a drive's targets."""
        unfiltered = (drive.servo.targets - self._kept(drive)) / (1 - drive.smoothing)
        return np.asarray(unfiltered - self._added_to(drive))

    def _in_order(self, drives: list[_Drive]) -> list[_Drive]:
        """Returns one drive for each element of the action, in its order."""
        count = self._actions.shape[1]
        idle = sorted(set(range(count)) - {drive.column for drive in drives})
        if len(idle) == len(self._held):
            # The script passes over these elements, and holds their joints.
            for column, servo in zip(idle, self._held, strict=True):
                angle = shortest(float(np.nanmedian(servo.targets)))
                drives.append(_Drive(servo=servo, column=column, offset=angle))
            self._held = []
        drives.sort(key=lambda drive: drive.column)
        if [drive.column for drive in drives] != list(range(count)):
            raise NotDerivedError(
                f"The action's {count} elements do not drive one joint each; {len(drives)} joints "
                "follow them."
            )
        return drives

    def _find_action_clip(self) -> float | None:
        """Returns the bound that no element of the action passes on its way to a target, if any."""
        moving = [drive for drive in self._drives if drive.scale]
        felt = np.array([(self._scaled_actions(d) - d.offset) / d.scale for d in moving]).T
        actions = self._actions[:, [drive.column for drive in moving]]
        bound = float(np.nanmax(np.abs(felt)))
        rounded = float(f"{bound:.3g}")
        is_clipped = (np.abs(actions) > 1.01 * bound) & agree(np.abs(felt) / bound, 1)
        is_shared = is_clipped.any(axis=0).sum() >= min(3, len(moving))
        return rounded if is_shared and agree(rounded / bound, 1) else None

    def _find_bounds(self, drive: _Drive) -> None:
        """Sets the bounds on a drive's target and on its change, where the script has them."""
        actions, targets = self._actions[:, drive.column], drive.servo.targets
        if self.action_clip:
            actions = actions.clip(-self.action_clip, self.action_clip)
        unfiltered = drive.offset + drive.scale * actions + self._added_to(drive)
        expected = self._kept(drive) + (1 - drive.smoothing) * unfiltered
        differs = np.isfinite(expected + targets) & ~agree(expected / 10, targets / 10)
        changes = np.abs(targets - self._previous(drive.servo))
        low, high, largest = np.nanmin(targets), np.nanmax(targets), np.nanmax(changes)
        is_slowed = differs & agree(changes, largest)
        if (is_slowed & ~agree(targets, low) & ~agree(targets, high)).sum() > 1:
            drive.max_change = shortest(round(largest, 6))
            differs &= ~is_slowed & ~self._is_first
        if (differs & agree(targets, low) & (expected < targets)).any():
            drive.low = shortest(round(low, 6))
        if (differs & agree(targets, high) & (expected > targets)).any():
            drive.high = shortest(round(high, 6))

    def _target_clip_keys(self) -> dict[str, Any]:
        """Returns `target_clip`, unless the targets have no bounds but those of their terms."""
        bounds = np.array([(drive.low, drive.high) for drive in self._drives])
        is_seen, model = np.abs(bounds) < UNBOUNDED, self._model
        if not is_seen.any():
            return {}
        joints = [drive.servo.joint for drive in self._drives]
        motors = [int((model.actuator_trnid[:, 0] == joint).argmax()) for joint in joints]
        is_incremental = all(drive.term == "incremental" for drive in self._drives)
        for ranges in (model.actuator_ctrlrange[motors], model.jnt_range[joints]):
            if agree(bounds, ranges)[is_seen].all():
                if is_incremental and self.servos.keeps_scene_servos:
                    return {}
                # A torque limit may have hidden the other bounds.
                bounds = np.where(np.ptp(ranges, axis=1, keepdims=True) > 0, ranges, bounds)
                break
        return {"target_clip": (bounds[:1] if (bounds == bounds[0]).all() else bounds).tolist()}

    def _term_keys(self) -> dict[str, Any]:
        """Returns `actions`, unless all joints have plain position targets."""
        kinds: dict[tuple[str, float, float | None], list[str]] = {}
        for drive in self._drives:
            kind = drive.term, drive.smoothing, drive.max_change
            kinds.setdefault(kind, []).append(drive.servo.name)
        most, terms = max(kinds.values(), key=len), []
        for (term, smoothing, max_change), joints in kinds.items():
            keys = {"smoothing": smoothing, "max_change": max_change}
            stated = {"term": term, "joints": joints is not most and joints, **keys}
            terms.append({key: value for key, value in stated.items() if value})
        return {} if terms == [{"term": "position"}] else {"actions": terms}

    def _held_keys(self) -> dict[str, Any]:
        """Returns the keys of the joints that the script holds, or leaves limp."""
        held = {}
        for servo in self._held:
            angle = shortest(round(float(np.nanmedian(servo.targets)), 6)) if servo.kp else 0
            held[servo.name] = {"kp": servo.kp, "kd": servo.kd, "angle": angle}
        return {"held_joints": held} if held else {}

    def _limit_keys(self) -> dict[str, Any]:
        """Returns `torque_limit`, for the joints whose limit is not that of the scene's file."""
        in_scene = np.minimum(torque_limits(self._scene), UNBOUNDED)[self._scene.jnt_dofadr]
        limits = {servo.name: min(servo.limit, UNBOUNDED) for servo in self.servos.servos}
        changed = {
            servo.name: limits[servo.name]
            for servo in self.servos.servos
            if not agree(limits[servo.name], in_scene[servo.joint])
        }
        if changed and not self._held:
            return {"torque_limit": one_or_each(np.array([limits[name] for name in self.joints]))}
        return {"torque_limit": changed} if changed else {}


def _while_upright(trace: Trace) -> Trace:
    """Returns a trace up to where the robot tips over, since scripts may then switch it off."""
    model = trace.model
    roots = model.body_rootid[model.jnt_bodyid]
    is_base = (model.jnt_type == mujoco.mjtJoint.mjJNT_FREE.value) & (np.bincount(roots)[roots] > 1)
    if not is_base.any():
        return trace
    first = model.jnt_qposadr[is_base.argmax()] + 3
    up = in_frame(trace.at_calls["qpos"][:, first : first + 4], np.array([0.0, 0.0, 1.0]))
    has_tipped = up @ up[0] < _LEAST_UPRIGHTNESS
    return first_steps(trace, max(1, int(has_tipped.argmax()) - 1)) if has_tipped.any() else trace
