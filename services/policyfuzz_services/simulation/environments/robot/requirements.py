"""The requirements that a robot has unless a spec removes them.

The limits were set on four good policies under mild disturbances. Tracking, shaking and hopping
are compared as shares of their limits, so that their margins guide a search alike.

Finds the stretches of an episode in which no disturbance starts or ends.
"""

from dataclasses import dataclass

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.input_space import Varying
from policyfuzz_services.domain.notices.robots import STANDING_PASSES
from policyfuzz_services.domain.robot import COMMANDS, RobotSpec
from policyfuzz_services.domain.robot_requirements import STEADY_AHEAD
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.domain.times import Clock
from policyfuzz_services.rollout.disturbances.declared import DeclaredDisturbance
from policyfuzz_services.simulation.environments.robot.model import RobotModel
from policyfuzz_services.simulation.environments.robot.signals import body_geoms

_MIN_SECONDS_AFTER_COMMAND, _MIN_SECONDS_AT_END = 0.9, 1.4


@dataclass(frozen=True)
class SteadyInterval:
    earliest: int
    """The first step at which it may begin."""
    steps: int


class SteadyIntervals:
    """Times that vary are taken at their earliest, their middle and their latest."""

    def __init__(self, spec: EnvironmentSpec, horizon: int, clock: Clock) -> None:
        self.timed: list[str] = []
        """The disturbances that start or end within an episode."""
        self.largest_commands = dict.fromkeys(COMMANDS, 0.0)
        """The largest size of each command that a disturbance gives."""
        self._events, self._commands = [np.zeros(3), np.full(3, horizon)], list[Array]()
        self._clock, self._horizon = clock, horizon
        for name, each in spec.disturbances.items():
            declared = DeclaredDisturbance(name, each, clock)
            values = declared.values(declared.extremes())
            if each.kind == "command":
                for axis, own in self.largest_commands.items():
                    self.largest_commands[axis] = max(own, float(np.abs(values[axis]).max()))
            edges = np.clip([values["at"], values["at"] + values.get("lasts", 1)], 0, horizon)
            if edges[0].any() or (edges[1] < horizon).any():
                self.timed.append(name)
                events = [np.quantile(edge, [0, 0.5, 1]) for edge in edges]
                self._events += events
                self._commands += events if each.kind == "command" else []

    @property
    def longest(self) -> int:
        """The steps of the longest stretch that an episode is sure to have."""
        return int(self._lengths().max(axis=0).min())

    def settled(self, recovery: int) -> int:
        """Returns how many steps of an episode are sure to lie so long after the last event."""
        return int(np.maximum(self._lengths() - recovery, 0).sum(axis=0).min())

    def important(self) -> list[SteadyInterval]:
        """Returns the last stretch and those after a new command, if a robot can settle in them."""
        within = [event for event in self._events if event[1] < self._horizon]
        starts = [(event, _MIN_SECONDS_AFTER_COMMAND) for event in self._commands if event[1]]
        starts.append((max(within, key=lambda event: event[1]), _MIN_SECONDS_AT_END))
        found = []
        for (earliest, middle, _), least_seconds in starts:
            later = (event[1] for event in self._events if event[1] > middle)
            steps = int(min(later, default=middle) - middle)
            if steps * self._clock.step_seconds >= least_seconds:
                found.append(SteadyInterval(int(earliest), steps))
        return found

    def _lengths(self) -> Array:
        return np.diff(np.sort(self._events, axis=0), axis=0)


_SETTLED_AHEAD, _BRIEFLY_STEADY = "settled_ahead", "briefly_steady_ahead"
_RECOVERY_SECONDS, _AVERAGING_SECONDS = 1.5, 1.0
_TRACKING_FLOORS = {"forward": 0.1, "sideways": 0.12, "turn": 0.15}
_TRACKING_SHARE = 0.25
# On the root mean square of an error, which shows a lurch that a mean would cancel.
_SWAY_FLOORS = {"forward": 0.3, "sideways": 0.4, "turn": 0.7}
_SLOW_COMMAND, _SLOW_FACTOR = 0.3, 0.5
# A mean over so many settled seconds needs no wider limit than the usual one.
_SETTLED_SECONDS, _WORTH_ADDING = 2.0, 0.9
_SHAKING, _CHATTER, _ACTION_RATE = 0.11, 0.03, 10
_USUAL_STEP = 0.02
_BOUNCING, _AIRBORNE = 0.25, 0.3


