"""Notices, the catalogue of their kinds, and the base class of results that carry them."""

import importlib
import string
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from pydantic import BeforeValidator, Field, JsonValue, computed_field, model_validator
from typing_extensions import Self

from policyfuzz_services.domain.errors import suggest
from policyfuzz_services.domain.model import Model
from policyfuzz_services.domain.text import clean_message, format_percent

Severity: TypeAlias = Literal["information", "caution", "blocks-pass", "blocks-gate"]
"""What a notice means for a gate.

- `information` says nothing against the result.
- `caution` limits what the result shows, but cannot make a gate wrong.
- `blocks-pass` could hide failures, so a pass becomes inconclusive. A failure stands.
- `blocks-gate` doubts the set-up itself, so a pass and a failure both become inconclusive.
"""

_NOTICE_FILES = {
    "policyfuzz_services.domain.notices": "[!_]*.py",
    "policyfuzz_services": "*/notices.py",
    "policyfuzz_services.jobs": "*/notices.py",
    "policyfuzz_services.robot": "*/**/notices.py",
}


class Notice(Model):
    """A remark or a warning about how far a result can be trusted, with a code and a severity."""

    code: str
    severity: Severity
    facts: dict[str, JsonValue] = Field(default_factory=dict)
    message: str
    """The facts as a sentence, stored so that any later release can show the notice."""
    remedy: str = ""
    """The one step that resolves the notice."""
    accepted: bool = False
    """Whether the user has waived the notice."""

    @property
    def text(self) -> str:
        """The message, followed by the remedy."""
        return f"{self.message} {self.remedy}".strip()

    @property
    def is_caution(self) -> bool:
        """Whether the notice is more than information."""
        return self.severity != "information"

    @property
    def can_block(self) -> bool:
        """Whether the notice's severity can make a gate inconclusive."""
        return self.severity in ("blocks-pass", "blocks-gate")

    @property
    def is_blocking(self) -> bool:
        """Whether the notice can make a gate inconclusive, and has not been waived."""
        return self.can_block and not self.accepted


@dataclass(frozen=True)
class NoticeKind:
    """The declaration of a kind of notice. Calling it with the facts returns a notice.

    `message` and `remedy` are templates for `str.format`, in which a list reads as "a, b, c" and
    `{share:%}` as a percentage.
    """

    code: str
    severity: Severity
    meaning: str
    """A short phrase for the manual's table of notices."""
    message: str
    remedy: str = ""

    def __post_init__(self) -> None:
        """Refuses a notice that can block a gate but offers no remedy."""
        if self.severity.startswith("blocks") and not self.remedy:
            raise ValueError(f"The notice {self.code} can block a gate, so it needs a remedy.")

    def __call__(self, **facts: Any) -> Notice:
        """Returns a notice of this kind with the given facts."""
        facts = {name: _as_json(value) for name, value in facts.items()}
        formatter = _FactFormatter()
        return Notice(
            code=self.code,
            severity=self.severity,
            facts=facts,
            message=clean_message(formatter.vformat(self.message, (), facts)),
            remedy=clean_message(formatter.vformat(self.remedy, (), facts)),
        )


class _FactFormatter(string.Formatter):
    """Formats the facts in a notice's template: lists with commas, and `%` as a percentage."""

    def format_field(self, value: Any, format_spec: str) -> str:
        """Formats a value, joining a list with commas and showing `%` as a percentage."""
        if isinstance(value, list):
            value = ", ".join(map(str, value))
        return format_percent(value) if format_spec == "%" else format(value, format_spec)


EARLIER_REMARK = NoticeKind(
    "earlier-remark", "information", "A remark that a release without codes stored", "{text}"
)
EARLIER_CAUTION = NoticeKind(
    "earlier-caution", "caution", "A caution that a release without codes stored", "{text}"
)
UNCLASSIFIED = NoticeKind(
    "unclassified",
    "blocks-pass",
    "A caution about the set-up from a plug-in, a gRPC client or a release without codes",
    "{text}",
    "Correct the set-up, and run it again from its campaign file.",
)


def deduplicate_notices(notices: Iterable[Notice]) -> list[Notice]:
    """Returns the notices in order, without those that repeat an earlier one."""
    first: dict[tuple[str, str], Notice] = {}
    for notice in notices:
        first.setdefault((notice.code, notice.message), notice)
    return list(first.values())


def notice_texts(notices: Iterable[Notice]) -> list[str]:
    """Returns each notice's message and remedy as one text."""
    return [notice.text for notice in notices]


class WithNotices(Model):
    """The base class of results that carry notices."""

    notices: list[Notice] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _drop_derived_fields(cls, values: Any) -> Any:
        """Removes `remarks` and `cautions` on reading, since the notices say the same."""
        if not isinstance(values, dict):
            return values
        if (values.get("remarks") or values.get("cautions")) and not values.get("notices"):
            raise ValueError("has remarks or cautions without their notices")
        return {key: value for key, value in values.items() if key not in ("remarks", "cautions")}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def remarks(self) -> list[str]:
        """All the notices as sentences."""
        return notice_texts(self.notices)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def cautions(self) -> list[str]:
        """The notices that are more than information, as sentences."""
        return notice_texts(notice for notice in self.notices if notice.is_caution)

    def with_notices(self, notices: Iterable[Notice]) -> Self:
        """Returns a copy with more notices, leaving out repeats."""
        return self.replace(notices=deduplicate_notices([*self.notices, *notices]))


def notice_kinds() -> dict[str, NoticeKind]:
    """Returns all kinds of notice by code: the shared ones, and those of each service and job."""
    kinds: dict[str, NoticeKind] = {}
    for module in _notice_modules():
        for value in vars(importlib.import_module(module)).values():
            if isinstance(value, NoticeKind) and kinds.setdefault(value.code, value) is not value:
                raise ValueError(f"Two kinds of notice have the code {value.code}.")
    return dict(sorted(kinds.items()))


def parse_codes(value: Any) -> list[str]:
    """Returns notice codes, sorted and normalised, from a list or from one text with commas."""
    if value is None:
        return []
    items = value if isinstance(value, list | tuple) else [value]
    codes = {code for item in items for code in str(item).lower().replace(",", " ").split()}
    return sorted(code.replace("_", "-") for code in codes)


Codes = Annotated[list[str], BeforeValidator(parse_codes)]


def unknown_code_message(codes: list[str]) -> str | None:
    """Returns an error message about the first code that no notice has; None if all are known."""
    kinds = notice_kinds() if codes else {}
    for code in codes:
        if code not in kinds:
            blocking = [name for name, kind in kinds.items() if kind.severity.startswith("blocks")]
            return f"There is no notice {code!r:.60} to accept; {suggest(code, blocking)}"
    return None


def _notice_modules() -> Iterator[str]:
    """Yields the names of the modules that declare kinds of notice."""
    for package, pattern in _NOTICE_FILES.items():
        for folder in importlib.import_module(package).__path__:
            for file in sorted(Path(folder).glob(pattern)):
                yield ".".join([package, *file.relative_to(folder).with_suffix("").parts])


def _as_json(value: Any) -> Any:
    """Returns a fact as a JSON value; anything but numbers and lists becomes text."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_as_json(element) for element in value]
    return value if isinstance(value, int | float | None) else clean_message(str(value))
