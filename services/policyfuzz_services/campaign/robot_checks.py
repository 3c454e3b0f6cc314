"""The part of the preflight that tells a wrong adapter from a weak policy."""

from concurrent.futures import ThreadPoolExecutor

from policyfuzz_services.campaign.robot_gaits import (
    SECONDS,
    Gait,
    at_walking_pace,
    tried_commands,
    walk,
)
from policyfuzz_services.campaign.robot_mistakes import Fix, fixes
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.notices.walking import (
    ADAPTER_IMPROVABLE,
    ADAPTER_SUSPECT,
    WALKS_BADLY,
)
from policyfuzz_services.domain.summary import Finding, Manifest
from policyfuzz_services.rollout.runner import Runner
from policyfuzz_services.runtime import quadruped

_NAME = "walking"
_ALSO_NAMED, _NEARLY_AS_GOOD = 2, 1.3
# The factor by which a change must lower the largest share of a limit.
_CLEAR_GAIN = 1.5
_UNEVEN = (
    " The scene's ground is more than a plane, and may be the cause instead; check the adapter on "
    "a flat scene first."
)


def term_sizes(manifest: Manifest) -> str:
    """Words the observation term by term; empty unless it is a robot's."""
    info, robot = manifest.environment, quadruped.settings(manifest.spec.env)
    if not info.robot:
        return ""
    each = [
        f"{term.label} {size}{f' x {term.history}' * (term.history > 1)}"
        for term, size in zip(robot.observation, info.robot.term_sizes, strict=True)
    ]
    history = f", all x {robot.history}" * (robot.history > 1)
    return (
        f" The terms give {info.spaces.observations[0].size} values ({', '.join(each)}{history}), "
        f"and there are {len(info.robot.joints)} joints."
    )


class WalkingTest:
    """Walks the undisturbed robot as it is set up, and then with each usual mistake mended.

    The adapter is blamed only if a change makes the robot clearly good. A robot that falls is
    refused. One that stays up is tested as it is, so that a bad policy gets its verdict.
    """

    def __init__(self, manifest: Manifest, runner: Runner) -> None:
        assert manifest.environment.robot
        self._spec, self._runner = manifest.spec, runner
        self._robot, self._info = quadruped.settings(self._spec.env), manifest.environment.robot
        self._commands = tried_commands(self._robot)

    def finding(self) -> Finding:
        own = walk(self._spec, self._runner, self._robot, self._commands)
        if own.is_error:
            return Finding(
                name=_NAME, passed=False, detail=f"Undisturbed, the robot {own.problem}."
            )
        tried = fixes(self._robot, self._info, only_amounts=not own.problem)
        with ThreadPoolExecutor(self._runner.size) as threads:
            gaits = zip(threads.map(self._gait_with, tried), tried, strict=True)
            ranked = sorted(gaits, key=lambda pair: pair[0].score)
        if not own.problem:
            return self._of_good_gait(own, ranked)
        good = [p for p in ranked if p[0].is_clearly_good and _CLEAR_GAIN * p[0].worst < own.worst]
        ground = "" if self._info.is_flat else _UNEVEN
        if good and not (own.stays_up and self._has_dead_zone()):
            (best, fix), *rest = good
            near = [f.advice for gait, f in rest if gait.score < _NEARLY_AS_GOOD * best.score]
            also = (
                f" It does nearly as well with {'; or '.join(near[:_ALSO_NAMED])}." if near else ""
            )
            notice = ADAPTER_SUSPECT(problem=own.problem, change=fix.advice, more=also + ground)
        else:
            notice = WALKS_BADLY(problem=own.problem, tried=len(tried), more=ground)
        return Finding.of(_NAME, notice).replace(passed=own.stays_up, caution=own.stays_up)

    def _has_dead_zone(self) -> bool:
        """Whether the robot is good once it walks. A wrong scale may then lift a slow command."""
        faster = at_walking_pace(self._commands)
        return bool(faster) and walk(self._spec, self._runner, self._robot, faster).is_clearly_good

    def _of_good_gait(self, own: Gait, ranked: list[tuple[Gait, Fix]]) -> Finding:
        said = f"stays up for {SECONDS:g} s{own.speeds}"
        # Some policies walk on with a wrong scale or rate, only worse.
        for gait, fix in ranked:
            if gait.is_clearly_good and gait.score < fix.convincing * own.score:
                return Finding.of(_NAME, ADAPTER_IMPROVABLE(gait=said, change=fix.advice))
        return Finding(name=_NAME, passed=True, detail=f"Undisturbed, the robot {said}.")

    def _gait_with(self, fix: Fix) -> Gait:
        # A slower rate gets as many steps, or it would seem to cure a policy that tires.
        seconds = SECONDS * max(1, (fix.robot.decimation or 0) / self._info.decimation)
        try:
            # Most fall at once, on any command.
            first = walk(self._spec, self._runner, fix.robot, self._commands[:1], seconds)
            if not first.is_clearly_good or len(self._commands) == 1:
                return first
            return walk(self._spec, self._runner, fix.robot, self._commands, seconds)
        except SetupError as error:
            return Gait(str(error), is_error=True)
