"""TorchScript modules with several arguments or as encoders, against the modules themselves."""

import copy

import pytest
import torch
from torch import nn

from policyfuzz_services.agent.bundle import validate_upload
from policyfuzz_services.domain.errors import SetupError
from tests.agent.pipelines import (
    GROUPS,
    TERMS,
    assert_acts_as,
    stored_bundle,
    with_robot,
    write_layer,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


class Convolving(nn.Module):
    def __init__(self):
        super().__init__()
        self.over_time, self.head = nn.Conv1d(5, 4, 3), nn.Linear(9, 2)
        self.register_buffer("table", torch.randn(8, 2))

    def forward(self, past, now, step):
        features = self.over_time(past).flatten(1)
        return self.head(torch.cat([features, now], 1)) + self.table[step]


class Joining(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(20, 2)

    def forward(self, first, second):
        return self.head(torch.cat([first, second], 1))


class Counted(Joining):
    def forward(self, obs, history, step: int):
        return self.head(torch.cat([obs, history], 1)) * step


class Flattening(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(15, 2)

    def forward(self, frames):
        return self.head(frames.flatten(1, 2))


class Estimator(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(15, 4)
        self.register_buffer("memory", torch.zeros(1, 4))

    def forward(self, history):
        self.memory.add_(self.layer(history))
        return -self.memory, self.memory.tanh()


@pytest.fixture
def robot(prepare, tmp_path):
    torch.manual_seed(0)

    def prepared(module, groups=GROUPS, keys=None, **agent):
        torch.jit.script(module).save(file := tmp_path / "actor.jit")
        keys = keys or {"observation_groups": groups}
        return with_robot(prepare, tmp_path, keys, source=file, **agent)

    return prepared


def called(module, *arguments):
    rows = [each if isinstance(each, int) else torch.tensor(each)[None] for each in arguments]
    with torch.no_grad():
        returned = module(*rows)
    return (returned[1] if isinstance(returned, tuple) else returned).numpy()


def test_arguments_are_matched_where_only_one_order_runs(robot):
    made = robot(module := Convolving(), GROUPS | {"step": [0]})

    def plain(obs, history, step):
        return called(module, history.T, obs, step[0].astype("i8"))

    assert_acts_as(made, lambda: plain)


def test_arguments_that_run_in_either_order_must_be_stated(robot):
    with pytest.raises(SetupError, match="Sizes do not show what feeds first, second"):
        robot(module := Joining())
    made = robot(module, inputs={"first": "history"})
    assert_acts_as(made, lambda: lambda obs, history: called(module, history.ravel(), obs))


def test_a_module_that_takes_an_integer_runs_unconverted_and_on_no_server(robot):
    made = robot(module := Counted(), GROUPS | {"step": [0]})

    def plain(obs, history, step):
        return called(module, obs, history.ravel(), int(step[0]))

    assert_acts_as(made, lambda: plain, on_server=False)
    with pytest.raises(SetupError, match="server never runs"):
        validate_upload(stored_bundle(made).to_bytes())


def test_a_history_axis_that_runs_either_way_must_be_stated(robot):
    module, keys = Flattening(), {"observation": TERMS, "history": 3}
    with pytest.raises(SetupError, match="name: observation, history_axis: first"):
        robot(module, keys=keys)
    made = robot(module, keys=keys, inputs={"name": "observation", "history_axis": "last"})
    assert_acts_as(made, lambda: lambda observation: called(module, observation.reshape(3, 5).T))


def test_a_recurrent_torchscript_encoder_feeds_an_onnx_actor(prepare, tmp_path):
    torch.jit.script(module := Estimator()).save(file := tmp_path / "estimator.pt")
    actor = write_layer(tmp_path / "actor.onnx", {"x": [1, 9]})

    def prepared(**keys):
        agent = {"source": tmp_path / "actor.onnx", "encoders": {"z": {"source": file} | keys}}
        groups = {"observation_groups": GROUPS}
        return with_robot(prepare, tmp_path, groups, inputs=["obs", "z"], **agent)

    def new_episode():
        estimator = copy.deepcopy(module)
        return lambda obs, history: actor(obs, called(estimator, history.ravel()))

    with pytest.raises(SetupError, match=r"the outputs \[0, 1\]"):
        prepared()
    assert_acts_as(prepared(output=1), new_episode, steps=4)
    with pytest.raises(SetupError, match=r"estimator\.pt .* --trust-code"):
        prepare(
            env="Pendulum-v1", agent={"source": tmp_path / "actor.onnx", "encoders": {"z": file}}
        )
