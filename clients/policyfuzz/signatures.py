"""Makes the signatures of the Python API from the models that declare the options."""

import functools
import inspect
import operator
import textwrap
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator

from policyfuzz_services.campaign_file.live_objects import LIVE_OPTIONS
from policyfuzz_services.campaign_file.setup import CampaignFile
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.domain.summary import Summary
from policyfuzz_services.jobs.options import Option, Parameter
from policyfuzz_services.jobs.request import AnyJob

F = TypeVar("F", bound=Callable[..., Any])

_KINDS = {
    "positional": inspect.Parameter.POSITIONAL_OR_KEYWORD,
    "variadic": inspect.Parameter.VAR_POSITIONAL,
    "keyword": inspect.Parameter.KEYWORD_ONLY,
}
_FILE = Parameter(
    "file",
    Path | str | None,
    Option(python="positional"),
    "FILE: a campaign file, which the other arguments override.",
)
_TRUST_CODE = Parameter(
    "trust_code", bool, Option(), "Run code that a model file or a stored campaign names.", False
)
_WORKERS = Parameter("workers", int | None, Option(), "Worker processes; by default one per core.")
_SERVER = Parameter("server", str | None, Option(), "The HOST:PORT at which to run the job.")
_STAGE_PROGRESS = Parameter(
    "progress",
    Callable[[str, float], None] | None,
    Option(),
    "Called with the stage of the work and the share of it that is done.",
)
_CAMPAIGN_PROGRESS = Parameter(
    "progress",
    Callable[[Summary], None] | None,
    Option(),
    "Called with the summary of the campaign that is running.",
)
# A stored campaign holds no Python object, so a later job is given them again.
_LIVE_OBJECTS = [Parameter(name, object, Option()) for name in LIVE_OPTIONS]


def setup_parameters() -> list[Parameter]:
    """Returns a parameter for each key of a campaign file and of its `env`."""
    annotations: dict[str, Any] = {"statistics": Path | str | bool, "scene": Path | str}
    for model in (CampaignFile, EnvironmentSpec):
        hints = typing.get_type_hints(model, include_extras=True)
        annotations |= {name: hints[name] for name in model.model_fields if name != "name"}
    annotations |= dict.fromkeys(LIVE_OPTIONS, object)
    return [
        Parameter(name, annotation | None, Option(), is_path=name == "out")
        for name, annotation in annotations.items()
    ]


def job_parameters(job: AnyJob) -> list[Parameter]:
    """Returns the parameters of a job's Python function: its own, then the shared ones."""
    declared = [parameter for parameter in job.parameters() if parameter.option.python]
    shared = [_SERVER, _CAMPAIGN_PROGRESS if job.reports_campaigns else _STAGE_PROGRESS]
    if job.subject == "setup":
        declared, shared = [_FILE, *declared], [*shared, _TRUST_CODE, *setup_parameters()]
    elif job.subject == "stored":
        shared += [_TRUST_CODE, _WORKERS, *_LIVE_OBJECTS]
    names = {parameter.name for parameter in declared}
    return declared + [parameter for parameter in shared if parameter.name not in names]


def make_signature(parameters: Iterable[Parameter], returns: Any) -> inspect.Signature:
    """Returns the Python signature with these parameters, the positional ones first."""
    converted = sorted(map(_python_parameter, parameters), key=lambda parameter: parameter.kind)
    return inspect.Signature(converted, return_annotation=returns)


def make_docstring(summary: str, parameters: Iterable[Parameter]) -> str:
    """Returns a docstring that explains each parameter which has a help text."""
    lines = []
    for parameter in parameters:
        if parameter.help:
            default = f" Default: {parameter.default_text}." if parameter.option.default else ""
            text = f"{parameter.keyword}: {parameter.help}{default}"
            lines += textwrap.wrap(text, 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
    return "\n".join([summary, "", "Args:", *lines])


def bind_arguments(
    parameters: Sequence[Parameter], positional: Sequence[Any], keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the arguments of a call by the names of their fields, and refuses unknown ones."""
    names = {parameter.keyword: parameter.name for parameter in parameters}
    if unknown := [keyword for keyword in keywords if keyword not in names]:
        raise SetupError(f"There is no option {unknown[0]!r}; {suggest(unknown[0], names)}")
    bound = make_signature(parameters, None).bind(*positional, **keywords)
    variadic = {p.name: () for p in parameters if p.option.python == "variadic"}
    return variadic | {names[keyword]: value for keyword, value in bound.arguments.items()}


def takes_setup_options(function: F) -> F:
    """Shows a campaign file's keys in a function's signature, in place of its `**options`."""
    return _spell_out_keywords(function, setup_parameters())


def takes_live_objects(function: F) -> F:
    """Shows the options that may be Python objects in a signature, in place of `**options`."""
    return _spell_out_keywords(function, _LIVE_OBJECTS)


def _spell_out_keywords(function: F, parameters: list[Parameter]) -> F:
    """Replaces the last parameter in a function's signature, its `**options`, by `parameters`."""
    signature = inspect.signature(function)
    *named, _ = signature.parameters.values()
    spelled_out = signature.replace(parameters=[*named, *map(_python_parameter, parameters)])
    function.__signature__ = spelled_out  # type: ignore[attr-defined]
    return function


def _python_parameter(parameter: Parameter) -> inspect.Parameter:
    """Returns a parameter as `inspect` describes it, with the types that a caller may pass."""
    kind = _KINDS[parameter.option.python or "keyword"]
    annotation = _accepted_type(parameter.annotation, parameter.is_path)
    if kind == inspect.Parameter.VAR_POSITIONAL:
        return inspect.Parameter(parameter.keyword, kind, annotation=typing.get_args(annotation)[0])
    if parameter.is_required:
        return inspect.Parameter(parameter.keyword, kind, annotation=annotation)
    if parameter.default is None and annotation is not object:
        annotation |= None
    return inspect.Parameter(
        parameter.keyword, kind, default=parameter.default, annotation=annotation
    )


def _accepted_type(annotation: Any, is_path: bool) -> Any:
    """Returns the type of the values that a field accepts, which is wider than what it stores."""
    origin, inner = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        accepted = _accepted_type(inner[0], is_path)
        for parser in (extra for extra in inner[1:] if isinstance(extra, BeforeValidator)):
            # A parser reads texts such as "5%" or "90s", unless it states what it reads.
            stated = parser.json_schema_input_type
            accepted |= stated if isinstance(stated, types.UnionType) else str
        return accepted
    if origin in (typing.Union, types.UnionType):
        if object in inner:
            return object
        return functools.reduce(operator.or_, (_accepted_type(part, is_path) for part in inner))
    if origin is list:
        return types.GenericAlias(Sequence, _accepted_type(inner[0], is_path))
    if origin is dict or (inspect.isclass(annotation) and issubclass(annotation, BaseModel)):
        return Mapping[str, Any]
    return Path | str if is_path and annotation is str else annotation
