"""What a campaign is asked to do. environment.proto and spec.proto specify each field."""

import re
from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    ValidationInfo,
    field_validator,
    model_validator,
)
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
    is_off,
    omitted_unless_set,
)
from policyfuzz_services.domain.notices.notice import UNCLASSIFIED, Codes, Notice
from policyfuzz_services.domain.suite import SuiteSpec, gather_overrides
from policyfuzz_services.domain.times import parse_duration
from policyfuzz_services.robot.scripts.spec import SCRIPT, ScriptSpec
from policyfuzz_services.robot.spec import QUADRUPED, ROBOT, RobotSpec

LIVE_PREFIX = "live:"
"""Starts the name of a Python object that a script has passed in, and that is never stored."""
PCLA_PREFIX = "pcla:"
"""Starts the name of a CARLA agent from PCLA."""

BASELINE = "random"
"""The strategy that every study includes, and compares the others with."""
NO_POLICY = "none"
ANY_NAME = "any"
"""Stands for the environment while the rest of a set-up is read."""
INPUT_TARGETS = ("option", "argument", "attribute", "state")
_ENTRY_LIMITS = {
    "inputs": ("coordinate", limits.COORDINATES),
    "disturbances": ("disturbance", limits.DISTURBANCES),
    "signals": ("signal", limits.SIGNALS),
    "requirements": ("requirement", limits.REQUIREMENTS),
}
_LONGEST_NAME = 64
_NAME_PATTERNS = {
    "disturbances": (r"[^\W\d][\w-]*", "letters, digits, _ and -"),
    "signals": (r"[^\W\d]\w*", "letters, digits and _"),
    "requirements": (r"[^\W\d][\w -]*", "letters, digits, spaces, _ and -"),
}


def looks_like_code(name: str) -> bool:
    """Returns whether a name has the form `module:name` or `path/file.py:name`."""
    is_code = re.fullmatch(r"(.+\.py|[\w.]+):[^\W\d][\w.]*", name)
    return bool(is_code) and not name.startswith(PCLA_PREFIX)


def _formula_text(value: Any) -> Any:
    """Undoes YAML's reading of a formula: a number becomes text, and `off` None."""
    if is_off(value):
        return None
    return str(value) if isinstance(value, int | float) else value


_AS_FORMULA = BeforeValidator(_formula_text)


class _NamedSpec(Model):
    """The base class of specs with a `name`, which users may write as that name alone."""

    @model_validator(mode="before")
    @classmethod
    def _expand_bare_name(cls, value: Any) -> Any:
        """Reads a bare string as `{name: ...}`."""
        return {"name": value} if isinstance(value, str) else value


class InputSpec(Varying):
    """One coordinate of the input that a spec declares, and the place where it takes effect."""

    option: str | None = None
    argument: str | None = None
    attribute: str | None = None
    state: str | None = Field(default=None, coerce_numbers_to_str=True)

    @model_validator(mode="after")
    def _check_one_target(self) -> Self:
        """Refuses an input that names more than one place to take effect."""
        if len(self.targets) > 1:
            raise ValueError(f"should have only one of {', '.join(self.targets)}")
        return self

    @property
    def targets(self) -> dict[str, str]:
        """Where the coordinate takes effect, such as {"attribute": "gravity"}."""
        return {key: place for key in INPUT_TARGETS if (place := getattr(self, key)) is not None}


class WrapperSpec(_NamedSpec):
    """A Gymnasium wrapper, as `module:name` with its keyword arguments."""

    name: str
    arguments: dict[str, JsonValue] = Field(default_factory=dict)


class DisturbanceSpec(Model):
    """One disturbance that a spec declares: its kind, and its parameters as written."""

    kind: str
    parameters: dict[str, JsonValue] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _gather_parameters(cls, value: Any) -> Any:
        """Moves the keys that users write beside `kind` into `parameters`."""
        if not isinstance(value, dict) or set(value) <= {"kind", "parameters"}:
            return value
        parameters = {key: parameter for key, parameter in value.items() if key != "kind"}
        kind = {"kind": value["kind"]} if "kind" in value else {}
        return kind | {"parameters": parameters}


