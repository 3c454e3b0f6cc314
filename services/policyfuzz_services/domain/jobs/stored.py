"""What every result that is stored in a folder says about itself."""

from pydantic import JsonValue

from policyfuzz_services.domain.identity import Identity
from policyfuzz_services.domain.model import omitted_unless_set
from policyfuzz_services.domain.notices.notice import Noticed


class StoredResult(Noticed):
    """A result that is added to a folder, and never replaced."""

    identity: Identity | None = omitted_unless_set(None)
    """What it was measured on; None if an earlier release stored it."""
    options: dict[str, JsonValue] = omitted_unless_set({})
    """The options that were stated for it, which the next result of its kind takes over."""
