"""A service behind a gRPC server, with clients for the services that it needs.

Each imports only its own logic, which makes a restart quicker and a replica smaller.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import joblib
import prometheus_client

from policyfuzz_services.domain.errors import InfrastructureError, SetupError
from policyfuzz_services.domain.model import split_address
from policyfuzz_services.jobs import wire as jobs_wire
from policyfuzz_services.metrics import wire as metrics_wire
from policyfuzz_services.metrics.queries import wire as queries_wire
from policyfuzz_services.runtime.logs import events
from policyfuzz_services.runtime.retries import PATIENCE_SECONDS
from policyfuzz_services.runtime.rpc import security
from policyfuzz_services.runtime.rpc.channels import Connection
from policyfuzz_services.runtime.rpc.serving import Server, Service
from policyfuzz_services.runtime.user_code import CodeAccess
from policyfuzz_services.simulation.allowlist import Allowlist, GuardedSimulation
from policyfuzz_services.simulation.environments.carla import locations
from policyfuzz_services.simulation.wire import RemoteSimulation, RoutedSimulation
from policyfuzz_services.wiring.addresses import ALL

_INNER_SERVICES = ("metrics", "agent", "simulation", "validation", "fuzzer")
_GRACE_SECONDS = 20.0
# A fuzzer's streams last as long as their campaigns, which are quicker moved than awaited.
_FUZZER_GRACE_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """What the operator decides."""

    listen: str
    addresses: Mapping[str, str]
    routes: Mapping[str, str] = field(default_factory=dict)
    """The simulation service of each environment that has one of its own."""
    store: Path
    model: Path | None = None
    workers: int | None = None
    at_once: int = 4
    jobs_at_once: int = 2
    patience: float = PATIENCE_SECONDS
    policies: Literal["worker", "agent"] = "worker"
    """Whether a policy runs in the simulation's workers or in the agent service."""
    load_env: Sequence[str] = ()
    allow_env: Sequence[str] = ("*",)
    allow_text: Sequence[str] = ()
    allow_anonymous: bool = False
    probes: str | None = None
    prometheus: str | None = None


@contextmanager
def run_service(name: str, deployment: Deployment) -> Iterator[Server]:
    """Drains on the way out: first the service's own work ends, then what that work needs."""
    # With "all", the campaign service comes last and the others listen where it looks for them.
    inner = {own: deployment.addresses[own] for own in _INNER_SERVICES} if name == ALL else {}
    for listen in (deployment.listen, *inner.values()):
        security.refuse_exposure(listen, deployment.allow_anonymous)
    # A wrong address is the operator's to hear of, not a client's.
    locations.carla_servers()
    with ExitStack() as opened:
        if deployment.prometheus:
            _export_measurements(deployment.prometheus)
        for own, listen in inner.items():
            _STARTERS[own](_Place(replace(deployment, listen=listen), opened))
        server = _STARTERS["campaign" if name == ALL else name](_Place(deployment, opened))
        if deployment.probes:
            server.answer_probes(deployment.probes)
        yield server


def _export_measurements(listen: str) -> None:
    host, port = split_address(listen)
    try:
        prometheus_client.start_http_server(port, host.strip("[]"))
    except OSError as error:
        raise InfrastructureError(f"Cannot listen on {listen}: {error.strerror}.") from error


@dataclass(frozen=True)
class _Place:
    """Where a service starts. What it opens here is closed in the reverse order."""

    deployment: Deployment
    opened: ExitStack

    @property
    def workers(self) -> int:
        return self.deployment.workers or int(joblib.cpu_count())

    def connect(self, service: str, address: str | None = None) -> Connection:
        address = address or self.deployment.addresses[service]
        return self.opened.enter_context(closing(Connection(service, address)))

    def simulation(self) -> RoutedSimulation:
        def at(address: str | None) -> RemoteSimulation:
            return RemoteSimulation(self.connect("simulation", address))

        return RoutedSimulation(
            at(None), {env: at(to) for env, to in self.deployment.routes.items()}
        )

    def serve(self, *services: Service, grace: float = _GRACE_SECONDS) -> Server:
        server = Server(self.deployment.listen, *services)
        self.opened.callback(server.stop, grace)
        return server