class EnvironmentSpec(_NamedSpec):
    """An environment, and the way in which it is to be tested."""

    name: str = Field(min_length=1)
    """A Gymnasium id, `module:id`, `module:factory`, `robot`, `script`, or a built-in one."""
    arguments: dict[str, JsonValue] = Field(default_factory=dict)
    """Fixed arguments of the constructor."""
    horizon: Count | None = Field(default=None, le=limits.HORIZON)
    """The most steps in an episode, or a time such as `6s`. Required without a time limit."""
    inputs: dict[str, InputSpec] = Field(default_factory=dict)
    """What varies between episodes, by name."""
    crash: CrashRule | None = None
    """The crash rule, which adds to a known task's own; optional with requirements."""
    wrappers: list[WrapperSpec] = Field(default_factory=list)
    """Gymnasium wrappers, innermost first."""
    descriptor: str | None = None
    """The behaviour descriptor for `qdfuzz`: a `module:function` from an episode's states and
    actions to two numbers.
    """
    step_timeout: Seconds = 60.0
    """The time after which a step of a batch counts as a hang. Making the environment may take five
    times as long, and at least 20 s.
    """
    one_at_a_time: bool = omitted_unless_set(False)
    """Whether a process runs only one episode at a time."""
    disturbances: dict[str, DisturbanceSpec] = omitted_unless_set({})
    """What happens during an episode, by name. With a suite, one that has no `kind` changes keys of
    the suite's entry of that name, and `off` switches an entry off.
    """
    signals: dict[str, Annotated[str, _AS_FORMULA]] = omitted_unless_set({})
    """Expressions for formulas to use, by name."""
    requirements: dict[str, Annotated[str | None, _AS_FORMULA]] | None = omitted_unless_set(None)
    """Formulas that must hold, by name."""
    observation_names: list[str] = omitted_unless_set([], max_length=limits.STATE_SIZE)
    """Names for the observation's elements: a list, or `{0: gap, 3: own speed}`."""
    step_seconds: Seconds | None = omitted_unless_set(None)
    """The length of a step, if that is not known. Else the frame rate is assumed, and no
    gate passes.
    """
    robot: RobotSpec | None = omitted_unless_set(None)
    """The robot's scene and adapter, with the keys below."""
    script: ScriptSpec | None = omitted_unless_set(None)
    """The sim2sim script that the environment `script` runs, with the keys below."""
    horizon_seconds: Seconds | None = omitted_unless_set(None)
    suite: SuiteSpec | None = omitted_unless_set(None)
    """`hardware` for the standard disturbances of a robot, or `hardware-v1` to pin the version."""

    @model_validator(mode="before")
    @classmethod
    def _read_suite(cls, values: Any) -> Any:
        """Reads `suite: off` as none, and moves the changes of a suite's entries into it."""
        if not (isinstance(values, dict) and "suite" in values):
            return values
        return values | {"suite": None} if is_off(values["suite"]) else gather_overrides(values)

    @model_validator(mode="before")
    @classmethod
    def _parse_horizon_duration(cls, values: Any) -> Any:
        """Moves a horizon that has a unit, such as `6s`, to `horizon_seconds`."""
        seconds = parse_duration(values.get("horizon")) if isinstance(values, dict) else None
        return values if seconds is None else values | {"horizon": None, "horizon_seconds": seconds}

    @model_validator(mode="after")
    def _check_robot_name(self) -> Self:
        """Refuses the keys `robot` and `script` in an environment that does not take them."""
        if self.script and self.name not in (SCRIPT, ANY_NAME):
            raise ValueError(f"has the key `script`, so its name should be {SCRIPT}")
        if self.robot and not (self.is_robot or self.name == ANY_NAME):
            raise ValueError(f"has the key `robot`, so its name should be {ROBOT}")
        return self

    @field_validator(*_ENTRY_LIMITS, mode="before")
    @classmethod
    def _entries_by_name(cls, entries: Any, field: ValidationInfo) -> Any:
        """Reads entries as a mapping by name, also from a list, and refuses too many."""
        noun, limit = _ENTRY_LIMITS[str(field.field_name)]
        if isinstance(entries, list | dict) and len(entries) > limit:
            raise ValueError(f"has {len(entries)} {noun}s; the limit is {limit}")
        # On the wire they are a list, since a protobuf map has no order.
        if isinstance(entries, list) and all(isinstance(e, dict) and "name" in e for e in entries):
            named = {str(e["name"]): {k: v for k, v in e.items() if k != "name"} for e in entries}
            if len(named) < len(entries):
                raise ValueError(f"should name each {noun} once")
            return named
        return entries

    @field_validator("disturbances", "signals", "requirements")
    @classmethod
    def _check_names(cls, named: dict[str, Any] | None, field: ValidationInfo) -> Any:
        """Refuses an overlong or ill-formed name of a disturbance, signal or requirement."""
        pattern, allowed = _NAME_PATTERNS[str(field.field_name)]
        for name in named or ():
            if not re.fullmatch(pattern, name) or len(name) > _LONGEST_NAME:
                raise ValueError(
                    f"has the name {name!r:.80}; use up to {_LONGEST_NAME} {allowed}, and start "
                    "with a letter"
                )
        return named

    @field_validator("observation_names", mode="before")
    @classmethod
    def _observation_names_as_list(cls, names: Any) -> Any:
        """Reads observation names from a list, or from a mapping of indices to names."""
        if not (isinstance(names, dict) and all(str(index).isdecimal() for index in names)):
            return names
        by_index = {int(index): name for index, name in names.items()}
        if max(by_index, default=0) >= limits.STATE_SIZE:
            raise ValueError(f"can name only the first {limits.STATE_SIZE} values")
        return [by_index.get(index, "") for index in range(max(by_index, default=-1) + 1)]

    @property
    def has_scenario(self) -> bool:
        """Whether the environment has disturbances, signals or requirements, as robots do."""
        declared = self.disturbances or self.suite or self.requirements or self.signals
        return bool(declared or self.is_robot)

    @property
    def has_unresolved_suite(self) -> bool:
        """Whether the spec names a suite whose entries are not yet among its disturbances."""
        return bool(self.suite and not self.suite.is_resolved)

    @property
    def is_robot(self) -> bool:
        """Whether the environment is a MuJoCo robot, with an adapter or with a script."""
        return self.name in (ROBOT, QUADRUPED, SCRIPT)

    @property
    def stored_files(self) -> list[str]:
        """The hashes of the files that the environment needs from the policy store."""
        return self.robot.stored_files if self.robot else []

    @property
    def code_names(self) -> list[str]:
        """The names of the user's Python code that the environment runs."""
        factory = self.name if ":" in self.name else None
        names = [factory, self.descriptor, self.crash.function if self.crash else None]
        names += [wrapper.name for wrapper in self.wrappers]
        names += [term.function for term in self.robot.terms] if self.robot else []
        return [name for name in names if name]

    def with_wrappers_of(self, policy: "PolicySpec") -> Self:
        """Returns the environment with the policy's own wrappers added."""
        return self.replace(wrappers=self.wrappers + policy.wrappers) if policy.wrappers else self


