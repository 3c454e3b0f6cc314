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

from policyfuzz_services.campaign.backends import Backends
from policyfuzz_services.domain.errors import InfrastructureError, SetupError
from policyfuzz_services.domain.model import split_address
from policyfuzz_services.domain.services import FuzzerSetup, Metrics, StrategyPlan
from policyfuzz_services.fuzzer import wire as fuzzer_wire
from policyfuzz_services.jobs import wire as jobs_wire
from policyfuzz_services.metrics import wire as metrics_wire
from policyfuzz_services.metrics.queries import wire as queries_wire
from policyfuzz_services.metrics.store.policies import PolicyFolder
from policyfuzz_services.runtime.logs import events
from policyfuzz_services.runtime.retries import PATIENCE_SECONDS, make_retrier
from policyfuzz_services.runtime.rpc import security
from policyfuzz_services.runtime.rpc.channels import Connection
from policyfuzz_services.runtime.rpc.serving import Server, Service
from policyfuzz_services.runtime.user_code import CodeAccess
from policyfuzz_services.simulation.allowlist import Allowlist, GuardedSimulation
from policyfuzz_services.simulation.environments.carla import locations
from policyfuzz_services.simulation.wire import RemoteSimulation, RoutedSimulation
from policyfuzz_services.validation import wire as validation_wire
from policyfuzz_services.wiring.addresses import ALL

_INNER_SERVICES = ("metrics", "agent", "simulation", "validation", "fuzzer")
_GRACE_SECONDS = 20.0
# A fuzzer's streams last as long as their campaigns, which are quicker moved than awaited.
_FUZZER_GRACE_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """The settings of a server, as its operator gives them to `policyfuzz serve`."""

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
    """Starts the service `name`, or all of them, and yields the server that clients reach.

    On the way out it drains: first the service's own work ends, then what that work needs.
    """
    # With "all", the campaign service comes last and the others listen where it looks for them.
    inner = {s: deployment.addresses[s] for s in _INNER_SERVICES} if name == ALL else {}
    for listen in (deployment.listen, *inner.values()):
        security.refuse_exposure(listen, deployment.allow_anonymous)
    # A wrong address is the operator's to hear of, not a client's.
    locations.carla_servers()
    with ExitStack() as opened:
        if deployment.prometheus:
            _serve_prometheus(deployment.prometheus)
        for service, listen in inner.items():
            _STARTERS[service](_ServiceContext(replace(deployment, listen=listen), opened))
        server = _STARTERS["campaign" if name == ALL else name](_ServiceContext(deployment, opened))
        if deployment.probes:
            server.answer_probes(deployment.probes)
        yield server


def _serve_prometheus(listen: str) -> None:
    """Starts the HTTP server from which Prometheus reads this process's metrics."""
    host, port = split_address(listen)
    try:
        prometheus_client.start_http_server(port, host.strip("[]"))
    except OSError as error:
        raise InfrastructureError(f"Cannot listen on {listen}: {error.strerror}.") from error


@dataclass(frozen=True)
class _ServiceContext:
    """The settings of a service that is starting, and the stack that closes what it opens."""

    deployment: Deployment
    opened: ExitStack

    @property
    def workers(self) -> int:
        """The number of workers that the operator chose, or else one for each core."""
        return self.deployment.workers or int(joblib.cpu_count())

    def connect(self, service: str, address: str | None = None) -> Connection:
        """Opens a connection to a service, at `address` or else where the deployment has it."""
        address = address or self.deployment.addresses[service]
        return self.opened.enter_context(closing(Connection(service, address)))

    def connect_simulation(self, retry_seconds: float = 0.0) -> RoutedSimulation:
        """Returns a client of the simulation services, which sends each environment to its own."""
        routes = self.deployment.routes.items()
        routed = {env: RemoteSimulation(self.connect("simulation", to)) for env, to in routes}
        return RoutedSimulation(RemoteSimulation(self.connect("simulation")), routed, retry_seconds)

    def connect_backends(self, metrics: Metrics, retry_seconds: float = 0.0) -> Backends:
        """Returns clients of the services that run a campaign, together with `metrics`.

        Calls to the simulation and plans of the fuzzer wait `retry_seconds` for their service.
        """
        return Backends(
            simulation=self.connect_simulation(retry_seconds),
            validation=validation_wire.RemoteValidation(self.connect("validation")),
            fuzzer=_RetryingFuzzer(self.connect("fuzzer"), retry_seconds),
            metrics=metrics,
            workers=self.workers,
            patience=self.deployment.patience,
        )

    def serve(self, *services: Service, grace: float = _GRACE_SECONDS) -> Server:
        """Starts a gRPC server, which on closing gives open calls `grace` seconds to end."""
        server = Server(self.deployment.listen, *services)
        self.opened.callback(server.stop, grace)
        return server


class _RetryingFuzzer(fuzzer_wire.RemoteFuzzer):
    """A client of the fuzzer service that retries `plan` until that service is up."""

    def __init__(self, connection: Connection, retry_seconds: float) -> None:
        super().__init__(connection)
        self._retry_seconds = retry_seconds

    def plan(self, setup: FuzzerSetup) -> StrategyPlan:
        """Returns the strategy's plan, waiting for the fuzzer service if it is not up yet."""
        if not self._retry_seconds:
            return super().plan(setup)
        return make_retrier(self._retry_seconds)(super().plan, setup)


