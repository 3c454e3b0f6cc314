"""The preflight's walking test, which tells a wrongly connected policy from a weak one."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.failures import margin_name
from policyfuzz_services.domain.input_space import Varying
from policyfuzz_services.domain.records import Cases, Needs
from policyfuzz_services.domain.spec import ResolvedSpec
from policyfuzz_services.domain.summary import Finding, Manifest
from policyfuzz_services.robot.preflight.mistakes import Fix, candidate_fixes
from policyfuzz_services.robot.preflight.notices import (
    ADAPTER_IMPROVABLE,
    ADAPTER_SUSPECT,
    WALKS_BADLY,
)
from policyfuzz_services.robot.quadruped import robot_settings
from policyfuzz_services.robot.spec import SPEED_COMMANDS, RobotSpec
from policyfuzz_services.rollout.runner import Runner

_WALK_SECONDS = 4.0
_SETTLING_SECONDS = 1.5
_MODERATE_COMMANDS = {"forward": 0.5, "sideways": 0.3, "turn": 0.5}
_UNITS = {"forward": "m/s forward", "sideways": "m/s sideways", "turn": "rad/s of turning"}
_MIN_COMMAND, _DEAD_ZONE = 0.15, 0.35
_SIGNALS_READ = ("forward_speed", "sideways_speed", "turn_speed", "action_rate", "tilt")
_TRACKING, _CONTACT = "follows_command", "no_body_contact"
_FAULTS = {
    _TRACKING: "does not follow its commands",
    "no_shaking": "shakes",
    "no_hopping": "hops",
    _CONTACT: "touches the ground with more than its feet",
}
_CLEARLY_GOOD = 0.9
_RATE_IN_SCORE, _SHARE_IN_SCORE = 0.02, 0.1
_FINDING_NAME = "walking"
_ALSO_NAMED, _NEARLY_AS_GOOD = 2, 1.3
# The factor by which a change must lower the largest share of a limit.
_CLEAR_GAIN = 1.5
_UNEVEN = (
    " The scene's ground is more than a plane, and may be the cause instead; check the adapter on "
    "a flat scene first."
)


@dataclass(frozen=True)
class Gait:
    """How well an undisturbed robot walks on a few commands."""

    problem: str
    """What the robot does wrong; empty if it meets its default requirements."""
    worst_share: float = math.inf
    """The largest share of a limit on tracking, shaking or hopping; infinite after a fall."""
    score: float = math.inf
    """The tracking error plus penalties, which ranks good gaits; lower is better."""
    speeds: str = ""
    """A clause that gives the speeds reached, for messages."""
    is_error: bool = False

    @property
    def stays_up(self) -> bool:
        """Whether the robot could be simulated and did not fall."""
        return math.isfinite(self.worst_share)

    @property
    def is_clearly_good(self) -> bool:
        """Whether the robot meets its requirements with room to spare."""
        return not self.problem and self.worst_share < _CLEARLY_GOOD

    def is_clearly_better_than(self, other: "Gait") -> bool:
        """Whether this gait is clearly good, and much further from its limits than `other`."""
        return self.is_clearly_good and _CLEAR_GAIN * self.worst_share < other.worst_share


class WalkingTest:
    """Walks the undisturbed robot as it is set up, and then with each usual mistake mended.

    The adapter is blamed only if a change makes the robot clearly good. A robot that falls is
    refused. One that stays up is tested as it is, so that a bad policy gets its verdict.
    """

    def __init__(self, manifest: Manifest, runner: Runner) -> None:
        assert manifest.environment.robot
        self._walk, self._threads = partial(_measure_gait, manifest.spec, runner), runner.size
        self._robot = robot_settings(manifest.spec.env)
        self._info = manifest.environment.robot
        self._commands = _commands_to_try(self._robot)

    def finding(self) -> Finding:
        """Runs the walking test, and returns its finding with the likeliest fix, if any."""
        baseline = self._walk(self._robot, self._commands)
        if baseline.is_error:
            detail = f"Undisturbed, the robot {baseline.problem}."
            return Finding(name=_FINDING_NAME, passed=False, detail=detail)
        tried = candidate_fixes(self._robot, self._info, only_amounts=not baseline.problem)
        with ThreadPoolExecutor(self._threads) as threads:
            gaits = zip(threads.map(self._gait_with_fix, tried), tried, strict=True)
            ranked = sorted(gaits, key=lambda pair: pair[0].score)
        if not baseline.problem:
            return self._judge_good_gait(baseline, ranked)
        good = [(gait, fix) for gait, fix in ranked if gait.is_clearly_better_than(baseline)]
        more = "" if self._info.is_flat else _UNEVEN
        if good and not (baseline.stays_up and self._has_dead_zone()):
            (best, fix), *other_good = good
            near = [f.advice for gait, f in other_good if gait.score < _NEARLY_AS_GOOD * best.score]
            if near:
                more = f" It does nearly as well with {'; or '.join(near[:_ALSO_NAMED])}.{more}"
            notice = ADAPTER_SUSPECT(problem=baseline.problem, change=fix.advice, more=more)
        else:
            notice = WALKS_BADLY(problem=baseline.problem, tried=len(tried), more=more)
        stays_up = baseline.stays_up
        return Finding.of(_FINDING_NAME, notice).replace(passed=stays_up, caution=stays_up)

    def _has_dead_zone(self) -> bool:
        """Whether the robot walks well at a moderate speed, though not on its slow commands.

        A wrong scale may then seem to help, by lifting a slow command out of the dead zone.
        """
        faster = _at_walking_pace(self._commands)
        return bool(faster) and self._walk(self._robot, faster).is_clearly_good

    def _judge_good_gait(self, baseline: Gait, ranked: list[tuple[Gait, Fix]]) -> Finding:
        """Returns the finding for a robot that walks well, naming any fix that clearly helps."""
        description = f"stays up for {_WALK_SECONDS:g} s{baseline.speeds}"
        # Some policies walk on with a wrong scale or rate, only worse.
        for gait, fix in ranked:
            if gait.is_clearly_good and gait.score < fix.convincing * baseline.score:
                notice = ADAPTER_IMPROVABLE(gait=description, change=fix.advice)
                return Finding.of(_FINDING_NAME, notice)
        detail = f"Undisturbed, the robot {description}."
        return Finding(name=_FINDING_NAME, passed=True, detail=detail)

    def _gait_with_fix(self, fix: Fix) -> Gait:
        """Returns the robot's gait under the changed settings of one fix."""
        # A slower rate gets as many steps, or it would seem to cure a policy that tires.
        seconds = _WALK_SECONDS * max(1, (fix.robot.decimation or 0) / self._info.decimation)
        try:
            # Most fall at once, on any command.
            first = self._walk(fix.robot, self._commands[:1], seconds)
            if not first.is_clearly_good or len(self._commands) == 1:
                return first
            return self._walk(fix.robot, self._commands, seconds)
        except SetupError as error:
            return Gait(str(error), is_error=True)


