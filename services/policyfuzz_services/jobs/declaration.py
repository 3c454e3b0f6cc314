"""What every result that is stored in a folder says about itself.

What the specs of all kinds of job share.
"""

from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

from pydantic import JsonValue
from typing_extensions import Self

from policyfuzz_services.domain.model import Model, omitted_unless_set
from policyfuzz_services.domain.notices.notice import WithNotices
from policyfuzz_services.domain.summary import Identity


class JobParameters(Model):
    """Its paths are the user's own when it runs embedded, and a server's references on the wire."""

    inputs: ClassVar[tuple[str, ...]] = ("campaign",)
    """The fields that name folders or files to read."""
    outputs: ClassVar[tuple[str, ...]] = ()
    """The fields that name a file or a folder to write."""
    replaces_files: ClassVar[bool] = True
    resumes: ClassVar[bool] = False
    """Whether another attempt goes on from the files that the last one has left."""

    def protected_files(self, out: Path) -> list[Path]:
        """The files of an output that must not exist before the job."""
        return [] if self.replaces_files else [out]

    def relocated(self, of_input: Callable[[str], str], of_output: Callable[[str], str]) -> Self:
        changes: dict[str, object] = {}
        for names, move in ((self.inputs, of_input), (self.outputs, of_output)):
            for name in names:
                if isinstance(value := getattr(self, name), list):
                    changes[name] = list(map(move, value))
                elif value is not None:
                    changes[name] = move(value)
        return self.replace(**changes)


class StoredResult(WithNotices):
    """A result that is added to a folder, and never replaced."""

    identity: Identity | None = omitted_unless_set(None)
    """What it was measured on; None if an earlier release stored it."""
    options: dict[str, JsonValue] = omitted_unless_set({})
    """The options that were stated for it, which the next result of its kind takes over."""
