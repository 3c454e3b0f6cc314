"""A study's directory: what was asked for, and a campaign for each strategy and repeat."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from policyfuzz_services.domain.errors import ConflictError, NotFoundError
from policyfuzz_services.domain.model import Count, Model
from policyfuzz_services.domain.spec import BASELINE, CampaignSpec, PolicySpec
from policyfuzz_services.domain.summary import FORMAT, Summary
from policyfuzz_services.metrics.store.directory import CampaignDirectory, acquire_lock
from policyfuzz_services.metrics.store.job_results import STUDY_FILE
from policyfuzz_services.metrics.store.policies import PolicyFolder
from policyfuzz_services.runtime.files import is_partial, read_document, write_atomically

FolderName = Annotated[str, Field(pattern=r"^\w[\w.+-]*$")]


class StudyManifest(Model):
    """The content of study.json: the strategies, the repeats and the shared spec."""

    format: int = FORMAT
    id: FolderName
    """The prefix of the study's job names on a server, which many studies may share."""
    strategies: list[FolderName]
    repeats: Count
    spec: CampaignSpec
    """The spec that all the campaigns share. The seed is that of the first repeat."""
    server: str | None = None


@dataclass(frozen=True)
class Slot:
    """The place of one campaign in a study, whether or not it has begun."""

    spec: CampaignSpec
    directory: CampaignDirectory

    @property
    def name(self) -> str:
        """The name of the campaign's folder, such as `mdpfuzz-2`."""
        return self.directory.path.name

    def summary(self) -> Summary | None:
        """Returns the campaign's totals, or None if it has not begun."""
        return self.directory.summary() if self.directory.exists else None


class StudyDirectory:
    """A stored study: its manifest, its policies and the directories of its campaigns."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest_file = path / STUDY_FILE
        self.campaigns_folder = path / "campaigns"
        self.policies = PolicyFolder(path / "policies")
        self._lock_file = path / ".lock"

    @property
    def exists(self) -> bool:
        """Whether a study has been created in the folder."""
        return self.manifest_file.is_file()

    @property
    def has_begun(self) -> bool:
        """Whether any campaign of the study has been created."""
        return any(self.campaigns_folder.glob("*/manifest.json"))

    def read(self) -> StudyManifest:
        """Returns the study's manifest, or raises NotFoundError if there is no study here."""
        if not self.exists:
            raise NotFoundError(f"There is no study in {self.path}.")
        return read_document(self.manifest_file, StudyManifest, "restore it from a copy")

    def write(self, manifest: StudyManifest) -> None:
        """Replaces the study's manifest atomically."""
        write_atomically(self.manifest_file, manifest.model_dump_json(indent=2).encode())

    def slots(self) -> list[Slot]:
        """Returns the place of every campaign, begun or not, in the order in which they run.

        The order is repeat by repeat, so that a study cut short still compares all its strategies.
        """
        manifest = self.read()
        specs = {name: self._spec_for(name, manifest.spec) for name in manifest.strategies}
        return [
            Slot(spec.replace(seed=spec.seed + repeat), self._campaign(strategy, repeat + 1))
            for repeat in range(manifest.repeats)
            for strategy, spec in specs.items()
        ]

    def _spec_for(self, strategy: str, spec: CampaignSpec) -> CampaignSpec:
        """Returns the study's spec for a strategy, with the defaults that its first repeat got.

        A later release may have other defaults, under which the repeats would not compare.
        """
        spec = spec.replace(strategy=strategy)
        if (baseline := self._campaign(BASELINE, 1)).exists:
            resolved = baseline.manifest.spec
            sizes = resolved.model_dump(include={"batch_size", "lag", "initial_size"})
            spec = spec.replace(**sizes)
            if spec.validator is None and resolved.validator:
                spec = spec.replace(validator=PolicySpec(policy=resolved.validator.source))
        if (first := self._campaign(strategy, 1)).exists:
            spec = spec.replace(settings=spec.settings | first.manifest.spec.settings)
        return spec

    def _campaign(self, strategy: str, repeat: int) -> CampaignDirectory:
        """Returns the directory of a strategy's campaign. Repeats count from 1."""
        return CampaignDirectory(self.campaigns_folder / f"{strategy}-{repeat}")

    def refuse_occupied(self) -> None:
        """Raises ConflictError if the folder holds something other than a study."""
        if self.exists or not self.path.exists():
            return
        if not self.path.is_dir() or not all(map(self._is_leftover, self.path.iterdir())):
            raise ConflictError(
                f"{self.path} is in use for something else; choose a new or empty folder."
            )

    def _is_leftover(self, entry: Path) -> bool:
        """Returns whether an entry is written before study.json, so a stop may have left it."""
        if entry.name == "policies" and entry.is_dir():
            return self._lock_file.exists()
        return entry == self._lock_file or is_partial(entry)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the study's lock for the block, so that no other process runs the study."""
        lock = acquire_lock(self.path)
        try:
            yield
        finally:
            lock.release()


def find_campaigns(path: Path) -> list[CampaignDirectory]:
    """Returns the campaign at a path, or all campaigns that have begun of the study there."""
    study = StudyDirectory(path)
    candidates = [s.directory for s in study.slots()] if study.exists else [CampaignDirectory(path)]
    if not (begun := [directory for directory in candidates if directory.exists]):
        raise NotFoundError(f"There is no campaign, and no study that has begun, in {path}.")
    return begun
