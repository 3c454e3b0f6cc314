"""Episodes that share a process equal those of a plain loop."""

import importlib

import numpy as np
import pytest

from policyfuzz import Campaign
from policyfuzz_services.agent.conversion.convert import function_bundle
from policyfuzz_services.domain.records import Cases, Flag
from tests.support import faulty_environments
from tests.support.services import rollout, services_in

SEEDS = range(70, 90)


@pytest.fixture
def alone(tmp_path):
    """Services that have not met the environment before."""
    with services_in(tmp_path) as services:
        yield services


def steering(services):
    return services.stored(function_bundle(faulty_environments.named("steer")))


@pytest.mark.parametrize("name", ["NumpyGusts", "PythonGusts", "ClassGusts"])
def test_state_in_python_is_noticed_in_the_rollout_that_changes_it(alone, name):
    spec, agent = faulty_environments.spec(name), steering(alone)
    if name == "ClassGusts":
        early = rollout(alone, spec, agent, Cases.of(np.c_[range(20)]))
        assert not early.has(Flag.RAN_ALONE).any()
    results = rollout(alone, spec, agent, Cases.of(np.c_[[*SEEDS, 77]]))
    expected = [
        faulty_environments.plain_return(getattr(faulty_environments, name)(), seed)
        for seed in [*SEEDS, 77]
    ]
    assert results.returns == pytest.approx(expected)
    assert results.has(Flag.RAN_ALONE).all()


def test_a_change_that_a_later_reset_puts_back_is_noticed(alone):
    spec, agent, seeds = faulty_environments.spec("ClassGusts"), steering(alone), [1, 77, 2]
    rollout(alone, spec, agent, Cases.of(np.c_[[0]]))
    results = rollout(alone, spec, agent, Cases.of(np.c_[seeds]))
    assert results.crashed.tolist() == [False, True, False]


def test_each_instance_has_its_own_copy_of_the_arguments(alone):
    spec = faulty_environments.spec("Configured", arguments={"config": {"gale": 0.3}})
    assert rollout(alone, spec, steering(alone), Cases.of(np.c_[SEEDS])).crashed.all()


class Layered:
    def __init__(self):
        import torch

        self.layer = torch.nn.Linear(1, 1)

    def __call__(self, observation):
        return faulty_environments.steer(observation)


@pytest.mark.slow
def test_a_policy_that_makes_layers_keeps_episodes_side_by_side(alone):
    # As a user's module would, so that its generator is watched from the first episode on.
    importlib.import_module("torch")
    agent = alone.stored(function_bundle(f"{__name__}:Layered"))
    results = rollout(alone, faulty_environments.spec("Boat"), agent, Cases.of(np.c_[SEEDS]))
    assert not results.has(Flag.RAN_ALONE).any()


@pytest.mark.parametrize("name", ["Boat", "Charted"])
def test_no_state_or_a_cache_that_fills_once_keeps_episodes_side_by_side(alone, name):
    faulty_environments.CHARTS.clear()
    for _ in range(2):
        results = rollout(
            alone, faulty_environments.spec(name), steering(alone), Cases.of(np.c_[SEEDS])
        )
        assert not results.has(Flag.RAN_ALONE).any()


@pytest.mark.slow
@pytest.mark.parametrize("force", [False, True])
def test_the_preflight_finds_rare_effects_of_native_state(alone, force):
    spec = faulty_environments.spec("NativeGusts")
    summary = alone.run(
        env=spec, agent=steering(alone), strategy="random", tests=100, workers=1, force=force
    )
    tests = Campaign(alone.root / summary.id).tests().to_pylist()
    expected = [
        faulty_environments.plain_return(faulty_environments.NativeGusts(), int(test["input"][0]))
        for test in tests
    ]
    assert [test["return"] for test in tests] == pytest.approx(expected)
    assert [notice.code for notice in summary.notices].count("ran-alone") == 1
