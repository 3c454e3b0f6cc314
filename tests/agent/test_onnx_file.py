"""ONNX files as people export them, against the modules that they came from."""

import os
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch
from stable_baselines3 import SAC, TD3

from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.domain.errors import SetupError
from tests.agent.conftest import greedy, plain_returns
from tests.agent.trained import PENDULUM, new_model, own_returns, trained

pytestmark = pytest.mark.filterwarnings("ignore")
ROW = torch.zeros(1, 3)


class Network(torch.nn.Module):
    def __init__(self, forward, **layers):
        super().__init__()
        self._forward = forward
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, *inputs):
        return self._forward(self, *inputs)


@pytest.fixture
def export(tmp_path):
    torch.manual_seed(0)

    def exported(network, *examples, **names):
        torch.onnx.export(network, examples, tmp_path / "policy.onnx", dynamo=False, **names)
        return tmp_path / "policy.onnx"

    return exported


def returns_of(function, **more):
    def act(observation):
        with torch.no_grad():
            return function(torch.tensor(observation)[None]).numpy().ravel()

    return plain_returns(gymnasium.make(PENDULUM), act, **more)


def recurrent_returns(network, zeros):
    state = []

    def step(observation):
        action, *state[:] = network(observation, *state)
        return action

    return returns_of(step, start=lambda: state.__setitem__(slice(None), zeros))


@pytest.mark.parametrize(
    ("rows", "names"),
    [
        (1, {}),
        (4, {}),
        (1, {"input_names": ["obs", "h0", "c0"], "output_names": ["mu", "hn", "cn"]}),
        (
            2,
            {
                "input_names": ["x", "a", "b"],
                "output_names": ["y", "c", "d"],
                "dynamic_axes": {"x": [0], "y": [0], **{name: [1] for name in "abcd"}},
            },
        ),
    ],
)
def test_each_episode_carries_its_own_lstm_state(prepare, export, rows, names):
    def forward(self, observation, hidden, cell):
        features, (hidden, cell) = self.memory(observation[None], (hidden, cell))
        return 9 * self.head(features[0]), hidden, cell

    network = Network(forward, memory=torch.nn.LSTM(3, 5, 2), head=torch.nn.Linear(5, 1))
    file = export(network, torch.zeros(rows, 3), *torch.zeros(2, 2, rows, 5).unbind(), **names)
    made = prepare(env=PENDULUM, agent=file)
    assert recurrent_returns(network, torch.zeros(2, 2, 1, 5)) == made.returns()
    assert not made.cautions


def test_state_is_paired_by_name_or_by_the_user_but_never_by_order(prepare, export):
    def forward(self, observation, first, second):
        return self.head(first - second), first / 2 + observation, second / 3 - observation

    network = Network(forward, head=torch.nn.Linear(3, 1))
    examples, due = torch.zeros(3, 1, 3).unbind(), recurrent_returns(network, [ROW, ROW])
    file = export(
        network, *examples, input_names=["o", "p_in", "q"], output_names=["y", "p_out", "next_q"]
    )
    assert due == prepare(env=PENDULUM, agent=file).returns()
    file = export(network, *examples, input_names=["o", "p", "q"], output_names=["y", "r", "s"])
    with pytest.raises(SetupError, match=r"recurrent state.*onnx\.state"):
        prepare(env=PENDULUM, agent=file).returns()
    stated = {"source": file, "onnx": {"state": {"p": "r", "q": "s"}}}
    assert due == prepare(env=PENDULUM, agent=stated).returns()


@pytest.mark.parametrize("shape", [(3,), (1, 1, 3)])
def test_the_batch_axis_may_be_missing_or_have_company(prepare, export, shape):
    layer = torch.nn.Linear(3, 1)
    assert (
        returns_of(layer)
        == prepare(env=PENDULUM, agent=export(layer, torch.zeros(shape))).returns()
    )


@pytest.mark.parametrize("env_id", [PENDULUM, "CartPole-v1"])
@pytest.mark.parametrize("order", [1, -1])
def test_the_action_is_told_from_the_value_and_the_log_probability(prepare, export, env_id, order):
    model = new_model(env_id)
    network = Network(lambda self, x: self.policy(x, True)[::order], policy=model.policy)
    made = prepare(
        env=env_id, agent=export(network, torch.zeros(1, *model.observation_space.shape))
    )
    assert own_returns(model, env_id) == made.returns()
    assert not made.cautions


