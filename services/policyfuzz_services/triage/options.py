"""What users may set for a triage and for a regression run. The docs give the defaults."""

from pydantic import Field

from policyfuzz_services.core.model import Count, Model, Real, Whole


class _Options(Model):
    seed: Whole = 0


class TriageOptions(_Options):
    cases: Count | None = Field(default=None, le=100_000)
    reruns: Count = Field(default=4, le=1_000)
    noise: Real | None = Field(default=None, gt=0, le=1)
    nominal: dict[str, object] = Field(default_factory=dict)


class RegressOptions(_Options):
    cases: Count | None = None
    crashes: Whole | None = None
    passes: Whole | None = None
    alpha: Real = Field(default=0.05, gt=0, lt=1)
    strict: bool = False
