"""A deployment's campaigns and jobs, as its clients reach them."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from policyfuzz_services.campaign.wire import RemoteCampaigns
from policyfuzz_services.domain.services import Campaigns
from policyfuzz_services.jobs.service import Jobs
from policyfuzz_services.jobs.wire import RemoteJobs
from policyfuzz_services.runtime.rpc.channels import Connection


@contextmanager
def remote_services(address: str) -> Iterator[tuple[Campaigns, Jobs]]:
    """Connects to a server, and yields clients of its campaign and job services."""
    with closing(Connection("campaign", address)) as connection:
        yield RemoteCampaigns(connection), RemoteJobs(connection)