def test_outputs_that_look_alike_must_be_named(prepare, export):
    layers = {"one": torch.nn.Linear(3, 1), "two": torch.nn.Linear(3, 1)}
    network = Network(lambda self, x: (self.one(x), self.two(x)), **layers)
    for names in (["value", "y"], ["action_log_prob", "action_mean"]):
        file = export(network, ROW, output_names=names)
        assert returns_of(network.two) == prepare(env=PENDULUM, agent=file).returns()
    file = export(network, ROW, output_names=["y", "z"])
    with pytest.raises(SetupError, match=r"several outputs \(y .*, z .*action: NAME"):
        prepare(env=PENDULUM, agent=file)
    with pytest.raises(SetupError, match="no output 'zz'; did you mean 'z'"):
        prepare(env=PENDULUM, agent={"source": file, "onnx": {"action": "zz"}})
    made = prepare(env=PENDULUM, agent={"source": file, "onnx": {"action": "z"}})
    assert returns_of(network.two) == made.returns()


def test_logits_and_their_probabilities_are_one_choice(prepare, export):
    layer = torch.nn.Linear(4, 2)
    network = Network(lambda self, x: ((y := self.layer(x)).softmax(1), y), layer=layer)
    made = prepare(env="CartPole-v1", agent=export(network, torch.zeros(1, 4)))
    due = plain_returns(
        gymnasium.make("CartPole-v1"), lambda o: int(layer(torch.tensor(o)).argmax())
    )
    assert due == made.returns()


def test_the_user_names_inputs_and_constants(prepare, export):
    network = Network(lambda self, gain, x: gain * self.head(x), head=torch.nn.Linear(3, 1))
    file = export(network, torch.ones(1), ROW, input_names=["gain", "x"])
    ports = {"inputs": {"x": "observation"}, "constants": {"gain": 2}}
    made = prepare(env=PENDULUM, agent={"source": file, "onnx": ports})
    assert returns_of(lambda x: network(2, x)) == made.returns()


@pytest.mark.parametrize("algorithm", [SAC, TD3])
def test_a_library_actor_is_rescaled_as_its_predict_does(prepare, export, algorithm):
    model = new_model(PENDULUM, algorithm)
    network = Network(lambda self, x: self.actor._predict(x, True), actor=model.actor)
    made = prepare(env=PENDULUM, agent=export(network, ROW))
    assert plain_returns(gymnasium.make(PENDULUM), greedy(model)) == made.returns()
    assert not made.cautions


def test_another_tanh_in_other_bounds_blocks_the_gate_until_the_user_decides(
    prepare, export, local
):
    network = torch.nn.Sequential(torch.nn.Linear(3, 1), torch.nn.Tanh())
    made = prepare(env=PENDULUM, agent=(file := export(network, ROW)))
    assert returns_of(network) == made.returns()
    assert made.cautions == {"tanh-not-rescaled": "blocks-gate"}
    description = Bundle.from_bytes(local.metrics.get_policy(made.spec.agent.policy)).description
    assert not {"ports", "rescale_actions"} & description.model_dump().keys()
    for rescale, scale in ((True, 2), (False, 1)):
        made = prepare(env=PENDULUM, agent={"source": file, "rescale_actions": rescale})
        assert returns_of(lambda x, scale=scale: scale * network(x)) == made.returns()
        assert not made.cautions


def test_statistics_beside_a_graph_that_lacks_them_block_the_gate(prepare, export, tmp_path):
    (normaliser := trained().get_vec_normalize_env()).save(tmp_path / "vecnormalize.pkl")
    layer, mean = torch.nn.Linear(3, 1), torch.tensor(np.float32(normaliser.obs_rms.mean))
    made = prepare(env=PENDULUM, agent=export(layer, ROW))
    assert made.cautions == {"statistics-unused": "blocks-gate"}
    assert made.facts("statistics-unused")[0]["files"] == ["vecnormalize.pkl"]
    centred = Network(lambda self, x: self.layer(x - mean), layer=layer)
    assert not prepare(env=PENDULUM, agent=export(centred, ROW)).cautions


def test_telemetry_is_switched_off_whatever_was_imported_first():
    # A stand-in, since the real library would start its telemetry before the package loads.
    script = """
import os, sys, unittest.mock
sys.modules["onnxruntime"] = runtime = unittest.mock.Mock()
import policyfuzz_services, huggingface_hub.constants
runtime.disable_telemetry_events.assert_called()
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
assert huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY
"""
    bare = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    subprocess.run([sys.executable, "-c", script], env=bare, check=True)
