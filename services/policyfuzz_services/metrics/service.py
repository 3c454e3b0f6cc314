"""The metrics service, in the caller's process: the only writer of campaign directories."""

import errno
import json
import logging
import re
import shutil
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import safetensors.numpy
from filelock import BaseFileLock, FileLock, Timeout

from policyfuzz_services.core import limits
from policyfuzz_services.core.errors import (
    ConflictError,
    InfrastructureError,
    NotFoundError,
    SetupError,
    suggest,
)
from policyfuzz_services.core.files import PARTIAL, atomically, write_atomically
from policyfuzz_services.core.records import Tests
from policyfuzz_services.core.services import FileChunk
from policyfuzz_services.core.summary import Checkpoint, Manifest, Summary
from policyfuzz_services.metrics.directory import CampaignDirectory
from policyfuzz_services.metrics.policies import PolicyFolder
from policyfuzz_services.metrics.segments import to_table

# A reader holds the lock for an instant to see whether a campaign is alive.
_LOCK_SECONDS = 1.0
_log = logging.getLogger(__name__)


class LocalMetrics:
    def __init__(self, root: Path, policies: PolicyFolder) -> None:
        """Each campaign is a folder in `root`; `policies` keeps uploads for all of them."""
        self._root = root
        self.put_policy = policies.put_policy
        self.get_policy = policies.get_policy
        self._locks: dict[Path, BaseFileLock] = {}
        self._guard = threading.Lock()

    def create(self, manifest: Manifest, summary: Summary) -> None:
        directory = self._directory(summary.id)
        bundles = [self.get_policy(spec.policy) for spec in manifest.spec.policies]
        try:
            directory.path.mkdir(parents=True, exist_ok=True)
            refuse_occupied(directory)
            # Of two that create it at once, only one can make this folder.
            directory.tests_folder.mkdir()
        except OSError as error:
            kind = InfrastructureError if error.errno == errno.ENOSPC else SetupError
            raise kind(f"Cannot create {directory.path}: {error.strerror}.") from error
        try:
            self._hold(directory)
            for bundle in bundles:
                directory.policies.put_policy(bundle)
            _write_checkpoint(directory, Checkpoint(summary))
            _write_manifest(directory, manifest)
        except InfrastructureError:
            # The folder was empty, and half a campaign would keep its name from being used.
            self._release(directory.path)
            shutil.rmtree(directory.path, ignore_errors=True)
            raise

    def reopen(self, campaign: str) -> tuple[Manifest, Checkpoint]:
        directory = self._existing(campaign)
        for spec in directory.manifest.spec.policies:
            self.put_policy(directory.policies.get_policy(spec.policy))
        self._hold(directory)
        checkpoint = directory.checkpoint()
        for first_id, file in directory.segments().items():
            if first_id >= checkpoint.summary.tests:
                file.unlink()
        for leftover in directory.path.rglob(f"{PARTIAL}*"):
            leftover.unlink(missing_ok=True)
        return directory.manifest, checkpoint

    def record(self, campaign: str, tests: Tests) -> None:
        directory = self._existing(campaign)
        self._hold(directory)
        ids = tests.proposals.cases.ids
        if not len(ids) or (np.diff(ids) != 1).any():
            raise SetupError("A segment should hold at least one test, with consecutive ids.")
        if ids[0] < directory.summary().tests:
            raise ConflictError(f"Test {ids[0]} of {campaign!r} is already committed.")
        with atomically(directory.segment_file(int(ids[0]))) as partial:
            table = to_table(tests, directory.manifest.environment)
            pq.write_table(table, partial, compression="zstd")

    def commit(self, checkpoint: Checkpoint) -> None:
        summary = checkpoint.summary
        directory = self._existing(summary.id)
        self._hold(directory)
        try:
            _write_checkpoint(directory, checkpoint)
            if directory.manifest.status != summary.status:
                _write_manifest(directory, directory.manifest.replace(status=summary.status))
        except InfrastructureError:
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
        policies = {directory.policies.path(p.policy) for p in directory.manifest.spec.policies}
        with ExitStack() as opened:
            # Opened first, it stays as it is when a later checkpoint replaces it. Segments beyond
            # it do no harm, since nothing reads them.
            checkpoint = opened.enter_context(directory.checkpoint_file.open("rb"))
            committed = directory.summary().tests
            segments = [file for first, file in directory.segments().items() if first < committed]
            for path in (directory.checkpoint_file, *policies, *segments, directory.manifest_file):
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
        is_long = len(campaign.encode(errors="replace")) > 240
        if campaign in ("", ".", "..") or re.search(r"[/\\\0]", campaign) or is_long:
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
            if directory.path in self._locks:
                return
            lock = FileLock(directory.lock_file, thread_local=False)
            try:
                lock.acquire(timeout=_LOCK_SECONDS)
            except Timeout as error:
                raise ConflictError(f"Another process is running {directory.path}.") from error
            except OSError as error:
                raise SetupError(f"Cannot write to {directory.path}: {error.strerror}.") from error
            self._locks[directory.path] = lock

    def _release(self, path: Path) -> None:
        with self._guard:
            if lock := self._locks.pop(path, None):
                lock.release()


def refuse_occupied(directory: CampaignDirectory) -> None:
    path = directory.path
    if directory.manifest_file.exists():
        raise ConflictError(
            f"{path} already holds a campaign; resume it, or choose another folder."
        )
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise ConflictError(f"{path} is in use for something else; choose a new or empty folder.")


def _write_checkpoint(directory: CampaignDirectory, checkpoint: Checkpoint) -> None:
    summary = checkpoint.summary
    blobs = {
        # Apart, since the first release refuses a summary with a key that it does not know.
        "summary": summary.model_dump_json(exclude={"cautions"}).encode(),
        "cautions": json.dumps(summary.cautions).encode(),
        "state": checkpoint.state,
    }
    arrays = {name: np.frombuffer(blob, dtype=np.uint8) for name, blob in blobs.items()}
    write_atomically(directory.checkpoint_file, safetensors.numpy.save(arrays))


def _write_manifest(directory: CampaignDirectory, manifest: Manifest) -> None:
    write_atomically(directory.manifest_file, manifest.model_dump_json(indent=2).encode())
