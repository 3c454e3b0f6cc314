"""A client of a running campaign service."""

import itertools
import shutil
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import Any

from typing_extensions import Self

from policyfuzz.campaign import Campaign
from policyfuzz.running import Progress, follow
from policyfuzz.setups import Setup
from policyfuzz_services.core.errors import InfrastructureError, SetupError
from policyfuzz_services.core.files import partial_path
from policyfuzz_services.core.spec import CampaignSpec, Resources
from policyfuzz_services.core.summary import Finding, Summary
from policyfuzz_services.metrics.directory import CampaignDirectory
from policyfuzz_services.metrics.service import refuse_occupied
from policyfuzz_services.wiring.served import remote_campaigns


class Server:
    """The campaign service at HOST:PORT. Its campaigns go on whether or not a client watches."""

    def __init__(self, address: str) -> None:
        self._opened = ExitStack()
        self._campaigns = self._opened.enter_context(remote_campaigns(address))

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
        return self._campaigns.submit(self._spec(Setup.of(file, options, trust_code)), name)

    def resume(
        self, campaign: str, *, workers: int | None = None, memory_gigabytes: float | None = None
    ) -> Summary:
        given = {"workers": workers, "memory_gigabytes": memory_gigabytes}
        return self._campaigns.resume(campaign, Resources.parse(given, "Invalid option"))

    def watch(self, campaign: str, progress: Progress = None) -> Summary:
        """Waits until the campaign stops, calling `progress` several times a second."""
        return follow(self._campaigns, campaign, progress)

    def cancel(self, campaign: str) -> Summary:
        return self._campaigns.cancel(campaign)

    def summaries(self) -> list[Summary]:
        return self._campaigns.summaries()

    def download(self, campaign: str, out: Path | str) -> Campaign:
        """Copies the campaign's directory to the new or empty folder `out`, whole or not at all."""
        out = Path(out)
        refuse_occupied(CampaignDirectory(out))
        partial = partial_path(out.resolve())
        try:
            by_file = itertools.groupby(self._campaigns.download(campaign), lambda c: c.path)
            for name, chunks in by_file:
                path = partial / _inside(name)
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    file.writelines(chunk.data for chunk in chunks)
            out.mkdir(exist_ok=True)
            # The manifest, which makes the folder a campaign, comes last.
            for entry in sorted(partial.iterdir(), key=lambda e: e.suffix == ".json"):
                shutil.move(entry, out)
        except OSError as error:
            raise InfrastructureError(f"Cannot write {out}: {error.strerror}.") from error
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return Campaign(out)

    def _spec(self, setup: Setup) -> CampaignSpec:
        if setup.code.live:
            raise SetupError("A server runs no Python objects of its clients; run this embedded.")
        return setup.spec(self._campaigns.upload)


def _inside(name: str) -> PurePosixPath:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or "\\" in name or ":" in name:
        raise InfrastructureError(f"The server sent a file outside the campaign: {name!r:.80}.")
    return path
