"""A notice, the declaration of a kind of notice, and the base of results that carry notices.

All kinds of notice, and the codes by which users waive them.
"""

import functools
import importlib
import pkgutil
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from pydantic import BeforeValidator, Field, JsonValue, computed_field, model_validator
from typing_extensions import Self

from policyfuzz_services.domain import notices
from policyfuzz_services.domain.errors import suggest
from policyfuzz_services.domain.model import Model
from policyfuzz_services.domain.text import clean_message

Severity: TypeAlias = Literal["information", "caution", "blocks-pass", "blocks-gate"]
"""What a notice means for a gate.

- `information` says nothing against the result.
- `caution` limits what the result shows, but cannot make a gate wrong.
- `blocks-pass` could hide failures, so a pass becomes inconclusive. A failure stands.
- `blocks-gate` doubts the set-up itself, so a pass and a failure both become inconclusive.
"""


class Notice(Model):
    """One thing that the product knows about the worth of a result."""

    code: str
    severity: Severity
    facts: dict[str, JsonValue] = Field(default_factory=dict)
    message: str
    """The facts as a sentence. It is stored, so that any later release can show the notice."""
    remedy: str = ""
    """The one step that resolves it."""
    accepted: bool = False
    """Whether the user has waived it."""

    @property
    def text(self) -> str:
        return f"{self.message} {self.remedy}".strip()

    @property
    def is_caution(self) -> bool:
        return self.severity != "information"

    @property
    def can_block(self) -> bool:
        return self.severity in ("blocks-pass", "blocks-gate")

    @property
    def is_blocking(self) -> bool:
        return self.can_block and not self.accepted


@dataclass(frozen=True)
class NoticeKind:
    """Declares a kind of notice. Calling it with the facts returns a notice.

    `message` and `remedy` are templates for `str.format`, in which a list reads as "a, b, c".
    """

    code: str
    severity: Severity
    meaning: str
    """A short phrase for the manual's table of notices."""
    message: str
    remedy: str = ""

    def __post_init__(self) -> None:
        if self.severity.startswith("blocks") and not self.remedy:
            raise ValueError(f"The notice {self.code} can block a gate, so it needs a remedy.")

    def __call__(self, **facts: Any) -> Notice:
        plain = {name: _as_json(value) for name, value in facts.items()}
        shown = {
            name: ", ".join(map(str, value)) if isinstance(value, list) else value
            for name, value in plain.items()
        }
        return Notice(
            code=self.code,
            severity=self.severity,
            facts=plain,
            message=clean_message(self.message.format(**shown)),
            remedy=clean_message(self.remedy.format(**shown)),
        )


def _as_json(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_as_json(each) for each in value]
    return value if isinstance(value, int | float | None) else clean_message(str(value))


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
    return [notice.text for notice in notices]


class WithNotices(Model):
    """A result with its notices."""

    notices: list[Notice] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _from_sentences(cls, values: Any) -> Any:
        """Upgrades a stored result that has only sentences, and drops those that are derived."""
        if not isinstance(values, dict):
            return values
        values = dict(values)
        remarks = values.pop("remarks", [])
        # The first release did not tell cautions from other remarks.
        cautions = values.pop("cautions", remarks)
        if not values.get("notices"):
            values["notices"] = [
                (EARLIER_CAUTION if text in cautions else EARLIER_REMARK)(text=text)
                for text in dict.fromkeys([*remarks, *cautions])
            ]
        return values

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

    @property
    def information(self) -> list[str]:
        return notice_texts(notice for notice in self.notices if not notice.is_caution)

    def with_notices(self, notices: Iterable[Notice]) -> Self:
        return self.replace(notices=deduplicate_notices([*self.notices, *notices]))


@functools.cache
def notice_kinds() -> dict[str, NoticeKind]:
    """Returns the kinds that the modules of this package declare, by code."""
    kinds: dict[str, NoticeKind] = {}
    for module in pkgutil.iter_modules(notices.__path__, f"{notices.__name__}."):
        for value in vars(importlib.import_module(module.name)).values():
            if isinstance(value, NoticeKind) and kinds.setdefault(value.code, value) is not value:
                raise ValueError(f"Two kinds of notice have the code {value.code}.")
    return dict(sorted(kinds.items()))


def parse_codes(value: Any) -> list[str]:
    """Reads a list of codes, or one text with commas between them."""
    items = value if isinstance(value, list | tuple) else [] if value is None else [value]
    codes = {code for item in items for code in str(item).lower().replace(",", " ").split()}
    return sorted(code.replace("_", "-") for code in codes)


Codes = Annotated[list[str], BeforeValidator(parse_codes)]


def unknown_code_message(codes: list[str]) -> str | None:
    """Returns a complaint about the first code that no notice has."""
    kinds = notice_kinds()
    for code in codes:
        if code not in kinds:
            blocking = [name for name, kind in kinds.items() if kind.severity.startswith("blocks")]
            return f"There is no notice {code!r:.60} to accept; {suggest(code, blocking)}"
    return None
