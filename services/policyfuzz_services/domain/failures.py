"""What counts as a failure: the crash rule, and the margins by which episodes keep clear of one."""

from collections.abc import Iterable, Mapping, Sized
from typing import Any

import numpy as np
from pydantic import model_validator
from typing_extensions import Self

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.model import Model, Real, omitted_unless_set
from policyfuzz_services.domain.records import Results

BROKEN_AT = "broken_at"
"""The extra that holds the number of steps after which the first requirement was broken."""
MET_CRASH_RULE = "met_crash_rule"
"""The extra that is 1 if the episode was a crash even without its requirements."""
COVERAGE_PREFIX = "coverage_"
FALL, DROP = "fall", "drop"
SCRIPT_STOP = "script_stop"
"""The ending of an episode whose sim2sim script has ended early, or has reset its robot."""
"""The built-in endings of robots."""
FOLLOWS_MOTION = "follows_motion"
OWN_BROKEN_AT = {FOLLOWS_MOTION: "motion_lost_at"}
"""For the requirements that need one, the extra that holds `BROKEN_AT` of that one alone."""
# No requirement can have these names.
CRASH_RULE_MARGIN, RETURN_MARGIN = "crash rule", "episode return"
UNBOUNDED = 1e9
"""Stands for an infinite margin, such as that of a condition that is only true or false."""
JUST_BELOW = -1e-9
"""The margin of a failure that has no size, such as `x < 0` with x exactly 0."""


class CrashRule(Model):
    """The endings of an episode that are failures. environment.proto specifies each field.

    An ending that is false has been declared to be fine; one that is None has not.
    """

    terminated: bool | None = omitted_unless_set(None)
    truncated: bool | None = omitted_unless_set(None)
    truncated_early: bool | None = omitted_unless_set(None)
    return_below: Real | None = omitted_unless_set(None)
    last_reward_below: Real | None = omitted_unless_set(None)
    info: str | None = omitted_unless_set(None, min_length=1)
    function: str | None = omitted_unless_set(None, min_length=1)
    replaces_known: bool = omitted_unless_set(False)
    """Whether the task's known failure is left out, as in the rules that earlier releases stored.
    """

    @model_validator(mode="before")
    @classmethod
    def _expand_single_word(cls, value: Any) -> Any:
        """Reads `crash: terminated` as `crash: {terminated: true}`."""
        return {value: True} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_not_empty(self) -> Self:
        """Refuses a rule that sets no key."""
        keys = [key for key in type(self).model_fields if key != "replaces_known"]
        if all(getattr(self, key) is None for key in keys):
            raise ValueError(f"should set at least one of {', '.join(keys)}")
        return self

    @property
    def names_a_failure(self) -> bool:
        """Whether the rule names a failure, and not only endings that are fine."""
        is_by_ending = self.terminated or self.truncated or self.truncated_early
        return bool(is_by_ending or self.reads_rewards or self.info or self.function)

    @property
    def is_termination_alone(self) -> bool:
        """Whether termination is the only failure that the rule names."""
        return bool(self.terminated) and not self.replace(terminated=None).names_a_failure

    @property
    def reads_rewards(self) -> bool:
        """Whether the rule has a bound on the return or on the last reward."""
        return self.return_below is not None or self.last_reward_below is not None

    def merge_with_known(self, known: "CrashRule | None") -> Self:
        """Returns this rule merged with the task's known failure, unless that is declared fine."""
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


def margin_name(requirement: str) -> str:
    """Returns the name of the extra that holds a requirement's margin."""
    return f"margin_{requirement}"


def ending_margin_name(ending: str) -> str:
    """Returns the name of an ending's margin as a signal, and of its least value as an extra."""
    return f"{ending}_margin"


def ending_verb(ending: str) -> str:
    """Returns what an agent does that meets an ending, such as "falls" or "ends in too_far"."""
    verbs = {FALL: "falls", DROP: "drops the object", SCRIPT_STOP: "makes its script stop"}
    return verbs.get(ending, f"ends in {ending}")


def coverage_names(requirement: str, conjuncts: int) -> list[str]:
    """Returns the names of the extras that hold the `Coverage` of a requirement's conjuncts."""
    name = COVERAGE_PREFIX + requirement
    return [name] if conjuncts == 1 else [f"{name}.{place + 1}" for place in range(conjuncts)]


def requirement_extras(conjuncts: Mapping[str, Sized]) -> list[str]:
    """Returns the names of all the extras that requirements report, given each one's conjuncts."""
    if not conjuncts:
        return []
    names = [*map(margin_name, conjuncts), BROKEN_AT, MET_CRASH_RULE]
    for requirement, parts in conjuncts.items():
        names += coverage_names(requirement, len(parts))
    return names + [extra for name, extra in OWN_BROKEN_AT.items() if name in conjuncts]


def combine_margins(margins: list[Array], returns: Array, crashed: Array) -> Array:
    """Returns each episode's least margin, which is below zero exactly for the crashes.

    With no margins to go by, the returns take their place.
    """
    if not margins:
        return returns
    least = np.min(margins, axis=0)
    return np.asarray(np.where(crashed, np.minimum(least, JUST_BELOW), np.maximum(least, 0)))


def named_margins(requirements: Iterable[str], results: Results) -> Arrays:
    """Returns the margins by name: the crash rule's or the return, and then the requirements'."""
    rule_margins = results.rule_margins
    if rule_margins is None or np.isnan(rule_margins).all():
        margins = {RETURN_MARGIN: results.returns}
    else:
        margins = {CRASH_RULE_MARGIN: rule_margins}
    margins |= {name: results.extras[margin_name(name)] for name in requirements}
    return {name: np.clip(column, -UNBOUNDED, UNBOUNDED) for name, column in margins.items()}


def failure_masks(requirements: Iterable[str], results: Results) -> list[Array]:
    """Returns a mask of the episodes that failed, for each of the `named_margins` in turn."""
    broken = [results.extras[margin_name(name)] < 0 for name in requirements]
    return [results.extras[MET_CRASH_RULE] == 1 if broken else results.crashed, *broken]


def broken_requirement_names(
    requirements: Iterable[str], extras: Arrays, count: int
) -> list[list[str]]:
    """Returns the names of the requirements that each of `count` episodes broke."""
    broken: list[list[str]] = [[] for _ in range(count)]
    for name in requirements:
        for row in np.flatnonzero(extras[margin_name(name)] < 0).tolist():
            broken[row].append(name)
    return broken


def failure_steps(extras: Arrays, steps: Array) -> Array:
    """Returns the number of steps after which each episode had failed.

    That can be before its end, since an episode runs on after it has broken a requirement.
    """
    return np.asarray(np.fmin(extras.get(BROKEN_AT, steps), steps), dtype=np.int64)
