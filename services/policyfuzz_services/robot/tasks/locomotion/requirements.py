"""The default requirements of a robot that is commanded a speed.

The limits were set on four good policies under mild disturbances. Tracking, shaking and hopping are
compared as shares of their limits, so that their margins guide a search alike.
"""

from dataclasses import dataclass

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.domain.times import Clock
from policyfuzz_services.robot.notices import COMMANDS_TOO_BRIEF, STANDING_PASSES
from policyfuzz_services.robot.scene.contacts import body_geoms
from policyfuzz_services.robot.scene.model import RobotModel
from policyfuzz_services.robot.spec import SPEED_COMMANDS, RobotSpec
from policyfuzz_services.robot.tasks.requirements import DefaultRequirements
from policyfuzz_services.robot.terms.commands import has_speed_commands
from policyfuzz_services.robot.values import largest_magnitude
from policyfuzz_services.rollout.disturbances.sequences import Schedule

STEADY_AHEAD = "steady_ahead"
"""The name of a signal of every robot that walks."""
_MIN_SECONDS_AFTER_COMMAND, _MIN_SECONDS_AT_END = 0.9, 1.4
# Good humanoids take so long to reverse, and fail limits that apply sooner.
_SECONDS_TO_FOLLOW = 0.6
_SETTLED_AHEAD, _BRIEFLY_STEADY = "settled_ahead", "briefly_steady_ahead"
_RECOVERY_SECONDS, _AVERAGING_SECONDS = 1.5, 1.0
_TRACKING_FLOORS = {"forward": 0.1, "sideways": 0.12, "turn": 0.15}
_TRACKING_SHARE = 0.25
# On the root mean square of an error, which shows a lurch that a mean would cancel.
_SWAY_FLOORS = {"forward": 0.3, "sideways": 0.4, "turn": 0.7}
_SLOW_COMMAND, _SLOW_FACTOR = 0.3, 0.5
# A mean over so many settled seconds needs no wider limit than the usual one.
_SETTLED_SECONDS, _WORTH_ADDING = 2.0, 0.9
_BOUNCING_LIMIT, _AIRBORNE_LIMIT = 0.25, 0.3


@dataclass(frozen=True)
class SteadyInterval:
    """A part of an episode in which no disturbance starts or ends."""

    earliest: int
    """The first step at which the interval may begin."""
    steps: int


class SteadyIntervals:
    """Finds the parts of an episode in which no disturbance starts or ends.

    Times that vary are taken at their earliest, their middle and their latest.
    """

    def __init__(self, spec: EnvironmentSpec, horizon: int, clock: Clock) -> None:
        """Collects the steps at which disturbances start or end, and the largest commands."""
        self.timed: list[str] = []
        """The events that start or end within an episode."""
        self.largest_commands = dict.fromkeys(SPEED_COMMANDS, 0.0)
        """The largest size of each command that a disturbance gives."""
        self.has_command_sequence = False
        self._events, self._commands = [np.zeros(3), np.full(3, horizon)], list[Array]()
        self._clock, self._horizon = clock, horizon
        for event in Schedule(spec.disturbances, clock).events:
            declared = event.declared
            values, is_command = (
                declared.values(declared.extremes()),
                declared.kind_name == "command",
            )
            if is_command:
                self.has_command_sequence |= event.in_sequence
                for axis, largest in self.largest_commands.items():
                    self.largest_commands[axis] = max(largest, float(np.abs(values[axis]).max()))
            starts, lasts = values["at"], values.get("lasts", 1)
            if event.previous:
                starts, lasts = event.start_range, np.array([np.min(lasts), np.max(lasts)])
            edges = np.clip([starts, starts + lasts], 0, horizon)
            if edges[0].any() or (edges[1] < horizon).any():
                self.timed.append(event.name)
                events = [np.quantile(edge, [0, 0.5, 1]) for edge in edges]
                self._events += events
                if is_command:
                    self._commands += events

    @property
    def longest(self) -> int:
        """The length in steps of the longest steady interval that every episode has."""
        return int(self._lengths().max(axis=0).min())

    def settled_steps(self, recovery: int) -> int:
        """Returns how many steps of every episode come `recovery` steps or more after an event."""
        return int(np.maximum(self._lengths() - recovery, 0).sum(axis=0).min())

    def judged_intervals(self) -> list[SteadyInterval]:
        """Returns the last interval and those after a new command, if they are long enough."""
        within = [event for event in self._events if event[1] < self._horizon]
        starts = [(event, _MIN_SECONDS_AFTER_COMMAND) for event in self._commands if event[1]]
        starts.append((max(within, key=lambda event: event[1]), _MIN_SECONDS_AT_END))
        intervals = []
        for (earliest, middle, _), least_seconds in starts:
            later = (event[1] for event in self._events if event[1] > middle)
            steps = int(min(later, default=middle) - middle)
            if steps * self._clock.step_seconds >= least_seconds:
                intervals.append(SteadyInterval(int(earliest), steps))
        return intervals

    def _lengths(self) -> Array:
        """Returns the steps between successive events, for each choice of their times."""
        return np.diff(np.sort(self._events, axis=0), axis=0)


