"""The trial that all tasks share, which tells a wrongly connected policy from a weak one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.failures import ending_verb
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.summary import Finding, Manifest
from policyfuzz_services.robot.preflight import action_mistakes as actions
from policyfuzz_services.robot.preflight import observation_mistakes as observations
from policyfuzz_services.robot.preflight.episodes import Episode, undisturbed_env, usual_inputs
from policyfuzz_services.robot.preflight.fix import Fix, distinct_fixes
from policyfuzz_services.robot.preflight.notices import (
    ADAPTER_IMPROVABLE,
    ADAPTER_SUSPECT,
    PERFORMS_BADLY,
)
from policyfuzz_services.robot.quadruped import robot_settings
from policyfuzz_services.robot.spec import RobotSpec
from policyfuzz_services.robot.terms.spec import Term
from policyfuzz_services.rollout.runner import Runner

# A fix must bring the largest share of a limit below the first number, and lower it by the factor.
# The second pair serves a policy that is at its limits even when it is connected rightly.
_CLEARLY_GOOD, _CLEAR_GAIN = 0.9, 1.5
_NEARLY_GOOD, _LARGE_GAIN = 1.25, 3.0
_ALSO_NAMED, _NEARLY_AS_GOOD, _MOST_CONFIRMED = 2, 1.3, 3
# A fix that is so much worse on the first episodes will not be clearly better on all.
_CLEARLY_WORSE = 1.1
_AT_ONCE_SECONDS = 2.0
_FIXES_PER_REPORT = 10
_UNEVEN = (
    " The scene's ground is more than a plane, and may be the cause instead; check the adapter on "
    "a flat scene first."
)
_ZERO_POSE = " The default_pose is all zeros, which few policies are trained with."


@dataclass(frozen=True)
class Performance:
    """How well an undisturbed robot does in some episodes."""

    problem: str
    """What the robot does wrong, as a predicate; empty if it does well."""
    worst_share: float = math.inf
    """The largest share of a limit that the robot uses; infinite after an ending."""
    score: float = math.inf
    """A number that ranks good performances; lower is better."""
    summary: str = ""
    """What the robot achieves, as a predicate."""
    failures: int = 0
    """The number of episodes that went badly, where the trial counts them."""

    @property
    def is_clearly_good(self) -> bool:
        """Whether the robot meets its requirements with room to spare."""
        return not self.problem and self.worst_share < _CLEARLY_GOOD


class Trial(ABC):
    """Runs the undisturbed robot as it is set up, and then with each usual mistake mended.

    The adapter is blamed only if one change cures the robot. Any other robot is tested as it is, so
    that a weak policy gets its verdict, unless it is hopeless.

    A task's subclass says which episodes to run, which it numbers from 0, and how to assess them.
    """

    name: str
    """The name of the finding."""
    episode_count: int
    usual_rates: Sequence[int] = (actions.USUAL_RATE, 100, 25, 200)
    unexplained = PERFORMS_BADLY
    """The notice for a robot that does badly, though no usual mistake explains it."""

    def __init__(self, manifest: Manifest, runner: Runner) -> None:
        assert manifest.environment.robot
        self.spec, self.info, self.runner = manifest.spec, manifest.environment.robot, runner
        self.robot = robot_settings(manifest.spec.env)
        self.step_seconds = self.info.decimation * self.info.timestep
        self.horizon = manifest.environment.horizon

    @abstractmethod
    def run(self, robot: RobotSpec, rows: Sequence[int]) -> list[Episode]:
        """Runs the episodes with the numbers `rows`, under the settings `robot`."""

    @abstractmethod
    def assess(self, episodes: dict[int, Episode]) -> Performance:
        """Returns how well the robot did in some or all of the episodes, given by their numbers."""

    @abstractmethod
    def confirms(self, fix: Fix, baseline: dict[int, Episode]) -> bool:
        """Whether further episodes show that a fix helped for a reason, and not by chance."""

    def run_baseline(self) -> dict[int, Episode]:
        """Runs the robot as it is set up."""
        return self.run_numbered(self.robot, range(self.episode_count))

    def screening_rows(self, baseline: dict[int, Episode]) -> Sequence[int]:
        """Returns the episodes on which every fix is tried first. Most fixes fail those at once."""
        return [0]

    def is_remedy(self, mended: Performance, baseline: Performance) -> bool:
        """Whether a fix makes a robot that did badly good, and much better than it was."""
        share, before = mended.worst_share, baseline.worst_share
        if mended.is_clearly_good:
            return _CLEAR_GAIN * share < before
        return share < _NEARLY_GOOD and _LARGE_GAIN * share < before

    def is_hopeless(self, episodes: Sequence[Episode]) -> bool:
        """Whether the robot fails so soon in every episode that a campaign would show nothing."""
        return all(episode.ending and episode.seconds < _AT_ONCE_SECONDS for episode in episodes)

    def subtle_fixes(self) -> Iterator[Fix]:
        """Yields the fixes for mistakes under which some policies still do well, only worse."""
        yield from observations.term_scale_fixes(self.robot)
        yield from actions.action_scale_fixes(self.robot)
        yield from actions.decimation_fixes(self.robot, self.info, self.usual_rates)

    def all_fixes(self) -> Iterator[Fix]:
        """Yields the fixes for all the usual mistakes."""
        yield from Trial.subtle_fixes(self)
        yield from actions.joint_order_fixes(self.robot, self.info)
        yield from actions.action_fixes(self.robot, self.info)
        yield from observations.term_order_fixes(self.robot)
        yield from observations.term_fixes(self.robot, self.info)
        yield from observations.history_fixes(self.robot)
        if actions.has_zero_pose(self.robot):
            yield self._start_as_default_pose()

    def finding(self, progress: Callable[[str], None]) -> Finding:
        """Runs the trial, and returns its finding with the likeliest fix, if any."""
        episodes = self.run_baseline()
        baseline = self.assess(episodes)
        candidates = self.all_fixes() if baseline.problem else self.subtle_fixes()
        if self.spec.names_code and any(episode.error for episode in episodes.values()):
            # An error in the user's code would recur under every fix, and may be a hang.
            candidates = iter(())
        fixes, tried = distinct_fixes(self.robot, candidates), []
        with ThreadPoolExecutor(self.runner.size) as threads:
            performances = threads.map(partial(self._try_fix, episodes), fixes)
            for count, fix in enumerate(fixes):
                if count % _FIXES_PER_REPORT == 0:
                    progress(f"{self.name}: usual mistake {count + 1} of {len(fixes)}")
                tried.append((next(performances), fix))
        tried.sort(key=lambda pair: pair[0].score)
        if baseline.problem:
            return self._explain_problem(episodes, tried)
        for performance, fix in tried:
            is_good = performance.worst_share < max(_CLEARLY_GOOD, baseline.worst_share)
            if is_good and performance.score < fix.convincing * baseline.score:
                notice = ADAPTER_IMPROVABLE(gait=baseline.summary, change=fix.advice)
                return Finding.of(self.name, notice)
        detail = f"Undisturbed, the robot {baseline.summary}."
        return Finding(name=self.name, passed=True, detail=detail)

    def run_numbered(self, robot: RobotSpec, rows: Sequence[int]) -> dict[int, Episode]:
        """Runs some episodes, and returns them by their numbers."""
        return dict(zip(rows, self.run(robot, rows), strict=True)) if rows else {}

    def stretched(self, seconds: float, robot: RobotSpec) -> float:
        """Returns an episode's length under the settings `robot`.

        A slower rate gets as many steps, or it would seem to cure a policy that tires.
        """
        return seconds * max(1, (robot.decimation or 0) / self.info.decimation)

    def judged(self, names: Sequence[str]) -> list[str]:
        """Returns those of the named default requirements that the spec has not changed."""
        return [name for name in names if name not in (self.spec.env.requirements or {})]

    def _try_fix(self, baseline: dict[int, Episode], fix: Fix) -> Performance:
        """Returns how well the robot does under one fix, on all episodes if that may be well."""
        rows = self.screening_rows(baseline)
        try:
            episodes = self.run_numbered(fix.robot, rows)
            if all(self.assess({row: episodes[row]}).worst_share >= _NEARLY_GOOD for row in rows):
                return Performance("fails its screening")
            if not self.assess(baseline).problem:
                before = self.assess({row: baseline[row] for row in rows})
                if self.assess(episodes).score > _CLEARLY_WORSE * before.score:
                    return Performance("is worse in its screening")
            others = [row for row in range(self.episode_count) if row not in rows]
            episodes |= self.run_numbered(fix.robot, others)
        except SetupError as error:
            return Performance(str(error))
        return self.assess(dict(sorted(episodes.items())))

    def _explain_problem(
        self, episodes: dict[int, Episode], ranked: list[tuple[Performance, Fix]]
    ) -> Finding:
        """Returns the finding for a robot that does badly, which blames a fix that cures it."""
        baseline = self.assess(episodes)
        remedies = [(mended, fix) for mended, fix in ranked if self.is_remedy(mended, baseline)]
        more = "" if self.info.is_flat else _UNEVEN
        for place, (best, fix) in enumerate(remedies[:_MOST_CONFIRMED]):
            if not self.confirms(fix, episodes):
                continue
            others = remedies[place + 1 :][:_ALSO_NAMED]
            if near := [f.advice for p, f in others if p.score < _NEARLY_AS_GOOD * best.score]:
                more = f" It does nearly as well with {'; or '.join(near)}.{more}"
            notice = ADAPTER_SUSPECT(problem=baseline.problem, change=fix.advice, more=more)
            goes_on = not any(episode.ending for episode in episodes.values())
            return Finding.of(self.name, notice).replace(passed=goes_on, caution=goes_on)
        if all(episode.error for episode in episodes.values()):
            detail = f"Undisturbed, the robot {baseline.problem}."
            return Finding(name=self.name, passed=False, detail=detail)
        if actions.has_zero_pose(self.robot):
            more += _ZERO_POSE
        notice = self.unexplained(problem=baseline.problem, tried=len(ranked), more=more)
        goes_on = not self.is_hopeless(list(episodes.values()))
        return Finding.of(self.name, notice).replace(passed=goes_on, caution=goes_on)

    def _start_as_default_pose(self) -> Fix:
        """Returns the fix that takes the joints' angles at the start for the default pose."""
        robot = self.robot.replace(
            observation=[Term(term="joint_angles"), *self.robot.terms],
            observation_groups={},
            start=self.robot.start.replace(noise=0.0),
            clip=[],
            motion=self.robot.motion and self.robot.motion.replace(start_frame=0.0),
        )
        env = undisturbed_env(self.spec.env, robot, self.step_seconds)
        case = Cases.of(usual_inputs(self.runner.simulation.describe(env).input_space, 1))
        with closing(self.runner.simulation.reset(env, case)) as episodes:
            angles = episodes.first.states[0, : len(self.info.joints)]
        pose = (
            np.round(angles.astype(float), 3).tolist() if angles.any() else self.robot.default_pose
        )
        advice = f"the angles at the start as the default_pose ({pose})"
        return Fix(advice, self.robot.replace(default_pose=pose))


def describe_ending(episodes: Sequence[Episode], is_timed: bool = True) -> str:
    """Says how and when the soonest of the episodes with an ending failed, as a predicate."""
    first = min((e for e in episodes if e.ending), key=lambda episode: episode.seconds)
    if first.error:
        return f"cannot be simulated ({first.error})"
    verb = ending_verb(first.ending)
    return f"{verb} after {first.seconds:.1f} s" if is_timed else verb
