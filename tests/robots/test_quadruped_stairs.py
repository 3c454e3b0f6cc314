"""The bundled policy with a height scan, and the task in which it is trained."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import yaml

from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.robot.quadruped import AGENT, SETTINGS, STAIRS_SCAN
from policyfuzz_services.runtime.files import bundled_agents
from policyfuzz_services.training.recipes import RECIPES
from policyfuzz_services.training.trainer import _create_model
from tests.robots.conftest import EXAMPLES
from tests.support.services import rollout

pytestmark = pytest.mark.slow
CLIMBER = "quadruped-stairs-ppo"


def test_the_example_has_the_observation_that_the_policy_was_trained_with():
    example = yaml.safe_load((EXAMPLES / "quadruped_stairs.yaml").read_text())
    assert example["agent"] == CLIMBER
    assert example["env"]["robot"]["observation"] == RECIPES[CLIMBER].env["robot"]["observation"]


def test_it_climbs_stairs_that_stop_the_blind_policy_but_only_with_its_scan(local):
    def climbed(agent, *scan):
        robot = {"command": {"forward": 0.6}, "observation": [*SETTINGS["observation"], *scan]}
        stairs = {"kind": "steps", "height": 0.06, "distance": {"range": [0.6, 1]}}
        env = {"name": "quadruped", "robot": robot, "disturbances": {"stairs": stairs}}
        env["requirements"] = {}
        cases = Cases.of(local.simulation.sample(EnvironmentSpec(**env), 16, 0), np.arange(16))
        results = rollout(local, env, local.bundled(agent), cases)
        # The last edge is at most 1.9 m ahead.
        return (results.passed & (results.extras["distance"] > 2.2)).sum()

    assert climbed(CLIMBER, STAIRS_SCAN) >= 13
    assert climbed(CLIMBER, STAIRS_SCAN | {"scale": 0}) <= 8
    assert climbed(AGENT) <= 1


def test_training_starts_as_the_blind_policy_on_stairs_that_its_scan_shows():
    recipe = RECIPES[CLIMBER]
    stage = replace(recipe.stages[0], parallel_envs=64)
    model = _create_model(recipe, stage, None)
    blind = Bundle.from_bytes(bundled_agents()[AGENT].read_bytes()).arrays
    first_layer = model.policy.mlp_extractor.policy_net[0].weight.detach()
    expected = blind["weights/mlp_extractor.policy_net.0.weight"]
    np.testing.assert_array_equal(first_layer[:, :50], expected)
    assert torch.count_nonzero(first_layer[:, 50:]) == 0

    scans = model.env.reset()[:, 50:]
    assert np.ptp(scans, axis=1).max() > 0.2
    rewards = model.env.step(np.zeros((64, 12), np.float32))[1]
    assert (rewards > 0).all()
