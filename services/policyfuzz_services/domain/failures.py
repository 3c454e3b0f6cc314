"""The margin of an episode, and the extras in which requirements report theirs.

What a spec says about the endings that are failures. environment.proto specifies each field.
"""

from collections.abc import Iterable, Mapping, Sized
from typing import Any

import numpy as np
from pydantic import model_validator
from typing_extensions import Self

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.model import Model, Real, omitted_unless_set
from policyfuzz_services.domain.records import Results

_EARLIER_CRASH_KEYS = {
    "terminated",
    "truncated",
    "return_below",
    "last_reward_below",
    "info",
    "function",
}


class CrashRule(Model):
    """An ending that is false has been declared to be fine; one that is None has not."""

    terminated: bool | None = omitted_unless_set(None)
    truncated: bool | None = omitted_unless_set(None)
    truncated_early: bool | None = omitted_unless_set(None)
    return_below: Real | None = omitted_unless_set(None)
    last_reward_below: Real | None = omitted_unless_set(None)
    info: str | None = omitted_unless_set(None, min_length=1)
    function: str | None = omitted_unless_set(None, min_length=1)
    replaces_known: bool = omitted_unless_set(False)
    """Set for the rules that earlier releases stored, which left out the known failure."""

    @model_validator(mode="before")
    @classmethod
    def _from_word(cls, value: Any) -> Any:
        return {value: True} if isinstance(value, str) else value

    @model_validator(mode="before")
    @classmethod
    def _from_earlier_release(cls, values: Any) -> Any:
        """Upgrades a rule that was stored with every key, in which false meant unset."""
        if not (isinstance(values, dict) and set(values) == _EARLIER_CRASH_KEYS):
            return values
        unset = {key: None for key in ("terminated", "truncated") if values[key] is False}
        blank = {key: None for key in ("info", "function") if values[key] == ""}
        return values | unset | blank | {"replaces_known": True}

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        keys = [key for key in type(self).model_fields if key != "replaces_known"]
        if all(getattr(self, key) is None for key in keys):
            raise ValueError(f"should set at least one of {', '.join(keys)}")
        return self

    @property
    def can_hold(self) -> bool:
        """Whether it names a failure, and not only endings that are fine."""
        is_by_ending = self.terminated or self.truncated or self.truncated_early
        return bool(is_by_ending or self.reads_rewards or self.info or self.function)

    @property
    def is_termination_alone(self) -> bool:
        return bool(self.terminated) and not self.replace(terminated=None).can_hold

    @property
    def reads_rewards(self) -> bool:
        return self.return_below is not None or self.last_reward_below is not None

    def added_to(self, known: "CrashRule | None") -> Self:
        """Returns this rule with the known failure, unless it declares that ending to be fine."""
        if known is None or self.replaces_known:
            return self
        added: dict[str, Any] = {}
        if self.terminated is None:
            added["terminated"] = known.terminated
        if self.truncated is None:
            added["truncated"] = known.truncated
        # A penalty comes with a termination, and marks a real failure whatever the user's bound.
        if known.last_reward_below is not None and self.terminated is not False:
            bounds = (known.last_reward_below, self.last_reward_below)
            added["last_reward_below"] = max(bound for bound in bounds if bound is not None)
        # A bound on the return is a matter of judgement, so the user's own takes its place.
        if self.return_below is None and self.truncated is not False:
            added["return_below"] = known.return_below
        return self.replace(**added)


BROKEN_AT = "broken_at"
MET_CRASH_RULE = "met_crash_rule"
COVERAGE_PREFIX = "coverage_"
# No requirement can have these names.
CRASH_RULE_MARGIN, RETURN_MARGIN = "crash rule", "episode return"
UNBOUNDED = 1e9
"""Stands for an infinite margin, such as that of a condition that is only true or false."""
JUST_BELOW = -1e-9
"""The margin of a failure that has no size, such as `x < 0` with x exactly 0."""


def margin_name(requirement: str) -> str:
    return f"margin_{requirement}"


def coverage_names(requirement: str, conjuncts: int) -> list[str]:
    """Returns the names of the extras that hold the `Coverage` of a requirement's conjuncts."""
    name = COVERAGE_PREFIX + requirement
    return [name] if conjuncts == 1 else [f"{name}.{place + 1}" for place in range(conjuncts)]


def requirement_extras(conjuncts: Mapping[str, Sized]) -> list[str]:
    """`conjuncts` are those of each requirement."""
    coverage = [
        extra for name, own in conjuncts.items() for extra in coverage_names(name, len(own))
    ]
    return [*map(margin_name, conjuncts), BROKEN_AT, MET_CRASH_RULE, *coverage] if conjuncts else []


def least_margins(each: list[Array], returns: Array, crashed: Array) -> Array:
    """Below zero exactly for the crashes, unless there is nothing to go by but the returns."""
    if not each:
        return returns
    least = np.min(each, axis=0)
    return np.asarray(np.where(crashed, np.minimum(least, JUST_BELOW), np.maximum(least, 0)))


def named_margins(requirements: Iterable[str], results: Results) -> Arrays:
    """Returns the margin of the crash rule, or else the return, and then each requirement's."""
    own = results.rule_margins
    has_own = own is not None and not np.isnan(own).all()
    first = (
        {CRASH_RULE_MARGIN: own}
        if own is not None and has_own
        else {RETURN_MARGIN: results.returns}
    )
    each = first | {name: results.extras[margin_name(name)] for name in requirements}
    return {name: np.clip(margins, -UNBOUNDED, UNBOUNDED) for name, margins in each.items()}


def failure_masks(requirements: Iterable[str], results: Results) -> list[Array]:
    """Marks the episodes that failed on each of the `named_margins`."""
    each = [results.extras[margin_name(name)] < 0 for name in requirements]
    return [results.extras[MET_CRASH_RULE] == 1 if each else results.crashed, *each]


def broken_requirement_names(
    requirements: Iterable[str], extras: Arrays, count: int
) -> list[list[str]]:
    broken: list[list[str]] = [[] for _ in range(count)]
    for name in requirements:
        for row in np.flatnonzero(extras[margin_name(name)] < 0).tolist():
            broken[row].append(name)
    return broken


def failure_steps(extras: Arrays, steps: Array) -> Array:
    """Returns after how many steps each episode had failed; one runs on past a requirement."""
    return np.asarray(np.fmin(extras.get(BROKEN_AT, steps), steps), dtype=np.int64)
