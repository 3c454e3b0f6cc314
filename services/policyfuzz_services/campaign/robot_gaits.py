"""Walks an undisturbed robot on a few commands, and says how well that goes."""

import math
from dataclasses import dataclass

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.margins import margin_name
from policyfuzz_services.domain.records import Cases, Needs
from policyfuzz_services.domain.robot import COMMANDS, RobotSpec
from policyfuzz_services.domain.spec import ResolvedSpec
from policyfuzz_services.domain.values import Varying
from policyfuzz_services.rollout.runner import Runner

SECONDS = 4.0
_SETTLING = 1.5
_TRIED = {"forward": 0.5, "sideways": 0.3, "turn": 0.5}
_UNITS = {"forward": "m/s forward", "sideways": "m/s sideways", "turn": "rad/s of turning"}
_LEAST_COMMAND, _DEAD_ZONE = 0.15, 0.35
_READ = ("forward_speed", "sideways_speed", "turn_speed", "action_rate", "tilt")
_TRACKING, _CONTACT = "follows_command", "no_body_contact"
_FAULTS = {
    _TRACKING: "does not follow its commands",
    "no_shaking": "shakes",
    "no_hopping": "hops",
    _CONTACT: "touches the ground with more than its feet",
}
_CLEARLY_GOOD = 0.9
_RATE_IN_SCORE, _SHARE_IN_SCORE = 0.02, 0.1


@dataclass(frozen=True)
class Gait:
    problem: str
    """Empty if the robot meets its default requirements."""
    worst: float = math.inf
    """The largest share of a limit on tracking, shaking or hopping; infinite after a fall."""
    score: float = math.inf
    """Ranks good gaits; lower is better."""
    speeds: str = ""
    is_error: bool = False

    @property
    def stays_up(self) -> bool:
        return math.isfinite(self.worst)

    @property
    def is_clearly_good(self) -> bool:
        return not self.problem and self.worst < _CLEARLY_GOOD


def tried_commands(robot: RobotSpec) -> list[list[float]]:
    """Returns a moderate command for each axis that the spec uses, within what it declares.

    The robot walks on while it steps sideways or turns, since many good policies have a dead zone
    on the spot.
    """

    def nearest(name: str, wanted: float) -> float:
        each = robot.command.get(name, 0.0)
        if not isinstance(each, Varying):
            return each
        if each.choices:
            return min(map(float, map(str, each.choices)), key=lambda choice: abs(choice - wanted))
        return float(np.clip(wanted, *each.bounds))

    amounts = [max(nearest(n, w), nearest(n, -w), key=abs) for n, w in _TRIED.items()]
    straight = [amounts[0], *(nearest(name, 0) for name in COMMANDS[1:])]
    commands = [straight]
    for axis, amount in enumerate(amounts):
        command = [*straight[:axis], amount, *straight[axis + 1 :]]
        if abs(amount) >= _LEAST_COMMAND and command not in commands:
            commands.append(command)
    return commands


def at_walking_pace(commands: list[list[float]]) -> list[list[float]]:
    """Returns the commands with a moderate forward speed, or none if they have one already."""
    if any(abs(forward) >= _DEAD_ZONE for forward, *_ in commands):
        return []
    return [[_TRIED["forward"], *rest] for _, *rest in commands]


def walk(
    spec: ResolvedSpec,
    runner: Runner,
    robot: RobotSpec,
    commands: list[list[float]],
    seconds: float = SECONDS,
) -> Gait:
    """Returns the gait with `robot` in place of the spec's settings."""
    choices = {n: Varying(choices=[c[i] for c in commands]) for i, n in enumerate(COMMANDS)}
    env = spec.env.replace(
        robot=robot.replace(command=choices),
        horizon=None,
        horizon_seconds=seconds,
        disturbances={},
        signals={},
        requirements={"reads": f"always({' + '.join(_READ)} < 1e9)"},
    )
    info = runner.simulation.describe(env)
    cases = Cases.of(np.arange(len(commands), dtype=float)[:, None].repeat(len(COMMANDS), axis=1))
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
    columns = [info.recorded_signals.index(name) for name in _READ]
    settled = [paths.signals[span][round(_SETTLING / step) :, columns] for span in paths.spans()]
    return _gait_of(np.array(commands), np.array([s.mean(axis=0) for s in settled]), margins)


def _judged_requirements(spec: ResolvedSpec, robot: RobotSpec) -> list[str]:
    """Leaves out what the spec allows, such as hopping, and what a robot is not commanded."""
    is_steered = bool(robot.command) or any(term.term == "command" for term in robot.observation)
    names = list(_FAULTS) if is_steered else ["no_shaking", _CONTACT]
    return [n for n in names if n == _TRACKING or n not in (spec.env.requirements or {})]


def _gait_of(commands: Array, means: Array, margins: dict[str, float]) -> Gait:
    """`means` has a row of `_READ` for each command."""
    speeds, rate, tilt = means[:, : len(COMMANDS)], means[:, 3].max(), means[:, 4].mean()
    errors, reached = np.abs(speeds - commands), []
    for axis, name in enumerate(COMMANDS):
        is_asked = np.abs(commands[:, axis]) >= _LEAST_COMMAND
        row = np.argmax(errors[:, axis])
        if errors[row, axis] < _LEAST_COMMAND:
            row = np.argmax(is_asked)
        if is_asked[row] or errors[row, axis] >= _LEAST_COMMAND:
            reached.append(f"{speeds[row, axis]:.2f} of {commands[row, axis]:g} {_UNITS[name]}")
    said = f" (on average it makes {', '.join(reached)})" if reached else ""
    problems = [
        _FAULTS[name] + (said if name == _TRACKING else "")
        for name, margin in margins.items()
        if margin < 0
    ]
    # The margin of contact is no share of a limit, and says something only if it is negative.
    shares = [1 - margin for name, margin in margins.items() if name != _CONTACT or margin < 0]
    worst = max(shares, default=0.0)
    score = errors.sum(axis=1).mean() + tilt + _RATE_IN_SCORE * rate + _SHARE_IN_SCORE * worst
    return Gait(" and ".join(problems), worst, float(score), said)