def _campaign(place: _Place) -> Server:
    from policyfuzz_services.agent.bundle import validate_upload
    from policyfuzz_services.campaign import wire
    from policyfuzz_services.campaign.backends import Backends
    from policyfuzz_services.campaign.service import RecoveringCampaigns
    from policyfuzz_services.fuzzer.wire import RemoteFuzzer
    from policyfuzz_services.validation.wire import RemoteValidation

    backends = Backends(
        simulation=place.simulation(),
        validation=RemoteValidation(place.connect("validation")),
        fuzzer=RemoteFuzzer(place.connect("fuzzer")),
        metrics=metrics_wire.RemoteMetrics(place.connect("metrics")),
        workers=place.workers,
        patience=place.deployment.patience,
    )
    campaigns = RecoveringCampaigns(backends, place.deployment.at_once, validate_upload)
    beside_store = place.connect("metrics")
    server = place.serve(
        wire.service(campaigns),
        jobs_wire.service(jobs_wire.RemoteJobs(beside_store)),
        queries_wire.service(queries_wire.RemoteQueries(beside_store)),
    )
    # Checkpoints come before the server stops, and they end the streams of those who watch.
    place.opened.callback(campaigns.close)
    campaigns.carry_on()
    gauge = prometheus_client.Gauge("policyfuzz_campaigns", "Campaigns not yet ended.", ["status"])
    for status in ("queued", "running"):
        gauge.labels(status).set_function(functools.partial(campaigns.count, status))
    return server


def _simulation(place: _Place) -> Server:
    from policyfuzz_services.simulation import wire
    from policyfuzz_services.simulation.workers.pool import PooledSimulation
    from policyfuzz_services.wiring.workers import served_worker

    deployment = place.deployment
    addresses = deployment.addresses["agent"], deployment.addresses["metrics"]
    code = CodeAccess(on_server=True, environments=tuple(deployment.load_env))
    factory = functools.partial(served_worker, *addresses, deployment.policies == "worker", code)
    pool = place.opened.enter_context(closing(PooledSimulation(factory, place.workers)))
    if deployment.load_env:
        events.info("Loaded the environments %s.", ", ".join(pool.load_environments()))
    allowlist = Allowlist(environments=deployment.allow_env, text=deployment.allow_text)
    return place.serve(wire.service(GuardedSimulation(pool, allowlist)))


def _agent(place: _Place) -> Server:
    from policyfuzz_services.agent import wire
    from policyfuzz_services.wiring.workers import served_agent

    return place.serve(wire.service(served_agent(place.deployment.addresses["metrics"])))


def _validation(place: _Place) -> Server:
    from policyfuzz_services.validation import wire
    from policyfuzz_services.validation.service import LocalValidation

    return place.serve(wire.service(LocalValidation(place.simulation())))


def _fuzzer(place: _Place) -> Server:
    from policyfuzz_services.fuzzer import wire
    from policyfuzz_services.fuzzer.service import LocalFuzzer

    fuzzer = LocalFuzzer(place.simulation())
    return place.serve(wire.service(fuzzer), grace=_FUZZER_GRACE_SECONDS)


def _metrics(place: _Place) -> Server:
    from policyfuzz_services.jobs.service import LocalJobs
    from policyfuzz_services.jobs.store import JobStore
    from policyfuzz_services.metrics.queries.service import LocalQueries
    from policyfuzz_services.metrics.service import LocalMetrics
    from policyfuzz_services.metrics.store.policies import PolicyFolder
    from policyfuzz_services.wiring import job_program

    deployment, store = place.deployment, place.deployment.store
    metrics = LocalMetrics(store / "campaigns", PolicyFolder(store / "policies"))
    place.opened.callback(metrics.close)
    settings = job_program.JobSettings(
        addresses=deployment.addresses,
        routes=deployment.routes,
        policies=(store / "policies").absolute(),
        workers=place.workers,
        patience=deployment.patience,
    )
    job_store = JobStore(store)
    jobs = place.opened.enter_context(
        closing(LocalJobs(job_store, job_program.__name__, settings, deployment.jobs_at_once))
    )
    queries = queries_wire.service(LocalQueries(job_store))
    server = place.serve(metrics_wire.service(metrics), jobs_wire.service(jobs), queries)
    # Before the server stops, since that ends the streams of those who watch.
    place.opened.callback(jobs.close)
    return server


def _monitor(place: _Place) -> Server:
    from policyfuzz_services.monitor import wire
    from policyfuzz_services.monitor.service import LocalMonitoring

    if place.deployment.model is None:
        raise SetupError("Name the monitor to serve with --model; monitor train makes one.")
    return place.serve(wire.service(LocalMonitoring.from_file(place.deployment.model)))


_STARTERS = {
    "campaign": _campaign,
    "simulation": _simulation,
    "agent": _agent,
    "validation": _validation,
    "fuzzer": _fuzzer,
    "metrics": _metrics,
    "monitor": _monitor,
}
