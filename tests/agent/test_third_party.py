"""Real agents that other people trained, some of them years ago with the old `gym`."""

import json
import pickle
import shutil
import sys
import zipfile

import gymnasium
import numpy as np
import onnxruntime
import pytest
from sb3_contrib import TQC
from stable_baselines3 import DQN, PPO, SAC

from policyfuzz import Campaign
from policyfuzz_services.agent.conversion.convert import convert
from policyfuzz_services.agent.conversion.policy_source import PolicySource
from policyfuzz_services.campaign_file.setup import Setup
from policyfuzz_services.simulation.environments.walker.stock import make_gymnasium_walker
from tests.support.policies import act, open_session

WALKER = "BipedalWalkerHardcore-v3"


def visited(env, count=1_000):
    env.action_space.seed(0)
    observations = [env.reset(seed=0)[0]]
    while len(observations) < count:
        observation, _, *ended, _ = env.step(env.action_space.sample())
        observations.append(env.reset()[0] if any(ended) else observation)
    return np.array(observations)


def load_with_the_library(algorithm, path, env):
    """Stable-Baselines3 opens an old file if it is handed all that it would unpickle."""
    data = json.loads(zipfile.ZipFile(path).read("data"))
    pickled = [key for key, value in data.items() if isinstance(value, dict) and ":type:" in value]
    given = {key: None for key in pickled if key not in ("policy_class", "policy_kwargs")}
    given |= {"observation_space": env.observation_space, "action_space": env.action_space}
    given |= {"learning_rate": 0.0, "clip_range": 0.0, "train_freq": 1, "buffer_size": 1}
    return algorithm.load(path, custom_objects=given | {"target_entropy": 0.0})


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("source", "algorithm", "env_id"),
    [
        ("walker/sac.zip", SAC, WALKER),
        ("zoo/dqn/MountainCar-v0_1", DQN, "MountainCar-v0"),
        ("zoo/ppo/MountainCar-v0_1", PPO, "MountainCar-v0"),
        ("zoo/ppo/CartPole-v1_1", PPO, "CartPole-v1"),
        ("zoo/ppo/LunarLander-v2_1", PPO, "LunarLander-v3"),
        (f"zoo/ppo/{WALKER}_1", PPO, WALKER),
        ("zoo/tqc/Pendulum-v1_1", TQC, "Pendulum-v1"),
    ],
)
def test_actions_match_predict(local, third_party, monkeypatch, source, algorithm, env_id):
    path, env = third_party / source, gymnasium.make(env_id)
    bundle, observations = convert(PolicySource(source=str(path))), visited(env)
    assert "gym" not in sys.modules
    session = open_session(local, bundle, env.observation_space, env.action_space, 1_000)
    actions = act(session, observations)

    for old in ("gym", "gym.spaces", "gym.spaces.box", "gym.spaces.discrete"):
        monkeypatch.setitem(sys.modules, old, gymnasium.spaces)
    for statistics in path.glob("*/vecnormalize.pkl"):
        with statistics.open("rb") as file:
            observations = _WithoutGenerators(file).load().normalize_obs(observations)
    model = load_with_the_library(algorithm, next(path.glob("*.zip"), path), env)
    assert actions == pytest.approx(model.predict(observations, deterministic=True)[0], abs=1e-4)


class _Dropped:
    def __init__(self, *_):
        pass

    def __setstate__(self, _):
        pass


class _WithoutGenerators(pickle.Unpickler):
    """Old spaces hold generators in a form that today's NumPy cannot read."""

    def find_class(self, module, name):
        is_generator = module.startswith(("numpy.random", "gym.utils"))
        return _Dropped if is_generator else super().find_class(module, name)


def test_onnx_actions_match_onnx_runtime(local, third_party):
    path, env = str(third_party / "walker/td3.onnx"), gymnasium.make(WALKER)
    bundle, observations = convert(PolicySource(source=path)), visited(env)
    session = open_session(local, bundle, env.observation_space, env.action_space, 1_000)
    (due,) = onnxruntime.InferenceSession(path).run(None, {"observation": observations})
    assert act(session, observations) == pytest.approx(due, abs=1e-4)


@pytest.mark.slow
def test_a_zoo_agent_works_from_its_folder_and_is_stopped_without_its_statistics(cli, third_party):
    folder = third_party / "zoo/ppo/MountainCar-v0_1"
    run = (
        "run",
        "--env=mountain-car",
        "--tests=200",
        "--batch-size=100",
        "--strategy=random",
        "--json",
    )
    assert cli(*run, "--agent", folder).json["crashes"] == 0
    shutil.copy(folder / "MountainCar-v0.zip", "alone.zip")
    assert "--statistics" in cli(*run, "--agent=alone.zip", status=2).stderr
    statistics = folder / "MountainCar-v0" / "vecnormalize.pkl"
    assert cli(*run, "--agent=alone.zip", "--statistics", statistics).json["crashes"] == 0


@pytest.mark.slow
def test_a_widened_range_finds_the_zoo_dqns_blind_spot(cli, third_party):
    agent = third_party / "zoo/dqn/MountainCar-v0_1"
    command = ("estimate", "--env=mountain-car", "--agent", agent, "--tests=5000", "--json")
    found = cli(*command, "--range", "position=-1.2:0.6").json
    assert found["low"] < 0.023 < found["high"] < 0.03
    span = found["failing_inputs"]["position"]
    assert -0.684 <= round(span["low"], 3) < round(span["high"], 3) <= -0.638


@pytest.mark.slow
def test_walker_crashes_repeat_in_any_batch_and_in_stock_gymnasium(cli, local, third_party):
    """This agent amplifies any difference in rounding, such as another batch would cause."""
    options = {
        "env": "bipedal-walker",
        "agent": third_party / "walker/sac.zip",
        "validator": third_party / "walker/td3.onnx",
        "strategy": "mdpfuzz",
        "tests": 48,
        "batch_size": 12,
        "seed": 1,
    }
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    embedded = cli("run", *flags, "--workers=1", "--out=embedded", "--json").json
    assert embedded["valid"] > 0
    # These services split each batch between two workers.
    setup = Setup.of(None, options, trust_code=False)
    spec = setup.spec(local.metrics.put_policy, local.simulation.describe)
    assert local.run(**dict(spec)).digest == embedded["digest"]
    assert cli("replay", "embedded", "--all", "--json").json["identical"] == embedded["crashes"]

    exported = cli("export", "embedded", "--crashes", "--actions").stdout.splitlines()
    assert len(exported) == len(Campaign("embedded").tests(crashes=True))
    for crash in map(json.loads, exported):
        stock = make_gymnasium_walker(crash["input"], crash["env_seed"])
        stock.reset()
        endings = [stock.step(np.float32(action))[2] for action in crash["actions"]]
        assert endings == [False] * (crash["steps"] - 1) + [True]
        assert stock.game_over


@pytest.mark.slow
def test_a_zoo_agent_of_a_retired_environment_runs_on_its_successor(prepare, local, third_party):
    spec = prepare(agent=third_party / "zoo/ppo/LunarLander-v2_1", tests=2, strategy="random").spec
    summary = local.run(**dict(spec))
    assert (summary.env, summary.tests) == ("LunarLander-v3", 2)
    assert {notice.code: notice.severity for notice in summary.notices}[
        "environment-retired"
    ] == "caution"