def _commands_to_try(robot: RobotSpec) -> list[list[float]]:
    """Returns a moderate command for each axis that the spec uses, within what it declares.

    The robot walks on while it steps sideways or turns, since many good policies have a dead zone
    on the spot.
    """

    def nearest(name: str, wanted: float) -> float:
        """Returns the declared value of a command that is nearest to `wanted`."""
        declared = robot.command.get(name, 0.0)
        if not isinstance(declared, Varying):
            return declared
        if declared.choices:
            choices = [float(str(choice)) for choice in declared.choices]
            return min(choices, key=lambda choice: abs(choice - wanted))
        return float(np.clip(wanted, *declared.bounds))

    amounts = [max(nearest(n, w), nearest(n, -w), key=abs) for n, w in _MODERATE_COMMANDS.items()]
    straight = [amounts[0], *(nearest(name, 0) for name in SPEED_COMMANDS[1:])]
    commands = [straight]
    for axis, amount in enumerate(amounts):
        command = [*straight[:axis], amount, *straight[axis + 1 :]]
        if abs(amount) >= _MIN_COMMAND and command not in commands:
            commands.append(command)
    return commands


def _at_walking_pace(commands: list[list[float]]) -> list[list[float]]:
    """Returns the commands with a moderate forward speed, or [] if one is that fast already."""
    if any(abs(forward) >= _DEAD_ZONE for forward, *_ in commands):
        return []
    return [[_MODERATE_COMMANDS["forward"], *other_axes] for _, *other_axes in commands]


