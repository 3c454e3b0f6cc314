"""The kinds of file that a policy comes in, sound and not."""

import base64
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from gymnasium import spaces
from onnx import TensorProto, helper, numpy_helper, save
from sb3_contrib import ARS
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import FlattenExtractor

from policyfuzz_services.agent.conversion.convert import convert, function_bundle
from policyfuzz_services.agent.conversion.policy_source import PolicySource
from policyfuzz_services.domain import limits
from policyfuzz_services.domain.errors import LimitError, SetupError
from tests.support.policies import act, open_session, sample

VECTOR = spaces.Box(-1, 1, (3,), np.float32)


class Doubled(FlattenExtractor):
    def forward(self, observations):
        return 2 * super().forward(observations)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


class Counter:
    count = 0

    def __call__(self, observation):
        self.count += 1
        return np.full(3, self.count / 10)


def load(path, trust_code=False, **settings):
    return convert(PolicySource(source=str(path), **settings), trust_code)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    PPO("MlpPolicy", "CartPole-v1").save(path := tmp_path_factory.mktemp("ppo") / "ppo.zip")
    return path


def rewritten(checkpoint, target, **members):
    with (
        zipfile.ZipFile(checkpoint) as old,
        zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name, data in ({n: old.read(n) for n in old.namelist()} | members).items():
            new.writestr(name, data)
    return target


def with_pickle(checkpoint, target, key, value):
    data = json.loads(zipfile.ZipFile(checkpoint).read("data"))
    data[key] = {":serialized:": base64.b64encode(pickle.dumps(value)).decode()}
    return rewritten(checkpoint, target, data=json.dumps(data))


def write_onnx(path, nodes, batch="batch", **constants):
    given, taken = (helper.make_tensor_value_info(n, TensorProto.FLOAT, [batch, 3]) for n in "xy")
    initial = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "policy", [given], [taken], initial)
    save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)]), path)
    return path


def test_a_checkpoint_converts_to_the_same_bytes_however_it_is_named(checkpoint):
    names = (checkpoint, checkpoint.with_suffix(""), checkpoint.parent)
    assert len({load(name).to_bytes() for name in names}) == 1


def test_no_pickle_in_a_checkpoint_runs(checkpoint, tmp_path):
    trap = Touch(tmp_path / "sprung")
    assert load(with_pickle(checkpoint, tmp_path / "a.zip", "lr_schedule", trap)).graph
    for key in ("policy_class", "policy_kwargs", "observation_space"):
        with pytest.raises(SetupError, match=f"{key} refers to.*--trust-code"):
            load(with_pickle(checkpoint, tmp_path / "b.zip", key, trap))
    torch.save(trap, tmp_path / "weights")
    weights = {"policy.pth": (tmp_path / "weights").read_bytes()}
    with pytest.raises(SetupError, match="more than tensors"):
        load(rewritten(checkpoint, tmp_path / "c.zip", **weights))
    (tmp_path / "statistics.pkl").write_bytes(pickle.dumps(trap))
    with pytest.raises(SetupError, match="not saved by VecNormalize"):
        load(checkpoint, statistics=str(tmp_path / "statistics.pkl"))
    assert not trap.path.exists()


def test_a_custom_network_needs_trust_and_then_matches_predict(local, tmp_path):
    model = PPO("MlpPolicy", "Pendulum-v1", policy_kwargs={"features_extractor_class": Doubled})
    model.save(tmp_path / "custom.zip")
    with pytest.raises(SetupError, match="--trust-code"):
        load(tmp_path / "custom.zip")
    bundle, observations = load(tmp_path / "custom.zip", True), sample(model.observation_space, 9)
    session = open_session(local, bundle, model.observation_space, model.action_space, 9)
    due = model.predict(observations, deterministic=True)[0]
    assert act(session, observations) == pytest.approx(due, abs=1e-6)


def test_a_bundle_that_names_code_needs_trust(tmp_path):
    (tmp_path / "a.safetensors").write_bytes(function_bundle("os:getcwd").to_bytes())
    with pytest.raises(SetupError, match="--trust-code"):
        load(tmp_path / "a.safetensors")


def test_a_bundle_of_a_later_format_is_not_taken_for_a_damaged_one(tmp_path):
    description = np.frombuffer(b'{"format": 2, "unheard_of": true}', np.uint8)
    (tmp_path / "a.safetensors").write_bytes(safetensors.numpy.save({"description": description}))
    with pytest.raises(SetupError, match="written by a newer policyfuzz"):
        load(tmp_path / "a.safetensors")


@pytest.mark.parametrize("suffix", [".zip", ".onnx", ".safetensors"])
@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n", None])
def test_a_corrupt_file_is_named(checkpoint, tmp_path, suffix, content):
    path = tmp_path / f"agent{suffix}"
    path.write_bytes(checkpoint.read_bytes()[:900] if content is None else content)
    with pytest.raises(SetupError, match=f"agent{suffix} is damaged"):
        load(path)


def test_a_missing_file_and_a_misspelt_bundled_agent_are_named(tmp_path):
    with pytest.raises(SetupError, match=r"no file .*absent\.zip"):
        load(tmp_path / "absent.zip")
    with pytest.raises(SetupError, match="did you mean 'mountain-car-dqn'"):
        load("mountaincar-dqn")


