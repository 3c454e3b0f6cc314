"""The requirements that a robot has unless a spec removes them.

The limits were set on four good policies under mild disturbances. Tracking, shaking and hopping
are compared as shares of their limits, so that their margins guide a search alike.
"""

import numpy as np

from policyfuzz_services.domain.robot import RobotSpec
from policyfuzz_services.domain.robot_requirements import STEADY_AHEAD
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.domain.times import Clock
from policyfuzz_services.simulation.environments.robot.contacts import body_geoms
from policyfuzz_services.simulation.environments.robot.model import RobotModel
from policyfuzz_services.simulation.environments.robot.stretches import Stretches

_RECOVERY_SECONDS, _AVERAGING_SECONDS = 1.5, 1.0
_TRACKING_FLOORS = {"forward": 0.1, "sideways": 0.12, "turn": 0.15}
_TRACKING_SHARE = 0.25
_SHAKING, _CHATTER, _ACTION_RATE = 0.11, 0.03, 10
_USUAL_STEP = 0.02
_BOUNCING, _AIRBORNE = 0.25, 0.3


class Defaults:
    """The formulas for one robot, horizon and set of disturbances."""

    def __init__(self, robot: RobotModel, settings: RobotSpec, spec: EnvironmentSpec) -> None:
        assert spec.horizon
        self._step_seconds, self._horizon = float(robot.step_seconds), spec.horizon
        clock = Clock(robot.step_seconds, robot.decimation)
        self._stretches = Stretches(spec, spec.horizon, clock)
        self._span = self._span_within(self._stretches.longest)
        self.signals = {STEADY_AHEAD: self._steady(self._span)}
        is_steered = bool(settings.command) or any(
            term.term == "command" for term in settings.observation
        )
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
            # A policy that takes no command may be meant to jump.
            "no_hopping": (self._no_hopping(), is_steered),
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
            formula += (
                f" and always[{first}, end]({self._steady(span)} implies {self._tracks(span)})"
            )
        return formula

    def _tracks(self, span: int) -> str:
        window, leniency = self._window(span)
        return " and ".join(
            f"abs(mean{window}({axis}_speed - {axis}_command)) / "
            f"({floor * leniency:.2g} + {_TRACKING_SHARE} * abs({axis}_command)) < 1"
            for axis, floor in _TRACKING_FLOORS.items()
        )

    def _no_hopping(self) -> str:
        """Running bounces and leaves the ground too, so the limits grow with the speed."""
        window, leniency = self._window(self._span)
        pace, leniency = "max(1, abs(forward_command))", leniency**0.5
        # Less the mean, which is the climb on a slope or on stairs.
        bouncing = f"(rms{window}(vertical_speed) - abs(mean{window}(vertical_speed)))"
        return (
            f"always({STEADY_AHEAD} implies {bouncing} / {_BOUNCING * leniency:.2g} < {pace} and "
            f"mean{window}(not ground_contacts) / {_AIRBORNE * leniency:.2g} < {pace})"
        )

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
        averaged = min(self._steps(_AVERAGING_SECONDS), span // 2)
        leniency = max(1.0, _AVERAGING_SECONDS / ((averaged + 1) * self._step_seconds))
        return f"[{self._time(span - averaged)}, {self._time(span)}]", leniency

    def _steps(self, seconds: float) -> int:
        return round(seconds / self._step_seconds)

    def _time(self, steps: int) -> str:
        return f"{steps * self._step_seconds:.8g}s"
