"""A client of a running campaign service."""

import itertools
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from typing_extensions import Self

from policyfuzz.campaign import Campaign
from policyfuzz.running import Progress, follow
from policyfuzz.setups import Setup
from policyfuzz_services.domain.errors import (
    InfrastructureError,
    NewerFormatError,
    SetupError,
    UnavailableError,
)
from policyfuzz_services.domain.spec import CampaignSpec, Resources
from policyfuzz_services.domain.summary import Finding, Summary
from policyfuzz_services.metrics.store.creation import creating
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.runtime.files import atomically, user_path
from policyfuzz_services.runtime.retries import PATIENCE_SECONDS, retrying
from policyfuzz_services.wiring.remote import remote_campaigns

T = TypeVar("T")


class Server:
    """The campaign service at HOST:PORT. Its campaigns go on whether or not a client watches.

    The token and the certificate authority come from POLICYFUZZ_TOKEN and POLICYFUZZ_TLS_CA.
    """

    def __init__(self, address: str) -> None:
        self._opened = ExitStack()
        self._campaigns = self._opened.enter_context(remote_campaigns(address))
        self._answers = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._opened.close()

    def check(
        self, file: Path | str | None = None, *, trust_code: bool = False, **options: Any
    ) -> list[Finding]:
        """As `policyfuzz.check`."""
        return self._campaigns.check(self._spec(Setup.of(file, options, trust_code)))

    def submit(
        self,
        file: Path | str | None = None,
        *,
        name: str | None = None,
        trust_code: bool = False,
        **options: Any,
    ) -> Summary:
        """Uploads the policies and starts a campaign; the options are those of `policyfuzz.run`."""
        spec = self._spec(Setup.of(file, options, trust_code))
        return self._heard(self._campaigns.submit(spec, name))

    def resume(
        self, campaign: str, *, workers: int | None = None, memory_gigabytes: float | None = None
    ) -> Summary:
        given = {"workers": workers, "memory_gigabytes": memory_gigabytes}
        resources = Resources.parse(given, "Invalid option")
        return self._heard(self._campaigns.resume(campaign, resources))

    def watch(self, campaign: str, progress: Progress = None) -> Summary:
        """Waits until the campaign stops, calling `progress` several times a second."""

        def report(summary: Summary) -> None:
            self._heard(summary)
            if progress:
                progress(summary)

        return self._through_restarts(lambda: follow(self._campaigns, campaign, report))

    def cancel(self, campaign: str) -> Summary:
        return self._campaigns.cancel(campaign)

    def summaries(self) -> list[Summary]:
        return self._campaigns.summaries()

    def download(self, campaign: str, out: Path | str) -> Campaign:
        """Copies the campaign's directory to the new or empty folder `out`, whole or not at all."""
        return self._through_restarts(lambda: self._download(campaign, user_path(out)))

    def _heard(self, summary: Summary) -> Summary:
        self._answers += 1
        return summary

    def _through_restarts(self, work: Callable[[], T]) -> T:
        """Waits for a server that has answered before; any other may just be a wrong address."""
        try:
            return work()
        except UnavailableError:
            if not self._answers:
                raise
        return retrying(PATIENCE_SECONDS, progress=lambda: self._answers)(work)

    def _download(self, campaign: str, out: Path) -> Campaign:
        with creating(CampaignDirectory(out)) as (staging, lock):
            by_file = itertools.groupby(self._campaigns.download(campaign), lambda c: c.path)
            for name, chunks in by_file:
                with atomically(staging.path / _inside(name)) as path, path.open("wb") as file:
                    file.writelines(chunk.data for chunk in chunks)
            _refuse_damaged(staging, campaign)
        lock.release()
        return Campaign(out)

    def _spec(self, setup: Setup) -> CampaignSpec:
        if setup.code.live:
            raise SetupError("A server runs no Python objects of its clients; run this embedded.")
        return setup.spec(self._campaigns.upload, self._campaigns.describe)


def _refuse_damaged(copy: CampaignDirectory, campaign: str) -> None:
    try:
        copy.verify()
        for policy in copy.manifest.spec.policies:
            copy.policies.get_policy(policy.policy)
    except NewerFormatError:
        # Kept as it came, for the release that can read it.
        return
    except SetupError as error:
        cause = str(error).replace(str(copy.path), campaign)
        raise SetupError(f"The server's campaign cannot be used: {cause}") from error


def _inside(name: str) -> PurePosixPath:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or "\\" in name or ":" in name:
        raise InfrastructureError(f"The server sent a file outside the campaign: {name!r:.80}.")
    return path
