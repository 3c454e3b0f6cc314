"""The preflight's trial of a robot that walks or rolls at a commanded speed."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.failures import FALL
from policyfuzz_services.domain.input_space import Varying
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.robot.preflight.episodes import (
    Episode,
    chosen_cases,
    run_episodes,
    undisturbed_env,
)
from policyfuzz_services.robot.preflight.fix import Fix
from policyfuzz_services.robot.preflight.notices import WALKS_BADLY
from policyfuzz_services.robot.preflight.trial import Performance, Trial, describe_ending
from policyfuzz_services.robot.spec import SPEED_COMMANDS, RobotSpec
from policyfuzz_services.robot.terms.commands import has_speed_commands
from policyfuzz_services.rollout.runner import Runner

_WALK_SECONDS, _SETTLING_SECONDS = 4.0, 1.5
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
_RATE_IN_SCORE, _SHARE_IN_SCORE = 0.02, 0.1


class WalkingTrial(Trial):
    """Walks the robot straight on, and then also sideways and turning. A fall is hopeless.

    Commands that are not speeds, and starts that vary, have their usual values.
    """

    name = "walking"
    unexplained = WALKS_BADLY

    def __init__(self, manifest: Manifest, runner: Runner) -> None:
        super().__init__(manifest, runner)
        self._commands = _commands_to_try(self.robot)
        self.episode_count = len(self._commands)
        self._is_steered = has_speed_commands(self.robot)
        self._judged = self.judged(["no_shaking", _CONTACT])
        if self._is_steered:
            self._judged += [_TRACKING, *self.judged(["no_hopping"])]

    def run(self, robot: RobotSpec, rows: Sequence[int]) -> list[Episode]:
        return self._walk(robot, self._commands, rows)

    def assess(self, episodes: dict[int, Episode]) -> Performance:
        return self._assess_gait(self._commands[list(episodes)], list(episodes.values()))

    def confirms(self, fix: Fix, baseline: dict[int, Episode]) -> bool:
        """Whether the robot's problem is more than a dead zone.

        A wrong scale may seem to help a good policy, by lifting a slow command out of that zone.
        """
        return any(episode.ending for episode in baseline.values()) or not self._has_dead_zone

    def is_hopeless(self, episodes: Sequence[Episode]) -> bool:
        return any(episode.ending == FALL or episode.error for episode in episodes)

    def subtle_fixes(self) -> Iterator[Fix]:
        # If no command is a speed, nothing shows that a calmer gait obeys less.
        if self._is_steered or not self.robot.command:
            yield from super().subtle_fixes()

    @cached_property
    def _has_dead_zone(self) -> bool:
        """Whether the robot walks well at a moderate speed, and all its commands are slower."""
        if not self._is_steered or (np.abs(self._commands[:, 0]) >= _DEAD_ZONE).any():
            return False
        faster = self._commands.copy()
        faster[:, 0] = _MODERATE_COMMANDS["forward"]
        episodes = self._walk(self.robot, faster, range(len(faster)))
        return self._assess_gait(faster, episodes).is_clearly_good

    def _walk(self, robot: RobotSpec, commands: Array, rows: Sequence[int]) -> list[Episode]:
        """Walks the robot once on each of these rows of the `commands`."""
        columns = zip(SPEED_COMMANDS, commands.T.tolist(), strict=True)
        speeds = {name: Varying(choices=column) for name, column in columns}
        steered = robot.replace(command=robot.command | speeds)
        seconds = self.stretched(_WALK_SECONDS, robot)
        env = undisturbed_env(self.spec.env, steered, seconds, _SIGNALS_READ)
        draw = partial(chosen_cases, [f"command.{name}" for name in speeds], rows)
        return run_episodes(self.spec, self.runner, env, draw)

    def _assess_gait(self, commands: Array, episodes: list[Episode]) -> Performance:
        """Returns how well the robot walked in the episodes, which had these commands."""
        if any(episode.ending for episode in episodes):
            return Performance(describe_ending(episodes))
        means = np.array(list(map(_settled_means, episodes)))
        speeds, rate, tilt = means[:, : len(SPEED_COMMANDS)], means[:, 3].max(), means[:, 4].mean()
        reached = _describe_speeds(commands, speeds) if self._is_steered else ""
        margins = {
            name: min(episode.margins[name] for episode in episodes)
            for name in _FAULTS
            if name in self._judged and name in episodes[0].margins
        }
        problems = [
            _FAULTS[name] + (reached if name == _TRACKING else "")
            for name, margin in margins.items()
            if margin < 0
        ]
        # The margin of contact is no share of a limit, and says something only if it is negative.
        shares = [1 - margin for name, margin in margins.items() if name != _CONTACT or margin < 0]
        worst_share = max(shares, default=0.0)
        error = np.abs(speeds - commands).sum(axis=1).mean()
        score = error + tilt + _RATE_IN_SCORE * rate + _SHARE_IN_SCORE * worst_share
        summary = f"stays up for {_WALK_SECONDS:g} s{reached}"
        return Performance(" and ".join(problems), worst_share, float(score), summary)


def _commands_to_try(robot: RobotSpec) -> Array:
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
    return np.array(commands, float)


def _settled_means(episode: Episode) -> Array:
    """Returns the means of the `_SIGNALS_READ`, once the robot has had time to settle."""
    signals = np.array([episode.signals[name] for name in _SIGNALS_READ])
    first = round(_SETTLING_SECONDS / episode.seconds * signals.shape[1]) - 1
    return np.asarray(signals[:, max(first, 0) :].mean(axis=1))


def _describe_speeds(commands: Array, speeds: Array) -> str:
    """Returns a clause with the mean speeds on the axes that were commanded or went wrong."""
    errors, reached = np.abs(speeds - commands), []
    for axis, name in enumerate(SPEED_COMMANDS):
        is_asked = np.abs(commands[:, axis]) >= _MIN_COMMAND
        row = np.argmax(errors[:, axis])
        if errors[row, axis] < _MIN_COMMAND:
            row = np.argmax(is_asked)
        if is_asked[row] or errors[row, axis] >= _MIN_COMMAND:
            reached.append(f"{speeds[row, axis]:.2f} of {commands[row, axis]:g} {_UNITS[name]}")
    return f" (on average it makes {', '.join(reached)})" if reached else ""
