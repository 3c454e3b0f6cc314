"""The metrics service, in the caller's process: the only writer of campaign directories."""

import itertools
import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from filelock import BaseFileLock

from policyfuzz_services.domain import limits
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
from policyfuzz_services.metrics.store.creation import (
    acquire_lock,
    remove_partials,
    stage_new_campaign,
)
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.job_results import RESULT_FOLDERS
from policyfuzz_services.metrics.store.segments import open_segment, to_table
from policyfuzz_services.metrics.store.transfer import stored_files
from policyfuzz_services.runtime.files import atomic_path, write_atomically

_log = logging.getLogger(__name__)


class LocalMetrics:
    def __init__(self, root: Path, policies: PolicyStore, portable_names: bool = True) -> None:
        """Each campaign is a folder in `root`; `policies` keeps uploads for all of them.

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
        directory = self._directory(summary.id)
        bundles = list(map(self.get_policy, manifest.spec.stored_files))
        with stage_new_campaign(directory) as (staging, lock):
            for bundle in bundles:
                staging.policies.put_policy(bundle)
            write_checkpoint(staging.checkpoint_file, Checkpoint(summary), [])
            _write_manifest(staging, manifest)
        with self._guard:
            self._locks[directory.path] = lock

    def reopen(self, campaign: str) -> tuple[Manifest, Checkpoint]:
        directory = self._existing(campaign)
        for stored in directory.manifest.spec.stored_files:
            self.put_policy(directory.policies.get_policy(stored))
        self._hold(directory)
        try:
            directory.verify()
            checkpoint = directory.checkpoint()
        except PolicyfuzzError:
            self._release(directory.path)
            raise
        for first_id, file in directory.segments().items():
            if first_id >= checkpoint.summary.tests:
                file.unlink()
        remove_partials(directory)
        return directory.manifest, checkpoint

    def record(self, campaign: str, tests: Tests) -> None:
        directory = self._existing(campaign)
        self._hold(directory)
        ids = tests.proposals.cases.ids
        if not len(ids) or (np.diff(ids) != 1).any():
            raise SetupError("A segment should hold at least one test, with consecutive ids.")
        if ids[0] < directory.summary().tests:
            raise ConflictError(f"Test {ids[0]} of {campaign!r} is already committed.")
        table = to_table(tests, directory.manifest.environment)
        with (
            atomic_path(directory.segment_file(int(ids[0]))) as partial,
            open_segment(partial, "w") as file,
        ):
            pq.write_table(table, file, compression="zstd", write_page_checksum=True)

    def commit(self, checkpoint: Checkpoint) -> None:
        summary = checkpoint.summary
        directory = self._existing(summary.id)
        self._hold(directory)
        try:
            segments = directory.segments_until(summary.tests)
            write_checkpoint(directory.checkpoint_file, checkpoint, segments)
            if directory.manifest.status != summary.status:
                _write_manifest(directory, directory.manifest.replace(status=summary.status))
        except PolicyfuzzError:
            self._release(directory.path)
            raise
        if not summary.active:
            self._release(directory.path)

    def summarise(self, campaign: str) -> Summary:
        return self._existing(campaign).summary()

    def summarise_all(self) -> list[Summary]:
        summaries = []
        for campaign in self._campaigns():
            try:
                summaries.append(self.summarise(campaign))
            except SetupError as error:
                # One damaged directory must not keep the others from being listed or resumed.
                _log.warning("%s", error)
        return summaries

    def read_files(self, campaign: str) -> Iterator[FileChunk]:
        directory = self._existing(campaign)
        hashes = set(directory.manifest.spec.stored_files)
        policies = list(map(directory.policies.path, hashes))
        # These refuse a file that is missing or damaged.
        directory.summary()
        for policy in hashes:
            directory.policies.get_policy(policy)
        with ExitStack() as opened:
            # Opened first, it stays as it is when a later checkpoint replaces it. Segments beyond
            # it do no harm, since nothing reads them.
            checkpoint = opened.enter_context(directory.checkpoint_file.open("rb"))
            segments = (directory.segment_file(s.first_id) for s in directory.verified_segments())
            results = [
                file
                for file in stored_files(directory.path)
                if file.relative_to(directory.path).parts[0] in RESULT_FOLDERS
            ]
            first, last = (
                [directory.checkpoint_file, *policies],
                [*results, directory.manifest_file],
            )
            for path in itertools.chain(first, segments, last):
                name = path.relative_to(directory.path).as_posix()
                with checkpoint if path == directory.checkpoint_file else path.open("rb") as file:
                    while data := file.read(limits.CHUNK_BYTES):
                        yield FileChunk(path=name, data=data)

    def close(self) -> None:
        for path in list(self._locks):
            self._release(path)

    def _campaigns(self) -> list[str]:
        return sorted(file.parent.name for file in self._root.glob("*/manifest.json"))

    def _directory(self, campaign: str) -> CampaignDirectory:
        is_plain = campaign not in ("", "..") and Path(campaign).name == campaign
        is_portable = "\\" not in campaign and len(campaign.encode(errors="replace")) <= 240
        if not is_plain or "\0" in campaign or (self._portable_names and not is_portable):
            raise SetupError(f"{campaign!r:.80} cannot name a campaign; use a plain folder name.")
        return CampaignDirectory(self._root / campaign)

    def _existing(self, campaign: str) -> CampaignDirectory:
        directory = self._directory(campaign)
        if not directory.manifest_file.is_file():
            known = self._campaigns()
            advice = suggest(campaign, known) if known else "none has been started."
            raise NotFoundError(f"There is no campaign {campaign!r}; {advice}")
        return directory

    def _hold(self, directory: CampaignDirectory) -> None:
        with self._guard:
            if directory.path not in self._locks:
                self._locks[directory.path] = acquire_lock(directory)

    def _release(self, path: Path) -> None:
        with self._guard:
            if lock := self._locks.pop(path, None):
                lock.release()


def _write_manifest(directory: CampaignDirectory, manifest: Manifest) -> None:
    write_atomically(directory.manifest_file, manifest.model_dump_json(indent=2).encode())
