"""What a campaign is asked to do. environment.proto and spec.proto specify each field.

How a spec names Python code.
"""

import re
from typing import Any

from pydantic import Field, JsonValue, ValidationInfo, field_validator, model_validator
from typing_extensions import Self

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.failures import CrashRule
from policyfuzz_services.domain.input_space import Varying
from policyfuzz_services.domain.model import (
    Count,
    Model,
    Positive,
    Real,
    Seconds,
    Whole,
    omitted_unless_set,
)
from policyfuzz_services.domain.notices.notice import UNCLASSIFIED, Codes, Notice
from policyfuzz_services.domain.robot import QUADRUPED, ROBOT, RobotSpec
from policyfuzz_services.domain.times import parse_duration

LIVE_PREFIX = "live:"
PCLA_PREFIX = "pcla:"


def looks_like_code(name: str) -> bool:
    return not name.startswith(PCLA_PREFIX) and bool(
        re.fullmatch(r"(.+\.py|[\w.]+):[^\W\d][\w.]*", name)
    )


NO_POLICY = "none"
ANY_NAME = "any"
"""Stands for the environment while the rest of a set-up is read."""
INPUT_TARGETS = ("option", "argument", "attribute", "state")
_LONGEST_NAME = 64
_NAMES = {
    "disturbances": (r"[^\W\d][\w-]*", "letters, digits, _ and -"),
    "signals": (r"[^\W\d]\w*", "letters, digits and _"),
    "requirements": (r"[^\W\d][\w -]*", "letters, digits, spaces, _ and -"),
}


class InputSpec(Varying):
    option: str | None = None
    argument: str | None = None
    attribute: str | None = None
    state: str | None = Field(default=None, coerce_numbers_to_str=True)

    @model_validator(mode="after")
    def _has_one_target(self) -> Self:
        if len(self.targets) > 1:
            raise ValueError(f"should have only one of {', '.join(self.targets)}")
        return self

    @property
    def targets(self) -> dict[str, str]:
        """Where the coordinate takes effect, such as {"attribute": "gravity"}."""
        return {key: place for key in INPUT_TARGETS if (place := getattr(self, key)) is not None}


class WrapperSpec(Model):
    name: str
    arguments: dict[str, JsonValue] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class DisturbanceSpec(Model):
    kind: str
    parameters: dict[str, JsonValue] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _beside_kind(cls, value: Any) -> Any:
        """Users write the parameters beside the kind."""
        if not isinstance(value, dict) or set(value) <= {"kind", "parameters"}:
            return value
        parameters = {key: each for key, each in value.items() if key != "kind"}
        return {key: value[key] for key in value if key == "kind"} | {"parameters": parameters}


def _by_name(entries: Any, noun: str, most: int) -> Any:
    if isinstance(entries, list | dict) and len(entries) > most:
        raise ValueError(f"has {len(entries)} {noun}s; the limit is {most}")
    # On the wire they are a list, since a protobuf map has no order.
    if isinstance(entries, list) and all(isinstance(e, dict) and "name" in e for e in entries):
        named = {str(e["name"]): {k: v for k, v in e.items() if k != "name"} for e in entries}
        if len(named) < len(entries):
            raise ValueError(f"should name each {noun} once")
        return named
    return entries


