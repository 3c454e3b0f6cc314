"""The services inside a worker process. This imports little, since every worker pays for it."""

from dataclasses import dataclass
from pathlib import Path

from policyfuzz_services.domain.services import Agent, PolicySession, PolicyStart
from policyfuzz_services.runtime.user_code import CodeAccess
from policyfuzz_services.simulation.environments.carla import driving
from policyfuzz_services.simulation.service import LocalSimulation


def embedded_worker(policies: Path, code: CodeAccess) -> LocalSimulation:
    """Returns the simulation of an embedded worker, which reads policies from a folder."""
    from policyfuzz_services.agent.service import LocalAgent
    from policyfuzz_services.metrics.store.policies import PolicyFolder

    fetch = PolicyFolder(policies).get_policy
    return LocalSimulation(LocalAgent(fetch, code), code, fetch)


def served_worker(
    agent_address: str, metrics_address: str, runs_policies: bool, code: CodeAccess
) -> LocalSimulation:
    """Returns the simulation of a server's worker, which fetches from the metrics service.

    Policies run in the worker if `runs_policies`, and otherwise all in the agent service.
    """
    from policyfuzz_services.agent.wire import RemoteAgent
    from policyfuzz_services.metrics.wire import RemoteMetrics
    from policyfuzz_services.runtime.rpc.channels import Connection

    remote = RemoteAgent(Connection("agent", agent_address))
    agent = _RoutedAgent(served_agent(metrics_address), remote) if runs_policies else remote
    metrics = RemoteMetrics(Connection("metrics", metrics_address))
    return LocalSimulation(agent, code, metrics.get_policy)


def served_agent(metrics_address: str) -> Agent:
    """Returns an agent service that fetches policies from the metrics service and runs no code."""
    from policyfuzz_services.agent.service import LocalAgent
    from policyfuzz_services.metrics.wire import RemoteMetrics
    from policyfuzz_services.runtime.rpc import quotas
    from policyfuzz_services.runtime.rpc.channels import Connection

    fetch = RemoteMetrics(Connection("metrics", metrics_address)).get_policy
    agent = LocalAgent(fetch, CodeAccess(on_server=True), quotas.IDLE_SECONDS)
    agent.keep_releasing_idle()
    return agent


@dataclass(frozen=True)
class _RoutedAgent:
    """Runs policies in this process, except those that may read the simulator itself.

    Such a policy needs what is installed at the agent service, and runs there.
    """

    local: Agent
    remote: Agent

    def open(self, start: PolicyStart) -> PolicySession:
        """Opens a session of the policy, here or at the agent service."""
        is_remote = start.worlds or start.spaces == driving.SPACES
        return (self.remote if is_remote else self.local).open(start)
