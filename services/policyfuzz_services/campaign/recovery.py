"""The campaign service on a server: checks uploads, and restores campaigns after a restart."""

import threading
from collections.abc import Callable, Iterator

from policyfuzz_services.campaign.backends import Backends
from policyfuzz_services.campaign.service import LocalCampaigns
from policyfuzz_services.domain.errors import PolicyfuzzError, UnavailableError
from policyfuzz_services.domain.spec import Resources
from policyfuzz_services.domain.summary import Summary
from policyfuzz_services.runtime.logs import events

_RETRY_SECONDS = 1.0


class RecoveringCampaigns(LocalCampaigns):
    """Carries on with the campaigns that the last server on this store left unfinished."""

    def __init__(self, backends: Backends, at_once: int, vet: Callable[[bytes], None]) -> None:
        """`vet` raises for an upload that is not to be stored."""
        super().__init__(backends, at_once)
        self._vet = vet
        self._recovered = False

    def carry_on(self) -> None:
        """Starts the unfinished campaigns as soon as the metrics service answers."""
        threading.Thread(target=self._recover_soon, daemon=True).start()

    def upload(self, bundle: bytes) -> str:
        self._vet(bundle)
        return super().upload(bundle)

    def watch(self, campaign: str) -> Iterator[Summary]:
        for summary in super().watch(campaign):
            if summary.reason == "shutdown":
                raise UnavailableError(
                    "The campaign service has stopped; the campaign goes on when it is back."
                )
            yield summary

    def _get_ready(self) -> None:
        # Before any answer, or a campaign that is about to go on would be reported as killed.
        if not self._recovered:
            self._recover()
        super()._get_ready()

    def _recover(self) -> None:
        with self._lock:
            if self._recovered or self._closed.is_set():
                return
            for stored in self._metrics.summarise_all():
                if stored.active or stored.reason in ("killed", "shutdown"):
                    self._start(stored.replace(status="queued", reason=""), Resources())
            self._recovered = True

    def _recover_soon(self) -> None:
        while not self._closed.is_set():
            try:
                self._get_ready()
            except UnavailableError:
                self._closed.wait(_RETRY_SECONDS)
                continue
            except PolicyfuzzError as error:
                events.error("Cannot look for unfinished campaigns. %s", error)
            return
