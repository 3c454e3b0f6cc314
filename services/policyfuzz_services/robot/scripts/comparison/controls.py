"""Compares the targets and the torques of a campaign file with those of a script or a log."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.robot.scripts.comparison.differences import (
    FAR_FACTOR,
    Difference,
    Gap,
    format_clip,
    format_names,
    format_numbers,
)
from policyfuzz_services.robot.scripts.comparison.laws import (
    LIMIT,
    OFFSET,
    Law,
    law_differences,
    order_difference,
)
from policyfuzz_services.robot.scripts.comparison.log_controls import (
    fit_logged_controls,
    logged_mismatch,
)
from policyfuzz_services.robot.scripts.comparison.recording import Recording
from policyfuzz_services.robot.scripts.derivation.controls import ControlFit
from policyfuzz_services.robot.scripts.derivation.fitting import UNBOUNDED
from policyfuzz_services.robot.scripts.replay import Replay, script_torques, steps_of_substeps
from policyfuzz_services.robot.setup import RobotSetup
from policyfuzz_services.robot.spec import RobotSpec

Build = Callable[[RobotSpec], RobotSetup]
"""A function that sets a robot up on the campaign file's scene and motion."""
_CONTROL_KEYS = {
    *("joints", "kp", "kd", "other_joints", "held_joints", "actions", "action_scale", OFFSET),
    *(
        "action_clip",
        "target_clip",
        "target_delay",
        LIMIT,
        "armature",
        "joint_damping",
        "joint_friction",
    ),
}
# A torque is the small difference of large terms, each of which float32 has rounded.
_TORQUE_SHARE, _TORQUE_FLOOR = 1e-4, 1e-3


