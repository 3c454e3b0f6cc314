"""What the specs and the stored results of estimate, envelope and signoff share."""

from typing import ClassVar, TypeAlias

from pydantic import model_validator
from typing_extensions import Self

from policyfuzz_services.domain.model import Model, omitted_unless_set
from policyfuzz_services.domain.spec import CampaignSpec
from policyfuzz_services.domain.statistics import clopper_pearson_interval
from policyfuzz_services.jobs.declaration import JobParameters

Value: TypeAlias = float | str
"""A coordinate's value: a number, a time in seconds, or a choice that is neither."""


class MeasurementSpec(JobParameters):
    """A spec that names the agent and the environment by `spec`, or by a stored `campaign`."""

    outputs: ClassVar[tuple[str, ...]] = ("out",)

    spec: CampaignSpec | None = None
    fix_env_seed: bool = False
    """Whether every case gets the spec's environment seed, rather than a new one."""
    campaign: str | None = omitted_unless_set(None)
    out: str | None = omitted_unless_set(None)

    @model_validator(mode="after")
    def _require_one_subject(self) -> Self:
        """Requires exactly one of `spec` and `campaign`, and refuses `out` beside a campaign."""
        if (self.spec is None) == (self.campaign is None):
            raise ValueError("should set either spec or campaign")
        if self.campaign and self.out:
            raise ValueError("results go into the campaign's folder, so leave out --out")
        return self


class FailingCase(Model):
    """A case on which the agent fails, by its coordinates and as `text` for people."""

    input: dict[str, Value]
    env_seed: int
    text: str
    broken: list[str]
    """The requirements that it breaks, and "crash rule" if it meets that."""
    ended: list[str] = omitted_unless_set([])
    """The endings of a robot that it meets."""


class Share(Model):
    """A proportion, kept as `count` out of `of` so that its interval can be computed."""

    count: int
    of: int

    @property
    def rate(self) -> float:
        """The proportion; 0 if nothing was counted."""
        return self.count / self.of if self.of else 0.0

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Clopper-Pearson interval of the proportion."""
        return clopper_pearson_interval(self.count, self.of)
