"""Makes a campaign's folder, so that a stop at any moment leaves it whole or free to use again.

The files are written to a staging folder inside it and then moved up, the manifest last. Renaming
a folder would be simpler, but the user's may be a mount point or the working directory.
"""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock

from policyfuzz_services.domain.errors import ConflictError, InfrastructureError
from policyfuzz_services.metrics.store.directory import (
    CampaignDirectory,
    acquire_lock,
    folder_access_error,
)
from policyfuzz_services.metrics.store.job_results import RESULT_FOLDERS, SIGNOFF
from policyfuzz_services.runtime.files import PARTIAL, is_partial

_STAGING = f"{PARTIAL}campaign"
_CAMPAIGN_FILE = re.compile(
    r"checkpoint\.safetensors|policies(/[0-9a-f]{64}\.safetensors)?|tests(/\d{12}\.parquet)?"
    rf"|({'|'.join(RESULT_FOLDERS)})(/.+)?"
)


def refuse_occupied(directory: CampaignDirectory) -> None:
    """Raises ConflictError unless a new campaign may be created in the directory."""
    path = directory.path
    if directory.manifest_file.exists():
        raise ConflictError(
            f"{path} already holds a campaign; resume it, or choose another folder."
        )
    if path.exists() and not (path.is_dir() and _holds_only_leftovers(directory)):
        raise ConflictError(f"{path} is in use for something else; choose a new or empty folder.")


@contextmanager
def stage_new_campaign(
    directory: CampaignDirectory,
) -> Iterator[tuple[CampaignDirectory, BaseFileLock]]:
    """Creates a campaign from the files that the block writes into a staging directory.

    Yields that directory and the campaign's lock, which the caller releases after a success.
    """
    try:
        refuse_occupied(directory)
        is_new = not directory.path.exists()
        directory.path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise folder_access_error("create", directory.path, error) from error
    lock, staging = acquire_lock(directory.path), _staging_directory(directory)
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
    """Removes the half-written files that killed writers have left in a campaign."""
    for file in filter(is_partial, list(directory.path.rglob(f"{PARTIAL}*"))):
        # A sign-off writes its plan while its campaign starts.
        if file.parent != directory.path / SIGNOFF:
            file.unlink(missing_ok=True)
    shutil.rmtree(_staging_directory(directory).path, ignore_errors=True)


def _staging_directory(directory: CampaignDirectory) -> CampaignDirectory:
    """Returns the hidden subfolder in which a new campaign's files are written first."""
    return CampaignDirectory(directory.path / _STAGING)


def _list_entries(directory: CampaignDirectory) -> Iterator[Path]:
    """Yields the folder's entries two levels deep, without the lock and the staging folder."""
    for entry in sorted(directory.path.iterdir()):
        if entry.name not in (directory.lock_file.name, _STAGING):
            yield entry
            if entry.is_dir():
                yield from entry.iterdir()


def _holds_only_leftovers(directory: CampaignDirectory) -> bool:
    """Returns whether all that the folder holds was left by an interrupted creation.

    A name alone proves nothing: a user may have a checkpoint.safetensors, and the segments of a
    campaign that has lost its manifest are still results.
    """
    tests = directory.tests_folder
    has_no_tests = tests.is_dir() and not any(tests.iterdir())
    # The first release wrote in place, beginning with the folder of tests and the lock.
    was_begun = _staging_directory(directory).manifest_file.exists() or (
        has_no_tests and directory.lock_file.exists()
    )

    def is_leftover(entry: Path) -> bool:
        """Returns whether an interrupted creation wrote this entry."""
        name = entry.relative_to(directory.path).as_posix()
        is_ours = is_partial(entry) or (was_begun and _CAMPAIGN_FILE.fullmatch(name))
        return bool(is_ours or (entry == tests and has_no_tests)) and not entry.is_symlink()

    return all(map(is_leftover, _list_entries(directory)))


def _remove_leftovers(directory: CampaignDirectory) -> None:
    """Deletes everything in the folder but its lock, after an interrupted creation."""
    # What shows that the rest is left over goes last, in case this is stopped too.
    tests = directory.tests_folder
    for entry in sorted(_list_entries(directory), key=lambda path: (path == tests, path.is_dir())):
        if entry.is_dir():
            entry.rmdir()
        else:
            entry.unlink()
    with suppress(FileNotFoundError):
        shutil.rmtree(_staging_directory(directory).path)