class PolicySpec(Model):
    """A converted policy, and how it is to be run."""

    policy: str
    """The hash of the policy's bundle in the policy store."""
    source: str = ""
    stochastic: bool = False
    wrappers: list[WrapperSpec] = Field(default_factory=list)
    notices: list[Notice] = omitted_unless_set([])
    """What the policy's conversion had to assume, and what the preflight found."""

    @model_validator(mode="before")
    @classmethod
    def _cautions_as_notices(cls, values: Any) -> Any:
        """Turns the sentences that a gRPC client may send as `cautions` into blocking notices."""
        if not (isinstance(values, dict) and "cautions" in values):
            return values
        values = dict(values)
        upgraded = [UNCLASSIFIED(text=text) for text in values.pop("cautions")]
        return values | {"notices": [*values.get("notices", []), *upgraded]}


class CampaignSettings(Model):
    """A campaign's settings except its policies, which users and services name differently."""

    env: EnvironmentSpec
    """The environment: a name, or the keys below. By default that of a Zoo agent."""
    strategy: str | None = None
    """The search strategy; by default `portfolio`, or `random` if the input is only a seed."""
    settings: dict[str, dict[str, JsonValue]] = Field(default_factory=dict)
    """Each strategy's settings, by the strategy's name."""
    tests: Count | None = None
    """The budget in tests."""
    time: Seconds | None = None
    """The budget in time; `60s` if neither budget is given."""
    seed: Whole = 0
    """The strategy's random seed."""
    env_seed: Whole = 0
    """The environment seed: a number, or `vary` for one that is new for each fresh input and
    inherited by mutants. With disturbances, and for rates, it varies by default.
    """
    vary_env_seed: bool = False
    batch_size: Count | None = Field(default=None, le=limits.BATCH_SIZE)
    """Tests in a batch; by default a 40th of all. Larger is faster, with staler feedback."""
    lag: Count | None = Field(default=None, le=limits.LAG)
    """Batches in flight; by default 3 to 8."""
    initial_size: Count | None = None
    """Random tests before a guided search; by default at most a tenth of all."""
    workers: Count | None = Field(default=None, le=limits.WORKERS)
    """Worker processes; by default one per core. The number never changes a result."""
    keep_megabytes: Real = Field(default=512.0, ge=0)
    """The total size up to which crashes keep their states. They always keep their actions."""
    memory_gigabytes: Positive = 8.0
    """The memory limit. A campaign that needs more stops, and can be resumed."""
    max_errors: Count = 100
    """The number of errors since its last start at which a campaign stops."""
    force: bool = False
    """Whether to run although the preflight objects. No gate passes then, unless that is waived."""
    accept: Codes = omitted_unless_set([])
    """The codes of the notices to waive."""

    @model_validator(mode="before")
    @classmethod
    def _resolve_env_seed(cls, values: Any) -> Any:
        """Sets `vary_env_seed` for `env_seed: vary`, and by default with disturbances."""
        if not isinstance(values, dict):
            return values
        env, is_unset = values.get("env"), not {"env_seed", "vary_env_seed"} & set(values)
        keys = vars(env) if isinstance(env, EnvironmentSpec) else env
        keys = keys if isinstance(keys, dict) else {}
        varies = is_unset and (keys.get("disturbances") or not is_off(keys.get("suite")))
        if varies or str(values.get("env_seed")).strip().lower() == "vary":
            return {**values, "env_seed": 0, "vary_env_seed": True}
        return values

    @model_validator(mode="after")
    def _check_one_budget(self) -> Self:
        """Refuses a budget that is given both in tests and in time."""
        if self.tests and self.time:
            raise ValueError("give the budget in tests or in time, not both")
        return self

    @property
    def agent_env(self) -> EnvironmentSpec:
        """The environment with the agent's wrappers, without which it may not be usable."""
        return self.env


