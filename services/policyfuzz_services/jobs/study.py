"""Runs a study's campaigns one at a time, so that each has the machine to itself."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Protocol, TypeAlias

from policyfuzz.running import Progress, follow
from policyfuzz.server import Server
from policyfuzz.study_plans import Plan
from policyfuzz_services.campaign.backends import Backends
from policyfuzz_services.campaign.resolve import resolve
from policyfuzz_services.campaign.service import LocalCampaigns
from policyfuzz_services.domain.errors import (
    ConflictError,
    InfrastructureError,
    NotFoundError,
    SetupError,
)
from policyfuzz_services.domain.spec import CampaignSpec, Resources
from policyfuzz_services.domain.summary import Summary
from policyfuzz_services.metrics.store.studies import Slot, StudyManifest
from policyfuzz_services.wiring.embedded import embedded

Watcher: TypeAlias = Callable[[Slot, int, int], AbstractContextManager[Progress]]
"""Entered for each campaign that runs, with its number and the number of all."""


class _Venue(Protocol):
    def upload(self, bundle: bytes) -> str: ...

    def vet(self, spec: CampaignSpec) -> None:
        """Refuses a strategy or settings that cannot run."""

    def complete(self, slot: Slot, study: str, progress: Progress) -> Summary:
        """Starts or continues a campaign, and waits until it stops."""


def run_study(plan: Plan, watcher: Watcher) -> list[Summary]:
    """Runs whatever has not finished, and returns the summaries of all the campaigns."""
    directory = plan.directory
    manifest = plan.settled()
    with _venue(plan) as venue:
        for bundle in plan.bundles:
            venue.upload(bundle)
        # A misspelt last strategy should cost seconds, not the hours before its turn.
        for strategy in manifest.strategies:
            venue.vet(manifest.spec.replace(strategy=strategy))
        with directory.held():
            # Again, since another process may have begun a study here meanwhile.
            manifest = StudyManifest.parse(dict(plan.settled()), "Invalid study")
            for bundle in plan.bundles:
                directory.policies.put_policy(bundle)
            # Last, so that a folder which says that it is a study can be continued as one.
            directory.write(manifest)
            slots, summaries = directory.slots(), []
            # Damage should cost seconds, not the hours until the report finds it.
            for slot in filter(Slot.summary, slots):
                slot.directory.verify()
            for number, slot in enumerate(slots, 1):
                summary = slot.summary()
                if summary is None or summary.status != "finished":
                    with watcher(slot, number, len(slots)) as progress:
                        summary = venue.complete(slot, manifest.id, progress)
                    _refuse_unfinished(slot, summary)
                summaries.append(summary)
    return summaries


def _refuse_unfinished(slot: Slot, summary: Summary) -> None:
    if summary.status != "finished":
        error = SetupError if summary.reason == "setup" else InfrastructureError
        cause = " ".join(summary.remarks) or f"It was {summary.status} ({summary.reason})."
        raise error(f"The study stopped at its campaign {slot.name}. {cause}")


@contextmanager
def _venue(plan: Plan) -> Iterator[_Venue]:
    if plan.manifest.server:
        with _OnServer(plan.manifest.server) as server:
            yield server
        return
    root = plan.directory.campaigns_folder.resolve()
    with (
        embedded(root, plan.code, plan.manifest.spec.workers) as backends,
        closing(_Here(backends)) as here,
    ):
        yield here


class _Here(LocalCampaigns):
    def __init__(self, backends: Backends) -> None:
        super().__init__(backends, at_once=1)

    def vet(self, spec: CampaignSpec) -> None:
        resolve(spec, self._backends)

    def complete(self, slot: Slot, study: str, progress: Progress) -> Summary:
        if slot.summary():
            self.resume(slot.name, _resources(slot))
        else:
            self.submit(slot.spec, slot.name)
        try:
            return follow(self, slot.name, progress)
        except KeyboardInterrupt:
            self.cancel(slot.name)
            raise


class _OnServer(Server):
    def upload(self, bundle: bytes) -> str:
        return self._campaigns.upload(bundle)

    def vet(self, spec: CampaignSpec) -> None:
        # Its findings can wait: submitting a campaign refuses the ones that matter.
        self._campaigns.check(spec)

    def complete(self, slot: Slot, study: str, progress: Progress) -> Summary:
        if slot.summary():
            raise ConflictError(
                f"{slot.directory.path} began on this machine, so a server cannot continue it; "
                "finish it with policyfuzz resume, or remove it."
            )
        campaign = f"{study}-{slot.name}"
        try:
            self._campaigns.resume(campaign, _resources(slot))
        except NotFoundError:
            self._campaigns.submit(slot.spec, campaign)
        summary = self.watch(campaign, progress)
        if summary.status == "finished":
            self.download(campaign, slot.directory.path)
        return summary


def _resources(slot: Slot) -> Resources:
    return Resources(workers=slot.spec.workers, memory_gigabytes=slot.spec.memory_gigabytes)
