"""Downloads a checkpoint and its RL Zoo files from the Hugging Face Hub."""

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
    """Downloads a policy into the Hub's cache, and returns its file and its RL Zoo record.

    `source` is hf:OWNER/REPO, whose checkpoint is REPO.zip, or hf:OWNER/REPO/FILE.
    """
    parts = source.partition(":")[2].split("/", 2)
    if len(parts) < 2 or not all(parts):
        raise SetupError(f"{source!r} should be hf:OWNER/REPO or hf:OWNER/REPO/FILE.")
    repository = "/".join(parts[:2])
    name = parts[2] if len(parts) == 3 else f"{parts[1]}.zip"
    try:
        checkpoint = Path(hf_hub_download(repository, name))
    except Exception as error:
        raise _download_error(repository, name, error) from error
    # The cache keeps the files of one commit together, as the repository does.
    folder = checkpoint.parents[name.count("/")]
    wanted = (*rl_zoo.SETTINGS_FILES, rl_zoo.HUB_STATISTICS)
    unreached = [file for file in wanted if not _download_optional(repository, file, folder.name)]
    statistics = folder / rl_zoo.HUB_STATISTICS
    if not statistics.is_file() and not unreached:
        # They may have another name. A model that needs them and gets none is reported later.
        with suppress(Exception):
            for file in HfApi().list_repo_files(repository):
                if re.search(r"(norm|stat)[^/]*\.pkl$", file.lower()):
                    hf_hub_download(repository, file)
    return checkpoint, replace(rl_zoo.read_zoo_record(folder, statistics), unreached=unreached)


def _download_optional(repository: str, name: str, commit: str) -> bool:
    """Downloads a file if the repository has it, and returns False if the Hub is offline.

    A file that the cache knows to be there, or to be missing, needs no connection.
    """
    # The cache also remembers the files that the Hub has said a commit lacks.
    if try_to_load_from_cache(repository, name, revision=commit) is not None:
        return True
    try:
        hf_hub_download(repository, name)
    except LocalEntryNotFoundError as error:
        if constants.HF_HUB_OFFLINE:
            return False
        remedy = "; try again, or set HF_HUB_OFFLINE=1 to use only what is in the cache"
        raise _download_error(repository, name, error, remedy) from error
    except EntryNotFoundError:
        pass
    except Exception as error:
        raise _download_error(repository, name, error) from error
    return True


def _download_error(repository: str, name: str, error: Exception, remedy: str = "") -> SetupError:
    """Returns the error that tells the user why a download failed."""
    cause = describe(error)
    if isinstance(error, LocalEntryNotFoundError):
        cause = "the Hub cannot be reached, and the file is not in the cache"
    return SetupError(
        f"Cannot download {name} from {repository} on the Hugging Face Hub ({cause:.200}){remedy}."
    )
