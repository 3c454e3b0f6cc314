"""The campaign service of a deployment, as its clients reach it."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from policyfuzz_services.campaign.wire import RemoteCampaigns
from policyfuzz_services.domain.services import Campaigns
from policyfuzz_services.runtime.rpc.channels import Connection


@contextmanager
def remote_campaigns(address: str) -> Iterator[Campaigns]:
    with closing(Connection("campaign", address)) as connection:
        yield RemoteCampaigns(connection)
