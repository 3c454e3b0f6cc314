"""Reads a campaign directory, also while the campaign runs. docs/format.md describes it."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash
from filelock import BaseFileLock, FileLock, Timeout
from safetensors import SafetensorError

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import (
    ConflictError,
    InfrastructureError,
    NotFoundError,
    SetupError,
)
from policyfuzz_services.domain.randomness import splitmix64
from policyfuzz_services.domain.records import Cases, Outcome, Verdict, extend_digest
from policyfuzz_services.domain.summary import Checkpoint, Manifest, Summary
from policyfuzz_services.metrics.store.checkpoints import Segment, StoredCheckpoint, read_checkpoint
from policyfuzz_services.metrics.store.job_results import MANIFEST_FILE, STUDY_FILE
from policyfuzz_services.metrics.store.policies import PolicyFolder
from policyfuzz_services.metrics.store.segments import (
    cases_from_table,
    codes_from_words,
    empty_table,
    open_segment,
)
from policyfuzz_services.runtime.files import damaged_file_error, read_document
from policyfuzz_services.runtime.upgrade_state import upgrade_state

IS_PASS = pc.field("outcome") == "pass"
IS_CRASH = pc.field("outcome") == "crash"
IS_COUNTED_CRASH = IS_CRASH & (pc.field("verdict") != "unconfirmed")
"""The crashes that count against the agent."""
_REMEDY = "restore it from a copy"
# Recomputing the digest takes about a second for each million tests.
_MOST_REDIGESTED = 5_000_000


class CampaignDirectory:
    """A stored campaign: its manifest, its summary, its policies and its tests.

    Every read of tests first verifies their checksums, and damage raises SetupError.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest_file = path / MANIFEST_FILE
        self.checkpoint_file = path / "checkpoint.safetensors"
        self.lock_file = path / ".lock"
        self.stop_file = path / ".stop"
        """Asks the command that runs the campaign to stop it. That command removes the file."""
        self.tests_folder = path / "tests"
        self.policies_folder = path / "policies"
        self.policies = PolicyFolder(self.policies_folder)
        self._verified: tuple[int, list[Segment]] = (-1, [])

    @property
    def exists(self) -> bool:
        """Whether a campaign has been created in the folder."""
        return self.manifest_file.is_file()

    @cached_property
    def manifest(self) -> Manifest:
        """The campaign's manifest, read once. Raises NotFoundError if there is no campaign here."""
        if (self.path / STUDY_FILE).is_file():
            raise NotFoundError(f"{self.path} is a study; use policyfuzz study or report on it.")
        if not self.exists:
            raise NotFoundError(f"There is no campaign in {self.path}.")
        return read_document(self.manifest_file, Manifest, _REMEDY)

    def summary(self) -> Summary:
        """Returns the totals as of the last checkpoint.

        A campaign that says that it runs, while no process holds its lock, is returned as killed.
        """
        summary = self._read_checkpoint(with_state=False).summary
        if summary.active and not self._is_locked():
            # Read again: it may have ended, and released the lock, since.
            summary = self._read_checkpoint(with_state=False).summary
            return summary.killed() if summary.active else summary
        return summary

    def checkpoint(self) -> Checkpoint:
        """Returns the last checkpoint, with the state that the campaign resumes from."""
        stored = self._read_checkpoint(with_state=True)
        return Checkpoint(stored.summary, upgrade_state(stored.state, self.manifest.spec.strategy))

    def verify(self) -> list[Segment]:
        """Checks the checkpoint and all committed segments for damage, and returns the segments.

        This object reads them once for each checkpoint, however often it is asked.
        """
        tests = self._read_checkpoint(with_state=False).summary.tests
        if self._verified[0] != tests:
            self._verified = (tests, list(self.verified_segments()))
        return self._verified[1]

    def verified_segments(self) -> Iterator[Segment]:
        """Yields the committed segments in order, each as soon as it has passed its check."""
        stored = self._read_checkpoint(with_state=True)
        summary, segments = stored.summary, stored.segments
        del stored
        if segments is None:
            segments = self.segments_until(summary.tests)
            self._verify_by_digest(segments, summary)
            yield from segments
            return
        known = set(self._verified[1])
        for segment in segments:
            with _reporting_damage(file := self._existing_segment_file(segment.first_id)):
                if segment not in known and _file_checksum(file) != segment.checksum:
                    raise ValueError("it does not match its checksum")
            yield segment

    def segments_until(self, tests: int) -> list[Segment]:
        """Returns the segments that hold the first `tests` tests, committed or not.

        A committed segment keeps its stored checksum, so that later damage is not approved.
        """
        committed = {s.first_id: s for s in self._read_checkpoint(with_state=False).segments or ()}
        segments, next_id = [], 0
        while next_id < tests:
            segments.append(committed.get(next_id) or self._describe_segment(next_id))
            next_id += segments[-1].rows
        return segments

    def is_own_file(self, file: Path) -> bool:
        """Returns whether `file` is part of the campaign, so that writing it would do damage."""
        file, folder = file.resolve(), self.path.resolve()
        parts = (self.manifest_file, self.checkpoint_file, self.tests_folder, self.policies_folder)
        return any(file.is_relative_to(folder / part.name) for part in parts)

    def rename(self, new_path: Path) -> None:
        """Moves the folder, unless its campaign is running. This object keeps the old path.

        Raises:
            ConflictError: Another process is running the campaign.
            OSError: The folder cannot be renamed.
        """
        acquire_lock(self.path).release()
        self.path.absolute().rename(new_path)

    def segment_file(self, first_id: int) -> Path:
        """Returns the path of the Parquet file whose first test has this id."""
        return self.tests_folder / f"{first_id:012d}.parquet"

    def segments(self) -> dict[int, Path]:
        """Returns all segment files, committed or not, by the id of their first test, in order."""
        files = sorted(self.tests_folder.glob(f"{'[0-9]' * 12}.parquet"))
        return {int(file.stem): file for file in files}

    def tables(
        self, columns: list[str] | None = None, where: pc.Expression | None = None
    ) -> Iterator[pa.Table]:
        """Yields the committed tests that match `where`, in order, a table for each segment."""
        # Verified first, since a caller may stop early, or print rows before an error shows.
        segments = self.verify()
        # Later segments may have more columns, if a later release has resumed the campaign.
        columns = self.columns() if columns is None else columns
        for segment in segments:
            yield self.read(segment, columns, where)

    def columns(self) -> list[str]:
        """Returns the names of the stored columns; none before the first segment is committed."""
        return self._columns if self.verify() else []

    @cached_property
    def _columns(self) -> list[str]:
        """The column names of the first segment."""
        with _reporting_damage(first := self.segment_file(0)), open_segment(first) as opened:
            return list(pq.read_schema(opened).names)

    def _read_checkpoint(self, with_state: bool) -> StoredCheckpoint:
        """Reads the checkpoint file, and gives its summary the folder's name as its id."""
        _ = self.manifest  # Refuses a folder that is no campaign, or one of a later format.
        with _reporting_damage(self.checkpoint_file):
            stored = read_checkpoint(self.checkpoint_file, with_state)
        # The folder may have been renamed or copied.
        return replace(stored, summary=stored.summary.replace(id=self.path.absolute().name))

    def _existing_segment_file(self, first_id: int) -> Path:
        """Returns the path of a segment, or raises SetupError if the file is missing."""
        if not (file := self.segment_file(first_id)).is_file():
            raise SetupError(f"{file} is missing from the campaign; {_REMEDY}.")
        return file

    def _describe_segment(self, first_id: int) -> Segment:
        """Reads a segment's file, and returns its number of tests and its checksum."""
        with _reporting_damage(file := self._existing_segment_file(first_id)):
            ids = _read_table(file, columns=["id"])["id"].to_numpy()
            if not len(ids) or ids[0] != first_id or (np.diff(ids) != 1).any():
                raise ValueError("it holds other tests than its name says")
            return Segment(first_id, len(ids), _file_checksum(file))

    def read(
        self,
        segment: Segment,
        columns: list[str] | None = None,
        where: pc.Expression | None = None,
        as_dictionary: list[str] | None = None,
    ) -> pa.Table:
        """Returns the tests of one segment that match `where`, without verifying the whole file.

        The columns in `as_dictionary` come dictionary-encoded.
        """
        file = self.segment_file(segment.first_id)
        return _read_table(file, columns=columns, filters=where, read_dictionary=as_dictionary)

    def _verify_by_digest(self, segments: list[Segment], summary: Summary) -> None:
        """Checks segments that have no checksums, by computing the campaign's digest again.

        The digest covers the main columns. A very long campaign is not checked.
        """
        if summary.tests > _MOST_REDIGESTED:
            return
        digest = b""
        for segment in segments:
            table = self.read(segment)
            with _reporting_damage(self.segment_file(segment.first_id)):
                digest = extend_digest(
                    digest,
                    cases_from_table(table, self.manifest.environment),
                    returns=table["return"].to_numpy(),
                    outcomes=codes_from_words(table["outcome"], Outcome),
                    verdicts=codes_from_words(table["verdict"], Verdict),
                    steps=table["steps"].to_numpy(),
                )
        if digest.hex() != summary.digest:
            raise SetupError(
                f"{self.path} is damaged: its tests do not give its digest; {_REMEDY}."
            )

    def _is_locked(self) -> bool:
        """Returns whether a process holds the writer's lock, and so is running the campaign."""
        if not self.lock_file.exists():
            return False
        try:
            with FileLock(self.lock_file, timeout=0):
                return False
        except Timeout:
            return True
        except OSError:
            return False


