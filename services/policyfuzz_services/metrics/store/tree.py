"""The campaigns under a user's folder, each named by its path from there."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePath

from policyfuzz_services.domain.errors import ConflictError, NotFoundError
from policyfuzz_services.metrics.store.directory import CampaignDirectory

_MOST_DEPTH = 5
_USUAL = "campaigns"


class CampaignTree:
    def __init__(self, folder: Path) -> None:
        """The folder may be a campaign itself."""
        self.folder = folder.resolve()

    def campaigns(self) -> list[str]:
        return sorted(map(self.name_of, _under(self.folder)))

    def name_of(self, campaign: Path) -> str:
        return campaign.relative_to(self._root).as_posix()

    @property
    def for_new(self) -> Path:
        """Where a new campaign goes."""
        if _is_campaign(self.folder):
            raise ConflictError(f"{self.folder} is one campaign; start new ones in a folder above.")
        return self.folder if self.folder.name == _USUAL else self.folder / _USUAL

    def find(self, name: str) -> Path:
        path = self._root / name
        is_inside = ".." not in PurePath(name).parts and path.is_relative_to(self.folder)
        if not (is_inside and _is_campaign(path)):
            raise NotFoundError(f"There is no campaign {name!r:.80} under {self.folder}.")
        return path

    @property
    def _root(self) -> Path:
        return self.folder.parent if _is_campaign(self.folder) else self.folder


def _under(folder: Path, depth: int = _MOST_DEPTH) -> Iterator[Path]:
    if _is_campaign(folder):
        yield folder
        return
    _, folders, files = next(os.walk(folder), ("", [], []))
    # A virtual environment has thousands of folders.
    if depth and "pyvenv.cfg" not in files:
        for name in (name for name in folders if not name.startswith(".")):
            yield from _under(folder / name, depth - 1)


def _is_campaign(path: Path) -> bool:
    """One that has lost a part still counts, but another program's manifest.json does not."""
    own = CampaignDirectory(path)
    parts = (own.manifest_file, own.checkpoint_file, own.policies_folder)
    return sum(map(os.path.exists, parts)) >= 2
