"""Every service in this process, called directly or through real gRPC servers."""

from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

import pytest

from policyfuzz_services.agent import wire as agent_wire
from policyfuzz_services.agent.conversion.convert import function_bundle
from policyfuzz_services.agent.service import LocalAgent
from policyfuzz_services.campaign import wire as campaign_wire
from policyfuzz_services.campaign.backends import Backends
from policyfuzz_services.campaign.service import LocalCampaigns
from policyfuzz_services.domain import services as protocols
from policyfuzz_services.domain.records import Needs
from policyfuzz_services.domain.services import Rollout, never_stop, run_task
from policyfuzz_services.domain.spec import CampaignSpec, EnvironmentSpec, PolicySpec
from policyfuzz_services.fuzzer import wire as fuzzer_wire
from policyfuzz_services.fuzzer.service import LocalFuzzer
from policyfuzz_services.metrics import wire as metrics_wire
from policyfuzz_services.metrics.service import LocalMetrics
from policyfuzz_services.metrics.store.policies import PolicyFolder
from policyfuzz_services.runtime.files import bundled_agents
from policyfuzz_services.runtime.rpc.channels import Connection
from policyfuzz_services.runtime.rpc.serving import Server
from policyfuzz_services.runtime.user_code import CodeAccess
from policyfuzz_services.simulation import wire as simulation_wire
from policyfuzz_services.simulation.service import LocalSimulation
from policyfuzz_services.validation import wire as validation_wire
from policyfuzz_services.validation.service import LocalValidation
from tests.support.toys import named

slow_over_grpc = pytest.mark.parametrize(
    "services", ["local", pytest.param("grpc", marks=pytest.mark.slow)], indirect=True
)
"""Marks a test with the fixture `services` as slow only where it goes through gRPC."""


@dataclass
class Services:
    root: object
    agent: protocols.Agent
    simulation: protocols.Simulation
    validation: protocols.Validation
    fuzzer: protocols.Fuzzer
    metrics: protocols.Metrics
    campaigns: protocols.Campaigns
    addresses: dict

    def bundled(self, name):
        return PolicySpec(policy=self.metrics.put_policy(bundled_agents()[name].read_bytes()))

    def stored(self, bundle, **settings):
        return PolicySpec(policy=self.metrics.put_policy(bundle.to_bytes()), **settings)

    def run(self, **spec):
        """Runs a campaign to its end; its directory is `root / summary.id`."""
        started = self.campaigns.submit(CampaignSpec.model_validate(spec))
        return list(self.campaigns.watch(started.id))[-1]


@contextmanager
def services_in(folder, over_grpc=False, code=None):
    """There are no worker processes, so a hanging environment would hang the test."""
    code = code or CodeAccess(trusted=True)
    addresses = {}
    with ExitStack() as opened:

        def reach(name, local, wire, client):
            if not over_grpc:
                return local
            server = Server("127.0.0.1:0", wire.service(local))
            opened.callback(server.stop)
            addresses[name] = server.address
            return client(opened.enter_context(closing(Connection(name, server.address))))

        root = folder / "campaigns"
        store = opened.enter_context(closing(LocalMetrics(root, PolicyFolder(folder / "policies"))))
        metrics = reach("metrics", store, metrics_wire, metrics_wire.RemoteMetrics)
        agent = reach(
            "agent", LocalAgent(metrics.get_policy, code), agent_wire, agent_wire.RemoteAgent
        )
        simulation = reach(
            "simulation",
            LocalSimulation(agent, code, metrics.get_policy),
            simulation_wire,
            simulation_wire.RemoteSimulation,
        )
        validation = reach(
            "validation",
            LocalValidation(simulation),
            validation_wire,
            validation_wire.RemoteValidation,
        )
        fuzzer = reach("fuzzer", LocalFuzzer(simulation), fuzzer_wire, fuzzer_wire.RemoteFuzzer)
        backends = Backends(
            simulation=simulation,
            validation=validation,
            fuzzer=fuzzer,
            metrics=metrics,
            workers=2,
            patience=1.0,
        )
        local = opened.enter_context(closing(LocalCampaigns(backends)))
        campaigns = reach("campaign", local, campaign_wire, campaign_wire.RemoteCampaigns)
        yield Services(root, agent, simulation, validation, fuzzer, metrics, campaigns, addresses)


def rollout(services, env, policy, cases, judge=never_stop, **needs):
    env = EnvironmentSpec.model_validate(env)
    job = Rollout(env=env, policy=policy, cases=cases, needs=Needs(**needs))
    return run_task(services.simulation.rollout(job), judge)


def toy(services, name):
    """Stores one of the policies in `toys`."""
    return services.stored(function_bundle(named(name)))
