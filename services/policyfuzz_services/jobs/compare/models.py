"""The arguments, the spec and the result of a comparison of checkpoints."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field, model_validator
from typing_extensions import Self

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.model import Count, Model, omitted_unless_set
from policyfuzz_services.domain.spec import CampaignSpec, EnvironmentSpec, PolicySpec
from policyfuzz_services.domain.statistics import Difference
from policyfuzz_services.domain.summary import FORMAT
from policyfuzz_services.jobs.declaration import FileReference, JobParameters, StoredResult
from policyfuzz_services.jobs.estimate.models import FailureRate
from policyfuzz_services.jobs.options import Option, Options
from policyfuzz_services.metrics.store.job_results import SIGNOFF, ResultSeries


class CompareArguments(Options):
    """What users give to a comparison, from which its spec is built."""

    agents: Annotated[Sequence[object], Option("SOURCE", flag="--agent", python="positional")] = ()
    """A checkpoint, as for run, a folder of them, or a robot's campaign file; repeat for more."""
    tests: Annotated[Count | None, Option("N", default="by the environment's speed")] = None
    """Cases for each agent."""


class CompareSpec(JobParameters):
    """What a comparison is asked to do: to run each of `agents` in the environment of `spec`."""

    inputs, outputs = (), ("out",)

    spec: CampaignSpec
    agents: list[PolicySpec] = Field(min_length=2, max_length=limits.COMPARED_AGENTS)
    fix_env_seed: bool = False
    out: Annotated[str | None, Option("DIR", default="in campaigns/")] = None
    """The folder for the results."""
    names: list[str] = Field(default_factory=list)
    envs: list[EnvironmentSpec] = omitted_unless_set([])
    """Each agent's environment, if some have adapters of their own."""

    @model_validator(mode="after")
    def _require_one_name_each(self) -> Self:
        for noun, values in (("a name", self.names), ("an environment", self.envs)):
            if values and len(values) != len(self.agents):
                raise ValueError(f"should have {noun} for each agent, or none")
        return self

    @property
    def agent_names(self) -> list[str]:
        """The name of each agent: the stated one, or else its source."""
        return self.names or [agent.source or agent.policy for agent in self.agents]


class Differences(Model):
    """An agent's figures minus those of the ranking's first, on the cases that both ran."""

    rate: Difference
    mean_return: Difference | None
    rates: dict[str, Difference]
    mean_margins: dict[str, Difference]


class Ranked(Model):
    """One agent's row of a ranking: its failure rate with an interval, its return and margins."""

    agent: str
    rate: float
    low: float
    high: float
    mean_return: float
    tests: int
    failures: int
    dropped: bool
    """Whether the agent lost so clearly that it did not run all the cases."""
    worse: bool
    """Whether the agent is shown to fail more often than another."""
    rates: dict[str, FailureRate]
    """The rate of "crash rule", and of each requirement."""
    mean_margins: dict[str, float]
    least_margins: dict[str, float]
    differences: Differences | None
    """The differences from the first agent; None for that agent itself."""


class Ranking(StoredResult):
    """Agents in the order of their failures on the same cases."""

    format: int = FORMAT
    ranking: list[Ranked]
    """A row for each agent, best first."""
    best: str | None
    """The agent that fails least often; None if the leaders cannot be told apart."""
    leaders: list[str]
    """The agents that are not shown to be worse than any other."""
    episodes: int
    folder: FileReference = ""
    """The folder that holds the result. Neither this nor `report` is stored."""
    report: FileReference = ""


RANKINGS = ResultSeries(SIGNOFF, "ranking", Ranking, "compare")
