"""Marks the fields of a job's models that users set.

The command's flags, the Python function's signature and the reference are made from these fields:
the annotation gives the type, and the field's docstring the help.
"""

import typing
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import ConfigDict

from policyfuzz_services.domain.model import Model
from policyfuzz_services.domain.notices.notice import Codes


@dataclass(frozen=True)
class Option:
    """Exposes a field to users, as in `tests: Annotated[Count | None, Option("N")] = None`."""

    metavar: str = ""
    """What the help shows in place of the value. A `Literal` shows its choices by default."""
    default: object = None
    """The default to show in the help, if the field's own is None and the job chooses a value."""
    flag: str = ""
    """The command's flag, if that is not the field's name."""
    keyword: str = ""
    """The Python parameter's name, if that is not the field's."""
    command: Literal["flag", "argument"] | None = "flag"
    """How the command takes it; None leaves it to Python."""
    python: Literal["keyword", "positional", "variadic"] | None = "keyword"
    """How the Python function takes it; None leaves it to the command."""


class Options(Model):
    """The base of models with `Option` fields, which keeps their docstrings as help."""

    model_config = ConfigDict(use_attribute_docstrings=True)


@dataclass(frozen=True)
class Parameter:
    """One value that a user can give to a job."""

    name: str
    annotation: Any
    option: Option
    help: str = ""
    default: Any = None
    is_required: bool = False
    is_path: bool = False

    @property
    def flag(self) -> str:
        """The command's flag, with its dashes."""
        return self.option.flag or f"--{self.name.replace('_', '-')}"

    @property
    def keyword(self) -> str:
        """The name of the Python function's parameter."""
        return self.option.keyword or self.name

    @property
    def value_type(self) -> Any:
        """The annotation without `Annotated` and `| None`, such as `bool` or `list[str]`."""
        annotation = self.annotation
        while typing.get_origin(annotation) is Annotated or _is_optional(annotation):
            annotation = typing.get_args(annotation)[0]
        return annotation

    @property
    def default_text(self) -> str:
        """The default as the help shows it; empty if there is nothing to say."""
        default = self.default if self.option.default is None else self.option.default
        return "" if default is None or isinstance(default, bool) else str(default)


def list_parameters(model: type[Options], paths: tuple[str, ...] = ()) -> list[Parameter]:
    """Returns the fields of a model that are marked with `Option`; `paths` name files."""
    annotations = typing.get_type_hints(model, include_extras=True)
    return [
        Parameter(
            name=name,
            annotation=annotations[name],
            option=marker,
            help=" ".join((field.description or "").split()),
            default=field.default if isinstance(field.default, int | float | str) else None,
            is_required=field.is_required(),
            is_path=name in paths,
        )
        for name, field in model.model_fields.items()
        for marker in field.metadata
        if isinstance(marker, Option)
    ]


def _is_optional(annotation: Any) -> bool:
    """Returns whether an annotation has the form `X | None`."""
    return type(None) in typing.get_args(annotation)


StoredFolder = Annotated[
    str, Option("DIR", keyword="path", command="argument", python="positional")
]
"""The type of a spec's `campaign`: the folder that the job reads."""
Waivers = Annotated[Codes, Option("CODE")]
"""The type of the option `accept`: the codes of the notices that do not block a gate."""
