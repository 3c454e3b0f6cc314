"""The task of following a reference motion, or the clock of one."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.input_space import Varying
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.domain.times import horizon_in_steps
from policyfuzz_services.robot.notices import MOTION_MISFIT, MOTION_PARTLY_PLAYED, MOTION_UNJUDGED
from policyfuzz_services.robot.scene.model import RobotModel
from policyfuzz_services.robot.spec import RobotSpec
from policyfuzz_services.robot.state import RobotState
from policyfuzz_services.robot.tasks.requirements import DefaultRequirements
from policyfuzz_services.robot.tasks.task import Task
from policyfuzz_services.robot.tasks.tracking import terms
from policyfuzz_services.robot.tasks.tracking.motion import Motion
from policyfuzz_services.robot.tasks.tracking.reference import Reference
from policyfuzz_services.robot.tasks.tracking.requirements import TrackingRequirements
from policyfuzz_services.robot.tasks.tracking.spec import START_FRAME
from policyfuzz_services.robot.terms import endings
from policyfuzz_services.robot.values import Amount

if TYPE_CHECKING:
    from policyfuzz_services.robot.batch import RobotBatch

_USUAL_SECONDS = 6.0
_TIMING_SLACK_SECONDS = 0.5
_MISFIT_LIMIT, _NEGLIGIBLE_SECONDS = 0.05, 0.1
_REWARD_SPREAD = 0.3
_SAMPLED_STARTS = 32


class Tracking(Task):
    """The robot starts in a frame of a motion, and follows it until the motion or the time ends."""

    extra_names = ("start_frame",)
    # Its episodes end at many different steps, and the requirements are judged once for each.
    efficient_batch_size = 384

    def __init__(self, spec: RobotSpec, robot: RobotModel, motion: bytes | None) -> None:
        super().__init__(spec, robot, motion)
        if not spec.motion or not (motion or spec.motion.duration):
            raise SetupError("Give robot.motion: a file, or the duration of a phase clock.")
        self._reference = None
        if motion:
            recorded = Motion.from_bytes(motion).reread(spec.motion)
            self._reference = reference = Reference(recorded, spec.motion, robot)
            self.phase_steps: float = len(reference) - 1
            self.motion_steps, self.starts_moving = len(reference) - 1, True
            self._fall_bounds = self._find_fall_bounds(reference)
            if reference.misfit > _MISFIT_LIMIT:
                self.notices.append(MOTION_MISFIT(distance=reference.misfit))
            start = spec.start
            moves_base = robot.body_names[robot.base.body] in start.bodies
            if start.height is not None or start.pose or moves_base:
                raise SetupError(
                    "The robot starts in a frame of its motion, so robot.start cannot place it; "
                    "choose the frame with robot.motion.start_frame."
                )
        elif spec.motion.duration:
            self.phase_steps = spec.motion.duration / robot.step_seconds
            self.motion_steps = horizon_in_steps(spec.motion.duration, robot.step_seconds)
        self.amounts[START_FRAME] = self._checked_start(spec.motion.start_frame)
        starts = _extremes(self.amounts[START_FRAME])
        # By default the episodes together reach every frame after the earliest start.
        after_first, after_last = (
            self.motion_steps - np.array([min(starts), max(starts)])
        ) * robot.step_seconds
        self.default_seconds = float(max(after_last, min(after_first, _USUAL_SECONDS)))

    @property
    def reference(self) -> Reference:
        """The motion to follow. A phase clock has none, and raises `SetupError`."""
        if self._reference is None:
            raise SetupError("The motion is only a clock, so it has no poses; name its file.")
        return self._reference

    def longest_steps(self, horizon: int) -> int:
        return min(horizon, self.motion_steps - int(min(_extremes(self.amounts[START_FRAME]))))

    def frames(self, state: RobotState) -> Array:
        """Returns the frame of the motion at which each episode is."""
        if "motion frames" not in state.values:
            starts = state.batch.amounts[START_FRAME][state.rows].astype(np.int64)
            state.values["motion frames"] = np.minimum(starts + state.steps, self.motion_steps)
        return state.values["motion frames"]

    def frames_ahead(self, state: RobotState, ahead: Sequence[int]) -> Array:
        """Returns the frames so many steps after each episode's, within the motion, as columns."""
        return np.asarray(np.clip(self.frames(state)[:, None] + ahead, 0, self.motion_steps))

    def origins(self, batch: "RobotBatch") -> Array:
        """Returns where the motion's origin lies in each episode, which starts on the same spot."""
        starts = self.reference.base_positions[batch.amounts[START_FRAME].astype(np.int64)]
        return np.asarray(self.robot.stance.origin - starts * [1, 1, 0])

    def endings(self) -> dict[str, endings.Ending]:
        return {endings.FALL: self._fall} if self._reference else super().endings()

    def plotted_signals(self, ending_names: Sequence[str]) -> list[str]:
        if self._reference is None:
            return super().plotted_signals(ending_names)
        return list(map(endings.ending_margin_name, ending_names))

    def requirements(self, env: EnvironmentSpec) -> DefaultRequirements:
        defaults: DefaultRequirements
        if self._reference:
            starts = self._sample_starts()
            defaults = TrackingRequirements(self.robot, self.spec, env, self._reference, starts)
        else:
            defaults = DefaultRequirements(self.robot, env)
            if not (self.success or defaults.has_own_requirement):
                defaults.notices.append(MOTION_UNJUDGED())
        seconds = self._steps_never_played(defaults.horizon) * self.robot.step_seconds
        if seconds > _NEGLIGIBLE_SECONDS:
            length = self.motion_steps * self.robot.step_seconds
            defaults.notices.append(MOTION_PARTLY_PLAYED(seconds=seconds, length=length))
        return self.with_success(defaults)

    def place(self, batch: "RobotBatch") -> None:
        """Gives each robot the pose and the velocities of its start frame.

        In the first frame the robot is at rest, as a real one is when the motion begins.
        """
        if reference := self._reference:
            frames, model = batch.amounts[START_FRAME].astype(np.int64), self.robot.model
            # Objects keep their own start.
            is_robot = model.body_rootid[model.jnt_bodyid] == self.robot.base.root
            places = np.repeat(is_robot, np.diff([*model.jnt_qposadr, model.nq]))
            dofs, qpos = is_robot[model.dof_jntid], batch.physics.state("qpos")
            qpos[:, places] = reference.qpos[frames][:, places]
            batch.physics.state("qvel")[:, dofs] = (
                reference.qvel[frames][:, dofs] * (frames > 0)[:, None]
            )
            self.robot.base.translate(qpos, self.origins(batch))

    def is_over(self, state: RobotState) -> Array:
        return np.asarray(self.frames(state) == self.motion_steps)

    def rewards(self, state: RobotState) -> Array:
        """Returns the share of the step's seconds that counts as spent in the reference's pose."""
        if self._reference is None:
            return super().rewards(state)
        errors = terms.joint_error.function(state) / _REWARD_SPREAD
        return np.asarray(self.robot.step_seconds * np.exp(-(errors**2)))

    def extras(self, batch: "RobotBatch") -> Arrays:
        return {"start_frame": batch.amounts[START_FRAME].copy()}

    def _sample_starts(self) -> list[int]:
        """Returns the start frames, or some that are spread evenly over their range."""
        start = self.amounts[START_FRAME]
        frames = _extremes(start)
        if isinstance(start, Varying) and not start.choices:
            frames = np.linspace(min(frames), max(frames), _SAMPLED_STARTS).tolist()
        return list(map(round, frames))

    def _steps_never_played(self, horizon: int) -> int:
        """Returns how many steps of the motion no episode of this horizon can reach."""
        start, is_played = self.amounts[START_FRAME], np.zeros(self.motion_steps, bool)
        frames = list(map(int, _extremes(start)))
        is_range = isinstance(start, Varying) and not start.choices
        for first, last in [frames] if is_range else zip(frames, frames, strict=True):
            is_played[first : last + horizon] = True
        return int((~is_played).sum())

    def _checked_start(self, start: Amount) -> Amount:
        """Returns the start frame as whole numbers, and refuses one outside the motion."""
        frames = _extremes(start)
        if min(frames) < 0 or max(frames) >= self.motion_steps or any(f % 1 for f in frames):
            raise SetupError(
                "robot.motion.start_frame counts policy steps, so it should be whole numbers from "
                f"0 to {self.motion_steps - 1:,}."
            )
        return start.replace(integer=True) if isinstance(start, Varying) and start.range else start

    def _find_fall_bounds(self, reference: Reference) -> Array:
        """Returns the tilt and the height at which the robot has fallen in each frame, as columns.

        A motion may turn over or lie down, and a robot may do so a little early or late.
        """
        slack = round(_TIMING_SLACK_SECONDS / self.robot.step_seconds)
        tilts, heights = (
            sliding_window_view(np.pad(values, slack, "edge"), 2 * slack + 1)
            for values in (reference.tilts, reference.trunk_heights)
        )
        lowest = np.minimum(heights.min(axis=1), self.robot.stance.height)
        return np.column_stack(
            [endings.FALLEN_TILT + tilts.max(axis=1), endings.FALLEN_HEIGHT_SHARE * lowest]
        )

    def _fall(self, state: RobotState) -> Array:
        """Returns the margin to a tilt of 60 degrees more than the motion's, or half its height."""
        tilts, heights = self._fall_bounds[self.frames(state)].T
        return np.asarray(np.minimum(tilts - state.tilt, state.height - heights))


def _extremes(amount: Amount) -> list[float]:
    """Returns the choices or the bounds of an amount, or its one value."""
    if not isinstance(amount, Varying):
        return [amount]
    return list(np.array(amount.choices or amount.bounds, float).tolist())
