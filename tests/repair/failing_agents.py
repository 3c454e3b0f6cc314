"""Agents that walk over the ledge, and campaigns on them."""

import stable_baselines3
import torch
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import policyfuzz
from tests.repair import toy_environment


def untrained(algorithm, normalised):
    """An untrained model that moves on wherever it is."""
    env = DummyVecEnv([lambda: toy_environment.Ledge(algorithm == "DQN")])
    if normalised:
        env = VecNormalize(env)
        env.obs_rms.mean[:], env.obs_rms.var[:] = 0.5, 0.25
    model = getattr(stable_baselines3, algorithm)(
        "MlpPolicy", env, seed=0, policy_kwargs={"net_arch": [32, 32]}
    )
    last = {
        "PPO": "action_net",
        "SAC": "actor.mu",
        "TD3": "actor.mu.4",
        "DQN": "q_net.q_net.4",
    }[algorithm]
    layer = model.policy.get_submodule(last)
    with torch.no_grad():
        layer.weight *= 0.01
        layer.bias[:] = torch.tensor([0.0, 0.1] if algorithm == "DQN" else [0.6])
    return model


def subject(folder, algorithm, normalised=False):
    """Saves a reckless agent, and returns the options of a campaign on it."""
    model = untrained(algorithm, normalised)
    model.save(file := folder / "original.zip")
    if normalised:
        model.env.save(folder / "vecnormalize.pkl")
    env = {
        "name": f"{toy_environment.__file__}:Ledge",
        "arguments": {"discrete": algorithm == "DQN"},
        "horizon": 5,
        "inputs": {"start": {"range": [-0.5, 0.95], "option": "start"}},
        "crash": "terminated",
    }
    statistics = {"statistics": folder / "vecnormalize.pkl"} if normalised else {}
    return {"env": env, "agent": file, "tests": 200, "workers": 1, "force": True, **statistics}


def campaign(folder, algorithm, normalised=False, **more):
    options = subject(folder, algorithm, normalised) | more
    policyfuzz.run(**options, strategy="random", out=folder / "campaign")
    return folder / "campaign"
