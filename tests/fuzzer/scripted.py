"""Runs a strategy against results that the test makes up."""

import numpy as np

from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.domain.records import Outcome, Prefixes, Results, Trajectories
from policyfuzz_services.domain.services import FuzzerSetup
from policyfuzz_services.domain.spaces import OBSERVATION, Spaces, TensorSpec
from policyfuzz_services.domain.spec import ResolvedSpec
from policyfuzz_services.fuzzer.case_factory import CaseFactory
from policyfuzz_services.fuzzer.registry import strategies
from policyfuzz_services.fuzzer.service import LocalSession

HORIZON = 30
UNIT = InputSpace(coordinates=[Coordinate.real("x", 0, 1)])
SQUARE = InputSpace(coordinates=[Coordinate.real(name, 0, 1, 0.02) for name in "xy"])
# Enough training to exercise every path, and little enough to be quick.
QUICK = {
    "gmodel": {"round_size": 60, "examples": 50, "first_steps": 5, "round_steps": 3},
    "seqdivfuzz": {"least_examples": 5, "most_steps": 30, "least_recall": 0, "similar_above": 0.5},
}
WITH_ARMS = "portfolio-with-arms"
QUICK[WITH_ARMS] = {"arms": {"mdpfuzz": {}, "curefuzz": {}, "qdfuzz": {}} | QUICK}
VARIANTS = [*strategies(), WITH_ARMS]


def categories(count, cyclic=False):
    kinds = [Coordinate(name=f"c{i}", kind="categorical", low=1, high=3) for i in range(count)]
    return InputSpace(coordinates=kinds, cyclic=cyclic)


def spec_for(strategy="random", settings=None, **changes):
    strategy = strategy.removesuffix("-with-arms")
    spec = {"env": "scripted", "agent": {"policy": "unused"}, "strategy": strategy}
    sizes = {"batch_size": 1, "lag": 1, "initial_size": 1}
    return ResolvedSpec(**spec | sizes | {"settings": {strategy: settings or {}}} | changes)


def case_factory_for(spec, space, sample=None):
    sample = sample or space.sample
    return CaseFactory(spec, space, lambda count, seed: sample(count, np.random.default_rng(seed)))


def session_of(strategy, settings=None, space=UNIT, sample=None, info=None, **changes):
    """States have two dimensions, each within [-1, 1]."""
    box = TensorSpec(name=OBSERVATION, kind="box", dtype="float32", shape=(2,), low=[-1], high=[1])
    usual = {"horizon": HORIZON, "state_size": 2, "descriptor_size": 2}
    environment = EnvironmentInfo(
        input_space=space,
        spaces=Spaces(observations=[box], action=box),
        **usual | {"state_low": [-1, -1], "state_high": [1, 1]} | (info or {}),
    )
    spec = spec_for(strategy, settings, **changes)
    setup = FuzzerSetup(spec=spec, environment=environment)
    return LocalSession(setup, case_factory_for(spec, space, sample), b"")


def lines(ends, starts=0.0):
    """Straight paths of HORIZON steps: (episodes, states, dimensions)."""
    ends = np.asarray(ends, dtype=float)[:, None]
    return starts + np.linspace(0, 1, HORIZON + 1)[:, None] * (ends - starts)


def trajectories(states):
    count, length, size = states.shape
    return Trajectories(
        lengths=np.full(count, length),
        states=states.reshape(-1, size).astype(np.float32),
        actions=np.zeros(count * length),
        rewards=np.zeros(count * length),
    )


def results(proposals, returns=0.0, crashed=False, states=None, descriptors=None, outcomes=None):
    """Each argument is for one episode, and then for all alike, or has a row for each."""
    count = len(proposals)
    states = np.zeros((HORIZON + 1, 2)) if states is None else states
    states = np.broadcast_to(states, (count, *states.shape[-2:]))
    if outcomes is None:
        outcomes = np.where(crashed, Outcome.CRASH, Outcome.PASS)
    return Results(
        outcomes=np.full(count, outcomes, dtype=np.int8),
        verdicts=np.zeros(count, dtype=np.int8),
        steps=np.full(count, states.shape[1] - 1),
        returns=np.full(count, returns, dtype=float),
        final_states=states[:, -1].astype(np.float32),
        trajectory_hashes=np.zeros(count, dtype=np.uint64),
        extras={},
        errors=[""] * count,
        descriptors=states[:, -1] if descriptors is None else np.asarray(descriptors, dtype=float),
        trajectories=trajectories(states),
    )


def play(session, count, **script):
    """Runs one batch. A value of the script may be a function of the batch's inputs."""
    proposals = session.ask(count)
    inputs = proposals.cases.inputs
    told = {key: value(inputs) if callable(value) else value for key, value in script.items()}
    session.tell(results(proposals, **told))
    return proposals


def verdicts(session, proposals, states, step):
    """Asks which of the episodes to stop after `step` steps."""
    prefixes = states[:, 1 : step + 1].astype(np.float32)
    return session.judge(Prefixes(ids=proposals.cases.ids, states=prefixes))