class EnvironmentSpec(Model):
    name: str = Field(min_length=1)
    """A Gymnasium id, `module:id`, `module:factory`, `robot`, or a built-in environment."""
    arguments: dict[str, JsonValue] = Field(default_factory=dict)
    """Fixed arguments of the constructor."""
    horizon: Count | None = Field(default=None, le=limits.HORIZON)
    """The most steps, or a time such as `6s`. Required without a time limit."""
    inputs: dict[str, InputSpec] = Field(default_factory=dict)
    """What varies between episodes, by name."""
    crash: CrashRule | None = None
    """The crash rule, which adds to a known task's own; optional with requirements."""
    wrappers: list[WrapperSpec] = Field(default_factory=list)
    """Gymnasium wrappers, innermost first."""
    descriptor: str | None = None
    """For `qdfuzz`: `module:function` from an episode's states and actions to two numbers."""
    step_timeout: Seconds = 60.0
    """A step of a batch that takes longer is a hang. Making the environment may take five
    times as long, and at least 20 s.
    """
    one_at_a_time: bool = omitted_unless_set(False)
    """Never runs two episodes side by side in a process."""
    disturbances: dict[str, DisturbanceSpec] = omitted_unless_set({})
    """What happens during an episode, by name."""
    signals: dict[str, str] = omitted_unless_set({})
    """Expressions for formulas to use, by name."""
    requirements: dict[str, str | None] | None = omitted_unless_set(None)
    """Formulas that must hold, by name."""
    observation_names: list[str] = omitted_unless_set([], max_length=limits.STATE_SIZE)
    """A list, or `{0: gap, 3: own speed}`."""
    step_seconds: Positive | None = omitted_unless_set(None)
    """The length of a step, if that is not known. Else the frame rate is assumed, and no
    gate passes.
    """
    robot: RobotSpec | None = omitted_unless_set(None)
    """The keys below."""
    horizon_seconds: Positive | None = omitted_unless_set(None)

    @model_validator(mode="before")
    @classmethod
    def _horizon_with_unit(cls, values: Any) -> Any:
        if (
            isinstance(values, dict)
            and (seconds := parse_duration(values.get("horizon"))) is not None
        ):
            return values | {"horizon": None, "horizon_seconds": seconds}
        return values

    @model_validator(mode="after")
    def _robot_has_its_name(self) -> Self:
        if self.robot and self.name not in (ROBOT, QUADRUPED, ANY_NAME):
            raise ValueError(f"has the key `robot`, so its name should be {ROBOT}")
        return self

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @field_validator("inputs", mode="before")
    @classmethod
    def _inputs_by_name(cls, inputs: Any) -> Any:
        return _by_name(inputs, "coordinate", limits.COORDINATES)

    @field_validator("disturbances", mode="before")
    @classmethod
    def _disturbances_by_name(cls, disturbances: Any) -> Any:
        return _by_name(disturbances, "disturbance", limits.DISTURBANCES)

    @field_validator("signals", "requirements", mode="before")
    @classmethod
    def _as_text(cls, formulas: Any, field: ValidationInfo) -> Any:
        is_signal = field.field_name == "signals"
        most = limits.SIGNALS if is_signal else limits.REQUIREMENTS
        formulas = _by_name(formulas, str(field.field_name)[:-1], most)
        if not isinstance(formulas, dict):
            return formulas
        # YAML reads a constant as a number, and `off` as false.
        return {
            name: None if text is False else str(text) if isinstance(text, int | float) else text
            for name, text in formulas.items()
        }

    @field_validator("disturbances", "signals", "requirements")
    @classmethod
    def _plain_names(cls, named: dict[str, Any] | None, field: ValidationInfo) -> Any:
        pattern, allowed = _NAMES[str(field.field_name)]
        for name in named or ():
            if not re.fullmatch(pattern, name) or len(name) > _LONGEST_NAME:
                raise ValueError(
                    f"has the name {name!r:.80}; use up to {_LONGEST_NAME} {allowed}, and start "
                    "with a letter"
                )
        return named

    @field_validator("observation_names", mode="before")
    @classmethod
    def _by_index(cls, names: Any) -> Any:
        """Takes a list, or a mapping from the indices of those that have a name."""
        if not (isinstance(names, dict) and all(str(index).isdecimal() for index in names)):
            return names
        by_index = {int(index): name for index, name in names.items()}
        if max(by_index, default=0) >= limits.STATE_SIZE:
            raise ValueError(f"can name only the first {limits.STATE_SIZE} values")
        return [by_index.get(index, "") for index in range(max(by_index, default=-1) + 1)]

    @field_validator("step_seconds", mode="before")
    @classmethod
    def _with_unit(cls, value: Any) -> Any:
        seconds = parse_duration(value)
        return value if seconds is None else seconds

    @property
    def has_scenario(self) -> bool:
        return bool(self.disturbances or self.requirements or self.signals or self.is_robot)

    @property
    def is_robot(self) -> bool:
        return self.name in (ROBOT, QUADRUPED)

    @property
    def stored_files(self) -> list[str]:
        """The hashes of what it needs from the store of policies."""
        return [self.robot.stored_scene] if self.robot and self.robot.stored_scene else []

    def seen_by(self, policy: "PolicySpec") -> Self:
        return self.replace(wrappers=self.wrappers + policy.wrappers) if policy.wrappers else self


