"""What failed in an episode: the crash rule or a requirement, and whether the validator did."""

from dataclasses import dataclass

import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays, Batch
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.failures import MET_CRASH_RULE, margin_name
from policyfuzz_services.domain.records import Results, Verdict


@dataclass(frozen=True, order=True)
class Failure:
    shared: bool
    """Whether the validator does not succeed either."""
    check: int
    """0 for the crash rule; then the requirements, as declared."""

    def requirement(self, info: EnvironmentInfo) -> str:
        return ["", *info.requirements][self.check]


@dataclass(frozen=True, kw_only=True, eq=False)
class Checks(Batch):
    """What the crash rule and the requirements found in some episodes."""

    complete: Array
    broken: Array
    """A column for each check."""
    shared: Array

    @classmethod
    def of(cls, results: Results, info: EnvironmentInfo) -> "Checks":
        return cls(
            complete=results.complete,
            broken=broken_checks(results.crashed, results.extras, info),
            shared=results.crashed & (results.verdicts == Verdict.UNCONFIRMED),
        )

    @property
    def crashed(self) -> Array:
        return np.asarray(self.broken.any(axis=1))

    def show(self, failure: Failure) -> Array:
        """Marks the episodes with this failure, whatever else they broke."""
        return np.asarray(self.broken[:, failure.check] & (self.shared == failure.shared))

    def filed_under(self, failure: Failure) -> Array:
        """A crash is filed under the first check that it broke, so that it has one mode."""
        return np.asarray(self.show(failure) & (self.broken.argmax(axis=1) == failure.check))

    def tell_of(self, failure: Failure) -> Array:
        """Where the validator fails too, an episode is no pass, and no crash of the agent's own."""
        return np.asarray(self.complete & (failure.shared | ~self.shared))

    def filed(self) -> list[Failure]:
        """The failures that any crash is filed under."""
        pairs = np.column_stack([self.shared, self.broken.argmax(axis=1)])[self.crashed]
        return [Failure(bool(shared), int(check)) for shared, check in np.unique(pairs, axis=0)]


def check_extras(info: EnvironmentInfo) -> list[str]:
    """The extras that `broken_checks` reads."""
    return [MET_CRASH_RULE, *map(margin_name, info.requirements)] if info.requirements else []


def broken_checks(crashed: Array, extras: Arrays, info: EnvironmentInfo) -> Array:
    if not info.requirements:
        return crashed[:, None]
    broken = np.column_stack([extras[margin_name(name)] < 0 for name in info.requirements])
    by_rule = (extras[MET_CRASH_RULE] == 1) | ~broken.any(axis=1)
    return np.asarray(np.column_stack([by_rule, broken]) & crashed[:, None])
