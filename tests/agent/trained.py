"""Small models that have taken a few steps, and the files that RL Zoo writes beside them."""

import functools

import gymnasium
import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from tests.agent.conftest import greedy, plain_returns

PENDULUM = "Pendulum-v1"


def new_model(env, algorithm=PPO, seed=0, **policy):
    settings = {"n_steps": 32, "batch_size": 32, "n_epochs": 1}
    settings = settings if algorithm is PPO else {"buffer_size": 1} if algorithm is SAC else {}
    model = algorithm(
        "MlpPolicy", env, seed=seed, policy_kwargs={"net_arch": [8]} | policy, **settings
    )
    if algorithm is PPO:
        # A new policy acts almost alike on every observation, which would hide mistakes.
        torch.nn.init.normal_(model.policy.action_net.weight)
    return model


def train(algorithm=PPO, seed=0, env_id=PENDULUM, normalised=True, **normalisation):
    """Returns a new model that has taken 64 steps, by default under VecNormalize."""
    env = make_vec_env(env_id, seed=seed)
    env = VecNormalize(env, **normalisation) if normalised else env
    return new_model(env, algorithm, seed).learn(64)


@functools.cache
def trained(algorithm=PPO, seed=0, **settings):
    """Returns a model as `train` does, which tests share and so must not train further."""
    return train(algorithm, seed, **settings)


def own_returns(model, env_id=PENDULUM, **arguments):
    return plain_returns(
        gymnasium.make(env_id, **arguments), greedy(model, model.get_vec_normalize_env())
    )


def zoo_yaml(**values):
    """Each value is YAML already."""
    pairs = "".join(f"  - - {key}\n    - {value}\n" for key, value in values.items())
    return f"!!python/object/apply:collections.OrderedDict\n-\n{pairs}"