class DefaultRequirements:
    """The formulas for one robot, horizon and set of disturbances."""

    def __init__(self, robot: RobotModel, settings: RobotSpec, spec: EnvironmentSpec) -> None:
        assert spec.horizon
        self._step_seconds, self._horizon = float(robot.step_seconds), spec.horizon
        clock = Clock(robot.step_seconds, robot.decimation)
        self._stretches = SteadyIntervals(spec, spec.horizon, clock)
        self._span = self._span_within(self._stretches.longest)
        self.signals = {STEADY_AHEAD: self._steady(self._span)}
        self._recovery = self._span - self._averaged(self._span)
        self.signals[_SETTLED_AHEAD] = self._steady(self._recovery)
        settled = max(1, self._stretches.settled(self._recovery)) * self._step_seconds
        self._settled_leniency = max(1.0, _SETTLED_SECONDS / settled)
        self._largest = {
            axis: max(_largest_magnitude(settings.command.get(axis, 0.0)), given)
            for axis, given in self._stretches.largest_commands.items()
        }
        is_steered = any([settings.command, *self._largest.values()]) or any(
            term.term == "command" for term in settings.observation
        )
        is_long = self._horizon > self._steps(_RECOVERY_SECONDS + _AVERAGING_SECONDS)
        candidates = {
            "no_shaking": (self._no_shaking(), True),
            "no_saturation": (
                self._recovers("torque_share", 0.5),
                np.isfinite(robot.torque_limits).any(),
            ),
            "off_joint_limits": (
                self._recovers("joint_limit_share", 2),
                robot.model.jnt_limited[robot.joints].any(),
            ),
            "follows_command": (self._follows_command(), is_steered),
            "no_hopping": (self._no_hopping(is_steered), is_steered or is_long),
            "no_body_contact": ("always(body_contacts < 0.5)", len(body_geoms(robot))),
        }
        declared = spec.requirements or {}
        # One that does not apply can be removed all the same, so that a file suits any scene.
        self.requirements = {
            name: text
            for name, (text, applies) in candidates.items()
            if applies or (name in declared and declared[name] is None)
        }
        in_force = {} if spec.requirements == {} else self.requirements | declared
        self.formulas = list(filter(None, [*spec.signals.values(), *in_force.values()]))
        """All that will be read: the spec's, and those of the defaults that it leaves."""
        is_tracked = "follows_command" in in_force.keys() - declared.keys()
        self.notices = [STANDING_PASSES()] if is_tracked and self._passes_standing_still() else []

    def _no_shaking(self) -> str:
        window = min(self._steps(1), self._horizon - 1)
        last_start = self._time(self._horizon - 1 - window)
        thrashing = f"rms[0, {self._time(window)}](action_rate) / {_ACTION_RATE}"
        # The longer a step, the more of a gait looks like a jump from one step to the next.
        shaking, chatter = np.array([_SHAKING, _CHATTER]) * max(1, self._step_seconds / _USUAL_STEP)
        return (
            f"always(joint_shaking / {shaking:.2g} < 1 and joint_chatter / {chatter:.2g} < 1) and "
            f"always[0, {last_start}]({thrashing} < 1)"
        )

    def _recovers(self, share: str, seconds: float) -> str:
        window = self._time(min(self._steps(seconds), self._horizon // 2))
        return f"always(eventually[0, {window}]({share} < 0.99))"

    def _follows_command(self) -> str:
        formula = f"always({STEADY_AHEAD} implies {self._tracks(self._span)})"
        # A late push or a brief command would otherwise leave part of every episode unjudged.
        brief = [s for s in self._stretches.important() if self._span_within(s.steps) < self._span]
        if brief:
            first = self._time(min(stretch.earliest for stretch in brief))
            span = self._span_within(min(stretch.steps for stretch in brief))
            self.signals[_BRIEFLY_STEADY] = self._steady(span)
            formula += f" and always[{first}, end]({_BRIEFLY_STEADY} implies {self._tracks(span)})"
        for axis, floor in self._settled_floors().items():
            error = self._settled_share(f"{axis}_speed - {axis}_command")
            limit = self._settled_share(_tracking_limit(axis, floor))
            formula += f" and abs({error}) / max(1e-9, {limit}) < 1"
        return formula

    def _tracks(self, span: int) -> str:
        window, leniency = self._window(span)
        each = []
        for axis in COMMANDS:
            error = f"{window}({axis}_speed - {axis}_command)"
            each.append(
                f"abs(mean{error}) / {_tracking_limit(axis, _TRACKING_FLOORS[axis] * leniency)} < 1"
            )
            each.append(f"rms{error} / {_tracking_limit(axis, _SWAY_FLOORS[axis] * leniency)} < 1")
        return " and ".join(each)

    def _settled_floors(self) -> dict[str, float]:
        """Returns the fixed amounts for the mean errors of the whole episode, where it has some.

        The windows' limits would let a robot ignore its commands if frequent events widen them,
        or if all its commands are slow.
        """
        is_slow = max(self._largest["forward"], self._largest["sideways"]) < _SLOW_COMMAND
        floors = {}
        for axis in COMMANDS:
            factor = self._settled_leniency
            if is_slow and self._largest[axis]:
                factor *= _SLOW_FACTOR
            if factor < _WORTH_ADDING * self._window(self._span)[1]:
                floors[axis] = _TRACKING_FLOORS[axis] * factor
        return floors

    def _passes_standing_still(self) -> bool:
        """Whether some command asks for motion, but none for more than its limit forgives."""
        leniency = self._window(self._span)[1]
        floors = {axis: floor * leniency for axis, floor in _TRACKING_FLOORS.items()}
        floors |= self._settled_floors()
        return any(self._largest.values()) and all(
            (1 - _TRACKING_SHARE) * self._largest[axis] < floors[axis] for axis in COMMANDS
        )

    def _no_hopping(self, is_steered: bool) -> str:
        """Running bounces and leaves the ground too, so the limits grow with the speed."""
        window, leniency = self._window(self._span)
        speed = "forward_command" if is_steered else "forward_speed"
        pace, widening = f"max(1, abs({speed}))", leniency**0.5
        # Less the mean, which is the climb on a slope or on stairs.
        bouncing = f"(rms{window}(vertical_speed) - abs(mean{window}(vertical_speed)))"
        formula = (
            f"always({STEADY_AHEAD} implies {bouncing} / {_BOUNCING * widening:.2g} < {pace} and "
            f"mean{window}(not ground_contacts) / {_AIRBORNE * widening:.2g} < {pace})"
        )
        if self._settled_leniency < _WORTH_ADDING * leniency:
            widening = self._settled_leniency**0.5
            squares = self._settled_share("(vertical_speed - mean(vertical_speed)) ** 2")
            limit = self._settled_share(f"({_BOUNCING * widening:.2g} * {pace}) ** 2")
            formula += f" and sqrt({squares} / max(1e-9, {limit})) < 1"
        return formula

    def _settled_share(self, value: str) -> str:
        """Returns the mean of a value over the episode, with 0 for the steps of a recovery."""
        later = self._time(self._recovery)
        return f"mean({_SETTLED_AHEAD} * mean[{later}, {later}]({value}))"

    def _steady(self, span: int) -> str:
        """Returns the condition that the episode goes on, with no event, for so many steps."""
        each = [f"not rate({name}.active)" for name in self._stretches.timed]
        return f"always[0, {self._time(span)}]({' and '.join(each) or 'true'})"

    def _span_within(self, stretch: int) -> int:
        """Returns the steps in which to recover and then be judged, less the stretch's two ends."""
        return max(0, min(self._steps(_RECOVERY_SECONDS + _AVERAGING_SECONDS), stretch - 2))

    def _window(self, span: int) -> tuple[str, float]:
        """Returns the judged end of a span, and the factor on limits for a window that short.

        A short mean keeps more of the gait's sway.
        """
        averaged = self._averaged(span)
        leniency = max(1.0, _AVERAGING_SECONDS / ((averaged + 1) * self._step_seconds))
        return f"[{self._time(span - averaged)}, {self._time(span)}]", leniency

    def _averaged(self, span: int) -> int:
        return min(self._steps(_AVERAGING_SECONDS), span // 2)

    def _steps(self, seconds: float) -> int:
        return round(seconds / self._step_seconds)

    def _time(self, steps: int) -> str:
        return f"{steps * self._step_seconds:.8g}s"


def _tracking_limit(axis: str, floor: float) -> str:
    return f"({floor:.2g} + {_TRACKING_SHARE} * abs({axis}_command))"


def _largest_magnitude(command: float | Varying) -> float:
    if not isinstance(command, Varying):
        return abs(command)
    return float(np.abs(np.array(command.choices or command.bounds, float)).max())