class ControlComparison:
    """The differences in how actions become torques."""

    def __init__(self, setup: RobotSetup, recording: Recording, build: Build) -> None:
        """Compares the torques, and fits the recorded law if they differ."""
        self._recording, self._build = recording, build
        self.stated = setup
        """The file's robot. Its lists of numbers follow the recorded order of joints, if apt."""
        self.corrected = setup
        """The file's robot with the recorded control law, so its mistakes show nowhere else."""
        self.results: list[Difference | Gap] = list(self._compare())

    def adopt_order(
        self, joints: list[str], count_mistakes: Callable[[RobotSetup], int]
    ) -> Difference:
        """Takes the recorded order of the joints, and returns that difference.

        The file's lists of numbers may be in its own order, or already in the recorded one.
        """
        own = self.stated
        by_name = dict(zip(own.robot.names, own.robot.default_pose.tolist(), strict=True))
        difference = order_difference(own.robot.names, joints)
        with suppress(SetupError):
            reordered = self._build(own.spec.replace(joints=joints))
            self.corrected = self._build(reordered.spec.replace(default_pose=by_name))
            if count_mistakes(reordered) <= count_mistakes(self.corrected):
                self.stated = self.corrected = reordered
        return difference

    def _compare(self) -> Iterator[Difference | Gap]:
        """Yields the differences, and sets `stated` and `corrected`."""
        recording, own = self._recording, self.stated
        size = recording.traces[0].actions.shape[1]
        has_size = size == len(own.robot.joints)
        if recording.is_log and not recording.logged:
            subject = "the gains, the action's scale and its offset"
            yield Gap(subject, "the log has no `target` and no `tau`")
        elif recording.is_log and "tau" not in recording.logged:
            yield Gap("kp and kd", "the log has no `tau`")
        if has_size and not self._mismatch(own):
            return
        if recording.is_log and not has_size:
            raise SetupError(
                f"The log's action has {size} values, but the file drives {len(own.robot.joints)} "
                "joints; list the policy's under env.robot.joints."
            )
        try:
            theirs = self._fit()
        except SetupError as error:
            if not has_size:
                raise SetupError(
                    f"The script's action has {size} values, but the file's has "
                    f"{len(own.robot.joints)}. {error}"
                ) from error
            mismatch = self._mismatch(own)
            assert mismatch
            yield replace(mismatch, script=f"{mismatch.script} ({str(error).rstrip('.')})")
            return
        found = list(self._named_differences(theirs))
        yield from found
        if mismatch := self._mismatch(theirs) or (None if found else self._mismatch(own)):
            yield mismatch

    def _fit(self) -> RobotSetup:
        """Returns the file's robot with the recorded control law, or raises `SetupError`."""
        own, recording = self.stated, self._recording
        if recording.is_log:
            return self._build(fit_logged_controls(own, recording))
        has_motion = bool(own.spec.motion and not own.spec.motion.duration)
        fit = ControlFit(recording.traces, own.scene.model, allows_residual=has_motion)
        keys = {
            key: value for key, value in own.spec.model_dump().items() if key not in _CONTROL_KEYS
        }
        keys["start"] = own.spec.start.replace(pose=[])
        keys |= fit.keys() | {LIMIT: {s.name: min(s.limit, UNBOUNDED) for s in fit.servos.servos}}
        return self._build(RobotSpec.parse(keys, "The script's control law"))

    def _named_differences(self, theirs: RobotSetup) -> Iterator[Difference]:
        """Yields the keys in which the file differs from the fitted robot."""
        law, joints = Law(theirs.robot), theirs.robot.names
        if joints != self.stated.robot.names:
            yield order_difference(self.stated.robot.names, joints)
            with suppress(SetupError):
                options = self._build(self.stated.spec.replace(joints=joints)), self.stated
                self.stated = min(options, key=lambda setup: _count_mistakes(setup, law))
        own = self.stated
        pose = dict(zip(own.robot.names, own.robot.default_pose.tolist(), strict=True))
        pose = dict(zip(joints, theirs.robot.default_pose.tolist(), strict=True)) | pose
        offsets = law.settings[OFFSET].tolist()
        self.corrected = self._build(theirs.spec.replace(default_pose=pose, action_offset=offsets))
        for difference in law_differences(Law(own.robot), law):
            if difference.key.endswith(LIMIT):
                difference = replace(difference, is_harmless=self._is_far_limit(difference, law))
            yield difference
        yield from self._clip_differences(theirs)
        if own.spec.target_delay != theirs.spec.target_delay:
            yield Difference(
                subject="the physics steps by which a new target is late",
                key="env.robot.target_delay",
                file=str(own.spec.target_delay),
                script=str(theirs.spec.target_delay),
                is_harmless=True,
            )

    def _is_far_limit(self, difference: Difference, theirs: Law) -> bool:
        """Whether both torque limits of some joints are far above all torques of ordinary runs."""
        robot, names = self.stated.robot, list(difference.names)
        dofs = robot.model.jnt_dofadr[robot.joints_named(names)]
        traces = self._recording.traces[: self._recording.ordinary]
        usual = np.max([np.abs(script_torques(trace)[:, dofs]).max(axis=0) for trace in traces])
        tighter = np.minimum(Law(robot).of(LIMIT, names), theirs.of(LIMIT, names))
        return difference.is_harmless or bool((tighter > 2 * FAR_FACTOR * usual).all())

    def _clip_differences(self, theirs: RobotSetup) -> Iterator[Difference]:
        """Yields the differences in the clips of the action and of the targets."""
        own, recording = self.stated, self._recording
        clips = own.spec.action_clip, theirs.spec.action_clip
        largest = max(np.abs(trace.actions).max() for trace in recording.traces)
        tighter = min((abs(bound) for clip in clips for bound in clip), default=np.inf)
        if clips[0] != clips[1] and tighter < largest:
            usual = max(np.abs(t.actions).max() for t in recording.traces[: recording.ordinary])
            yield Difference(
                subject="the clip of the action",
                key="env.robot.action_clip",
                file=format_clip(clips[0]),
                script=format_clip(clips[1]),
                is_harmless=bool(tighter > FAR_FACTOR * usual),
            )
        names = theirs.robot.names
        if not (own.spec.target_clip or theirs.spec.target_clip) or {*names} != {*own.robot.names}:
            return
        bounds = [_target_bounds(setup, names) for setup in (own, theirs)]
        # A torque limit hides some bounds, so only the torques tell whether the file's would do.
        if self._mismatch(self._build(theirs.spec.replace(target_clip=bounds[0].tolist()))):
            rows = np.flatnonzero(~np.isclose(bounds[0], bounds[1], atol=1e-5).all(axis=1))
            chosen = [names[row] for row in rows]
            if chosen:
                yield Difference(
                    subject=f"the clip of the target of {format_names(chosen)}",
                    key="env.robot.target_clip",
                    file=format_clip(bounds[0][rows[0]].tolist())
                    + f" for {chosen[0]}" * bool(chosen[1:]),
                    script=format_clip(bounds[1][rows[0]].tolist()),
                    names=chosen,
                )

    def _mismatch(self, setup: RobotSetup) -> Difference | None:
        """Returns the first torque of a robot that is not the recorded one, if there is any."""
        if self._recording.is_log:
            return logged_mismatch(setup, self._recording)
        for trace in self._recording.traces:
            replay, steps = Replay(setup, trace), steps_of_substeps(trace)
            own, theirs = replay.torques(), script_torques(trace)
            differs = np.abs(own - theirs) > _TORQUE_FLOOR + _TORQUE_SHARE * np.abs(theirs)
            # What a script holds before its first action has no lasting effect.
            differs[: setup.spec.target_delay] = False
            if (differs := differs & (steps < replay.live_steps)[:, None]).any():
                robot, (substep, dof) = setup.robot, np.argwhere(differs)[0]
                joints = robot.model.dof_jntid[[dof, *np.flatnonzero(differs.any(axis=0))]]
                names = list(dict.fromkeys(robot.joint_names[joint] for joint in joints))
                return Difference(
                    subject=f"the torque of {format_names(names)}, first in step {steps[substep]}",
                    key="env.robot.actions",
                    file=f"{format_numbers(own[substep, dof])} N m",
                    script=f"{format_numbers(theirs[substep, dof])} N m",
                    names=names,
                )
        return None


def _count_mistakes(setup: RobotSetup, theirs: Law) -> int:
    """Returns in how many settings of single joints a robot differs from a law."""
    return sum(len(difference.names) for difference in law_differences(Law(setup.robot), theirs))


def _target_bounds(setup: RobotSetup, names: list[str]) -> Array:
    """Returns the lowest and the highest target of each of the named joints, as rows."""
    robot = setup.robot
    bounds = np.array(robot.actions.bounds or [np.array([-UNBOUNDED]), np.array([UNBOUNDED])]).T
    return np.broadcast_to(bounds, (len(names), 2))[[robot.names.index(name) for name in names]]
