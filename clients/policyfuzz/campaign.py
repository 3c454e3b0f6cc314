"""A stored campaign, for reading. Nothing here runs any code that the campaign names."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from policyfuzz_services.domain.errors import ConflictError
from policyfuzz_services.domain.summary import Summary
from policyfuzz_services.metrics.store import export
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.runtime.files import atomic_path, expand_user_path


class Campaign:
    """A campaign directory, finished or still running."""

    def __init__(self, path: Path | str) -> None:
        self.path = expand_user_path(path)
        self._directory = CampaignDirectory(self.path)
        self.input_names = [
            c.name for c in self._directory.manifest.environment.input_space.coordinates
        ]
        """The names of the numbers in a test's `input`, in order."""

    @property
    def summary(self) -> Summary:
        """The campaign's totals as of its last checkpoint."""
        return self._directory.summary()

    def tests(self, *, crashes: bool = False, actions: bool = False) -> pa.Table:
        """Returns a row for each test, or for each crash; `actions` adds those that were stored."""
        return pa.concat_tables(self._tables(crashes, actions))

    def export(
        self,
        file: Path | str,
        *,
        format: str | None = None,
        crashes: bool = False,
        actions: bool = False,
    ) -> int:
        """Writes the rows of `tests` to a file, by default in the format of its suffix.

        Returns:
            The number of rows.
        """
        path = expand_user_path(file)
        format = format or path.suffix.lower().removeprefix(".")
        export.refuse_unknown_format(format)
        if path.is_dir() or self._directory.is_own_file(path):
            raise ConflictError(f"{path} is a folder or a part of the campaign; name another file.")
        with atomic_path(path) as partial, partial.open("wb") as opened:
            return export.write_tables(self._tables(crashes, actions), format, opened)

    def _tables(self, crashes: bool, actions: bool) -> Iterator[pa.Table]:
        """Yields the rows to export, a table for each stored segment."""
        # Opened anew, so that it is verified anew however long this object has lived.
        return export.export_tables(CampaignDirectory(self.path), crashes, actions)

    def __repr__(self) -> str:
        return f"Campaign({str(self.path)!r})"
