"""What users may set for a triage and for a regression run. The docs give the defaults."""

from typing import Any

from pydantic import Field
from typing_extensions import Self

from policyfuzz_services.core.model import Count, Model, Real, Whole


class _Options(Model):
    seed: Whole = 0

    @classmethod
    def taken_from(cls, options: dict[str, Any]) -> Self:
        """Removes its own keys from `options`; one that is None is not given."""
        own = {key: options.pop(key, None) for key in cls.model_fields}
        return cls.parse(
            {k: value for k, value in own.items() if value is not None}, "Invalid option"
        )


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
