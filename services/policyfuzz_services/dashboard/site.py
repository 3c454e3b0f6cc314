"""What a dashboard is a client of."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import flask

from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.services import Queries
from policyfuzz_services.domain.spec import CampaignSpec, EnvironmentSpec, Resources
from policyfuzz_services.domain.summary import Summary
from policyfuzz_services.jobs.service import Jobs


class CampaignControl(Protocol):
    """The part of `Campaigns` that the dashboard uses."""

    def upload(self, bundle: bytes) -> str: ...

    def describe(self, env: EnvironmentSpec) -> EnvironmentInfo: ...

    def submit(self, spec: CampaignSpec, campaign: str | None = None) -> Summary: ...

    def resume(self, campaign: str, resources: Resources) -> Summary: ...

    def watch(self, campaign: str) -> Iterator[Summary]: ...

    def cancel(self, campaign: str) -> Summary: ...


SpecReader = Callable[[Path, str | None, CampaignControl], CampaignSpec]
"""Takes an uploaded campaign file and its policy's name, and uploads the policies."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Site:
    campaigns: CampaignControl
    jobs: Jobs
    queries: Queries
    read_spec: SpecReader
    place: str
    """The folder or the server, for people."""
    typed: Callable[[str], str]
    """How a command names a campaign."""
    first_command: str


def site() -> Site:
    """That of the request in hand."""
    found: Site = flask.current_app.extensions["policyfuzz"]
    return found
