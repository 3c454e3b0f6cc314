"""Fetches a checkpoint, and what belongs to it, from the Hugging Face Hub."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from huggingface_hub import HfApi, constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from policyfuzz_services.agent.conversion import rl_zoo
from policyfuzz_services.domain.errors import SetupError, describe

# The client reads its variable only once, and the user may have imported it first.
constants.HF_HUB_DISABLE_TELEMETRY = True


def download(source: str) -> tuple[Path, rl_zoo.ZooRecord]:
    """Takes hf:OWNER/REPO, whose checkpoint is REPO.zip, or hf:OWNER/REPO/FILE."""
    parts = source.partition(":")[2].split("/", 2)
    if len(parts) < 2 or not all(parts):
        raise SetupError(f"{source!r} should be hf:OWNER/REPO or hf:OWNER/REPO/FILE.")
    repository = "/".join(parts[:2])
    name = parts[2] if len(parts) == 3 else f"{parts[1]}.zip"
    checkpoint = _fetch(repository, name)
    # The cache keeps the files of one commit together, as the repository does.
    folder = checkpoint.parents[name.count("/")]
    wanted = (*rl_zoo.SETTINGS_FILES, rl_zoo.HUB_STATISTICS)
    unreached = [file for file in wanted if not _settle(repository, file, folder.name)]
    statistics = folder / rl_zoo.HUB_STATISTICS
    if not statistics.is_file() and not unreached:
        _fetch_other_statistics(repository)
    return checkpoint, replace(rl_zoo.companions_in(folder, statistics), unreached=unreached)


def _fetch(repository: str, name: str) -> Path:
    try:
        return Path(hf_hub_download(repository, name))
    except Exception as error:
        raise _failure(repository, name, error) from error


def _settle(repository: str, name: str, commit: str) -> bool:
    """Fetches an optional file, and returns whether it is now known to be there or not."""
    # The cache also remembers the files that the Hub has said a commit lacks.
    if try_to_load_from_cache(repository, name, revision=commit) is not None:
        return True
    try:
        hf_hub_download(repository, name)
    except LocalEntryNotFoundError as error:
        if constants.HF_HUB_OFFLINE:
            return False
        remedy = "; try again, or set HF_HUB_OFFLINE=1 to use only what is in the cache"
        raise _failure(repository, name, error, remedy) from error
    except EntryNotFoundError:
        pass
    except Exception as error:
        raise _failure(repository, name, error) from error
    return True


def _fetch_other_statistics(repository: str) -> None:
    # A model that needs statistics and gets none is reported later, so this may fail.
    with suppress(Exception):
        for name in HfApi().list_repo_files(repository):
            if re.search(r"(norm|stat)[^/]*\.pkl$", name.lower()):
                hf_hub_download(repository, name)


def _failure(repository: str, name: str, error: Exception, remedy: str = "") -> SetupError:
    cause = describe(error)
    if isinstance(error, LocalEntryNotFoundError):
        cause = "the Hub cannot be reached, and the file is not in the cache"
    return SetupError(
        f"Cannot download {name} from {repository} on the Hugging Face Hub ({cause:.200}){remedy}."
    )
