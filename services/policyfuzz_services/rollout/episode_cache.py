"""The episodes of an unfinished job on disk, from which its next attempt resumes.

A job repeats from its seed, so it resumes by starting over and finding its batches here. The cache
is a journal: a stored batch answers one request of a later attempt, and none of the attempt that
stored it. A job that asks for a case twice therefore gets two separately run episodes.
"""

import hashlib
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.model import Model
from policyfuzz_services.domain.records import Cases, Results, Trajectories
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.runtime.identity import policy_code_names, with_current_versions
from policyfuzz_services.runtime.user_code import CodeAccess

MAX_BYTES = 1_024 * limits.MIB
_MAX_SHARE_OF_FREE_DISK = 0.25
_ENTRY_BYTES = 512
"""An upper bound on the headers of one array in an archive."""


class RunOptions(Model):
    """The options of a run that change its episodes."""

    rerun: int = 0
    action_noise: float = 0.0


@dataclass(frozen=True)
class StoredBatch:
    """Cases with their results, and the options under which they ran."""

    cases: Cases
    results: Results
    options: RunOptions


class EpisodeCache:
    """Batches of results in `folder`, with one subfolder for each `subject_key`.

    A batch that cannot be read or written is a miss and never an error, so the folder may be
    read-only, damaged by a kill, or deleted at any time.
    """

    def __init__(self, folder: Path, code: CodeAccess) -> None:
        self.folder = folder
        self.samples: dict[str, StoredBatch] = {}
        """The random samples that this attempt's stages share, by subject key."""
        self._code = code
        self._code_identities: dict[tuple[str, ...], str] = {}
        self._earlier_files: dict[Path, set[Path]] = {}
        """The files that earlier attempts left in each open subfolder."""
        self._request_counts = Counter[Path]()
        self._free_bytes: int | None = None
        self._has_evicted = self._is_cleared = False

    def subject_key(self, manifest: Manifest) -> str:
        """Returns a hash of the environment, the policies, and today's user code and libraries."""
        env, policies = manifest.spec.env.model_dump_json(), manifest.spec.policies
        names = (env, *(name for policy in policies for name in policy_code_names(policy)))
        if names not in self._code_identities:
            current = with_current_versions(manifest, self._code)
            self._code_identities[names] = current.model_dump_json(include={"versions", "code"})
        specs = (policy.model_dump_json(exclude={"notices"}) for policy in policies)
        return _digest(env, self._code_identities[names], *specs)

    def open(self, subject_key: str, are_valid: Callable[[Iterator[StoredBatch]], bool]) -> Path:
        """Returns the subfolder for one set-up, and on the first call checks what it holds.

        `are_valid` is given the stored batches, oldest first. If it returns False, something
        that no hash covers has changed, and the whole cache is emptied.
        """
        subfolder = self.folder / subject_key
        if subfolder not in self._earlier_files:
            files = _batch_files(subfolder)
            if not any(map(_read_batch, files)):
                # Nothing vouches for the checkpoints that may lie there.
                shutil.rmtree(subfolder, ignore_errors=True)
            elif not are_valid(filter(None, map(_read_batch, files))):
                self.clear()
            self._earlier_files[subfolder] = set(files)
        return subfolder

    def next_file(self, subfolder: Path, request: str, cases: Cases, label: str = "") -> Path:
        """Returns the file for a request's results. Each repeat of a request gets another."""
        digest = _digest(request, cases.inputs.tobytes(), cases.env_seeds.tobytes())
        stem = subfolder / (f"{label}_{digest}" if label else digest)
        self._request_counts[stem] += 1
        return stem.with_name(f"{stem.name}-{self._request_counts[stem]}.npz")

    def load(self, file: Path) -> StoredBatch | None:
        """Returns the batch that an earlier attempt stored in a file of an open subfolder."""
        # In a folder that cannot be written, the files outlast `clear`.
        is_usable = not self._is_cleared and file in self._earlier_files[file.parent]
        return _read_batch(file) if is_usable else None

    def unlabelled_batches(self, subfolder: Path) -> Iterator[StoredBatch]:
        """Yields the batches of this attempt and of earlier ones whose requests had no label."""
        files = (file for file in _batch_files(subfolder) if "_" not in file.name)
        return filter(None, map(_read_batch, files))

    def store(self, file: Path, batch: StoredBatch) -> None:
        """Writes a batch, unless one of its episodes broke or the cache is full."""
        if any(batch.results.errors):
            return
        arrays = _to_arrays(batch)
        size = sum(array.nbytes + _ENTRY_BYTES for array in arrays.values())
        with suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            if self._reserve(size):
                # The archive's checksums reveal a torn file, so this needs no rename or fsync.
                np.savez(file, **arrays)

    def clear(self) -> None:
        """Removes every subfolder, with its batches and its checkpoints."""
        for subfolder in list(self.folder.glob("[!.]*")):
            shutil.rmtree(subfolder, ignore_errors=True)
        self._free_bytes, self._is_cleared = None, True

    def _reserve(self, size: int) -> bool:
        """Takes room for so many bytes, and returns whether there was enough.

        A full cache keeps its oldest batches, since the next attempt asks for those first.
        """
        if self._free_bytes is None:
            self._free_bytes = self._measure_free_bytes()
        if size > self._free_bytes and not self._has_evicted:
            # By now this attempt has passed all that it can use of the earlier ones.
            for subfolder in set(self.folder.glob("[!.]*")) - self._earlier_files.keys():
                shutil.rmtree(subfolder, ignore_errors=True)
            self._free_bytes, self._has_evicted = self._measure_free_bytes(), True
        if size > self._free_bytes:
            return False
        self._free_bytes -= size
        return True

    def _measure_free_bytes(self) -> int:
        """Returns how much more the cache may hold, by its own bound and by the disk's room."""
        used = sum(file.stat().st_size for file in self.folder.glob("*/*.npz"))
        on_disk = int(_MAX_SHARE_OF_FREE_DISK * shutil.disk_usage(self.folder).free)
        return min(MAX_BYTES - used, on_disk)


