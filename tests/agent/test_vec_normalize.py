"""A model gets its own normalisation statistics, or the user hears that it has none."""

import gymnasium
import pytest
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

from policyfuzz_services.domain.errors import SetupError
from tests.agent.conftest import greedy, plain_returns
from tests.agent.trained import PENDULUM, new_model, own_returns, train, trained


def save(model, checkpoint=None, statistics=None):
    if checkpoint:
        model.save(checkpoint)
    if statistics:
        statistics.parent.mkdir(parents=True, exist_ok=True)
        model.get_vec_normalize_env().save(statistics)


@pytest.mark.parametrize("algorithm", [PPO, SAC])
@pytest.mark.parametrize("place", ["run/b.stats", "run/scaling/b.pkl", "b.pkl"])
def test_statistics_are_found_by_content_among_those_of_other_runs(
    prepare, tmp_path, algorithm, place
):
    model, other = trained(algorithm), trained(algorithm, seed=1)
    save(other, statistics=tmp_path / "run/vecnormalize.pkl")
    save(model, tmp_path / "run/model.zip", tmp_path / place)
    made = prepare(env=PENDULUM, agent=tmp_path / "run/model.zip")
    assert own_returns(model) == made.returns()
    assert not made.cautions


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_an_earlier_checkpoint_gets_the_statistics_of_its_run(prepare, tmp_path, algorithm):
    model = train(algorithm).learn(64, CheckpointCallback(40, tmp_path, "early"))
    save(model, tmp_path / "final.zip", tmp_path / "x.pkl")
    save(trained(algorithm, seed=1), tmp_path / "other.zip", tmp_path / "y.pkl")
    early = algorithm.load(tmp_path / "early_40_steps.zip")
    made = prepare(env=PENDULUM, agent=tmp_path / "early_40_steps.zip")
    act = greedy(early, model.get_vec_normalize_env())
    assert plain_returns(gymnasium.make(PENDULUM), act) == made.returns()
    assert not made.cautions


@pytest.mark.parametrize("algorithm", [PPO, SAC])
@pytest.mark.parametrize("settings", [{"normalised": False}, {"norm_obs": False}])
def test_a_model_of_raw_observations_takes_no_neighbours_statistics(
    prepare, tmp_path, algorithm, settings
):
    save(model := trained(algorithm, **settings), tmp_path / "raw.zip")
    save(trained(algorithm, seed=1), tmp_path / "other.zip", tmp_path / "vecnormalize.pkl")
    made = prepare(env=PENDULUM, agent=tmp_path / "raw.zip")
    assert own_returns(model) == made.returns()
    assert not made.cautions


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_a_model_without_its_statistics_stops_until_the_user_says_none(
    prepare, tmp_path, algorithm
):
    save(model := trained(algorithm), tmp_path / "model.zip")
    save(trained(algorithm, seed=1), tmp_path / "other.zip", tmp_path / "vecnormalize.pkl")
    bare = plain_returns(gymnasium.make(PENDULUM), greedy(model))
    for agent in (tmp_path / "model.zip", algorithm.load(tmp_path / "model.zip")):
        with pytest.raises(SetupError, match=r"VecNormalize.*--statistics none"):
            prepare(env=PENDULUM, agent=agent)
        made = prepare(env=PENDULUM, agent=agent, statistics="none")
        assert bare == made.returns()
        assert not made.cautions


@pytest.mark.parametrize("steps", [7, 10])
def test_a_frame_stack_is_no_sign_of_normalising_even_after_a_reset(prepare, steps):
    env = make_vec_env(PENDULUM, seed=0, env_kwargs={"max_episode_steps": 10})
    assert not prepare(
        env=PENDULUM, agent=new_model(VecFrameStack(env, 2), SAC).learn(steps)
    ).cautions


def test_a_mere_sign_of_vec_normalize_blocks_the_gate(prepare, tmp_path):
    model = trained(env_id="CartPole-v1", norm_obs=False)
    save(model, tmp_path / "model.zip")
    made = prepare(env="CartPole-v1", agent=tmp_path / "model.zip")
    assert own_returns(model, "CartPole-v1") == made.returns()
    assert made.cautions == {"statistics-missing": "blocks-gate"}
    save(model, statistics=tmp_path / "rewards.pkl")
    assert not prepare(env="CartPole-v1", agent=tmp_path / "model.zip").cautions


def test_several_files_that_could_be_its_own_are_named(prepare, tmp_path):
    save(train().learn(320), tmp_path / "model.zip")
    for seed in (1, 2):
        save(trained(seed=seed), statistics=tmp_path / f"{seed}.pkl")
    with pytest.raises(SetupError, match=r"Any of 1\.pkl, 2\.pkl"):
        prepare(env=PENDULUM, agent=tmp_path / "model.zip")


def test_statistics_of_another_shape_are_blamed_rather_than_the_policy(prepare, tmp_path):
    save(trained(env_id="CartPole-v1"), statistics=tmp_path / "a.pkl")
    with pytest.raises(SetupError, match=r"statistics have the shape \(4,\)"):
        prepare(env=PENDULUM, agent=trained(), statistics=tmp_path / "a.pkl").returns()
