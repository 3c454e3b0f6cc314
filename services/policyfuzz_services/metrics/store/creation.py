"""Makes a campaign's folder, so that a stop at any moment leaves it whole or free to use again.

The files are written to a staging folder inside it and then moved up, the manifest last. Renaming
a folder would be simpler, but the user's may be a mount point or the working directory.
"""

import errno
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from policyfuzz_services.domain.errors import ConflictError, InfrastructureError, SetupError
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.job_results import SIGNOFF
from policyfuzz_services.runtime.files import PARTIAL, is_partial

# A reader holds the lock for an instant to see whether a campaign is alive.
_LOCK_SECONDS = 1.0
_STAGING = f"{PARTIAL}campaign"
_OWN_NAME = re.compile(
    r"checkpoint\.safetensors|policies(/[0-9a-f]{64}\.safetensors)?|tests(/\d{12}\.parquet)?"
    r"|(triage|repairs|monitors|signoff)(/.+)?"
)


def refuse_occupied(directory: CampaignDirectory) -> None:
    path = directory.path
    if directory.manifest_file.exists():
        raise ConflictError(
            f"{path} already holds a campaign; resume it, or choose another folder."
        )
    if path.exists() and not (path.is_dir() and _holds_only_leftovers(directory)):
        raise ConflictError(f"{path} is in use for something else; choose a new or empty folder.")


def acquire_lock(directory: CampaignDirectory) -> BaseFileLock:
    lock = FileLock(directory.lock_file, thread_local=False)
    try:
        lock.acquire(timeout=_LOCK_SECONDS)
    except Timeout as error:
        raise ConflictError(f"Another process is running {directory.path}.") from error
    except OSError as error:
        raise _cannot("write to", directory, error) from error
    return lock


@contextmanager
def stage_new_campaign(
    directory: CampaignDirectory,
) -> Iterator[tuple[CampaignDirectory, BaseFileLock]]:
    """Yields the staging folder to fill, and the lock, which on success the caller releases."""
    try:
        refuse_occupied(directory)
        is_new = not directory.path.exists()
        directory.path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _cannot("create", directory, error) from error
    lock, staging = acquire_lock(directory), _staging(directory)
    try:
        # Again, since another process may have had the lock first.
        refuse_occupied(directory)
        _remove_leftovers(directory)
        staging.tests_folder.mkdir(parents=True)
        yield staging, lock
        for entry in sorted(staging.path.iterdir(), key=staging.manifest_file.__eq__):
            entry.rename(directory.path / entry.name)
        staging.path.rmdir()
    except BaseException as error:
        with suppress(OSError, ConflictError):
            refuse_occupied(directory)
            _remove_leftovers(directory)
            directory.lock_file.unlink()
            if is_new:
                directory.path.rmdir()
        lock.release()
        if isinstance(error, OSError):
            raise InfrastructureError(
                f"Cannot write {directory.path}: {error.strerror or error}."
            ) from error
        raise


def remove_partials(directory: CampaignDirectory) -> None:
    """Removes what killed writers have left in a whole campaign."""
    for file in filter(is_partial, list(directory.path.rglob(f"{PARTIAL}*"))):
        # A sign-off writes its plan while its campaign starts.
        if file.parent != directory.path / SIGNOFF:
            file.unlink(missing_ok=True)
    shutil.rmtree(_staging(directory).path, ignore_errors=True)


def _staging(directory: CampaignDirectory) -> CampaignDirectory:
    return CampaignDirectory(directory.path / _STAGING)


def _entries(directory: CampaignDirectory) -> Iterator[Path]:
    """All but the lock and the staging folder, each folder before its content."""
    for entry in sorted(directory.path.iterdir()):
        if entry.name not in (directory.lock_file.name, _STAGING):
            yield entry
            yield from entry.iterdir() if entry.is_dir() else ()


def _holds_only_leftovers(directory: CampaignDirectory) -> bool:
    """A name alone proves nothing: a user may have a checkpoint.safetensors, and the segments of
    a campaign that has lost its manifest are still results."""
    tests = directory.tests_folder
    has_no_tests = tests.is_dir() and not any(tests.iterdir())
    # The first release made the folder of tests, then the lock, and then the rest in place.
    was_begun = _staging(directory).manifest_file.exists() or (
        has_no_tests and directory.lock_file.exists()
    )

    def is_leftover(entry: Path) -> bool:
        name = entry.relative_to(directory.path).as_posix()
        is_own = is_partial(entry) or (was_begun and _OWN_NAME.fullmatch(name))
        return bool(is_own or (entry == tests and has_no_tests)) and not entry.is_symlink()

    return all(map(is_leftover, _entries(directory)))


def _remove_leftovers(directory: CampaignDirectory) -> None:
    # What shows that the rest is left over goes last, in case this is stopped too.
    tests = directory.tests_folder
    for entry in sorted(_entries(directory), key=lambda own: (own == tests, own.is_dir())):
        (entry.rmdir if entry.is_dir() else entry.unlink)()
    with suppress(FileNotFoundError):
        shutil.rmtree(_staging(directory).path)


def _cannot(verb: str, directory: CampaignDirectory, error: OSError) -> Exception:
    kind = InfrastructureError if error.errno in (errno.ENOSPC, errno.EDQUOT) else SetupError
    return kind(f"Cannot {verb} {directory.path}: {error.strerror}.")
