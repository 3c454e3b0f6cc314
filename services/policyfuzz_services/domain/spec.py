"""What a campaign is asked to do. environment.proto and spec.proto specify each field."""

from typing import Any

from pydantic import Field, JsonValue, field_validator, model_validator
from typing_extensions import Self

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.code_names import looks_like_code
from policyfuzz_services.domain.model import (
    Count,
    Model,
    Positive,
    Real,
    Seconds,
    Whole,
    omitted_unless_set,
)

NO_POLICY = "none"
INPUT_TARGETS = ("option", "argument", "attribute", "state")


class InputSpec(Model):
    range: list[Real] = Field(default_factory=list)
    choices: list[JsonValue] = Field(default_factory=list)
    integer: bool = False
    step: Positive | None = None
    option: str | None = None
    argument: str | None = None
    attribute: str | None = None
    state: str | None = Field(default=None, coerce_numbers_to_str=True)

    @field_validator("range")
    @classmethod
    def _ordered(cls, bounds: list[float]) -> list[float]:
        if bounds and (len(bounds) != 2 or bounds[0] > bounds[1]):
            raise ValueError(f"should be [low, high] with the lower bound first, not {bounds}")
        return bounds

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if bool(self.range) == bool(self.choices):
            raise ValueError("should have either a range or choices")
        if self.integer and not all(bound.is_integer() for bound in self.range):
            raise ValueError(f"is integer, so its range should be whole numbers, not {self.range}")
        if len(self.targets) > 1:
            raise ValueError(f"should have only one of {', '.join(self.targets)}")
        return self

    @property
    def targets(self) -> dict[str, str]:
        """Where the coordinate takes effect, such as {"attribute": "gravity"}."""
        return {key: place for key in INPUT_TARGETS if (place := getattr(self, key)) is not None}


class CrashRule(Model):
    terminated: bool = False
    truncated: bool = False
    return_below: Real | None = None
    last_reward_below: Real | None = None
    info: str | None = None
    function: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_word(cls, value: Any) -> Any:
        return {value: True} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _can_hold(self) -> Self:
        if not self.model_dump(exclude_defaults=True):
            raise ValueError(f"should set at least one of {', '.join(type(self).model_fields)}")
        return self


class WrapperSpec(Model):
    name: str
    arguments: dict[str, JsonValue] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class EnvironmentSpec(Model):
    name: str = Field(min_length=1)
    arguments: dict[str, JsonValue] = Field(default_factory=dict)
    horizon: Count | None = Field(default=None, le=limits.HORIZON)
    inputs: dict[str, InputSpec] = Field(default_factory=dict)
    crash: CrashRule | None = None
    wrappers: list[WrapperSpec] = Field(default_factory=list)
    descriptor: str | None = None
    step_timeout: Seconds = 60.0
    one_at_a_time: bool = omitted_unless_set(False)

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @field_validator("inputs", mode="before")
    @classmethod
    def _by_name(cls, inputs: Any) -> Any:
        if isinstance(inputs, list | dict) and len(inputs) > limits.COORDINATES:
            raise ValueError(f"has {len(inputs)} coordinates; the limit is {limits.COORDINATES}")
        # On the wire they are a list, since a protobuf map has no order.
        if isinstance(inputs, list) and all(isinstance(i, dict) and "name" in i for i in inputs):
            named = {str(i["name"]): {k: v for k, v in i.items() if k != "name"} for i in inputs}
            if len(named) < len(inputs):
                raise ValueError("should name each coordinate once")
            return named
        return inputs

    def seen_by(self, policy: "PolicySpec") -> Self:
        return self.replace(wrappers=self.wrappers + policy.wrappers) if policy.wrappers else self


class PolicySpec(Model):
    policy: str
    source: str = ""
    stochastic: bool = False
    wrappers: list[WrapperSpec] = Field(default_factory=list)
    cautions: list[str] = omitted_unless_set([])


class CampaignSettings(Model):
    """All of a campaign but its policies, which users and services name in different ways."""

    env: EnvironmentSpec
    strategy: str | None = None
    settings: dict[str, dict[str, JsonValue]] = Field(default_factory=dict)
    tests: Count | None = None
    time: Seconds | None = None
    seed: Whole = 0
    env_seed: Whole = 0
    vary_env_seed: bool = False
    batch_size: Count | None = Field(default=None, le=limits.BATCH_SIZE)
    lag: Count | None = Field(default=None, le=limits.LAG)
    initial_size: Count | None = None
    workers: Count | None = Field(default=None, le=limits.WORKERS)
    keep_megabytes: Real = Field(default=512.0, ge=0)
    memory_gigabytes: Positive = 8.0
    max_errors: Count = 100
    force: bool = False

    @model_validator(mode="before")
    @classmethod
    def _vary(cls, values: Any) -> Any:
        if isinstance(values, dict) and str(values.get("env_seed")).strip().lower() == "vary":
            return {**values, "env_seed": 0, "vary_env_seed": True}
        return values

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if self.tests and self.time:
            raise ValueError("give the budget in tests or in time, not both")
        return self


class CampaignSpec(CampaignSettings):
    agent: PolicySpec | None = None
    validator: PolicySpec | None = None


class ResolvedSpec(CampaignSettings):
    """A spec with nothing left to choose that could change a result."""

    agent: PolicySpec
    validator: PolicySpec | None = None
    strategy: str
    batch_size: Count = Field(le=limits.BATCH_SIZE)
    lag: Count = Field(le=limits.LAG)
    initial_size: Count

    @property
    def policies(self) -> list[PolicySpec]:
        return [self.agent, self.validator] if self.validator else [self.agent]

    @property
    def names_code(self) -> bool:
        env = self.env
        in_env = (
            ":" in env.name or env.wrappers or env.descriptor or (env.crash and env.crash.function)
        )
        return bool(in_env or any(p.wrappers or looks_like_code(p.source) for p in self.policies))


class Resources(Model):
    """Settings that may differ when a campaign goes on, since they never change its results."""

    workers: Count | None = Field(default=None, le=limits.WORKERS)
    memory_gigabytes: Positive | None = None
