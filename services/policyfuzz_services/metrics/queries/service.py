"""The query service, beside the store."""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Protocol

from policyfuzz_services.domain.errors import NotFoundError, SetupError
from policyfuzz_services.domain.summary import (
    Artifact,
    Listing,
    OutcomeMap,
    Overview,
    Query,
    QueryPage,
)
from policyfuzz_services.domain.text import clean_message
from policyfuzz_services.metrics.queries.charts import TrendReader, outcome_map
from policyfuzz_services.metrics.queries.pages import query_page
from policyfuzz_services.metrics.store import export, transfer
from policyfuzz_services.metrics.store.directory import CampaignDirectory

_MOST_DIRECTORIES, _MOST_TRENDS = 2_048, 16


class Catalogue(Protocol):
    """A set of stored campaigns that can be listed, and found by name."""

    def campaigns(self) -> list[str]:
        """Returns the names of all campaigns."""

    def find(self, name: str) -> Path:
        """Returns the folder of a campaign, or raises NotFoundError."""


class LocalQueries:
    """Implements `Queries` by reading the campaigns of a catalogue on this machine."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._cached = lru_cache(_MOST_DIRECTORIES)(lambda path, _: CampaignDirectory(path))
        self._trend_reader = lru_cache(_MOST_TRENDS)(TrendReader)

    def listing(self) -> list[Listing]:
        """Returns an entry for each campaign in the catalogue."""
        return list(map(self._describe_for_listing, self._catalogue.campaigns()))

    def overview(self, campaign: str) -> Overview:
        """Returns a campaign's manifest, summary and trend, from a cached reader."""
        overview = self._trend_reader(self._open_directory(campaign)).overview()
        return overview.replace(summary=overview.summary.replace(id=campaign))

    def tests(self, query: Query) -> QueryPage:
        """Returns one page of the tests that match the query."""
        return query_page(self._open_directory(query.campaign), query)

    def outcomes(self, campaign: str, x: str | None = None, y: str | None = None) -> OutcomeMap:
        """Counts a campaign's tests and crashes in bins of the coordinates `x` and `y`."""
        return outcome_map(self._open_directory(campaign), x, y)

    def artifacts(self, campaign: str) -> list[Artifact]:
        """Lists a campaign's policy and result files, each with its size and version."""
        artifacts = []
        for name, file in self._artifact_files(campaign).items():
            # A user may remove a file meanwhile.
            with suppress(FileNotFoundError):
                status = file.stat()
                version = f"{status.st_ino:x}-{status.st_mtime_ns:x}"
                artifacts.append(Artifact(path=name, size=status.st_size, version=version))
        return artifacts

    def artifact(self, campaign: str, path: str) -> Iterator[bytes]:
        """Yields the contents of one of the files that `artifacts` lists, in chunks."""
        if not (file := self._artifact_files(campaign).get(path)):
            raise NotFoundError(f"The campaign {campaign!r} has no file {path!r:.80}.")
        for chunk in transfer.read_chunks(file, path):
            yield chunk.data

    def export(self, campaign: str, format_name: str, crashes: bool = False) -> Iterator[bytes]:
        """Yields a campaign's tests, or only its crashes, as a file of the named format."""
        # Opened anew, so that it is verified anew.
        directory = CampaignDirectory(self._catalogue.find(campaign))
        tables = export.export_tables(directory, crashes, actions=False)
        yield from export.encode_tables(tables, format_name)

    def _open_directory(self, campaign: str) -> CampaignDirectory:
        """Returns a campaign's directory, cached until its manifest changes."""
        path = self._catalogue.find(campaign)
        try:
            status = CampaignDirectory(path).manifest_file.stat()
        except OSError:
            return CampaignDirectory(path)
        directory: CampaignDirectory = self._cached(path, (status.st_ino, status.st_mtime_ns))
        return directory

    def _describe_for_listing(self, campaign: str) -> Listing:
        """Returns a campaign's list entry: its summary and spec, or why it cannot be read."""
        if not campaign.isprintable():
            error = "Its name holds a character that no address can; rename the folder."
            return Listing(id=ascii(campaign)[1:-1], error=error)
        try:
            directory = self._open_directory(campaign)
            summary, manifest = directory.summary().replace(id=campaign), directory.manifest
        except SetupError as error:
            return Listing(id=campaign, error=clean_message(str(error)))
        return Listing(id=campaign, summary=summary, spec=manifest.spec, created=manifest.created)

    def _artifact_files(self, campaign: str) -> dict[str, Path]:
        """Returns a campaign's policy and result files, by their paths relative to its folder."""
        folder = self._open_directory(campaign).path
        return {f.relative_to(folder).as_posix(): f for f in transfer.artifact_files(folder)}
