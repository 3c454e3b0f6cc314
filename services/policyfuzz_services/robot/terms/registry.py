"""Registers the functions that are terms, and finds them by name, built in or from a plug-in."""

import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Generic, Literal, TypeVar

from pydantic import create_model

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.model import Model
from policyfuzz_services.runtime.user_code import list_plugins

TermFunction = Callable[..., Array]
Control = Literal["angle", "speed", "torque"]
"""What a joint's target is."""


@dataclass(frozen=True)
class ObservationTerm:
    """A function from a `RobotState` to a row of values for each episode.

    Its keyword-only parameters are keys of the term in a campaign file, checked by their types.
    """

    function: TermFunction
    elements: Sequence[str] = ()
    """Names for the values, such as "xyz"; by default their indices."""
    per_joint: str | None = None
    """A noun for the values, if there is one for each joint."""

    @cached_property
    def parameter_model(self) -> type[Model]:
        """The model that checks the function's keyword-only parameters."""
        fields: dict[str, Any] = {}
        for name, parameter in inspect.signature(self.function, eval_str=True).parameters.items():
            if parameter.kind is parameter.KEYWORD_ONLY:
                annotation, default = parameter.annotation, parameter.default
                default = list(default) if isinstance(default, tuple) else default
                fields[name] = (
                    Any if annotation is parameter.empty else annotation,
                    ... if default is parameter.empty else default,
                )
        return create_model(self.function.__name__, __base__=Model, **fields)

    def normalise(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        """Returns checked parameters as JSON values without defaults, or raises `ValueError`."""
        name, fields = self.function.__name__, self.parameter_model.model_fields
        if unknown := parameters.keys() - fields.keys():
            raise ValueError(f"is the term {name}, which takes no `{min(map(str, unknown)):.60}`")
        for key, field in fields.items():
            if field.is_required() and parameters.get(key) in (None, "", []):
                raise ValueError(f"is the term {name}, so it needs `{key}`")
        checked = self.parameter_model.model_validate(parameters)
        return checked.model_dump(mode="json", exclude_defaults=True)

    def bind(self, parameters: Mapping[str, Any], label: str) -> TermFunction:
        """Returns the function with these parameters filled in. `label` names it in an error."""
        return partial(self.function, **dict(self.parameter_model.parse(parameters, label)))


@dataclass(frozen=True)
class ActionFunction:
    """A function from a `RobotState`, scaled actions and their columns to the joints' targets."""

    function: TermFunction
    control: Control = "angle"
    is_relative: bool = False
    """Whether the action is added to another angle, so that its default offset is 0."""


@dataclass(frozen=True)
class Signal:
    """A function from a `RobotState` to one number for each episode."""

    function: TermFunction


def observation_term(
    elements: Sequence[str] = (), per_joint: str | None = None
) -> Callable[[TermFunction], ObservationTerm]:
    """Returns a decorator that makes a function an `ObservationTerm` of the same name."""
    return partial(ObservationTerm, elements=elements, per_joint=per_joint)


def action_term(
    control: Control = "angle", is_relative: bool = False
) -> Callable[[TermFunction], ActionFunction]:
    """Returns a decorator that makes a function an action term of the same name."""
    return partial(ActionFunction, control=control, is_relative=is_relative)


def signal(function: TermFunction) -> Signal:
    """Makes a function a signal of the same name, which requirements and endings can read."""
    return Signal(function)


Kind = TypeVar("Kind", ObservationTerm, ActionFunction, Signal)


class Registry(Generic[Kind]):
    """The terms of one kind: those in some modules of this package, and those of plug-ins."""

    def __init__(self, kind: type[Kind], noun: str, modules: Sequence[str]) -> None:
        self._kind: type[Kind] = kind
        self._noun, self._modules = noun, modules
        self.entry_point_group = f"policyfuzz.{noun.replace(' ', '_')}s"

    @cached_property
    def built_in(self) -> dict[str, Kind]:
        """The built-in terms by name. Their modules load without MuJoCo."""
        package = __name__.rsplit(".", 2)[0]
        modules = [importlib.import_module(f"{package}.{module}") for module in self._modules]
        members = (member for module in modules for member in vars(module).values())
        return {term.function.__name__: term for term in members if isinstance(term, self._kind)}

    def names(self) -> list[str]:
        """Returns the names of the built-in terms and of the installed ones."""
        return list(dict.fromkeys([*self.built_in, *list_plugins(self.entry_point_group, {})]))

    def find(self, name: str) -> Kind:
        """Returns the term of this name, or raises `SetupError`."""
        if name in self.built_in:
            return self.built_in[name]
        if not (entry := list_plugins(self.entry_point_group, {}).get(name)):
            raise SetupError(
                f"There is no {self._noun} {name!r:.60}; {suggest(name, self.names())}"
            )
        loaded = entry.load()
        if inspect.isfunction(loaded):
            return self._kind(loaded)
        if not isinstance(loaded, self._kind):
            raise SetupError(f"The plug-in {entry.value} is no {self._noun}; name a function.")
        return loaded


OBSERVATIONS = Registry(
    ObservationTerm,
    "observation term",
    ["terms.observations", "terms.height_scan", "tasks.tracking.terms"],
)
ACTIONS = Registry(ActionFunction, "action term", ["terms.actions", "tasks.tracking.terms"])
SIGNALS = Registry(Signal, "signal", ["terms.signals", "tasks.tracking.terms"])
