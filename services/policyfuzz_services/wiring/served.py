"""One service behind a gRPC server, with clients for the services that it needs."""

import functools
import ipaddress
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import prometheus_client

from policyfuzz_services.agent import wire as agent_wire
from policyfuzz_services.agent.service import LocalAgent
from policyfuzz_services.agent.vetting import vet_upload
from policyfuzz_services.campaign import wire as campaign_wire
from policyfuzz_services.campaign.backends import Backends
from policyfuzz_services.campaign.standing import StandingCampaigns
from policyfuzz_services.core.code import CodeAccess
from policyfuzz_services.core.errors import InfrastructureError, SetupError
from policyfuzz_services.core.logs import events
from policyfuzz_services.core.retries import PATIENCE_SECONDS
from policyfuzz_services.core.services import Campaigns
from policyfuzz_services.fuzzer import wire as fuzzer_wire
from policyfuzz_services.fuzzer.service import LocalFuzzer
from policyfuzz_services.metrics import wire as metrics_wire
from policyfuzz_services.metrics.policies import PolicyFolder
from policyfuzz_services.metrics.service import LocalMetrics
from policyfuzz_services.rpc import quotas, security
from policyfuzz_services.rpc.channels import Connection, split_address
from policyfuzz_services.rpc.serving import Server
from policyfuzz_services.simulation import wire as simulation_wire
from policyfuzz_services.simulation.allowance import Allowance, GuardedSimulation
from policyfuzz_services.simulation.pool import PooledSimulation
from policyfuzz_services.validation import wire as validation_wire
from policyfuzz_services.validation.service import LocalValidation
from policyfuzz_services.wiring.embedded import cores
from policyfuzz_services.wiring.workers import with_remote_agent

_GRACE_SECONDS = 20.0
# A fuzzer's streams last as long as their campaigns, which are quicker moved than awaited.
_FUZZER_GRACE_SECONDS = 1.0

_CAMPAIGNS = prometheus_client.Gauge(
    "policyfuzz_campaigns", "The campaigns that are queued or running.", ["status"]
)


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """What the operator decides."""

    listen: str
    addresses: Mapping[str, str]
    store: Path
    workers: int | None = None
    at_once: int = 4
    patience: float = PATIENCE_SECONDS
    allowance: Allowance = field(default_factory=Allowance)
    allow_anonymous: bool = False
    probes: str | None = None
    prometheus: str | None = None


@contextmanager
def serving(name: str, deployment: Deployment) -> Iterator[Server]:
    """Drains on the way out: first the service's own work ends, then what that work needs."""
    _refuse_exposure(deployment)
    with ExitStack() as opened:
        if deployment.prometheus:
            _export_measurements(deployment.prometheus)
        if name == "campaign":
            campaigns = opened.enter_context(closing(_campaigns(deployment, opened)))
            server = campaign_wire.serve(campaigns, deployment.listen)
            opened.callback(server.stop, _GRACE_SECONDS)
            # Checkpoints come first, and they also end the streams of those who watch.
            opened.callback(campaigns.close)
            campaigns.carry_on()
        else:
            server = _start(name, deployment, opened)
            grace = _FUZZER_GRACE_SECONDS if name == "fuzzer" else _GRACE_SECONDS
            opened.callback(server.stop, grace)
        if deployment.probes:
            server.answer_probes(deployment.probes)
        yield server


@contextmanager
def remote_campaigns(address: str) -> Iterator[Campaigns]:
    with closing(Connection("campaign", address)) as connection:
        yield campaign_wire.RemoteCampaigns(connection)


def _refuse_exposure(deployment: Deployment) -> None:
    host, _ = split_address(deployment.listen)
    is_loopback = host == "localhost"
    with suppress(ValueError):
        is_loopback = ipaddress.ip_address(host.strip("[]")).is_loopback
    if not (is_loopback or security.authorization() or deployment.allow_anonymous):
        raise SetupError(
            f"Anyone who can reach {deployment.listen} could use this service; "
            f"set {security.TOKEN}, or pass --allow-anonymous."
        )


def _export_measurements(listen: str) -> None:
    host, port = split_address(listen)
    try:
        prometheus_client.start_http_server(port, host.strip("[]"))
    except OSError as error:
        raise InfrastructureError(f"Cannot listen on {listen}: {error.strerror}.") from error


def _connect(service: str, deployment: Deployment, opened: ExitStack) -> Connection:
    return opened.enter_context(closing(Connection(service, deployment.addresses[service])))


def _campaigns(deployment: Deployment, opened: ExitStack) -> StandingCampaigns:
    connect = functools.partial(_connect, deployment=deployment, opened=opened)
    backends = Backends(
        simulation=simulation_wire.RemoteSimulation(connect("simulation")),
        validation=validation_wire.RemoteValidation(connect("validation")),
        fuzzer=fuzzer_wire.RemoteFuzzer(connect("fuzzer")),
        metrics=metrics_wire.RemoteMetrics(connect("metrics")),
        workers=deployment.workers or cores(),
        patience=deployment.patience,
    )
    campaigns = StandingCampaigns(backends, deployment.at_once, vet_upload)
    for status in ("queued", "running"):
        _CAMPAIGNS.labels(status).set_function(functools.partial(campaigns.count, status))
    return campaigns


def _start(name: str, deployment: Deployment, opened: ExitStack) -> Server:
    connect = functools.partial(_connect, deployment=deployment, opened=opened)
    listen = deployment.listen
    match name:
        case "simulation":
            factory = functools.partial(with_remote_agent, deployment.addresses["agent"])
            pool = PooledSimulation(factory, deployment.workers or cores())
            guarded = GuardedSimulation(opened.enter_context(closing(pool)), deployment.allowance)
            return simulation_wire.serve(guarded, listen)
        case "agent":
            fetch = metrics_wire.RemoteMetrics(connect("metrics")).get_policy
            agent = LocalAgent(fetch, CodeAccess(), quotas.IDLE_SECONDS)
            opened.callback((stopped := threading.Event()).set)
            threading.Thread(target=_release_idle, args=(agent, stopped), daemon=True).start()
            return agent_wire.serve(agent, listen)
        case "validation":
            simulation = simulation_wire.RemoteSimulation(connect("simulation"))
            return validation_wire.serve(LocalValidation(simulation), listen)
        case "fuzzer":
            simulation = simulation_wire.RemoteSimulation(connect("simulation"))
            return fuzzer_wire.serve(LocalFuzzer(simulation), listen)
    store = deployment.store
    metrics = LocalMetrics(store / "campaigns", PolicyFolder(store / "policies"))
    return metrics_wire.serve(opened.enter_context(closing(metrics)), listen)


def _release_idle(agent: LocalAgent, stopped: threading.Event) -> None:
    while not stopped.wait(quotas.IDLE_SECONDS / 10):
        if released := agent.release_idle():
            events.info("Released %d idle policies.", released)