class PolicySpec(Model):
    policy: str
    source: str = ""
    stochastic: bool = False
    wrappers: list[WrapperSpec] = Field(default_factory=list)
    notices: list[Notice] = omitted_unless_set([])
    """What its conversion had to assume, and what the preflight found."""

    @model_validator(mode="before")
    @classmethod
    def _from_sentences(cls, values: Any) -> Any:
        """Upgrades `cautions`, which a stored spec or a gRPC client may have."""
        if not (isinstance(values, dict) and "cautions" in values):
            return values
        values = dict(values)
        upgraded = [UNCLASSIFIED(text=text) for text in values.pop("cautions")]
        return values | {"notices": [*values.get("notices", []), *upgraded]}


class CampaignSettings(Model):
    """All of a campaign but its policies, which users and services name in different ways."""

    env: EnvironmentSpec
    """A name, or the keys below. By default that of a Zoo agent."""
    strategy: str | None = None
    """By default `portfolio`, or `random` if the input is only a seed."""
    settings: dict[str, dict[str, JsonValue]] = Field(default_factory=dict)
    """By the strategy's name."""
    tests: Count | None = None
    """The budget in tests."""
    time: Seconds | None = None
    """Or in time; without either, `60s`."""
    seed: Whole = 0
    """Seeds the strategy."""
    env_seed: Whole = 0
    """A number, or `vary`: new for each fresh input, and inherited by mutants. With
    disturbances, and for rates, it varies by default.
    """
    vary_env_seed: bool = False
    batch_size: Count | None = Field(default=None, le=limits.BATCH_SIZE)
    """By default a 40th of the tests. Larger is faster, with staler feedback."""
    lag: Count | None = Field(default=None, le=limits.LAG)
    """Batches in flight; by default 3 to 8."""
    initial_size: Count | None = None
    """Random tests before a guided search; by default at most a tenth of all."""
    workers: Count | None = Field(default=None, le=limits.WORKERS)
    """By default one per core. It never changes a result."""
    keep_megabytes: Real = Field(default=512.0, ge=0)
    """Crashes keep their states up to this total, and their actions always."""
    memory_gigabytes: Positive = 8.0
    """A campaign that needs more stops, and can be resumed."""
    max_errors: Count = 100
    """After so many since its last start, a campaign stops."""
    force: bool = False
    """Runs although the preflight objects. No gate passes then, unless that is waived."""
    accept: Codes = omitted_unless_set([])
    """The codes of the notices to waive."""

    @model_validator(mode="before")
    @classmethod
    def _vary(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        env, is_open = values.get("env"), not {"env_seed", "vary_env_seed"} & set(values)
        keys = vars(env) if isinstance(env, EnvironmentSpec) else env
        varies = is_open and isinstance(keys, dict) and keys.get("disturbances")
        if varies or str(values.get("env_seed")).strip().lower() == "vary":
            return {**values, "env_seed": 0, "vary_env_seed": True}
        return values

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if self.tests and self.time:
            raise ValueError("give the budget in tests or in time, not both")
        return self

    @property
    def agent_env(self) -> EnvironmentSpec:
        """The environment with the agent's wrappers, without which it may not be usable."""
        return self.env


class CampaignSpec(CampaignSettings):
    agent: PolicySpec | None = None
    validator: PolicySpec | None = None

    @property
    def agent_env(self) -> EnvironmentSpec:
        return self.env.seen_by(self.agent) if self.agent else self.env


class ResolvedSpec(CampaignSettings):
    """A spec with nothing left to choose that could change a result."""

    agent: PolicySpec
    validator: PolicySpec | None = None
    strategy: str
    batch_size: Count = Field(le=limits.BATCH_SIZE)
    lag: Count = Field(le=limits.LAG)
    initial_size: Count

    @property
    def agent_env(self) -> EnvironmentSpec:
        return self.env.seen_by(self.agent)

    @property
    def policies(self) -> list[PolicySpec]:
        return [self.agent, self.validator] if self.validator else [self.agent]

    @property
    def stored_files(self) -> list[str]:
        return [*(policy.policy for policy in self.policies), *self.env.stored_files]

    @property
    def names_code(self) -> bool:
        env = self.env
        if env.robot and env.robot.names_code:
            return True
        in_env = (
            ":" in env.name or env.wrappers or env.descriptor or (env.crash and env.crash.function)
        )
        return bool(in_env or any(p.wrappers or looks_like_code(p.source) for p in self.policies))


class Resources(Model):
    """Settings that may differ when a campaign goes on, since they never change its results."""

    workers: Count | None = Field(default=None, le=limits.WORKERS)
    memory_gigabytes: Positive | None = None
