"""The keys of observation terms, of groups of them, and of action terms."""

from typing import Any, Literal

from pydantic import ConfigDict, Field, JsonValue, model_validator

from policyfuzz_services.domain.model import Count, Model, Positive, Real, Whole, omitted_unless_set
from policyfuzz_services.robot.values import Clip, Names, Numbers, PerJoint

MAX_HISTORY, MAX_TERMS = 256, 256
HistoryOrder = Literal["oldest_first", "newest_first"]
HistoryStart = Literal["repeat", "zeros"]


class Term(Model):
    """One part of a robot's observation. Its other keys are the parameters of its function."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, JsonValue] = Field(init=False)

    term: str
    """The name of a built-in term, or of a plug-in's."""
    scale: Numbers = omitted_unless_set([1.0])
    """The factor on the clipped values: one number, or one for each."""
    clip: Clip = omitted_unless_set([])
    """The bounds on the values: one number, or `[low, high]`."""
    history: Count = omitted_unless_set(1, le=MAX_HISTORY)
    """The number of this term's successive values to stack."""
    age: Whole = omitted_unless_set(0, le=MAX_HISTORY)
    """How many steps old the newest of those values is."""
    stale: bool = omitted_unless_set(False)
    """Whether the values are one physics step old, as are the sensors and the bodies' poses that a
    script reads right after `mj_step`.
    """

    @model_validator(mode="before")
    @classmethod
    def _read_parameters(cls, value: Any) -> Any:
        """Expands the short forms, and checks the parameters of a built-in term."""
        # Late, since the terms' functions use these models.
        from policyfuzz_services.robot.terms.registry import OBSERVATIONS

        if isinstance(value, str):
            value = {"function": value} if ":" in value else {"term": value}
        elif isinstance(value, int | float | list):
            value = {"term": "constant", "value": value}
        if not isinstance(value, dict):
            return value
        for short_form in ("function", "expression"):
            if short_form in value:
                value = {"term": short_form} | value
        common = {key: value[key] for key in value if key in cls.model_fields}
        parameters = {key: value[key] for key in value if key not in common}
        # A plug-in's term is checked where it runs, so that a campaign opens without the plug-in.
        if term := OBSERVATIONS.built_in.get(str(value.get("term"))):
            parameters = term.normalise(parameters)
        return common | parameters

    @property
    def parameters(self) -> dict[str, Any]:
        """The keyword arguments of the term's function, without those that have their defaults."""
        return self.model_extra or {}

    @property
    def function(self) -> str | None:
        """The `module:name` of the user's function, if the term calls one."""
        return self.parameters.get("function") if self.term == "function" else None

    @property
    def label(self) -> str:
        """The term's short name in messages."""
        return str(self.parameters.get("name") or (self.function or self.term).rpartition(":")[2])


class ObservationGroup(Model):
    """The terms that fill one input of a policy."""

    terms: list[Term] = Field(min_length=1, max_length=MAX_TERMS)
    """The terms, in order."""
    history: Count = omitted_unless_set(1, le=MAX_HISTORY)
    """The number of whole frames to stack. Above 1, the input has an axis for them."""
    age: Whole = omitted_unless_set(0, le=MAX_HISTORY)
    """How many steps old the newest frame is; 1 for a history without the present."""
    history_order: HistoryOrder = omitted_unless_set("oldest_first")
    """The order of the stack: `oldest_first` or `newest_first`."""
    history_start: HistoryStart = omitted_unless_set("repeat")
    """What fills the stack at the start: `repeat` the first frame, or `zeros`."""

    @model_validator(mode="before")
    @classmethod
    def _expand_list(cls, value: Any) -> Any:
        """Reads a bare list as the terms."""
        return {"terms": value} if isinstance(value, list) else value


class ActionTerm(Model):
    """How some elements of the action become the targets of their joints."""

    term: str
    """`position`, `speed`, `torque`, `incremental`, `relative`, `residual`, or a plug-in's name."""
    joints: Names = omitted_unless_set([])
    """The names or patterns of its joints; by default all that no other term names."""
    scale: PerJoint = omitted_unless_set([])
    """Takes the place of `action_scale` for these joints."""
    offset: PerJoint = omitted_unless_set([])
    """Takes the place of `action_offset` for these joints."""
    smoothing: Real = omitted_unless_set(0.0, ge=0, lt=1)
    """A low-pass filter: the share of the previous target that each new target keeps."""
    max_change: Positive | None = omitted_unless_set(None)
    """The most by which a target changes in one step."""

    @model_validator(mode="before")
    @classmethod
    def _expand_bare_name(cls, value: Any) -> Any:
        """Reads a bare name as a term for all joints."""
        return {"term": value} if isinstance(value, str) else value
