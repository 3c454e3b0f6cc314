"""What a measurement keeps of each episode: its margins, and the checks that it broke.

A *check* is the crash rule or one requirement.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import TypeAlias

import numpy as np
from typing_extensions import Self

from policyfuzz_services.campaign.cautions import SetupCautions, count_evidence
from policyfuzz_services.domain.batches import Array, Arrays, Batch
from policyfuzz_services.domain.environment import VERDICT_EXTRAS, EnvironmentInfo
from policyfuzz_services.domain.failures import CRASH_RULE_MARGIN, failure_masks, named_margins
from policyfuzz_services.domain.input_space import Coordinate
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.randomness import hash_rows
from policyfuzz_services.domain.records import Cases, Results
from policyfuzz_services.jobs.measurement import FailingCase, Value
from policyfuzz_services.reporting.endings import extras_in_row, met_endings, robot_endings
from policyfuzz_services.rollout.evaluator import Evaluator


@dataclass(frozen=True, kw_only=True, eq=False)
class Scores(Batch):
    """The return, the margins and the broken checks of each episode."""

    complete: Array
    """False where the environment refused the case."""
    returns: Array
    margins: Array
    """A column for each of `check_names`. A crash rule with no margin has the return there."""
    broken: Array
    """Marks the broken checks, in the same columns."""
    has_rule_margin: Array
    """Whether the crash rule has a margin of its own."""
    episode_hashes: Array
    """Hashes that are equal for episodes with the same states, actions, return and margins."""

    @property
    def failed(self) -> Array:
        """Marks the episodes that broke any check."""
        return np.asarray(self.broken.any(axis=1))


@dataclass(frozen=True, kw_only=True, eq=False)
class ScoredCases(Scores):
    """Scores together with their cases, and with what tells how and when each episode ended."""

    cases: Cases
    steps: Array | None = None
    extras: Arrays = field(default_factory=dict)

    @classmethod
    def of(cls, cases: Cases, results: Results, requirements: Sequence[str]) -> Self:
        """Returns the scores of results, in an environment with the named requirements."""
        margins = named_margins(requirements, results)
        # The hash leaves out the crash rule's margin, which a campaign does not store.
        _, *requirement_margins = margins.values()
        figures = np.column_stack([results.returns, results.outcomes, *requirement_margins])
        # Only a campaign's tests have verdicts, and they are joined with other cases.
        extras = {k: v for k, v in results.extras.items() if not k.startswith(VERDICT_EXTRAS)}
        return cls(
            cases=cases,
            steps=results.steps,
            extras=extras,
            complete=results.complete,
            returns=results.returns,
            margins=np.column_stack(list(margins.values())),
            broken=np.column_stack(failure_masks(requirements, results)) & results.crashed[:, None],
            has_rule_margin=np.full(len(cases), CRASH_RULE_MARGIN in margins),
            episode_hashes=hash_rows(figures.astype(np.float64), results.trajectory_hashes),
        )

    @property
    def scores(self) -> Scores:
        """The scores without the cases, whose inputs can take much memory."""
        return Scores(**{column.name: getattr(self, column.name) for column in fields(Scores)})

    def failing_case(self, row: int, info: EnvironmentInfo) -> FailingCase:
        """Returns one row's case and its broken checks, as a result reports them."""
        values = zip(info.input_space.coordinates, self.cases.inputs[row], strict=True)
        marks = zip(check_names(info), self.broken[row], strict=True)
        return FailingCase(
            input={c.name: reported_value(c, value) for c, value in values},
            env_seed=self.cases.env_seeds[row],
            text=info.show_case(self.cases, row),
            broken=[name for name, is_broken in marks if is_broken],
            ended=met_endings(robot_endings(info), extras_in_row(self.extras, row)),
        )


ScoreFunction: TypeAlias = Callable[[Cases], ScoredCases]


class Scorer:
    """Scores cases with an evaluator, and gathers what their episodes show about the set-up."""

    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator = evaluator
        self._evidence = Counter[str]()

    def score(self, cases: Cases) -> ScoredCases:
        """Runs the agent on the cases, and returns their scores."""
        results = self.evaluator.run(cases)
        self._evidence += count_evidence(results)
        return ScoredCases.of(cases, results, list(self.evaluator.info.requirements))

    def setup_notices(self) -> list[Notice]:
        """Returns the notices about the set-up, given what the episodes so far have shown."""
        cautions = SetupCautions(self.evaluator.manifest, self.evaluator.simulation)
        return cautions.notices(self._evidence)


def about_agent(notice: Notice, agent: str, opening: str) -> Notice:
    """Returns a notice with the fact `agent` added, and with `opening` before its message."""
    facts = notice.facts | {"agent": agent}
    return notice.replace(facts=facts, message=f"{opening}: {notice.message}")


def check_names(info: EnvironmentInfo) -> list[str]:
    """Returns the names of an environment's checks: the crash rule, then each requirement."""
    return [CRASH_RULE_MARGIN, *info.requirements]


def reported_value(coordinate: Coordinate, value: float) -> Value:
    """Returns a coordinate's value as results give it: a choice by its meaning, not its index."""
    amounts = coordinate.amounts(np.array([value]))
    return coordinate.show(value) if amounts is None else float(amounts[0])
