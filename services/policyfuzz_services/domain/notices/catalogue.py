"""All kinds of notice, and the codes by which users waive them."""

import functools
import importlib
import pkgutil
from typing import Annotated, Any

from pydantic import BeforeValidator

from policyfuzz_services.domain import notices
from policyfuzz_services.domain.errors import suggest
from policyfuzz_services.domain.notices.notice import NoticeKind


@functools.cache
def notice_kinds() -> dict[str, NoticeKind]:
    """Returns the kinds that the modules of this package declare, by code."""
    kinds: dict[str, NoticeKind] = {}
    for module in pkgutil.iter_modules(notices.__path__, f"{notices.__name__}."):
        for value in vars(importlib.import_module(module.name)).values():
            if isinstance(value, NoticeKind) and kinds.setdefault(value.code, value) is not value:
                raise ValueError(f"Two kinds of notice have the code {value.code}.")
    return dict(sorted(kinds.items()))


def as_codes(value: Any) -> list[str]:
    """Reads a list of codes, or one text with commas between them."""
    items = value if isinstance(value, list | tuple) else [] if value is None else [value]
    codes = {code for item in items for code in str(item).lower().replace(",", " ").split()}
    return sorted(code.replace("_", "-") for code in codes)


Codes = Annotated[list[str], BeforeValidator(as_codes)]


def unknown_code(codes: list[str]) -> str | None:
    """Returns a complaint about the first code that no notice has."""
    kinds = notice_kinds()
    for code in codes:
        if code not in kinds:
            blocking = [name for name, kind in kinds.items() if kind.severity.startswith("blocks")]
            return f"There is no notice {code!r:.60} to accept; {suggest(code, blocking)}"
    return None
