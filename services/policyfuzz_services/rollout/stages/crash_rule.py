"""Applies the horizon and the crash rule to the steps of a batch."""

from typing import Any

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.crash_rule import CrashRule
from policyfuzz_services.domain.environment import RawStep, Rules, Step
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.records import Flag, Outcome
from policyfuzz_services.rollout.stages.stage import Stage
from policyfuzz_services.runtime.user_errors import as_episode_error

_ABSENT = object()
_INFO_KEY_SEEN = np.uint8(Flag.INFO_KEY_SEEN)


class CrashRuleStage(Stage):
    def __init__(self, rules: Rules, count: int) -> None:
        self._rules = rules
        self._steps_left = np.full(count, rules.horizon)
        self._returns = np.zeros(count)
        self.flags: Array = np.zeros(count, dtype=np.uint8)
        self.interrupted = np.zeros(count, dtype=bool)
        """Marks the episodes that were truncated early, and might otherwise have gone on."""

    def judge(self, rows: Array, step: Step) -> Step:
        assert isinstance(step, RawStep)
        return Step(
            outcomes=self._outcomes(rows, step),
            observations=step.observations,
            states=step.states,
            rewards=step.rewards,
        )

    def _outcomes(self, rows: Array, step: RawStep) -> Array:
        rule, function, steps = self._rules.crash, self._rules.function, step.returned
        self._steps_left[rows] -= 1
        self._returns[rows] += step.rewards
        ended = step.terminated | step.truncated | (self._steps_left[rows] == 0)
        has_ended = ended.any()
        crashed = self._ends_badly(rule, rows, step, ended) if has_ended else ended.copy()
        if key := rule.info:
            values = [(own[4] or {}).get(key, _ABSENT) for own in steps]
            if not (self.flags & _INFO_KEY_SEEN).all():
                self.flags[rows[[value is not _ABSENT for value in values]]] |= _INFO_KEY_SEEN
            subject = f"The info's {key!r} is"
            for index, value in enumerate(values):
                if not (value is False or value is np.False_ or value is _ABSENT):
                    crashed[index] |= _truth(value, subject, True)
        if function:
            with as_episode_error("The crash function"):
                answers = [function(*own) for own in steps]
            crashed |= [_truth(answer, "The crash function returned", False) for answer in answers]
        if has_ended and not crashed[ended].all():
            self._flag_terminations(rows, step, step.terminated & ~crashed)
            self._flag_truncations(rows, step, ended & ~step.terminated & ~crashed)
        return np.where(crashed, Outcome.CRASH, ended * Outcome.PASS).astype(np.int8)

    def _ends_badly(self, rule: CrashRule, rows: Array, step: RawStep, ended: Array) -> Array:
        crashed = np.where(step.terminated, bool(rule.terminated), ended & bool(rule.truncated))
        if rule.truncated_early is not None:
            crashed[self._truncated_early(rows, step)] = rule.truncated_early
        if rule.return_below is not None:
            crashed |= ended & (self._returns[rows] < rule.return_below)
        if rule.last_reward_below is not None:
            crashed |= ended & (step.rewards < rule.last_reward_below)
        if step.penalised is not None and rule.terminated is not False and not rule.replaces_known:
            crashed |= step.penalised
        return crashed

    def _truncated_early(self, rows: Array, step: RawStep) -> Array:
        is_early = step.truncated & ~step.terminated & (self._steps_left[rows] > 0)
        return np.asarray(is_early if step.timed_out is None else is_early & ~step.timed_out)

    def _flag_terminations(self, rows: Array, step: RawStep, passing: Array) -> None:
        """Flags the passing terminations that are not known to be successes."""
        rule, usual = self._rules.crash, self._rules.usual
        if rule.terminated is False or not passing.any():
            return
        if usual and usual.return_below is None:
            unjudged = passing & self._ends_badly(usual, rows, step, passing)
        elif rule.truncated:
            # The user has said that running out of time is the failure.
            return
        else:
            unjudged = _without_success(passing, step)
        self.flags[rows[unjudged]] |= np.uint8(Flag.UNJUDGED_END)

    def _flag_truncations(self, rows: Array, step: RawStep, passing: Array) -> None:
        """Flags the passing truncations that come early and are not known to be fine."""
        rule, usual = self._rules.crash, self._rules.usual
        if not passing.any():
            return
        if rule.replaces_known and usual:
            left_out = passing & self._ends_badly(usual, rows, step, passing)
            self.flags[rows[left_out]] |= np.uint8(Flag.UNJUDGED_END)
        if step.timed_out is not None:
            self.interrupted[rows[step.timed_out & passing]] = True
        if rule.truncated_early is None and rule.truncated is None:
            cut_short = rows[_without_success(passing & self._truncated_early(rows, step), step)]
            self.flags[cut_short] |= np.uint8(Flag.CUT_SHORT)
            self.interrupted[cut_short] = True


def _without_success(marks: Array, step: RawStep) -> Array:
    """Returns the marks of the episodes whose info reports no success."""
    remaining = marks.copy()
    for index in np.flatnonzero(marks).tolist():
        remaining[index] = not _is_success(step.returned[index][4])
    return remaining


def _is_success(info: Any) -> bool:
    """Whether the info reports one. NaN, a word or a share of the way is none, though truthy."""
    reports = (info[key] for key in ("is_success", "success") if key in (info or {}))
    return any(np.any(np.asarray(report) == 1) for report in reports)


def _truth(value: Any, subject: str, may_be_cost: bool) -> bool:
    """A count reads as true or false. A margin does not, since both its signs would be true."""
    if value is False or value is True or value is None:
        return bool(value)
    if hasattr(value, "shape"):
        if np.prod(value.shape) != 1:
            raise SetupError(
                f"{subject} an array of shape {tuple(value.shape)}; it should be true or false."
            )
        value = value.item()
    if isinstance(value, int | float):
        is_count = isinstance(value, int) or value in (0, 1)
        if not (value >= 0 and (is_count or may_be_cost)):
            raise SetupError(
                f"{subject} {value:g}, and any number but 0 would count as a crash; it should be "
                "true or false, so compare it, as in `margin < 0`."
            )
    return bool(value)