def _measure_gait(
    spec: ResolvedSpec,
    runner: Runner,
    robot: RobotSpec,
    commands: list[list[float]],
    seconds: float = _WALK_SECONDS,
) -> Gait:
    """Walks the undisturbed robot once on each command, with the settings `robot`, and rates it."""
    choices = {n: Varying(choices=[c[i] for c in commands]) for i, n in enumerate(SPEED_COMMANDS)}
    env = spec.env.replace(
        robot=robot.replace(command=choices),
        horizon=None,
        horizon_seconds=seconds,
        disturbances={},
        signals={},
        requirements={"reads": f"always({' + '.join(_SIGNALS_READ)} < 1e9)"},
    )
    info = runner.simulation.describe(env)
    cases = Cases.of(
        np.arange(len(commands), dtype=float)[:, None].repeat(len(SPEED_COMMANDS), axis=1)
    )
    results = runner.rollout(env, spec.agent, cases, needs=Needs(trajectories="all", signals=True))
    paths, step = results.trajectories, info.step_seconds or 1.0
    assert paths is not None and paths.signals is not None
    if error := next(filter(None, results.errors), None):
        return Gait(f"cannot be simulated ({error.rstrip('.')})", is_error=True)
    if (fell := results.extras["fell"] > 0).any():
        return Gait(f"falls after {results.steps[fell].min() * step:.1f} s")
    margins = {
        name: float(results.extras[margin_name(name)].min())
        for name in _judged_requirements(spec, robot)
        if name in info.requirements
    }
    columns = [info.recorded_signals.index(name) for name in _SIGNALS_READ]
    first = round(_SETTLING_SECONDS / step)
    settled = [paths.signals[span][first:, columns] for span in paths.spans()]
    return _assess_gait(np.array(commands), np.array([s.mean(axis=0) for s in settled]), margins)


def _judged_requirements(spec: ResolvedSpec, robot: RobotSpec) -> list[str]:
    """Returns the names of the default requirements by which the walking test judges a gait.

    It leaves out what the spec allows, such as hopping, and what needs commands if there are none.
    """
    is_steered = bool(robot.command) or any(term.term == "command" for term in robot.observation)
    names = list(_FAULTS) if is_steered else ["no_shaking", _CONTACT]
    return [n for n in names if n == _TRACKING or n not in (spec.env.requirements or {})]


def _assess_gait(commands: Array, means: Array, margins: dict[str, float]) -> Gait:
    """Returns the `Gait` that the mean signals and the requirements' margins describe.

    `means` has a row of `_SIGNALS_READ` for each command.
    """
    speeds, rate, tilt = means[:, : len(SPEED_COMMANDS)], means[:, 3].max(), means[:, 4].mean()
    errors, reached = np.abs(speeds - commands), []
    for axis, name in enumerate(SPEED_COMMANDS):
        is_asked = np.abs(commands[:, axis]) >= _MIN_COMMAND
        row = np.argmax(errors[:, axis])
        if errors[row, axis] < _MIN_COMMAND:
            row = np.argmax(is_asked)
        if is_asked[row] or errors[row, axis] >= _MIN_COMMAND:
            reached.append(f"{speeds[row, axis]:.2f} of {commands[row, axis]:g} {_UNITS[name]}")
    speeds_text = f" (on average it makes {', '.join(reached)})" if reached else ""
    problems = [
        _FAULTS[name] + (speeds_text if name == _TRACKING else "")
        for name, margin in margins.items()
        if margin < 0
    ]
    # The margin of contact is no share of a limit, and says something only if it is negative.
    shares = [1 - margin for name, margin in margins.items() if name != _CONTACT or margin < 0]
    worst_share = max(shares, default=0.0)
    score = errors.sum(axis=1).mean() + tilt + _RATE_IN_SCORE * rate + _SHARE_IN_SCORE * worst_share
    return Gait(" and ".join(problems), worst_share, float(score), speeds_text)
