"""Starts, stops and resumes the campaigns under a folder, in this process."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from policyfuzz_services.agent.bundle import validate_upload
from policyfuzz_services.campaign.backends import Backends
from policyfuzz_services.campaign.service import LocalCampaigns
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.errors import ConflictError, InfrastructureError
from policyfuzz_services.domain.spec import CampaignSpec, EnvironmentSpec, Resources
from policyfuzz_services.domain.summary import Summary
from policyfuzz_services.metrics.service import LocalMetrics
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.policies import PolicyFolder
from policyfuzz_services.metrics.store.tree import CampaignTree
from policyfuzz_services.runtime.user_code import CodeAccess
from policyfuzz_services.simulation.allowlist import Allowlist, GuardedSimulation
from policyfuzz_services.wiring.embedded import embedded_backends
from policyfuzz_services.wiring.job_program import EmbeddedSettings

_ANSWER_SECONDS, _POLL_SECONDS = 5.0, 0.05


class FolderCampaigns:
    """What is submitted gets no more trust than on a server, whatever stored campaigns get."""

    def __init__(
        self, tree: CampaignTree, settings: EmbeddedSettings, allowlist: Allowlist
    ) -> None:
        self._tree, self._settings, self._allowlist = tree, settings, allowlist
        self._opened, self._lock = ExitStack(), threading.Lock()
        self._backends: dict[bool, Backends] = {}
        self._services: dict[tuple[Path, bool], LocalCampaigns] = {}
        self._owners: dict[Path, LocalCampaigns] = {}

    def upload(self, bundle: bytes) -> str:
        validate_upload(bundle)
        return PolicyFolder(self._settings.policies).put_policy(bundle)

    def describe(self, env: EnvironmentSpec) -> EnvironmentInfo:
        return self._service(self._tree.for_new, is_new=True).describe(env)

    def submit(self, spec: CampaignSpec, campaign: str | None = None) -> Summary:
        folder = self._tree.for_new
        started = (service := self._service(folder, is_new=True)).submit(spec, campaign)
        self._owners[folder / started.id] = service
        return started.replace(id=self._tree.name_of(folder / started.id))

    def resume(self, campaign: str, resources: Resources) -> Summary:
        if (now := next(self.watch(campaign))).active:
            return now
        path = self._tree.find(campaign)
        resumed = (service := self._service(path.parent, is_new=False)).resume(path.name, resources)
        self._owners[path] = service
        return resumed

    def watch(self, campaign: str) -> Iterator[Summary]:
        """Yields only the present summary."""
        path = self._tree.find(campaign)
        owner = self._running_here(path)
        yield next(owner.watch(path.name)) if owner else CampaignDirectory(path).summary()

    def cancel(self, campaign: str) -> Summary:
        path = self._tree.find(campaign)
        if owner := self._running_here(path):
            return owner.cancel(path.name)
        directory = CampaignDirectory(path)
        if directory.summary().active and not _asked_to_stop(directory):
            raise ConflictError(
                f"{campaign} runs in a program that takes no request to stop, such as a study or "
                "a sign-off; stop it there, with Ctrl-C."
            )
        return directory.summary()

    def close(self) -> None:
        """Its campaigns stop at a checkpoint."""
        self._opened.close()

    def _running_here(self, path: Path) -> LocalCampaigns | None:
        owner = self._owners.get(path)
        return owner if owner and next(owner.watch(path.name)).active else None

    def _service(self, folder: Path, is_new: bool) -> LocalCampaigns:
        with self._lock:
            if is_new not in self._backends:
                self._backends[is_new] = self._start_workers(is_new)
            if (folder, is_new) not in self._services:
                backends = self._backends[is_new]
                metrics = LocalMetrics(folder, backends.metrics, portable_names=is_new)
                self._opened.callback(metrics.close)
                service = closing(LocalCampaigns(replace(backends, metrics=metrics)))
                self._services[folder, is_new] = self._opened.enter_context(service)
            return self._services[folder, is_new]

    def _start_workers(self, is_new: bool) -> Backends:
        code, workers, policies = self._settings
        code = CodeAccess(on_server=True) if is_new else code
        backends = self._opened.enter_context(
            embedded_backends(self._tree.folder, code, workers, policies)
        )
        guarded = GuardedSimulation(backends.simulation, self._allowlist)
        return replace(backends, simulation=guarded) if is_new else backends


def _asked_to_stop(directory: CampaignDirectory) -> bool:
    """Returns whether the command that runs it has taken the request, or has ended meanwhile."""
    try:
        directory.stop_file.touch()
    except OSError as error:
        raise InfrastructureError(f"Cannot write in {directory.path}: {error.strerror}.") from error
    deadline = time.monotonic() + _ANSWER_SECONDS
    while (is_waiting := directory.stop_file.exists() and directory.summary().active) and (
        time.monotonic() < deadline
    ):
        time.sleep(_POLL_SECONDS)
    directory.stop_file.unlink(missing_ok=True)
    return not is_waiting