class CampaignSpec(CampaignSettings):
    """A campaign as a client submits it. The service chooses what is left unset."""

    agent: PolicySpec | None = None
    validator: PolicySpec | None = None

    @property
    def agent_env(self) -> EnvironmentSpec:
        """The environment with the agent's wrappers added, if there is an agent."""
        return self.env.with_wrappers_of(self.agent) if self.agent else self.env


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
        """The environment with the agent's wrappers added."""
        return self.env.with_wrappers_of(self.agent)

    @property
    def policies(self) -> list[PolicySpec]:
        """The agent, followed by the validator if there is one."""
        return [self.agent, self.validator] if self.validator else [self.agent]

    @property
    def stored_files(self) -> list[str]:
        """The hashes of all the files that the campaign needs from the policy store."""
        return [*(policy.policy for policy in self.policies), *self.env.stored_files]

    @property
    def names_code(self) -> bool:
        """Whether running the campaign would run Python code of the user's."""
        return self.imports_code or self.env.script is not None

    @property
    def imports_code(self) -> bool:
        """Whether the user's code runs inside a worker, where its episodes might share state."""
        policies = (policy.wrappers or looks_like_code(policy.source) for policy in self.policies)
        return bool(self.env.code_names) or any(policies)


class Resources(Model):
    """Settings that may differ when a campaign goes on, since they never change its results."""

    workers: Count | None = Field(default=None, le=limits.WORKERS)
    memory_gigabytes: Positive | None = None
