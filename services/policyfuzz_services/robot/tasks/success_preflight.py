"""The preflight's trials of the tasks that either succeed or fail, such as getting up."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from policyfuzz_services.domain.input_space import InputSpace
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.robot.preflight.episodes import Episode, run_episodes, undisturbed_env
from policyfuzz_services.robot.preflight.fix import Fix
from policyfuzz_services.robot.preflight.trial import Performance, Trial, describe_ending
from policyfuzz_services.robot.spec import RobotSpec

_SCREENED, _FIRST, _COUNTED, _FRESH = 3, 6, 16, 32
# So that no two episodes are alike, even if the spec varies nothing.
_LEAST_START_NOISE = 0.01
_DOUBTFUL_FAILURES, _MOST_FAILURES, _LEAST_GAIN = 0.5, 0.7, 0.2
_CONFIRMING_DEVIATIONS = 3.0
_SUCCEEDS, _SHAKING = "succeeds", "no_shaking"


class SuccessTrial(Trial):
    """Runs whole episodes from random starts, and counts those that fail.

    Even a good policy fails some, so a robot does badly only if it fails most.
    """

    episode_count = _COUNTED
    succeeds = "succeeds"
    """What the robot does in a good episode, as a predicate."""
    misses = "does not succeed"
    """What it does in an episode that breaks the requirement `succeeds`."""

    def run(self, robot: RobotSpec, rows: Sequence[int]) -> list[Episode]:
        def draw(space: InputSpace) -> Cases:
            """Returns the same random cases for every fix."""
            inputs = space.sample(_COUNTED + _FRESH, np.random.default_rng(0))
            return Cases.of(inputs, np.arange(len(inputs)))[np.array(rows)]

        start = robot.start.replace(noise=max(robot.start.noise, _LEAST_START_NOISE))
        seconds = self.horizon * self.step_seconds
        env = undisturbed_env(self.spec.env, robot.replace(start=start), seconds)
        return run_episodes(self.spec, self.runner, env, draw)

    def run_baseline(self) -> dict[int, Episode]:
        """Runs a few episodes, and all of them only if those leave a doubt."""
        episodes = self.run_numbered(self.robot, range(_FIRST))
        if self.assess(episodes).score > _DOUBTFUL_FAILURES:
            episodes |= self.run_numbered(self.robot, range(_FIRST, _COUNTED))
        return episodes

    def assess(self, episodes: dict[int, Episode]) -> Performance:
        faults = Counter(filter(None, map(self._fault, episodes.values())))
        count, failures = len(episodes), faults.total()
        share, problem = failures / count, ""
        if share > _MOST_FAILURES:
            fault, times = faults.most_common(1)[0]
            if ended := [episode for episode in episodes.values() if episode.ending == fault]:
                fault = describe_ending(ended, is_timed=False)
            problem = f"{fault} in {times} of {count} episodes"
            if times < failures:
                problem += f", and fails otherwise in {failures - times}"
        has_success = any(_SUCCEEDS in episode.margins for episode in episodes.values())
        achievement = self.succeeds if has_success else "lasts to the end"
        summary = f"{achievement} in {count - failures} of {count} episodes"
        return Performance(problem, share / _MOST_FAILURES, share, summary, failures)

    def screening_rows(self, baseline: dict[int, Episode]) -> Sequence[int]:
        return range(_SCREENED)

    def is_remedy(self, mended: Performance, baseline: Performance) -> bool:
        """Whether a fix seems to cure the robot. So few episodes leave the proof to `confirms`."""
        return not mended.problem and mended.score < baseline.score - _LEAST_GAIN

    def confirms(self, fix: Fix, baseline: dict[int, Episode]) -> bool:
        """Whether the fix fails significantly less often on fresh episodes, by a z-test."""
        before, after = self._fresh_baseline_score, self._fresh_score(fix.robot)
        pooled = (before + after) / 2
        deviation = math.sqrt(2 * pooled * (1 - pooled) / _FRESH)
        return before - after > _CONFIRMING_DEVIATIONS * deviation

    def subtle_fixes(self) -> Iterator[Fix]:
        """Yields nothing, since a few successes cannot show that one good set-up is better."""
        yield from ()

    @cached_property
    def _fresh_baseline_score(self) -> float:
        """The share of fresh episodes that the robot fails as it is set up."""
        return self._fresh_score(self.robot)

    def _fresh_score(self, robot: RobotSpec) -> float:
        """Returns the share of failures under the settings `robot`, on cases that chose no fix."""
        return self.assess(self.run_numbered(robot, range(_COUNTED, _COUNTED + _FRESH))).score

    def _fault(self, episode: Episode) -> str:
        """Returns an episode's ending, or else what went wrong in it; empty if nothing did."""
        faults = {_SUCCEEDS: self.misses} | dict.fromkeys(self.judged([_SHAKING]), "shakes")
        broken = (fault for name, fault in faults.items() if episode.margins.get(name, 0) < 0)
        return episode.ending or next(broken, "")


class ManipulationTrial(SuccessTrial):
    """The trial of a hand or an arm, which must keep its object and reach its success."""

    name = "manipulation"
    usual_rates = (20, 50, 10, 30, 100)


class GetUpTrial(SuccessTrial):
    """The trial of a robot that must stand in the end."""

    name = "getting up"
    succeeds, misses = "gets up", "does not get up"


class ClockTrial(SuccessTrial):
    """The trial of a motion that is only a phase clock, and so has no poses to compare."""

    name = "tracking"
