"""The metrics service, in the caller's process: the only writer of campaign directories."""

import itertools
import logging
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from filelock import BaseFileLock

from policyfuzz_services.domain.errors import (
    ConflictError,
    NotFoundError,
    PolicyfuzzError,
    SetupError,
    suggest,
)
from policyfuzz_services.domain.records import Tests
from policyfuzz_services.domain.services import FileChunk, PolicyStore
from policyfuzz_services.domain.summary import Checkpoint, Manifest, Summary
from policyfuzz_services.metrics.store.checkpoints import write_checkpoint
from policyfuzz_services.metrics.store.creation import remove_partials, stage_new_campaign
from policyfuzz_services.metrics.store.directory import CampaignDirectory, acquire_lock
from policyfuzz_services.metrics.store.job_results import upgrade_folder
from policyfuzz_services.metrics.store.segments import open_segment, to_table
from policyfuzz_services.metrics.store.transfer import artifact_files, read_chunks
from policyfuzz_services.metrics.store.tree import CampaignTree, check_campaign_name
from policyfuzz_services.runtime.files import atomic_path, write_atomically

_log = logging.getLogger(__name__)


class LocalMetrics:
    """Implements `Metrics` on a local folder that holds a directory for each campaign."""

    def __init__(self, root: Path, policies: PolicyStore, portable_names: bool = True) -> None:
        """Stores each campaign as a folder in `root`, and the uploads for all in `policies`.

        Args:
            portable_names: Refuses names that another system could not give to a folder.
        """
        self._root = root
        self._portable_names = portable_names
        self.put_policy = policies.put_policy
        self.get_policy = policies.get_policy
        self._locks: dict[Path, BaseFileLock] = {}
        self._guard = threading.Lock()

    def create(self, manifest: Manifest, summary: Summary) -> None:
        """Creates a campaign's directory with its policies, and keeps it locked for writing."""
        directory = self._directory_for(summary.id)
        bundles = list(map(self.get_policy, manifest.spec.stored_files))
        with stage_new_campaign(directory) as (staging, lock):
            for bundle in bundles:
                staging.policies.put_policy(bundle)
            write_checkpoint(staging.checkpoint_file, Checkpoint(summary), [])
            _write_manifest(staging, manifest)
        with self._guard:
            self._locks[directory.path] = lock

    def reopen(self, campaign: str) -> tuple[Manifest, Checkpoint]:
        """Locks and verifies a campaign, and returns its manifest and its last checkpoint.

        Segments that were written after that checkpoint are deleted.
        """
        directory = self._find_directory(campaign)
        for stored in directory.manifest.spec.stored_files:
            self.put_policy(directory.policies.get_policy(stored))
        self._lock_directory(campaign)
        try:
            directory.verify()
            checkpoint = directory.checkpoint()
        except PolicyfuzzError:
            self._release_lock(directory.path)
            raise
        for first_id, file in directory.segments().items():
            if first_id >= checkpoint.summary.tests:
                file.unlink()
        remove_partials(directory)
        summary = checkpoint.summary.replace(id=campaign)
        return directory.manifest, Checkpoint(summary, checkpoint.state)

    def record(self, campaign: str, tests: Tests) -> None:
        """Writes consecutive tests as one Parquet segment, which the next `commit` makes count."""
        directory = self._lock_directory(campaign)
        ids = tests.proposals.cases.ids
        if not len(ids) or (np.diff(ids) != 1).any():
            raise SetupError("A segment should hold at least one test, with consecutive ids.")
        if ids[0] < directory.summary().tests:
            raise ConflictError(f"Test {ids[0]} of {campaign!r} is already committed.")
        upgrade_folder(directory.path)
        table = to_table(tests, directory.manifest.environment)
        segment = directory.segment_file(int(ids[0]))
        with atomic_path(segment) as partial, open_segment(partial, "w") as file:
            pq.write_table(table, file, compression="zstd", write_page_checksum=True)

    def commit(self, checkpoint: Checkpoint) -> None:
        """Writes the checkpoint, and releases the campaign's lock if it has stopped."""
        summary = checkpoint.summary
        directory = self._lock_directory(summary.id)
        try:
            segments = directory.segments_until(summary.tests)
            upgrade_folder(directory.path)
            write_checkpoint(directory.checkpoint_file, checkpoint, segments)
            if directory.manifest.status != summary.status:
                _write_manifest(directory, directory.manifest.replace(status=summary.status))
        except PolicyfuzzError:
            self._release_lock(directory.path)
            raise
        if not summary.active:
            self._release_lock(directory.path)

    def summarise(self, campaign: str) -> Summary:
        """Returns a campaign's last committed summary."""
        return self._find_directory(campaign).summary().replace(id=campaign)

    def summarise_all(self) -> list[Summary]:
        """Returns all campaigns' summaries. One that cannot be read is logged and left out."""
        summaries = []
        for campaign in self._list_ids():
            try:
                summaries.append(self.summarise(campaign))
            except SetupError as error:
                # One damaged directory must not keep the others from being listed or resumed.
                _log.warning("%s", error)
        return summaries

    def read_files(self, campaign: str) -> Iterator[FileChunk]:
        """Yields a campaign's files in chunks, with only the committed and verified segments."""
        directory = self._find_directory(campaign)
        # These refuse a file that is missing or damaged.
        directory.summary()
        for policy in directory.manifest.spec.stored_files:
            directory.policies.get_policy(policy)
        # The checkpoint goes first. The segments that a later one commits do no harm beside it.
        first = [directory.checkpoint_file, *artifact_files(directory.path)]
        segments = (directory.segment_file(s.first_id) for s in directory.verified_segments())
        for file in itertools.chain(first, segments, [directory.manifest_file]):
            yield from read_chunks(file, file.relative_to(directory.path).as_posix())

    def close(self) -> None:
        """Releases the locks of all campaigns that this object was writing."""
        for path in list(self._locks):
            self._release_lock(path)

    def _list_ids(self) -> list[str]:
        """Returns the sorted ids of all stored campaigns."""
        return sorted(file.parent.name for file in self._root.glob("*/manifest.json"))

    def _directory_for(self, campaign: str) -> CampaignDirectory:
        """Returns the directory for a campaign id, which need not exist; refuses an unfit id."""
        check_campaign_name(campaign, self._portable_names)
        return CampaignDirectory(self._root / campaign)

    def _find_directory(self, campaign: str) -> CampaignDirectory:
        """Returns the directory of a stored campaign, or raises NotFoundError."""
        directory = self._directory_for(campaign)
        if not directory.exists:
            known = self._list_ids()
            advice = suggest(campaign, known) if known else "none has been started."
            raise NotFoundError(f"There is no campaign {campaign!r}; {advice}")
        return directory

    def _lock_directory(self, campaign: str) -> CampaignDirectory:
        """Returns a stored campaign's directory, and takes its lock unless this object has it."""
        directory = self._find_directory(campaign)
        with self._guard:
            if directory.path not in self._locks:
                self._locks[directory.path] = acquire_lock(directory.path)
        return directory

    def _release_lock(self, path: Path) -> None:
        """Releases the lock of the campaign at this path, if this object holds it."""
        with self._guard:
            if lock := self._locks.pop(path, None):
                lock.release()


