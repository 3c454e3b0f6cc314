"""Applies the horizon and the crash rule to the steps of a batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import RawStep, Rules, Step
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.records import Flag, Outcome
from policyfuzz_services.domain.spec import CrashRule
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

    def judge(self, rows: Array, step: Step) -> Step:
        assert isinstance(step, RawStep)
        outcomes = self._outcomes(
            rows, step.returned, step.rewards, step.terminated, step.truncated
        )
        return Step(
            outcomes=outcomes,
            observations=step.observations,
            states=step.states,
            rewards=step.rewards,
        )

    def _outcomes(
        self, rows: Array, steps: Sequence[Any], rewards: Array, terminated: Array, truncated: Array
    ) -> Array:
        rule, function = self._rules.crash, self._rules.function
        self._steps_left[rows] -= 1
        self._returns[rows] += rewards
        ended = terminated | truncated | (self._steps_left[rows] == 0)
        has_ended = ended.any()
        crashed = (
            self._ends_badly(rule, rows, rewards, terminated, ended) if has_ended else ended.copy()
        )
        if key := rule.info:
            values = [(step[4] or {}).get(key, _ABSENT) for step in steps]
            if not (self.flags & _INFO_KEY_SEEN).all():
                self.flags[rows[[value is not _ABSENT for value in values]]] |= _INFO_KEY_SEEN
            subject = f"The info's {key!r} is"
            for index, value in enumerate(values):
                if not (value is False or value is np.False_ or value is _ABSENT):
                    crashed[index] |= _truth(value, subject, True)
        if function:
            with as_episode_error("The crash function"):
                answers = [function(*step) for step in steps]
            crashed |= [_truth(answer, "The crash function returned", False) for answer in answers]
        if has_ended and (unjudged := terminated & ~crashed).any():
            if usual := self._rules.usual:
                unjudged &= self._ends_badly(usual, rows, rewards, terminated, ended)
            else:
                # With `truncated`, the user has said that an early end is a success.
                for index in np.flatnonzero(unjudged).tolist():
                    unjudged[index] = not (rule.truncated or _is_success(steps[index][4]))
            self.flags[rows[unjudged]] |= np.uint8(Flag.UNJUDGED_END)
        return np.where(crashed, Outcome.CRASH, ended * Outcome.PASS).astype(np.int8)

    def _ends_badly(
        self, rule: CrashRule, rows: Array, rewards: Array, terminated: Array, ended: Array
    ) -> Array:
        crashed = np.where(terminated, rule.terminated, ended & rule.truncated)
        if rule.return_below is not None:
            crashed |= ended & (self._returns[rows] < rule.return_below)
        if rule.last_reward_below is not None:
            crashed |= ended & (rewards < rule.last_reward_below)
        return crashed


def _is_success(info: Any) -> bool:
    return bool(info) and any(np.any(info[key]) for key in ("is_success", "success") if key in info)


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
