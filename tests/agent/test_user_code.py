"""The user's modules, wrappers and objects, as their own script has them."""

import importlib
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import RescaleAction, TransformObservation
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnvWrapper

import policyfuzz
from policyfuzz_services.agent.notices import ACTIVATION_GUESSED
from policyfuzz_services.domain.errors import SetupError
from tests.agent.conftest import HORIZON, greedy, plain_returns
from tests.agent.trained import PENDULUM, new_model, trained
from tests.support.studies import planned

EXTRACTOR = """
from stable_baselines3.common.torch_layers import FlattenExtractor

class Scaled(FlattenExtractor):
    def forward(self, observations):
        return {factor} * super().forward(observations)
"""


class Mirrored(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return -observation


class Shaped(gymnasium.Wrapper):
    def step(self, action):
        return self.env.step(action)


class Passing(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        return self.venv.step_wait()


def pendulum():
    return gymnasium.make(PENDULUM)


def test_each_checkpoint_finds_its_own_module(prepare, tmp_path, monkeypatch):
    for name in ("here", "file", "models", "empty"):
        (tmp_path / name).mkdir()
    (file := tmp_path / "file/campaign.yaml").write_text(f"env: {PENDULUM}")
    monkeypatch.chdir(tmp_path / "here")
    checkpoint = tmp_path / "models/model.zip"
    for factor, folder in enumerate(("here", "file", "models"), 2):
        (module := tmp_path / folder / "own_layers.py").write_text(EXTRACTOR.format(factor=factor))
        with monkeypatch.context() as patch:
            patch.syspath_prepend(module.parent)
            extractor = importlib.import_module("own_layers").Scaled
            (model := new_model(PENDULUM, features_extractor_class=extractor)).save(checkpoint)
            del sys.modules["own_layers"]
        made = prepare(file, trust_code=True, agent=checkpoint)
        assert plain_returns(pendulum(), greedy(model)) == made.returns()
        module.unlink()
    with pytest.raises(SetupError, match=r"No module named 'own_layers'.*beside the checkpoint"):
        prepare(file, trust_code=True, agent=checkpoint)


def test_other_action_bounds_stop_a_checkpoint_until_the_user_decides(prepare, tmp_path):
    unit = RescaleAction(pendulum(), np.float32(-1), np.float32(1))
    (model := new_model(unit)).save(file := tmp_path / "model.zip")
    with pytest.raises(SetupError, match=r"bounds \[-1, 1\], but the environment has \[-2, 2\]"):
        prepare(env=PENDULUM, agent=file)
    bounds = {"min_action": -1, "max_action": 1}
    wrapper = {"name": "gymnasium.wrappers:RescaleAction", "arguments": bounds}
    for keys, env in [
        ({"wrappers": [wrapper]}, unit),
        ({"rescale_actions": True}, unit),
        ({"rescale_actions": False}, pendulum()),
    ]:
        made = prepare(env=PENDULUM, agent={"source": file, **keys})
        assert plain_returns(env, greedy(model)) == made.returns()
        assert not made.cautions


@pytest.mark.parametrize(
    "vector",
    [
        DummyVecEnv,
        pytest.param(lambda makers: SubprocVecEnv(makers, "spawn"), marks=pytest.mark.slow),
    ],
)
def test_a_live_model_needs_the_wrappers_that_changed_its_observations(prepare, vector):
    model = new_model(vector([lambda: Mirrored(pendulum())]))
    due = plain_returns(Mirrored(pendulum()), greedy(model))
    with pytest.raises(SetupError, match="wrappers Mirrored, which the set-up lacks"):
        prepare(env=PENDULUM, agent=model)
    made = prepare(env=PENDULUM, agent=model, wrappers=[f"{__name__}:Mirrored"])
    assert due == made.returns()
    assert not made.cautions
    assert not prepare(env=PENDULUM, agent={"source": model, "wrappers": []}).cautions
    model.env.close()


def test_wrappers_that_may_change_nothing_block_the_gate_until_the_user_decides(prepare):
    for code, env in [
        ("wrappers-missing", Shaped(pendulum())),
        ("wrappers-lost", Passing(DummyVecEnv([pendulum]))),
    ]:
        model = new_model(env)
        assert prepare(env=PENDULUM, agent=model).cautions == {code: "blocks-gate"}
        assert not prepare(env=PENDULUM, agent={"source": model, "wrappers": []}).cautions
    assert not prepare(env=PENDULUM, agent=trained()).cautions


@pytest.mark.slow
def test_objects_anywhere_in_the_options_reach_the_workers_and_replay(tmp_path, monkeypatch):
    class Scaled(gymnasium.ObservationWrapper):
        def __init__(self, env, factor):
            super().__init__(env)
            self.factor = factor

        def observation(self, observation):
            return self.factor * observation

    def make():
        return Scaled(gymnasium.make("Pendulum-v1"), 2)

    shift = {"func": lambda observation: observation + 1, "observation_space": None}
    env = TransformObservation(Scaled(make(), 0.25), **shift)
    model = new_model(env)
    monkeypatch.setattr(sys.modules["__main__"], "fell", lambda o, *_: o[0] < 0.6, raising=False)
    live = {
        "env": {"name": make, "crash": {"function": "__main__:fell"}, "horizon": HORIZON},
        "wrappers": [(Scaled, {"factor": 0.25})],
        "agent": {
            "source": model,
            "wrappers": [{"name": "gymnasium.wrappers:TransformObservation", "arguments": shift}],
        },
    }
    campaign = policyfuzz.run(**live, tests=12, workers=1, out=tmp_path / "out")
    assert live["env"]["name"] is make
    passes = [test for test in campaign.tests().to_pylist() if test["outcome"] == "pass"]
    due = plain_returns(env, greedy(model), seeds=[int(test["input"][0]) for test in passes])
    assert [test["return"] for test in passes] == pytest.approx(due, abs=1e-3)
    replayed = policyfuzz.replay(tmp_path / "out", workers=1, **live)
    assert 0 < replayed.identical == 12 - len(passes) < 12


def test_guesses_in_the_file_block_the_gate_for_the_bundled_agent_too(prepare):
    made = prepare(env="mountain-car", horizon=None, unconfirmed={"env.crash": "Never."})
    assert made.spec.agent.policy == made.services.simulation.describe(made.spec.env).default_agent
    assert made.cautions == {"unconfirmed-setting": "blocks-gate"}


def test_a_caution_does_not_make_a_study_differ(tmp_path):
    options = {"env": "mountain-car", "agent": "mountain-car-dqn", "strategies": "mdpfuzz"}
    options |= {"tests": 10, "out": tmp_path / "study"}
    directory, manifest = planned(**options)
    doubted = manifest.spec.replace(
        agent=manifest.spec.agent.replace(notices=[ACTIVATION_GUESSED(policy="it")])
    )
    directory.write(manifest.replace(spec=doubted, id="study-0"))
    assert planned(**options)[1].id == "study-0"