class TreeMetrics(LocalMetrics):
    """The metrics service over a user's folder, where a campaign's id is its path in the tree."""

    def __init__(self, tree: CampaignTree, policies: PolicyStore) -> None:
        super().__init__(tree.folder, policies)
        self._tree = tree

    def _list_ids(self) -> list[str]:
        """Returns the path within the tree of each campaign."""
        return self._tree.campaigns()

    def _directory_for(self, campaign: str) -> CampaignDirectory:
        """Returns a new campaign's directory, which must lie in the folder for new ones."""
        name = campaign.rpartition("/")[2]
        if self._tree.new_id(name) != campaign:
            raise SetupError(f"A new campaign belongs in {self._tree.folder_for_new}.")
        return CampaignDirectory(self._tree.folder_for_new / name)

    def _find_directory(self, campaign: str) -> CampaignDirectory:
        """Returns a stored campaign's directory, accepting only the usual spelling of its id."""
        path = self._tree.find(campaign)
        # Under two spellings of its id, one campaign could run twice with one lock.
        if self._tree.name_of(path) != campaign:
            raise NotFoundError(f"There is no campaign {campaign!r:.80} under {self._tree.folder}.")
        return CampaignDirectory(path)


def _write_manifest(directory: CampaignDirectory, manifest: Manifest) -> None:
    """Replaces the campaign's manifest.json atomically."""
    write_atomically(directory.manifest_file, manifest.model_dump_json(indent=2).encode())