class LocomotionRequirements(DefaultRequirements):
    """The formulas of the default requirements for one robot, horizon and set of disturbances."""

    def __init__(self, robot: RobotModel, settings: RobotSpec, spec: EnvironmentSpec) -> None:
        """Writes the formulas for this horizon, and keeps those that apply to this robot."""
        super().__init__(robot, spec)
        clock = Clock(robot.step_seconds, robot.decimation)
        self._intervals = SteadyIntervals(spec, self.horizon, clock)
        self._span = self._span_within(self._intervals.longest)
        self.signals = {STEADY_AHEAD: self._steady_formula(self._span)}
        self._recovery = self._span - self._averaging_steps(self._span)
        self.signals[_SETTLED_AHEAD] = self._steady_formula(self._recovery)
        settled_steps = max(1, self._intervals.settled_steps(self._recovery)) * self.step_seconds
        self._settled_leniency = max(1.0, _SETTLED_SECONDS / settled_steps)
        self._largest = {
            axis: max(largest_magnitude(settings.command.get(axis, 0.0)), given)
            for axis, given in self._intervals.largest_commands.items()
        }
        is_steered = has_speed_commands(settings) or any(self._largest.values())
        is_long = self.horizon > self.to_steps(_RECOVERY_SECONDS + _AVERAGING_SECONDS)
        self.add("follows_command", self._follows_command_formula(), is_steered)
        self.add("no_hopping", self._no_hopping_formula(is_steered), is_steered or is_long)
        self.add("no_body_contact", "always(body_contacts < 0.5)", len(body_geoms(robot)))
        if self.is_default("follows_command") and self._passes_standing_still():
            self.notices.append(STANDING_PASSES())
        is_hurried = self._intervals.has_command_sequence and not self._intervals.judged_intervals()
        if self.is_default("follows_command") and is_hurried:
            self.notices.append(COMMANDS_TOO_BRIEF(seconds=_MIN_SECONDS_AFTER_COMMAND))

    def _follows_command_formula(self) -> str:
        """Returns the formula that the robot tracks its command once it has had time to settle."""
        formula = f"always({STEADY_AHEAD} implies {self._tracking_formula(self._span)})"
        # A late push or a brief command would otherwise leave part of every episode unjudged.
        judged = self._intervals.judged_intervals()
        brief = [interval for interval in judged if self._span_within(interval.steps) < self._span]
        if brief:
            first = self.format_time(min(interval.earliest for interval in brief))
            span = self._span_within(min(interval.steps for interval in brief))
            self.signals[_BRIEFLY_STEADY] = self._steady_formula(span)
            tracking = self._tracking_formula(span)
            formula += f" and always[{first}, end]({_BRIEFLY_STEADY} implies {tracking})"
        for axis, floor in self._settled_floors().items():
            error = self._settled_mean_formula(f"{axis}_speed - {axis}_command")
            limit = self._settled_mean_formula(_tracking_limit(axis, floor))
            formula += f" and abs({error}) / max(1e-9, {limit}) < 1"
        return formula

    def _tracking_formula(self, span: int) -> str:
        """Returns the condition that the speed errors are small towards the end of `span`."""
        window, leniency = self._window(span)
        conditions = []
        for axis in SPEED_COMMANDS:
            error = f"{window}({axis}_speed - {axis}_command)"
            mean_limit = _tracking_limit(axis, _TRACKING_FLOORS[axis] * leniency)
            sway_limit = _tracking_limit(axis, _SWAY_FLOORS[axis] * leniency)
            conditions += [f"abs(mean{error}) / {mean_limit} < 1", f"rms{error} / {sway_limit} < 1"]
        return " and ".join(conditions)

    def _settled_floors(self) -> dict[str, float]:
        """Returns the base limit on the whole episode's mean error, for the axes that need one.

        The windows' limits would let a robot ignore its commands if frequent events widen them, or
        if all its commands are slow.
        """
        is_slow = max(self._largest["forward"], self._largest["sideways"]) < _SLOW_COMMAND
        floors = {}
        for axis in SPEED_COMMANDS:
            factor = self._settled_leniency
            if is_slow and self._largest[axis]:
                factor *= _SLOW_FACTOR
            if factor < _WORTH_ADDING * self._window(self._span)[1]:
                floors[axis] = _TRACKING_FLOORS[axis] * factor
        return floors

    def _passes_standing_still(self) -> bool:
        """Whether a robot that stands still would meet the tracking limits, though told to move."""
        leniency = self._window(self._span)[1]
        floors = {axis: floor * leniency for axis, floor in _TRACKING_FLOORS.items()}
        floors |= self._settled_floors()
        return any(self._largest.values()) and all(
            (1 - _TRACKING_SHARE) * self._largest[axis] < floors[axis] for axis in SPEED_COMMANDS
        )

    def _no_hopping_formula(self, is_steered: bool) -> str:
        """Returns the formula that bounds the robot's bouncing and its time in the air.

        Running bounces and leaves the ground too, so the limits grow with the speed.
        """
        window, leniency = self._window(self._span)
        speed = "forward_command" if is_steered else "forward_speed"
        pace, widening = f"max(1, abs({speed}))", leniency**0.5
        # Less the mean, which is the climb on a slope or on stairs.
        bouncing = f"(rms{window}(vertical_speed) - abs(mean{window}(vertical_speed)))"
        bounces_little = f"{bouncing} / {_BOUNCING_LIMIT * widening:.2g} < {pace}"
        grounded = f"mean{window}(not ground_contacts) / {_AIRBORNE_LIMIT * widening:.2g} < {pace}"
        formula = f"always({STEADY_AHEAD} implies {bounces_little} and {grounded})"
        if self._settled_leniency < _WORTH_ADDING * leniency:
            widening = self._settled_leniency**0.5
            squares = self._settled_mean_formula("(vertical_speed - mean(vertical_speed)) ** 2")
            limit = self._settled_mean_formula(f"({_BOUNCING_LIMIT * widening:.2g} * {pace}) ** 2")
            formula += f" and sqrt({squares} / max(1e-9, {limit})) < 1"
        return formula

    def _settled_mean_formula(self, value: str) -> str:
        """Returns the formula for the episode's mean of `value`, with 0 during each recovery."""
        later = self.format_time(self._recovery)
        return f"mean({_SETTLED_AHEAD} * mean[{later}, {later}]({value}))"

    def _steady_formula(self, span: int) -> str:
        """Returns the condition that the episode goes on for `span` steps with no event."""
        conditions = [f"not rate({name}.active)" for name in self._intervals.timed]
        return f"always[0, {self.format_time(span)}]({' and '.join(conditions) or 'true'})"

    def _span_within(self, interval_steps: int) -> int:
        """Returns how many steps of a steady interval serve for recovering and being judged."""
        full_span = self.to_steps(_RECOVERY_SECONDS + _AVERAGING_SECONDS)
        if self._intervals.has_command_sequence:
            interval_steps = max(interval_steps, self.to_steps(_MIN_SECONDS_AFTER_COMMAND))
        return max(0, min(full_span, interval_steps - 2))

    def _window(self, span: int) -> tuple[str, float]:
        """Returns the judged time window at the end of a span, and the factor on its limits.

        The factor grows as the window shrinks, since a short mean keeps more of the gait's sway.
        """
        averaged = self._averaging_steps(span)
        leniency = max(1.0, _AVERAGING_SECONDS / ((averaged + 1) * self.step_seconds))
        return f"[{self.format_time(span - averaged)}, {self.format_time(span)}]", leniency

    def _averaging_steps(self, span: int) -> int:
        """Returns over how many steps at the end of a span the signals are averaged."""
        waiting = self.to_steps(_SECONDS_TO_FOLLOW) if self._intervals.has_command_sequence else 0
        return max(0, min(self.to_steps(_AVERAGING_SECONDS), span // 2, span - waiting))


def _tracking_limit(axis: str, floor: float) -> str:
    """Returns the formula for the allowed speed error: `floor` plus a share of the command."""
    return f"({floor:.2g} + {_TRACKING_SHARE} * abs({axis}_command))"
