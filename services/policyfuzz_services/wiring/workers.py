"""What a worker process is made of. It imports little, since every worker pays for it."""

from pathlib import Path

from policyfuzz_services.runtime.code import CodeAccess
from policyfuzz_services.simulation.service import LocalSimulation


def with_own_agent(policies: Path, code: CodeAccess) -> LocalSimulation:
    from policyfuzz_services.agent.service import LocalAgent
    from policyfuzz_services.metrics.store.policies import PolicyFolder

    return LocalSimulation(LocalAgent(PolicyFolder(policies).get_policy, code), code)


def with_remote_agent(address: str) -> LocalSimulation:
    from policyfuzz_services.agent.wire import RemoteAgent
    from policyfuzz_services.runtime.rpc.channels import Connection

    return LocalSimulation(RemoteAgent(Connection("agent", address)), CodeAccess(on_server=True))
