"""What users may set for a triage and for a regression run. The docs give the defaults."""

from typing import Any, Literal

from pydantic import Field, TypeAdapter, field_validator

from policyfuzz_services.domain.model import Count, Model, Real, Whole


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
    env_seed: Whole | Literal["vary"] | None = None

    @field_validator("env_seed", mode="before")
    @classmethod
    def _seed_or_vary(cls, value: Any) -> Any:
        if value is None or str(value).strip().lower() == "vary":
            return value and "vary"
        try:
            return TypeAdapter(Whole).validate_python(value)
        except ValueError:
            raise ValueError(f"should be a whole number or vary, not {value!r:.60}") from None
