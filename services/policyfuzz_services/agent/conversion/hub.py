"""Fetches a checkpoint from the Hugging Face Hub."""

from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from policyfuzz_services.agent.conversion.zoo import Companions, from_config
from policyfuzz_services.core.errors import SetupError, describe


def download(source: str) -> tuple[Path, Companions]:
    """Takes hf:OWNER/REPO, whose checkpoint is REPO.zip, or hf:OWNER/REPO/FILE."""
    parts = source.partition(":")[2].split("/", 2)
    if len(parts) < 2 or not all(parts):
        raise SetupError(f"{source!r} should be hf:OWNER/REPO or hf:OWNER/REPO/FILE.")
    repository = "/".join(parts[:2])
    name = parts[2] if len(parts) == 3 else f"{parts[1]}.zip"

    def optional(file: str) -> Path | None:
        try:
            return Path(hf_hub_download(repository, file))
        except EntryNotFoundError:
            return None

    try:
        checkpoint = Path(hf_hub_download(repository, name))
        # The names under which RL Zoo uploads them.
        config, statistics = optional("config.yml"), optional("vec_normalize.pkl")
    except Exception as error:
        raise SetupError(
            f"Cannot download {name} from {repository} on the Hugging Face Hub "
            f"({describe(error):.200})."
        ) from error
    return checkpoint, from_config(config, statistics) if config else Companions(statistics)
