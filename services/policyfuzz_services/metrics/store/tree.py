"""The campaigns under a user's folder, each named by its path from there."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePath

from policyfuzz_services.domain.errors import ConflictError, NotFoundError, SetupError
from policyfuzz_services.metrics.store.directory import CampaignDirectory

_MOST_DEPTH = 5
_MOST_NAME_BYTES = 240


class CampaignTree:
    """Finds the campaigns under a folder, which may be a campaign itself."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()

    def campaigns(self) -> list[str]:
        """Returns the sorted ids of all campaigns under the folder."""
        return sorted(map(self.name_of, _find_campaign_folders(self.folder)))

    def name_of(self, campaign: Path) -> str:
        """Returns the id of the campaign at a path: its relative path with forward slashes."""
        return campaign.relative_to(self._root).as_posix()

    @property
    def folder_for_new(self) -> Path:
        """The folder in which new campaigns are created."""
        if _is_campaign(self.folder):
            raise ConflictError(f"{self.folder} is one campaign; start new ones in a folder above.")
        return self.folder if self.folder.name == "campaigns" else self.folder / "campaigns"

    def new_id(self, name: str) -> str:
        """Returns the id that a new campaign of this name gets, or refuses the name."""
        check_campaign_name(name, is_portable=True)
        return self.name_of(self.folder_for_new / name)

    def find(self, name: str) -> Path:
        """Returns the path of the campaign with this id, or raises NotFoundError."""
        path = self._root / name
        is_inside = ".." not in PurePath(name).parts and path.is_relative_to(self.folder)
        if not (is_inside and _is_campaign(path)):
            raise NotFoundError(f"There is no campaign {name!r:.80} under {self.folder}.")
        return path

    @property
    def _root(self) -> Path:
        """The folder to which ids are relative."""
        return self.folder.parent if _is_campaign(self.folder) else self.folder


def check_campaign_name(name: str, is_portable: bool) -> None:
    """Raises SetupError unless the name is a plain folder name.

    With `is_portable`, a backslash or an overlong name is refused too.
    """
    is_plain = name not in ("", "..") and Path(name).name == name and "\0" not in name
    fits_anywhere = "\\" not in name and len(name.encode(errors="replace")) <= _MOST_NAME_BYTES
    if not is_plain or (is_portable and not fits_anywhere):
        raise SetupError(f"{name!r:.80} cannot name a campaign; use a plain folder name.")


def _find_campaign_folders(folder: Path, depth: int = _MOST_DEPTH) -> Iterator[Path]:
    """Yields the campaigns at most `depth` levels below a folder, skipping hidden folders."""
    if _is_campaign(folder):
        yield folder
        return
    _, folders, files = next(os.walk(folder), ("", [], []))
    # A virtual environment has thousands of folders.
    if depth and "pyvenv.cfg" not in files:
        for name in folders:
            if not name.startswith("."):
                yield from _find_campaign_folders(folder / name, depth - 1)


def _is_campaign(path: Path) -> bool:
    """Returns whether a folder has at least two of a manifest, a checkpoint and policies.

    So a campaign that has lost a part still counts, and another program's manifest.json does not.
    """
    directory = CampaignDirectory(path)
    parts = (directory.manifest_file, directory.checkpoint_file, directory.policies_folder)
    return sum(map(os.path.exists, parts)) >= 2
