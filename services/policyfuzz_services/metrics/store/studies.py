"""A study's directory: what was asked for, and a campaign for each strategy and repeat."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from filelock import FileLock, Timeout
from pydantic import Field

from policyfuzz_services.domain.errors import ConflictError, NotFoundError, SetupError
from policyfuzz_services.domain.model import Model
from policyfuzz_services.domain.spec import CampaignSpec, PolicySpec
from policyfuzz_services.domain.summary import Summary
from policyfuzz_services.jobs.study.models import BASELINE, Repeats, StudySpec
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.policies import PolicyFolder
from policyfuzz_services.runtime.files import is_partial, read_document, write_atomically

FORMAT = 1

FolderName = Annotated[str, Field(pattern=r"^\w[\w.+-]*$")]


class StudyManifest(Model):
    format: int = FORMAT
    id: FolderName
    """Starts the names of its jobs on a server, which many studies may share."""
    strategies: list[FolderName]
    repeats: Repeats
    spec: CampaignSpec
    """What all the campaigns share; its seed is that of the first repeat."""
    server: str | None = None


@dataclass(frozen=True)
class Slot:
    """The place of one campaign in a study, whether or not it has begun."""

    spec: CampaignSpec
    directory: CampaignDirectory

    @property
    def name(self) -> str:
        return self.directory.path.name

    def summary(self) -> Summary | None:
        return self.directory.summary() if self.directory.manifest_file.exists() else None


class StudyDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest_file = path / "study.json"
        self.campaigns_folder = path / "campaigns"
        self.policies = PolicyFolder(path / "policies")
        self._lock_file = path / ".lock"

    @property
    def exists(self) -> bool:
        return self.manifest_file.is_file()

    @property
    def has_begun(self) -> bool:
        return any(self.campaigns_folder.glob("*/manifest.json"))

    def read(self) -> StudyManifest:
        if not self.exists:
            raise NotFoundError(f"There is no study in {self.path}.")
        return read_document(self.manifest_file, StudyManifest, "restore it from a copy")

    def write(self, manifest: StudyManifest) -> None:
        write_atomically(self.manifest_file, manifest.model_dump_json(indent=2).encode())

    def settled(self, work: StudySpec) -> StudyManifest:
        """The manifest to store. A study that has begun can grow, but it cannot change."""
        # Unchecked, since whoever runs the strategies has the better message for a wrong name.
        new = StudyManifest.model_construct(
            id=f"study-{secrets.token_hex(4)}",
            strategies=list(dict.fromkeys([BASELINE, *work.strategies])),
            repeats=work.repeats,
            spec=work.spec.replace(strategy=None),
            server=work.server,
        )
        if not self.exists:
            return new
        old = self.read()
        before, now = _conditions(old, old.strategies), _conditions(new, old.strategies)
        differing = [key for key in before if before[key] != now[key]]
        if not self.has_begun:
            # Under the same id, a job that a server is still running is found again.
            return new if differing else new.replace(id=old.id)
        if differing:
            raise ConflictError(
                f"{self.path} holds a study that differs in {', '.join(differing)}; "
                "give what its study.json says to continue it, or choose another folder."
            )
        strategies = list(dict.fromkeys(old.strategies + new.strategies))
        return new.replace(id=old.id, strategies=strategies, repeats=max(old.repeats, new.repeats))

    def slots(self) -> list[Slot]:
        """Repeat by repeat, so that a study cut short still compares all its strategies."""
        manifest = self.read()
        spec = self._with_first_defaults(self._with_first_arms(manifest.spec))
        return [
            Slot(
                spec.replace(strategy=strategy, seed=spec.seed + repeat),
                CampaignDirectory(self.campaigns_folder / f"{strategy}-{repeat + 1}"),
            )
            for repeat in range(manifest.repeats)
            for strategy in manifest.strategies
        ]

    def _with_first_defaults(self, spec: CampaignSpec) -> CampaignSpec:
        """A later release may have other defaults, under which repeats would not compare."""
        first = CampaignDirectory(self.campaigns_folder / f"{BASELINE}-1")
        if not first.manifest_file.exists():
            return spec
        began = first.manifest.spec
        spec = spec.replace(**began.model_dump(include={"batch_size", "lag", "initial_size"}))
        if spec.validator is None and began.validator:
            return spec.replace(validator=PolicySpec(policy=began.validator.source))
        return spec

    def _with_first_arms(self, spec: CampaignSpec) -> CampaignSpec:
        """A study that began when `portfolio` had arms by default keeps them in every repeat."""
        first = CampaignDirectory(self.campaigns_folder / "portfolio-1")
        began = first.manifest.spec.settings if first.manifest_file.exists() else {}
        if began.get("portfolio", {}).get("arms") is None:
            return spec
        return spec.replace(settings=spec.settings | {"portfolio": began["portfolio"]})

    def refuse_occupied(self) -> None:
        if self.exists or not self.path.exists():
            return
        if not self.path.is_dir() or not all(map(self._is_leftover, self.path.iterdir())):
            raise ConflictError(
                f"{self.path} is in use for something else; choose a new or empty folder."
            )

    def _is_leftover(self, entry: Path) -> bool:
        """Whether it is written before study.json, so that a stop may have left it."""
        if entry.name == "policies" and entry.is_dir():
            return self._lock_file.exists()
        return entry == self._lock_file or is_partial(entry)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keeps other processes from running the study."""
        lock = FileLock(self._lock_file)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
        except Timeout as error:
            raise ConflictError(f"Another process is running {self.path}.") from error
        except OSError as error:
            raise SetupError(f"Cannot write to {self.path}: {error.strerror}.") from error
        try:
            yield
        finally:
            lock.release()


def find_campaigns(path: Path) -> list[CampaignDirectory]:
    """The one campaign, or those of a study that have begun."""
    study = StudyDirectory(path)
    places = [s.directory for s in study.slots()] if study.exists else [CampaignDirectory(path)]
    if not (begun := [place for place in places if place.manifest_file.is_file()]):
        raise NotFoundError(f"There is no campaign, and no study that has begun, in {path}.")
    return begun


def _conditions(manifest: StudyManifest, strategies: list[str]) -> dict[str, Any]:
    """All that decides the results of these strategies' campaigns."""
    spec = manifest.spec
    for_people = {"source", "notices"}
    conditions = spec.model_dump(exclude={"agent": for_people, "validator": for_people})
    conditions["settings"] = [spec.settings.get(name, {}) for name in strategies]
    for harmless in ("force", "memory_gigabytes", "max_errors", "accept"):
        conditions.pop(harmless, None)
    # Under a budget in time, the machine is a part of the comparison.
    machine = {"workers": spec.workers, "server": manifest.server}
    return conditions | (dict.fromkeys(machine) if spec.tests else machine)
