"""What estimates, envelopes and comparisons keep of episodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from typing_extensions import Self

from policyfuzz_services.domain.batches import Array, Batch
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.hashing import hash_rows
from policyfuzz_services.domain.jobs.measurement import FailingCase, Value
from policyfuzz_services.domain.margins import OF_CRASH_RULE, failure_marks, named_margins
from policyfuzz_services.domain.records import Cases, Results
from policyfuzz_services.domain.spaces import Coordinate


@dataclass(frozen=True, kw_only=True, eq=False)
class Scores(Batch):
    complete: Array
    """False where the environment refused the case."""
    returns: Array
    margins: Array
    """A column for each of `check_names`; the crash rule's is the return if it has no margin."""
    broken: Array
    """Marks in the same columns."""
    has_rule_margin: Array
    episode_hashes: Array
    """Equal for episodes with the same states, actions, return and margins."""

    @property
    def failed(self) -> Array:
        return np.asarray(self.broken.any(axis=1))


@dataclass(frozen=True, kw_only=True, eq=False)
class Observed(Scores):
    cases: Cases

    @classmethod
    def of(cls, cases: Cases, results: Results, requirements: Sequence[str]) -> Self:
        margins = named_margins(requirements, results)
        # Without the crash rule's margin, which follows from the steps and is not stored.
        _, *of_requirements = margins.values()
        figures = np.column_stack([results.returns, results.outcomes, *of_requirements])
        return cls(
            cases=cases,
            complete=results.complete,
            returns=results.returns,
            margins=np.column_stack(list(margins.values())),
            broken=np.column_stack(failure_marks(requirements, results)) & results.crashed[:, None],
            has_rule_margin=np.full(len(cases), OF_CRASH_RULE in margins),
            episode_hashes=hash_rows(figures.astype(np.float64), results.trajectory_hashes),
        )

    @property
    def scores(self) -> Scores:
        return Scores(**{name: own for name, own in self.columns().items() if name != "cases"})

    def failing_case(self, row: int, info: EnvironmentInfo) -> FailingCase:
        values = zip(info.input_space.coordinates, self.cases.inputs[row], strict=True)
        marks = zip(check_names(info), self.broken[row], strict=True)
        return FailingCase(
            input={c.name: stated_value(c, value) for c, value in values},
            env_seed=self.cases.env_seeds[row],
            text=info.show_case(self.cases, row),
            broken=[name for name, is_broken in marks if is_broken],
        )


Observe: TypeAlias = Callable[[Cases], Observed]


def check_names(info: EnvironmentInfo) -> list[str]:
    return [OF_CRASH_RULE, *info.requirements]


def stated_value(coordinate: Coordinate, value: float) -> Value:
    """A choice is stored as its index, but reported as what it stands for."""
    amounts = coordinate.amounts(np.array([value]))
    return coordinate.show(value) if amounts is None else float(amounts[0])
