"""One service behind a gRPC server, with clients for the services that it needs."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from policyfuzz_services.agent import wire as agent_wire
from policyfuzz_services.agent.service import LocalAgent
from policyfuzz_services.campaign import wire as campaign_wire
from policyfuzz_services.campaign.backends import Backends
from policyfuzz_services.campaign.service import LocalCampaigns
from policyfuzz_services.core.code import CodeAccess
from policyfuzz_services.core.services import Campaigns
from policyfuzz_services.fuzzer import wire as fuzzer_wire
from policyfuzz_services.fuzzer.service import LocalFuzzer
from policyfuzz_services.metrics import wire as metrics_wire
from policyfuzz_services.metrics.policies import PolicyFolder
from policyfuzz_services.metrics.service import LocalMetrics
from policyfuzz_services.rpc.channels import Connection
from policyfuzz_services.rpc.serving import Server
from policyfuzz_services.simulation import wire as simulation_wire
from policyfuzz_services.simulation.pool import PooledSimulation
from policyfuzz_services.validation import wire as validation_wire
from policyfuzz_services.validation.service import LocalValidation
from policyfuzz_services.wiring.embedded import cores
from policyfuzz_services.wiring.workers import with_remote_agent

_GRACE_SECONDS = 5.0


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """What the operator decides."""

    listen: str
    addresses: Mapping[str, str]
    store: Path
    workers: int | None = None


@contextmanager
def serving(name: str, deployment: Deployment) -> Iterator[Server]:
    with ExitStack() as opened:
        server = _start(name, deployment, opened)
        opened.callback(server.stop, _GRACE_SECONDS)
        yield server


@contextmanager
def remote_campaigns(address: str) -> Iterator[Campaigns]:
    with closing(Connection("campaign", address)) as connection:
        yield campaign_wire.RemoteCampaigns(connection)


def _start(name: str, deployment: Deployment, opened: ExitStack) -> Server:
    listen, workers = deployment.listen, deployment.workers or cores()

    def connect(service: str) -> Connection:
        return opened.enter_context(closing(Connection(service, deployment.addresses[service])))

    def simulation() -> simulation_wire.RemoteSimulation:
        return simulation_wire.RemoteSimulation(connect("simulation"))

    match name:
        case "simulation":
            factory = functools.partial(with_remote_agent, deployment.addresses["agent"])
            pool = opened.enter_context(closing(PooledSimulation(factory, workers)))
            return simulation_wire.serve(pool, listen)
        case "agent":
            fetch = metrics_wire.RemoteMetrics(connect("metrics")).get_policy
            return agent_wire.serve(LocalAgent(fetch, CodeAccess()), listen)
        case "validation":
            return validation_wire.serve(LocalValidation(simulation()), listen)
        case "fuzzer":
            return fuzzer_wire.serve(LocalFuzzer(simulation()), listen)
        case "metrics":
            store = deployment.store
            metrics = LocalMetrics(store / "campaigns", PolicyFolder(store / "policies"))
            return metrics_wire.serve(opened.enter_context(closing(metrics)), listen)
    backends = Backends(
        simulation=simulation(),
        validation=validation_wire.RemoteValidation(connect("validation")),
        fuzzer=fuzzer_wire.RemoteFuzzer(connect("fuzzer")),
        metrics=metrics_wire.RemoteMetrics(connect("metrics")),
        workers=workers,
    )
    return campaign_wire.serve(opened.enter_context(closing(LocalCampaigns(backends))), listen)
