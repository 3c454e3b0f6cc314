"""The preflight's trial of a robot that follows a recorded motion."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from policyfuzz_services.domain.failures import FOLLOWS_MOTION
from policyfuzz_services.domain.input_space import Varying
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.robot.preflight.action_mistakes import usual_joint_orders
from policyfuzz_services.robot.preflight.episodes import (
    Episode,
    chosen_cases,
    run_episodes,
    undisturbed_env,
)
from policyfuzz_services.robot.preflight.fix import Fix
from policyfuzz_services.robot.preflight.trial import Performance, Trial, describe_ending
from policyfuzz_services.robot.spec import RobotSpec
from policyfuzz_services.robot.tasks.tracking.spec import START_FRAME, MotionSpec
from policyfuzz_services.rollout.runner import Runner

_WINDOW_SECONDS, _SHORTEST_SECONDS, _FINALE_SECONDS = 5.0, 2.0, 1.5
_STARTS, _FRESH_STARTS = 4, 6
_SHAKING = "no_shaking"
_SIGNALS_READ = ("joint_error", "limb_height_error")
_USUAL_FPS = (30, 50, 60, 120)
_SHARE_IN_SCORE, _LARGEST_SHARE = 0.2, 2.0
# Anchors of one trunk move much alike, so the right one gains little.
_CONVINCING_ANCHOR = 0.93
# The share of its score that the robot may keep under a fix, from fresh start frames.
_CONFIRMING = 0.8


class TrackingTrial(Trial):
    """Follows the motion for a few seconds from its first start frame, and from three others.

    The frames are spread over the part of the motion that the spec's episodes reach, since the
    first seconds of a dance may be too easy to show a mistake.
    """

    name = "tracking"
    episode_count = _STARTS

    def __init__(self, manifest: Manifest, runner: Runner) -> None:
        super().__init__(manifest, runner)
        assert self.robot.motion
        self._motion, start = self.robot.motion, self.robot.motion.start_frame
        declared = (start.choices or start.bounds) if isinstance(start, Varying) else [start]
        first, last = np.quantile(np.array(declared, float), [0, 1])
        end = min(last + self.horizon, self.info.motion_steps)
        last = max(first, end - _SHORTEST_SECONDS / self.step_seconds)
        places = [*np.linspace(0, 1, _STARTS), *(np.arange(_FRESH_STARTS) + 0.3) / _FRESH_STARTS]
        finale = max(0, self.info.motion_steps - _FINALE_SECONDS / self.step_seconds)
        self._frames = np.round([*(first + (last - first) * np.array(places)), finale])
        self._judged = [FOLLOWS_MOTION, *self.judged([_SHAKING])]

    def run(self, robot: RobotSpec, rows: Sequence[int]) -> list[Episode]:
        frames, seconds = self._frames, self.stretched(_WINDOW_SECONDS, robot)
        assert robot.motion
        if (robot.decimation, robot.motion.fps) != (self.robot.decimation, self._motion.fps):
            # The same moments of the motion then have other numbers.
            plain = undisturbed_env(self.spec.env, _starting_at(robot, 0.0), seconds)
            info = self.runner.simulation.describe(plain).robot
            assert info
            frames = frames * info.motion_steps // self.info.motion_steps
        robot = _starting_at(robot, Varying(choices=frames.astype(int).tolist()))
        env = undisturbed_env(self.spec.env, robot, seconds, _SIGNALS_READ)
        return run_episodes(self.spec, self.runner, env, partial(chosen_cases, [START_FRAME], rows))

    def assess(self, episodes: dict[int, Episode]) -> Performance:
        shares = {row: self._worst_share(episode) for row, episode in episodes.items()}
        failed = [row for row, share in shares.items() if share > 1]
        errors = [sum(e.signals[name].mean() for name in _SIGNALS_READ) for e in episodes.values()]
        capped = np.minimum(list(shares.values()), _LARGEST_SHARE)
        score = float(np.mean(errors + _SHARE_IN_SCORE * capped))
        problem = ""
        if failed:
            fault = self._describe_fault([episodes[row] for row in failed])
            problem = f"{fault} (it fails from {self._list_frames(failed)}"
            others = [row for row in episodes if row not in failed]
            problem += f", but not from {self._list_frames(others)})" if others else ")"
        joint_error = np.mean([e.signals["joint_error"].mean() for e in episodes.values()])
        summary = (
            f"follows its motion for up to {_WINDOW_SECONDS:g} s from "
            f"{self._list_frames(list(episodes))} (on average its joints are {joint_error:.2f} rad "
            "off)"
        )
        return Performance(problem, max(shares.values()), score, summary, len(failed))

    def screening_rows(self, baseline: dict[int, Episode]) -> Sequence[int]:
        """Returns up to two episodes that went badly, since one may be too hard in any set-up."""
        return [row for row, e in baseline.items() if self._worst_share(e) > 1][:2] or [0]

    def is_remedy(self, mended: Performance, baseline: Performance) -> bool:
        """Whether a fix cures all episodes, or all but one of a robot that failed in every one."""
        is_nearly_cured = baseline.failures == _STARTS and mended.failures == 1
        return is_nearly_cured or super().is_remedy(mended, baseline)

    def confirms(self, fix: Fix, baseline: dict[int, Episode]) -> bool:
        """Whether the fix helps from other frames too, since a robot at its limit may be lucky."""
        return self._fresh_score(fix.robot) < _CONFIRMING * self._fresh_baseline_score

    def is_hopeless(self, episodes: Sequence[Episode]) -> bool:
        """Whether the robot fails at once even near the motion's end, past any hard move."""
        finale = [len(self._frames) - 1]
        return super().is_hopeless(episodes) and super().is_hopeless(self.run(self.robot, finale))

    def subtle_fixes(self) -> Iterator[Fix]:
        yield from super().subtle_fixes()
        yield from self._anchor_fixes()

    def all_fixes(self) -> Iterator[Fix]:
        yield from super().all_fixes()
        yield from self._anchor_fixes()
        for order in ("wxyz", "xyzw"):
            yield self._motion_fix(f"motion.quaternion: {order}", quaternion=order)
        # A rate that the file itself states is beyond doubt.
        for fps in _USUAL_FPS if self._motion.fps else ():
            yield self._motion_fix(f"motion.fps: {fps}", fps=float(fps))
        for text, indices in usual_joint_orders(self.robot, self.info).items():
            joints = [self.info.joints[index] for index in indices]
            advice = (
                f"the motion's joints in the order {text} (motion.joints: [{', '.join(joints)}])"
            )
            yield self._motion_fix(advice, joints=joints)
        yield self._motion_fix("no motion.joints", joints=[])

    @cached_property
    def _fresh_baseline_score(self) -> float:
        """The score of the robot as it is set up, from the fresh start frames."""
        return self._fresh_score(self.robot)

    def _fresh_score(self, robot: RobotSpec) -> float:
        """Returns the score under the settings `robot`, from frames that chose no fix."""
        return self.assess(self.run_numbered(robot, range(_STARTS, _STARTS + _FRESH_STARTS))).score

    def _anchor_fixes(self) -> Iterator[Fix]:
        """Yields fixes that make each body of the trunk the anchor, if the policy observes one."""
        if any(term.term.startswith("motion_anchor") for term in self.robot.terms):
            for body in self.info.trunk_bodies:
                fix = self._motion_fix(f"motion.anchor: {body}", anchor=body)
                yield replace(fix, convincing=_CONVINCING_ANCHOR)

    def _motion_fix(self, advice: str, **changes: object) -> Fix:
        """Returns the fix that changes some keys of the motion."""
        return Fix(advice, self.robot.replace(motion=self._motion.replace(**changes)))

    def _worst_share(self, episode: Episode) -> float:
        """Returns the largest share of a limit in one episode; infinite after an ending."""
        return np.inf if episode.ending else 1 - min(episode.margins[n] for n in self._judged)

    def _describe_fault(self, failed: list[Episode]) -> str:
        """Says what the worst thing is that the robot does in these episodes."""
        if any(episode.ending for episode in failed):
            return describe_ending(failed)
        return (
            "loses its motion" if any(e.margins[FOLLOWS_MOTION] < 0 for e in failed) else "shakes"
        )

    def _list_frames(self, rows: Sequence[int]) -> str:
        """Names the start frames of some episodes."""
        frames = [f"{frame:.0f}" for frame in np.unique(self._frames[list(rows)])]
        return f"the frames {', '.join(frames)}" if frames[1:] else f"frame {frames[0]}"


def _starting_at(robot: RobotSpec, frame: float | Varying) -> RobotSpec:
    """Returns the robot's settings with another start frame."""
    return robot.replace(motion=(robot.motion or MotionSpec()).replace(start_frame=frame))
