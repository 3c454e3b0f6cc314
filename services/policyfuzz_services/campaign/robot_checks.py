"""The part of the preflight that tells a wrong adapter from a weak policy."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from policyfuzz_services.campaign.robot_mistakes import Fix, fixes
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.records import Cases, Needs
from policyfuzz_services.domain.robot import COMMANDS, RobotSpec
from policyfuzz_services.domain.summary import Finding, Manifest
from policyfuzz_services.domain.values import Varying
from policyfuzz_services.rollout.runner import Runner
from policyfuzz_services.runtime import quadruped

_SECONDS, _SETTLING = 4.0, 1.5
_TRIED = {"forward": 0.5, "sideways": 0.3, "turn": 0.5}
_UNITS = {"forward": "m/s forward", "sideways": "m/s sideways", "turn": "rad/s of turning"}
_LEAST_COMMAND = 0.15
_MOST_ERROR = {"forward": 0.4, "sideways": 0.6, "turn": 0.6}
_SHAKING = 10.0
_READ = ("forward_speed", "sideways_speed", "turn_speed", "action_rate", "tilt")
_ALSO_NAMED, _NEARLY_AS_GOOD = 2, 1.3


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


@dataclass(frozen=True)
class _Gait:
    problem: str
    """Empty if the robot walks."""
    score: float = math.inf
    """Lower is better."""
    speeds: str = ""
    is_minor: bool = False
    """Whether it fails only to step sideways or to turn, as many policies do on the spot."""

    @property
    def walks(self) -> bool:
        return not self.problem or self.is_minor


class WalkingTest:
    """Runs the undisturbed robot on one command along each axis that the spec uses."""

    def __init__(self, manifest: Manifest, runner: Runner) -> None:
        self._spec, self._runner = manifest.spec, runner
        self._robot, self._info = quadruped.settings(self._spec.env), manifest.environment.robot
        self._commands = _commands(self._robot)

    def finding(self) -> Finding:
        assert self._info
        own = self._gait(self._robot, self._commands)
        tried = fixes(self._robot, self._info, only_amounts=own.walks)
        with ThreadPoolExecutor(self._runner.size) as threads:
            pairs = zip(threads.map(self._gait_with, tried), tried, strict=True)
            walking = sorted((p for p in pairs if p[0].walks), key=lambda pair: pair[0].score)
        detail = (
            f"Undisturbed, the robot {own.problem or f'stays up for {_SECONDS:g} s{own.speeds}'}."
        )
        if own.walks:
            # Some policies walk on with a wrong scale or rate, only worse.
            better = [f.advice for gait, f in walking if gait.score < f.convincing * own.score]
            if better:
                detail += f" It follows its commands better with {better[0]}; check that."
            return Finding(
                name="walking", passed=True, caution=bool(better or own.problem), detail=detail
            )
        if walking:
            (best, fix), *rest = walking
            near = [f.advice for gait, f in rest if gait.score < _NEARLY_AS_GOOD * best.score]
            also = f" It does nearly as well with {'; or '.join(near[:_ALSO_NAMED])}." * bool(near)
            detail += f" It walks with {fix.advice}, so the adapter is probably wrong.{also}"
        else:
            detail += (
                f" None of {len(tried)} usual mistakes explains that (joint order, scales, order "
                "of terms, decimation), each tried alone; compare the gains, the default pose and "
                "the terms with training's, or else the policy is that weak here."
            )
        if not self._info.is_flat:
            detail += (
                " The scene's ground is more than a plane, and may be the cause instead; check the "
                "adapter on a flat scene first."
            )
        # One that stays up, and that no change improves, is worth testing as it is.
        passed = not walking and math.isfinite(own.score)
        return Finding(name="walking", passed=passed, caution=passed, detail=detail)

    def _gait_with(self, fix: Fix) -> _Gait:
        try:
            # Most fall at once, on any command.
            first = self._gait(fix.robot, self._commands[:1])
            is_settled = not first.walks or len(self._commands) == 1
            return first if is_settled else self._gait(fix.robot, self._commands)
        except SetupError as error:
            return _Gait(str(error))

    def _gait(self, robot: RobotSpec, commands: list[list[float]]) -> _Gait:
        choices = {n: Varying(choices=[c[i] for c in commands]) for i, n in enumerate(COMMANDS)}
        reads = {"reads": f"always({' + '.join(_READ)} < 1e9)"}
        env = self._spec.env.replace(
            robot=robot.replace(command=choices),
            horizon=None,
            horizon_seconds=_SECONDS,
            disturbances={},
            signals={},
            requirements=reads,
        )
        info = self._runner.simulation.describe(env)
        cases = Cases.of(
            np.arange(len(commands), dtype=float)[:, None].repeat(len(COMMANDS), axis=1)
        )
        needs = Needs(trajectories="all", signals=True)
        results = self._runner.rollout(env, self._spec.agent, cases, needs=needs)
        paths, step = results.trajectories, info.step_seconds or 1.0
        assert paths is not None and paths.signals is not None
        if error := next(filter(None, results.errors), None):
            return _Gait(f"cannot be simulated ({error.rstrip('.')})")
        if (fell := results.extras["fell"] > 0).any():
            return _Gait(f"falls after {results.steps[fell].min() * step:.1f} s")
        columns = [info.recorded_signals.index(name) for name in _READ]
        settled = [
            paths.signals[span][round(_SETTLING / step) :, columns] for span in paths.spans()
        ]
        return _judged(np.array(commands), np.array([each.mean(axis=0) for each in settled]))


def _commands(robot: RobotSpec) -> list[list[float]]:
    """Each is moderate, and within what the spec declares."""

    def nearest(name: str, wanted: float) -> float:
        each = robot.command.get(name, 0.0)
        if not isinstance(each, Varying):
            return each
        if each.choices:
            return min(map(float, map(str, each.choices)), key=lambda choice: abs(choice - wanted))
        return float(np.clip(wanted, *each.bounds))

    rest, commands = [nearest(name, 0) for name in COMMANDS], []
    for axis, (name, wanted) in enumerate(_TRIED.items()):
        amount = max(nearest(name, wanted), nearest(name, -wanted), key=abs)
        command = [*rest[:axis], amount, *rest[axis + 1 :]]
        if abs(amount) >= _LEAST_COMMAND and command not in commands:
            commands.append(command)
    return commands or [rest]


def _judged(commands: Array, means: Array) -> _Gait:
    """`means` has a row of `_READ` for each command."""
    speeds, rate, tilt = means[:, : len(COMMANDS)], means[:, 3].max(), means[:, 4].mean()
    problems, reached, is_minor = [], [], rate <= _SHAKING
    for row, axis in np.argwhere(np.abs(commands) >= _LEAST_COMMAND).tolist():
        name, due, speed = COMMANDS[axis], commands[row, axis], speeds[row, axis]
        reached.append(f"{speed:.2f} of {due:g} {_UNITS[name]}")
        if abs(speed - due) > _MOST_ERROR[name] * abs(due):
            problems.append(f"makes {reached[-1]}")
            is_minor &= axis > 0
    if rate > _SHAKING:
        problems.append(f"shakes (its targets move by {rate:.3g} rad/s)")
    score = np.abs(speeds - commands).sum(axis=1).mean() + tilt + rate / (5 * _SHAKING)
    said = f", and makes {', '.join(dict.fromkeys(reached))}" * bool(reached)
    return _Gait(" and ".join(problems[:2]), float(score), said, bool(is_minor))