def acquire_lock(folder: Path) -> BaseFileLock:
    """Takes the writer's lock on a campaign or a study, which the caller releases.

    Raises:
        ConflictError: Another process holds the lock.
    """
    # A reader holds the lock for an instant to see whether a campaign is alive, hence the wait.
    lock = FileLock(folder / ".lock", timeout=1, thread_local=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise ConflictError(f"Another process is running {folder}.") from error
    except OSError as error:
        raise folder_access_error("write to", folder, error) from error
    return lock


def sample_rows(ids: Array, most: int) -> Array:
    """Returns the sorted positions of a pseudo-random sample of at most `most` test ids.

    The choice is by a hash of the id, so a sample of two parts lies within the samples of each.
    """
    return np.sort(np.argsort(splitmix64(ids.astype(np.uint64)))[:most])


def sample_cases(directory: CampaignDirectory, where: pc.Expression, most: int) -> Cases:
    """Returns a sample of at most `most` different cases that match `where`, in test order."""
    info = directory.manifest.environment
    kept = cases_from_table(empty_table(info), info)
    for table in directory.tables(["id", "input", "env_seed"], where):
        kept = Cases.concatenate([kept, cases_from_table(table, info)])
        kept = kept[np.sort(np.unique(kept.hashes(), return_index=True)[1])]
        kept = kept[sample_rows(kept.ids, most)]
    return kept


def folder_access_error(verb: str, folder: Path, error: OSError) -> Exception:
    """Returns the error "Cannot VERB FOLDER". Only a full disk is an infrastructure fault."""
    kind = InfrastructureError if error.errno in (errno.ENOSPC, errno.EDQUOT) else SetupError
    return kind(f"Cannot {verb} {folder}: {error.strerror}.")


def _read_table(file: Path, **options: Any) -> pa.Table:
    """Reads a Parquet file with Arrow's options, and verifies the checksums of the pages read."""
    with _reporting_damage(file), open_segment(file) as opened:
        return pq.read_table(opened, page_checksum_verification=True, **options)


def _file_checksum(file: Path) -> str:
    """Returns the XXH3-64 checksum of a whole file.

    Parquet's own checksums leave out its footer and the headers of its pages.
    """
    checksum = xxhash.xxh3_64()
    with file.open("rb") as opened:
        while data := opened.read(limits.CHUNK_BYTES):
            checksum.update(data)
    return checksum.hexdigest()


@contextmanager
def _reporting_damage(file: Path) -> Iterator[None]:
    """Turns any error of reading `file` in the block into a SetupError that calls it damaged."""
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, SafetensorError, pa.ArrowException) as error:
        raise damaged_file_error(file, error, _REMEDY) from error