@contextmanager
def _job_backends(deployment: Deployment, root: Path) -> Iterator[Backends]:
    """Yields the deployment's services for one job, whose campaigns are stored in `root`."""
    from policyfuzz_services.metrics.service import LocalMetrics

    metrics = LocalMetrics(root, PolicyFolder(deployment.store / "policies"))
    with ExitStack() as opened, closing(metrics):
        # A job that is taken up after a restart may be running before the other services are.
        yield _ServiceContext(deployment, opened).connect_backends(metrics, deployment.patience)


def _start_campaign(context: _ServiceContext) -> Server:
    """Starts the campaign service, whose server also forwards calls for jobs and queries."""
    from policyfuzz_services.agent.bundle import validate_upload
    from policyfuzz_services.campaign import wire
    from policyfuzz_services.campaign.service import LocalCampaigns

    backends = context.connect_backends(metrics_wire.RemoteMetrics(context.connect("metrics")))
    at_once = context.deployment.at_once
    campaigns = LocalCampaigns(backends, at_once, check_upload=validate_upload, recover=True)
    metrics_connection = context.connect("metrics")
    server = context.serve(
        wire.service(campaigns),
        jobs_wire.service(jobs_wire.RemoteJobs(metrics_connection)),
        queries_wire.service(queries_wire.RemoteQueries(metrics_connection)),
    )
    # Checkpoints come before the server stops, and they end the streams of those who watch.
    context.opened.callback(campaigns.close)
    campaigns.supervisor.recover_in_background()
    gauge = prometheus_client.Gauge("policyfuzz_campaigns", "Campaigns not yet ended.", ["status"])
    context.opened.callback(prometheus_client.REGISTRY.unregister, gauge)
    for status in ("queued", "running"):
        gauge.labels(status).set_function(functools.partial(campaigns.supervisor.count, status))
    return server


def _start_simulation(context: _ServiceContext) -> Server:
    """Starts the simulation service with its workers, limited to the allowed environments."""
    from policyfuzz_services.simulation import wire
    from policyfuzz_services.simulation.workers.pool import PooledSimulation
    from policyfuzz_services.wiring.workers import served_worker

    deployment = context.deployment
    addresses = deployment.addresses["agent"], deployment.addresses["metrics"]
    code = CodeAccess(on_server=True, environments=tuple(deployment.load_env))
    factory = functools.partial(served_worker, *addresses, deployment.policies == "worker", code)
    pool = context.opened.enter_context(closing(PooledSimulation(factory, context.workers)))
    if deployment.load_env:
        events.info("Loaded the environments %s.", ", ".join(pool.load_environments()))
    allowlist = Allowlist(environments=deployment.allow_env, text=deployment.allow_text)
    return context.serve(wire.service(GuardedSimulation(pool, allowlist)))


def _start_agent(context: _ServiceContext) -> Server:
    """Starts the agent service, which runs policies for the simulation."""
    from policyfuzz_services.agent import wire
    from policyfuzz_services.wiring.workers import served_agent

    return context.serve(wire.service(served_agent(context.deployment.addresses["metrics"])))


def _start_validation(context: _ServiceContext) -> Server:
    """Starts the validation service, which gives verdicts on crashes."""
    from policyfuzz_services.validation.service import LocalValidation

    return context.serve(validation_wire.service(LocalValidation(context.connect_simulation())))


def _start_fuzzer(context: _ServiceContext) -> Server:
    """Starts the fuzzer service, which runs the search strategies."""
    from policyfuzz_services.fuzzer.service import LocalFuzzer

    fuzzer = LocalFuzzer(context.connect_simulation())
    return context.serve(fuzzer_wire.service(fuzzer), grace=_FUZZER_GRACE_SECONDS)


def _start_metrics(context: _ServiceContext) -> Server:
    """Starts the metrics service, and with it the job and query services on the same store."""
    from policyfuzz_services.jobs.service import LocalJobs
    from policyfuzz_services.jobs.store import JobStore
    from policyfuzz_services.metrics.queries.service import LocalQueries
    from policyfuzz_services.metrics.service import LocalMetrics
    from policyfuzz_services.wiring import job_program

    deployment, store = context.deployment, context.deployment.store
    metrics = LocalMetrics(store / "campaigns", PolicyFolder(store / "policies"))
    context.opened.callback(metrics.close)
    # A job's process has a working folder of its own.
    open_backends = functools.partial(_job_backends, replace(deployment, store=store.absolute()))
    settings = job_program.JobSettings(CodeAccess(on_server=True), open_backends)
    job_store = JobStore(store)
    jobs = LocalJobs(job_store, job_program.__name__, settings, deployment.jobs_at_once)
    context.opened.callback(jobs.close)
    queries = queries_wire.service(LocalQueries(job_store))
    server = context.serve(metrics_wire.service(metrics), jobs_wire.service(jobs), queries)
    # Once more, before the server stops, since that ends the streams of those who watch.
    context.opened.callback(jobs.close)
    return server


def _start_monitor(context: _ServiceContext) -> Server:
    """Starts the service of a trained safety monitor."""
    from policyfuzz_services.monitor import wire
    from policyfuzz_services.monitor.service import LocalMonitoring

    if context.deployment.model is None:
        raise SetupError("Name the monitor to serve with --model; monitor train makes one.")
    return context.serve(wire.service(LocalMonitoring.from_file(context.deployment.model)))


_STARTERS = {
    "campaign": _start_campaign,
    "simulation": _start_simulation,
    "agent": _start_agent,
    "validation": _start_validation,
    "fuzzer": _start_fuzzer,
    "metrics": _start_metrics,
    "monitor": _start_monitor,
}
