"""Cases and rollouts for the tests."""

from policyfuzz_services.agent.conversion.convert import convert
from policyfuzz_services.agent.conversion.policy_source import PolicySource
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.spec import EnvironmentSpec
from tests.support.services import rollout


def town(npcs=0, arguments=None, **settings):
    return {"name": "carla", "arguments": {"npcs": npcs, **(arguments or {})}, **settings}


def drawn(services, count=1, seed=0):
    return Cases.of(services.simulation.sample(EnvironmentSpec(name="carla"), count, seed))


def drive(services, cases=None, agent="carla-bold", env=None, **needs):
    policy = services.stored(convert(PolicySource(source=agent)))
    return rollout(services, env or town(), policy, cases or drawn(services), **needs)
