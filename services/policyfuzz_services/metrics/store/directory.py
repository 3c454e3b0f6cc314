"""Reads a campaign directory, also while the campaign runs. docs/format.md describes it.

Seeded samples of a campaign's tests, which stay small however long the campaign was.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash
from filelock import FileLock, Timeout
from safetensors import SafetensorError

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import NotFoundError, SetupError
from policyfuzz_services.domain.randomness import splitmix64
from policyfuzz_services.domain.records import Cases, Outcome, Verdict, extend_digest
from policyfuzz_services.domain.summary import Checkpoint, Manifest, Summary
from policyfuzz_services.metrics.store.checkpoints import Segment, StoredCheckpoint, read_checkpoint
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
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest_file = path / "manifest.json"
        self.checkpoint_file = path / "checkpoint.safetensors"
        self.lock_file = path / ".lock"
        self.stop_file = path / ".stop"
        """Asks the command that runs the campaign to stop it. That command removes the file."""
        self.tests_folder = path / "tests"
        self.policies_folder = path / "policies"
        self.policies = PolicyFolder(self.policies_folder)
        self._verified: tuple[int, list[Segment]] = (-1, [])

    @cached_property
    def manifest(self) -> Manifest:
        if (self.path / "study.json").is_file():
            raise NotFoundError(f"{self.path} is a study; use policyfuzz study or report on it.")
        if not self.manifest_file.is_file():
            raise NotFoundError(f"There is no campaign in {self.path}.")
        return read_document(self.manifest_file, Manifest, _REMEDY)

    def summary(self) -> Summary:
        summary = self._checkpoint(with_state=False).summary
        if summary.active and not self._is_locked():
            # Read again: it may have ended, and released the lock, since.
            summary = self._checkpoint(with_state=False).summary
            return summary.killed() if summary.active else summary
        return summary

    def checkpoint(self) -> Checkpoint:
        stored = self._checkpoint(with_state=True)
        return Checkpoint(stored.summary, upgrade_state(stored.state, self.manifest.spec.strategy))

    def verify(self) -> list[Segment]:
        """Refuses damage to the checkpoint or to any committed segment, and returns those.

        This object reads them once for each checkpoint, however often it is asked.
        """
        tests = self._checkpoint(with_state=False).summary.tests
        if self._verified[0] != tests:
            self._verified = (tests, list(self.verified_segments()))
        return self._verified[1]

    def verified_segments(self) -> Iterator[Segment]:
        """As `verify`, but yields each as soon as it has passed."""
        stored = self._checkpoint(with_state=True)
        summary, segments = stored.summary, stored.segments
        del stored
        if segments is None:
            segments = self.segments_until(summary.tests)
            self._verify_by_digest(segments, summary)
            yield from segments
            return
        known = set(self._verified[1])
        for segment in segments:
            with _reading(file := self._existing_segment(segment.first_id)):
                if segment not in known and _checksum(file) != segment.checksum:
                    raise ValueError("it does not match its checksum")
            yield segment

    def segments_until(self, tests: int) -> list[Segment]:
        """Describes the segments of the first `tests` tests; a committed one keeps its checksum."""
        committed = {s.first_id: s for s in self._checkpoint(with_state=False).segments or ()}
        segments, next_id = [], 0
        while next_id < tests:
            segments.append(committed.get(next_id) or self._describe(next_id))
            next_id += segments[-1].rows
        return segments

    def owns(self, file: Path) -> bool:
        """Whether writing `file` would damage the campaign."""
        file, own = file.resolve(), self.path.resolve()
        parts = (self.manifest_file, self.checkpoint_file, self.tests_folder, self.policies_folder)
        return any(file.is_relative_to(own / part.name) for part in parts)

    def segment_file(self, first_id: int) -> Path:
        return self.tests_folder / f"{first_id:012d}.parquet"

    def segments(self) -> dict[int, Path]:
        """Maps first ids to files, in order, committed or not."""
        files = sorted(self.tests_folder.glob(f"{'[0-9]' * 12}.parquet"))
        return {int(file.stem): file for file in files}

    def tables(
        self, columns: list[str] | None = None, where: pc.Expression | None = None
    ) -> Iterator[pa.Table]:
        """Yields the committed tests in order, one segment at a time."""
        # All of them first: a caller may stop early, or have printed rows by the time of an error.
        segments = self.verify()
        # Those of the first: a campaign of an earlier release gains columns when it is resumed.
        columns = self.columns() if columns is None else columns
        for segment in segments:
            yield self.read(segment, columns, where)

    def columns(self) -> list[str]:
        """The names of the stored columns; none before the first segment."""
        return self._columns if self.verify() else []

    @cached_property
    def _columns(self) -> list[str]:
        with _reading(first := self.segment_file(0)), open_segment(first) as opened:
            return list(pq.read_schema(opened).names)

    def _checkpoint(self, with_state: bool) -> StoredCheckpoint:
        _ = self.manifest  # It refuses a folder that is no campaign, or one of a later format.
        with _reading(self.checkpoint_file):
            stored = read_checkpoint(self.checkpoint_file, with_state)
        # The folder may have been renamed or copied.
        return replace(stored, summary=stored.summary.replace(id=self.path.absolute().name))

    def _existing_segment(self, first_id: int) -> Path:
        if not (file := self.segment_file(first_id)).is_file():
            raise SetupError(f"{file} is missing from the campaign; {_REMEDY}.")
        return file

    def _describe(self, first_id: int) -> Segment:
        with _reading(file := self._existing_segment(first_id)), open_segment(file) as opened:
            table = pq.read_table(opened, columns=["id"], page_checksum_verification=True)
            ids = table["id"].to_numpy()
            if not len(ids) or ids[0] != first_id or (ids[1:] - ids[:-1] != 1).any():
                raise ValueError("it holds other tests than its name says")
            return Segment(first_id, len(ids), _checksum(file))

    def read(
        self,
        segment: Segment,
        columns: list[str] | None = None,
        where: pc.Expression | None = None,
        as_dictionary: Sequence[str] = (),
    ) -> pa.Table:
        with _reading(file := self.segment_file(segment.first_id)), open_segment(file) as opened:
            return pq.read_table(
                opened,
                columns=columns,
                filters=where,
                read_dictionary=list(as_dictionary),
                page_checksum_verification=True,
            )

    def _verify_by_digest(self, segments: list[Segment], summary: Summary) -> None:
        """For the first release, which stored no checksums. The digest covers the main columns."""
        if summary.tests > _MOST_REDIGESTED:
            return
        digest = b""
        for segment in segments:
            table = self.read(segment)
            with _reading(self.segment_file(segment.first_id)):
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
        if not self.lock_file.exists():
            return False
        try:
            with FileLock(self.lock_file, timeout=0):
                return False
        except Timeout:
            return True
        except OSError:
            return False


def _checksum(file: Path) -> str:
    """Of the whole file, since Parquet's own leave out its footer and the headers of its pages."""
    checksum = xxhash.xxh3_64()
    with file.open("rb") as opened:
        while data := opened.read(limits.CHUNK_BYTES):
            checksum.update(data)
    return checksum.hexdigest()


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, SafetensorError, pa.ArrowException) as error:
        raise damaged_file_error(file, error, _REMEDY) from error


def sample_rows(ids: Array, most: int) -> Array:
    """Picks by a hash of the id, so the pick from two parts is among the picks from each."""
    return np.sort(np.argsort(splitmix64(ids.astype(np.uint64)))[:most])


def sample_cases(directory: CampaignDirectory, where: pc.Expression, most: int) -> Cases:
    """Returns up to `most` different cases, in the order of their tests."""
    info = directory.manifest.environment
    kept = cases_from_table(empty_table(info), info)
    for table in directory.tables(["id", "input", "env_seed"], where):
        kept = Cases.concatenate([kept, cases_from_table(table, info)])
        kept = kept[np.sort(np.unique(kept.hashes(), return_index=True)[1])]
        kept = kept[sample_rows(kept.ids, most)]
    return kept
