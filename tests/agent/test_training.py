"""A recipe's stages, and the choice among its checkpoints, on budgets too small to learn."""

from dataclasses import replace
from functools import partial

import gymnasium
import pytest
import torch

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.training.recipes import Recipe, Stage
from policyfuzz_services.training.selection import select_checkpoint
from policyfuzz_services.training.trainer import checkpoint_steps, run_recipe, saved_checkpoints

pytestmark = pytest.mark.slow
STAGE = Stage(
    make_env=partial(gymnasium.make, "MountainCar-v0"),
    parallel_envs=1,
    until=32,
    checkpoint_every=16,
    settings={"n_steps": 16, "batch_size": 16, "n_epochs": 1, "gamma": 0.99},
)
RECIPE = Recipe(
    benchmark="mountain-car",
    algorithm="PPO",
    seed=0,
    stages=(STAGE,),
    normalize=True,
    target_failure_rate=1.0,
    accepted_failure_rates=(0.0, 1.0),
    candidates=2,
    trials=4,
    averaged=2,
)


@pytest.fixture(autouse=True)
def restore_denormals():
    """Training flushes denormal numbers in its whole process, which could change other tests."""
    yield
    torch.set_flush_denormal(False)


def test_training_goes_on_from_its_last_checkpoint_and_bundles_an_acceptable_one(tmp_path):
    run_recipe(RECIPE, tmp_path, lambda _: None)
    reported = []
    run_recipe(replace(RECIPE, stages=(STAGE, replace(STAGE, until=48))), tmp_path, reported.append)
    assert reported == list(range(33, 49))
    assert list(map(checkpoint_steps, saved_checkpoints(tmp_path))) == [16, 32, 48]

    # An untrained car never arrives, so both candidates tie and the later one wins.
    description = select_checkpoint(RECIPE, tmp_path, print).description
    assert description.normalisation
    assert description.provenance["chosen_step"] == 48
    assert description.provenance["measured"]["env_seed_0"]["failure_rate"] == 1
    strict = replace(RECIPE, accepted_failure_rates=(0.0, 0.5), candidates=1)
    with pytest.raises(SetupError, match="No checkpoint"):
        select_checkpoint(strict, tmp_path, print)