def test_a_model_beyond_the_limit_is_refused_packed_or_unpacked(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MODEL_BYTES", 2 * limits.MIB)
    with pytest.raises(LimitError, match=r"unpacks to 3\.1 MiB, over the limit of 2 MiB"):
        load(rewritten(checkpoint, tmp_path / "bomb.zip", padding=bytes(3 * limits.MIB)))
    (tmp_path / "large.onnx").write_bytes(bytes(2 * limits.MIB + 1))
    with pytest.raises(LimitError, match=r"is 2\.1 MiB"):
        load(tmp_path / "large.onnx")


@pytest.mark.parametrize(
    ("config", "message"),
    [("normalize: true", "vecnormalize.pkl is missing"), ("env_wrapper: my.Wrapper", "my.Wrapper")],
)
def test_what_a_zoo_config_needs_must_be_there(checkpoint, tmp_path, config, message):
    (tmp_path / "CartPole-v1").mkdir()
    (tmp_path / "CartPole-v1" / "config.yml").write_text(config)
    rewritten(checkpoint, tmp_path / "CartPole-v1.zip")
    with pytest.raises(SetupError, match=message):
        load(tmp_path)


def test_a_zoo_folder_brings_its_frame_stack(checkpoint, tmp_path):
    (tmp_path / "CartPole-v1").mkdir()
    config = "!!python/object/apply:collections.OrderedDict\n- - - frame_stack\n    - 4\n"
    (tmp_path / "CartPole-v1" / "config.yml").write_text(config)
    rewritten(checkpoint, tmp_path / "best_model.zip")
    rewritten(checkpoint, tmp_path / "CartPole-v1.zip")
    assert load(tmp_path).description.frame_stack == 4


@pytest.mark.parametrize("batch", ["batch", 1, 8])
def test_an_onnx_file_acts_with_any_batch_axis_and_is_clipped(services, tmp_path, batch):
    nodes = [helper.make_node("Mul", ["x", "k"], ["y"])]
    bundle = load(write_onnx(tmp_path / "a.onnx", nodes, batch, k=np.float32([2])))
    observations = sample(VECTOR, 300)
    actions = act(open_session(services, bundle, VECTOR, VECTOR, 300), observations)
    assert np.array_equal(actions, np.clip(2 * observations, -1, 1))


def test_a_graph_that_mixes_its_rows_runs_row_by_row(local, tmp_path):
    nodes = [
        helper.make_node("ReduceMean", ["x"], ["m"], axes=[0]),
        helper.make_node("Max", "xm", "y"),
    ]
    session = open_session(local, load(write_onnx(tmp_path / "a.onnx", nodes)), VECTOR, VECTOR, 20)
    assert np.array_equal(act(session, sample(VECTOR, 20)), sample(VECTOR, 20))


def test_a_python_class_is_made_once_for_each_episode(services):
    session = open_session(services, load(f"{__file__}:Counter"), VECTOR, VECTOR, 2)
    act(session, sample(VECTOR, 1), rows=np.array([1]))
    assert act(session, sample(VECTOR, 2))[:, 0] == pytest.approx([0.1, 0.2])


def test_a_linear_ars_policy_in_the_old_layout_matches_predict(local, tmp_path):
    ARS("LinearPolicy", "Pendulum-v1").save(tmp_path / "new.zip")
    torch.save({"action_net.weight": torch.tensor([[0.3, 1.0, -0.2]])}, tmp_path / "weights")
    weights = {"policy.pth": (tmp_path / "weights").read_bytes()}
    model = ARS.load(old := rewritten(tmp_path / "new.zip", tmp_path / "old.zip", **weights))
    observations = sample(model.observation_space, 9)
    session = open_session(local, load(old), model.observation_space, model.action_space, 9)
    assert act(session, observations) == pytest.approx(
        model.predict(observations, deterministic=True)[0], abs=1e-6
    )


def archive(path, *names):
    with zipfile.ZipFile(path, "w") as made:
        for name in names:
            made.writestr(name, "{}")


LAYER = torch.nn.Linear(3, 1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("name", "write", "kind"),
    [
        ("a.zip", lambda path: torch.save(LAYER.state_dict(), path), "state_dict"),
        ("a.pth", lambda path: torch.save(LAYER, path), "whole module"),
        ("a.pt", lambda p: torch.save({}, p, _use_new_zipfile_serialization=False), "torch.save"),
        ("a.safetensors", lambda p: safetensors.numpy.save_file({"w": np.ones(2)}, p), "weights"),
        ("a.pkl", lambda path: path.write_bytes(pickle.dumps({"q": [1]})), "pickle"),
        ("a.npz", lambda path: np.savez(path, w=np.ones(2)), "NumPy"),
        ("a.keras", lambda path: archive(path, "config.json", "model.weights.h5"), "Keras"),
        ("a.h5", lambda path: path.write_bytes(b"\x89HDF\r\n\x1a\n"), "Keras"),
        ("a.zip", lambda path: archive(path, "data", "parameter_list"), "Stable Baselines 2"),
    ],
)
def test_a_file_of_another_library_is_named_with_the_way_to_use_it(tmp_path, name, write, kind):
    write(tmp_path / name)
    with pytest.raises(SetupError, match=f"{name} is .*{kind}.*function.*ONNX") as raised:
        load(tmp_path / name)
    assert "damaged" not in str(raised.value)