@contextmanager
def claim_cache(folder: Path, code: CodeAccess) -> Iterator[EpisodeCache | None]:
    """Yields the cache in a folder for one attempt at a job, and removes it if that succeeds.

    It yields None if a running job has the folder, whose checkpoints would go with it.
    """
    cache, lock = EpisodeCache(folder, code), FileLock(folder / ".lock", thread_local=False)
    is_taken = False
    try:
        lock.acquire(timeout=0)
    except (OSError, NotImplementedError) as error:
        # In a folder that cannot be written or locked, the cache works as far as it can.
        is_taken = isinstance(error, Timeout)
    if is_taken:
        yield None
        return
    try:
        yield cache
        cache.clear()
    finally:
        lock.release()
        if not any(folder.glob("[!.]*")):
            shutil.rmtree(folder, ignore_errors=True)


def _digest(*parts: str | bytes) -> str:
    """Returns a collision-resistant hash of the parts, short enough for a file name."""
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode() if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()[:32]


def _batch_files(subfolder: Path) -> list[Path]:
    """Returns the files of a subfolder's batches, oldest first."""
    try:
        return sorted(subfolder.glob("*.npz"), key=lambda file: file.stat().st_mtime_ns)
    except OSError:
        return []


def _to_arrays(batch: StoredBatch) -> dict[str, Any]:
    """Returns a batch's columns under names of the form GROUP/COLUMN."""
    trajectories = batch.results.trajectories
    groups = {
        "cases": batch.cases.columns(),
        "results": batch.results.columns(),
        "extras": batch.results.extras,
        "trajectories": {} if trajectories is None else trajectories.columns(),
        "options": {"json": np.array(batch.options.model_dump_json())},
    }
    return {
        f"{group}/{name}": column
        for group, columns in groups.items()
        for name, column in columns.items()
        if isinstance(column, np.ndarray)
    }


def _read_batch(file: Path) -> StoredBatch | None:
    """Returns the batch in a file; None if the file is missing or damaged."""
    groups = defaultdict[str, dict[str, Any]](dict)
    try:
        with file.open("rb") as opened, np.load(opened, allow_pickle=False) as archive:
            for path, array in archive.items():
                group, _, name = path.partition("/")
                groups[group][name] = array
        cases, paths = Cases(**groups["cases"]), groups["trajectories"]
        results = Results(
            **groups["results"],
            extras=groups["extras"],
            errors=[""] * len(cases),
            trajectories=Trajectories(**paths) if paths else None,
        )
        options = RunOptions.model_validate_json(groups["options"]["json"].item())
    except Exception:
        # Damage to a zip archive or to an array's header raises errors of many kinds.
        return None
    return StoredBatch(cases, results, options)
