"""Policies that keep state, as robot trainers export them, against torch over whole episodes."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from policyfuzz_services.agent.conversion.convert import convert, convert_located, locate_policy
from policyfuzz_services.agent.conversion.policy_source import PolicySource
from policyfuzz_services.agent.graph import Graph
from policyfuzz_services.domain.errors import SetupError
from tests.support.policies import act, open_session

SIZE, ACTIONS = 7, 3
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::UserWarning", "ignore::torch.jit.TracerWarning"
)


def mlp(inputs, activation=nn.ELU):
    return nn.Sequential(nn.Linear(inputs, 16), activation(), nn.Linear(16, ACTIONS))


class InBuffers(nn.Module):
    def __init__(self, layers=1):
        super().__init__()
        self.memory, self.actor = nn.LSTM(SIZE, 8, layers), mlp(8)
        self.register_buffer("hidden", torch.zeros(layers, 1, 8))
        self.register_buffer("cell", torch.zeros(layers, 1, 8))

    def forward(self, x):
        out, (hidden, cell) = self.memory(x.unsqueeze(0), (self.hidden, self.cell))
        self.hidden[:] = hidden
        self.cell[:] = cell
        return self.actor(out.squeeze(0))

    @torch.jit.export
    def reset_memory(self):
        self.hidden[:] = 0.0
        self.cell[:] = 0.0


class InAttribute(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory, self.actor, self.hidden = nn.GRU(SIZE, 8), mlp(8), torch.ones(1, 1, 8)

    def forward(self, x):
        out, self.hidden = self.memory(x.unsqueeze(0), self.hidden)
        return self.actor(out[0]), out


class ShiftedHistory(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.history = mlp(4 * SIZE), torch.zeros(1, 4, SIZE)

    def forward(self, x):
        self.history[:, :-1] = self.history[:, 1:].clone()
        self.history[:, -1] = x.clamp(-1, 1)
        return self.actor(self.history.flatten(1))


class FilledHistory(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.history, self.is_first = mlp(3 * SIZE), torch.zeros(3, SIZE), True

    def forward(self, x):
        if self.is_first:
            self.history, self.is_first = x.repeat(3, 1), False
        self.history = torch.cat([self.history[1:], x])
        return self.actor(self.history.view(1, -1))


class Explicit(nn.Module):
    def __init__(self, reshapes):
        super().__init__()
        self.memory, self.actor, self.reshapes = nn.LSTM(SIZE, 8), mlp(8), reshapes

    def forward(self, x, hidden, cell):
        out, (hidden, cell) = self.memory(x.unsqueeze(0), (hidden, cell))
        return self.actor(out[0].reshape(1, 8) if self.reshapes else out[0]), hidden, cell


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_acts_as(services, bundle, new_episode):
    """Five episodes side by side, of which two end early, as one batch."""
    assert Graph(bundle.graph).fixed_rows != 1
    assert not (bundle.description.ports and bundle.description.ports.state)
    boxes = (spaces.Box(-np.inf, np.inf, (size,)) for size in (SIZE, ACTIONS))
    session, sources = open_session(services, bundle, *boxes, 5), [new_episode() for _ in range(5)]
    for step, seen in enumerate(np.random.default_rng(1).normal(size=(30, 5, SIZE)).astype("f4")):
        rows = np.arange(5) if step < 9 else np.array([0, 2, 4])
        with torch.no_grad():
            due = [sources[row](torch.from_numpy(seen[row : row + 1])) for row in rows]
        due = torch.cat([each[0] if isinstance(each, tuple) else each for each in due])
        np.testing.assert_allclose(act(session, seen[rows], rows), due, atol=1e-5)


@pytest.mark.parametrize(
    "make", [lambda: mlp(SIZE), InBuffers, InAttribute, ShiftedHistory, FilledHistory]
)
@pytest.mark.slow
def test_torchscript_has_a_state_for_each_episode(local, tmp_path, make):
    module = make()
    scripted = torch.jit.script(copy.deepcopy(module))
    if hasattr(module, "reset_memory"):
        with torch.no_grad():
            scripted(torch.ones(1, SIZE))
    scripted.save(file := tmp_path / "policy.pt")
    bundle = convert(PolicySource(source=file), trust_code=True)
    assert_acts_as(local, bundle, lambda: copy.deepcopy(module))


@pytest.mark.slow
def test_torchscript_with_a_state_converts_to_the_same_bytes_each_time(tmp_path):
    torch.jit.script(ShiftedHistory()).save(file := tmp_path / "policy.pt")
    first, second = (convert(PolicySource(source=file), trust_code=True) for _ in range(2))
    assert first.to_bytes() == second.to_bytes()


@pytest.mark.parametrize(
    ("make", "trust", "said"),
    [
        (InBuffers, False, "--trust-code"),
        (lambda: Explicit(False), True, "several inputs"),
    ],
)
def test_torchscript_that_cannot_be_followed_is_refused(tmp_path, make, trust, said):
    torch.jit.script(make()).save(file := tmp_path / "policy.pt")
    with pytest.raises(SetupError, match=said):
        convert(PolicySource(source=file), trust_code=trust)


@pytest.mark.parametrize("reshapes", [False, True])
def test_onnx_with_h_in_and_c_in_runs_as_a_batch(local, tmp_path, reshapes):
    module, state = Explicit(reshapes), torch.zeros(1, 1, 8)
    torch.onnx.export(
        module,
        (torch.zeros(1, SIZE), state, state.clone()),
        file := tmp_path / "policy.onnx",
        input_names=["obs", "h_in", "c_in"],
        output_names=["actions", "h_out", "c_out"],
        dynamo=False,
    )

    def new_episode():
        states = [state, state]

        def step(seen):
            action, *states[:] = module(seen, *states)
            return action

        return step

    assert_acts_as(local, convert(PolicySource(source=file)), new_episode)


def prefixed(prefix, module):
    return {f"{prefix}.{name}": tensor for name, tensor in module.state_dict().items()}


@pytest.mark.parametrize(("release", "lstm_layers"), [(2, 2), (3, 0), (5, 1)])
@pytest.mark.slow
def test_an_rsl_rl_checkpoint_needs_no_trust(local, tmp_path, release, lstm_layers):
    """Release 3 names its memory as release 2 does, so it is tested without one."""
    source = InBuffers(lstm_layers) if lstm_layers else mlp(SIZE)
    mean, deviation = torch.randn(1, SIZE), torch.rand(1, SIZE) + 0.5
    statistics = {"_mean": mean, "_std": deviation, "_var": deviation**2}
    if release == 2:
        weights = prefixed("actor", source.actor) | prefixed("memory_a.rnn", source.memory)
        weights |= prefixed("critic", mlp(9)) | {"std": torch.ones(ACTIONS)}
        saved = {"model_state_dict": weights, "obs_norm_state_dict": statistics}
    elif release == 3:
        weights = prefixed("actor", source) | prefixed("critic", mlp(9))
        weights |= {f"actor_obs_normalizer.{key}": value for key, value in statistics.items()}
        saved = {"model_state_dict": weights | {"std": torch.ones(ACTIONS)}}
    else:
        weights = prefixed("mlp", source.actor) | prefixed("rnn.rnn", source.memory)
        weights |= {f"obs_normalizer.{key}": value for key, value in statistics.items()}
        saved = {"actor_state_dict": weights | {"distribution.std_param": torch.ones(ACTIONS)}}
    torch.save(saved | {"iter": 9, "infos": None}, file := tmp_path / "model_9.pt")

    def new_episode():
        module = copy.deepcopy(source)
        return lambda seen: module((seen - mean) / (deviation + 0.01))

    converted = convert_located(PolicySource(source=file), locate_policy(str(file)), False)
    assert_acts_as(local, converted.bundle, new_episode)
    assert [notice.code for notice in converted.notices] == ["activation-guessed"]


def test_an_rsl_rl_activation_is_read_or_stated_and_unknown_weights_are_refused(local, tmp_path):
    source, file = mlp(SIZE, nn.Tanh), tmp_path / "model_1.pt"
    torch.save({"model_state_dict": prefixed("actor", source)}, file)
    assert_acts_as(local, convert(PolicySource(source=file, activation="tanh")), lambda: source)
    (tmp_path / "params").mkdir()
    (tmp_path / "params" / "agent.yaml").write_text("policy:\n  activation: tanh\n")
    assert_acts_as(local, convert(PolicySource(source=file)), lambda: source)
    torch.save({"model_state_dict": prefixed("actor", source) | prefixed("encoder", source)}, file)
    with pytest.raises(SetupError, match=r"encoder\.0\.weight"):
        convert(PolicySource(source=file))
