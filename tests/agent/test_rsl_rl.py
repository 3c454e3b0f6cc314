"""An rsl_rl run's agent.yaml, and its distilled students."""

import json

import gymnasium
import pytest
import torch
from torch import nn

from policyfuzz_services.domain.errors import SetupError
from tests.agent.conftest import plain_returns

PENDULUM = "Pendulum-v1"
RUNNER = {
    "seed": 42,
    "device": "cuda:0",
    "num_steps_per_env": 24,
    "empirical_normalization": {},
    "obs_groups": {"policy": ["policy"]},
    "clip_actions": None,
    "wandb_project": "lab",
    "class_name": "OnPolicyRunner",
    "algorithm": {"class_name": "PPO", "gamma": 0.99, "rnd_cfg": None},
    "critic": {"activation": "relu", "hidden_dims": [4]},
}
ACTOR = {"class_name": "MLPModel", "hidden_dims": [8], "activation": "tanh", "rnn_type": None}
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def mlp(inputs=3, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def under(prefix, weights):
    weights = weights if isinstance(weights, dict) else weights.state_dict()
    return {f"{prefix}.{name}": tensor for name, tensor in weights.items()}


def returns_of(network, start=lambda: None):
    def act(seen):
        return network(torch.tensor(seen)[None]).detach().numpy().ravel()

    return plain_returns(gymnasium.make(PENDULUM), act, start)


@pytest.fixture
def run(tmp_path):
    """Writes a run's folder, and returns its checkpoint."""
    torch.manual_seed(0)
    (tmp_path / "params").mkdir()

    def write(saved, **record):
        lines = [f"{key}: {json.dumps(value)}" for key, value in (RUNNER | record).items()]
        (tmp_path / "params" / "agent.yaml").write_text("\n".join(lines))
        torch.save(saved | {"optimizer_state_dict": {}, "iter": 9}, tmp_path / "model_9.pt")
        return tmp_path / "model_9.pt"

    return write


@pytest.mark.parametrize("release", [2, 3, 5])
@pytest.mark.slow
def test_a_student_acts_with_its_own_normaliser_and_memory(prepare, run, release):
    """The memory is tested in release 2; later ones name it as that does, or as an actor's."""
    memory, student, state = nn.GRU(3, 5), mlp(5 if release == 2 else 3), []
    own, other = ({"_mean": torch.randn(1, 3), "_std": torch.rand(1, 3) + 1} for _ in range(2))
    weights = under("student", student) | under("teacher", mlp(5)) | {"std": torch.ones(1)}
    policy = {"class_name": "StudentTeacher", "activation": "tanh"}
    policy |= {"student_hidden_dims": [8], "teacher_hidden_dims": [9]}
    if release == 2:
        weights |= under("memory_s.rnn", memory) | under("memory_t.rnn", nn.GRU(3, 5))
        policy |= {"class_name": "StudentTeacherRecurrent", "rnn_type": "gru"}
        saved = {"obs_norm_state_dict": own, "privileged_obs_norm_state_dict": other}
        policy |= {"teacher_recurrent": True}
        file = run(saved | {"model_state_dict": weights}, policy=policy)
    elif release == 3:
        weights |= under("student_obs_normalizer", own) | under("teacher_obs_normalizer", other)
        file = run({"model_state_dict": weights}, policy=policy)
    else:
        weights = under("mlp", student) | under("obs_normalizer", own)
        saved = {"teacher_state_dict": under("mlp", mlp()), "student_state_dict": weights}
        file = run(saved, teacher={"activation": "elu"}, student=ACTOR, policy={})

    def network(seen):
        features = (seen - own["_mean"]) / (own["_std"] + 0.01)
        if release == 2:
            features = memory(features, *state)[0]
            state[:] = [features]
        return student(features)

    made = prepare(env=PENDULUM, agent=file)
    assert returns_of(network, state.clear) == made.returns()
    assert not made.cautions


@pytest.mark.parametrize("name", ["model_9.pt", "exported/policy.onnx", "exported/policy.pt"])
def test_the_recorded_clip_bounds_a_checkpoint_and_its_exports(prepare, run, tmp_path, name):
    network = mlp()
    run({"actor_state_dict": under("mlp", network)}, actor=ACTOR, clip_actions=0.05)
    (file := tmp_path / name).parent.mkdir(exist_ok=True)
    if name.endswith("policy.pt"):
        torch.jit.script(network).save(file)
    elif name.endswith(".onnx"):
        torch.onnx.export(network, (torch.zeros(1, 3),), file, dynamo=False)
    made = prepare(env=PENDULUM, agent=file, trust_code=True)
    assert returns_of(lambda seen: network(seen).clamp(-0.05, 0.05)) == made.returns()
    assert returns_of(network) != made.returns()
    assert not made.cautions


def test_what_cannot_be_used_blocks_the_gate_by_name_until_it_is_ignored(prepare, run):
    saved = {"actor_state_dict": under("mlp", mlp()), "estimator_state_dict": under("0", mlp())}
    file = run(saved, actor=ACTOR | {"class_name": "Own", "last_activation": "tanh"}, smoothing=0.2)
    made = prepare(env=PENDULUM, agent=file)
    assert made.cautions == {"record-unused": "blocks-gate"}
    keys = {key for facts in made.facts("record-unused") for key in facts["keys"]}
    assert keys == {
        "estimator_state_dict",
        "smoothing",
        "actor.class_name",
        "actor.last_activation",
    }
    assert not prepare(env=PENDULUM, agent={"source": file, "ignore": sorted(keys)}).cautions


def test_a_stated_activation_that_contradicts_the_record_blocks_the_gate(prepare, run):
    file = run({"actor_state_dict": under("mlp", mlp())}, actor=ACTOR)
    made = prepare(env=PENDULUM, agent={"source": file, "activation": "elu"})
    assert [(f["recorded"], f["given"]) for f in made.facts("record-contradicted")] == [
        ("tanh", "elu")
    ]


@pytest.mark.parametrize(
    ("actor", "said"),
    [
        ({"hidden_dims": [64, 64]}, "hidden_dims"),
        ({"obs_normalization": True}, "obs_normalization"),
        ({"distribution_cfg": {"class_name": "BetaDistribution"}}, "BetaDistribution"),
    ],
)
def test_a_record_that_does_not_fit_the_weights_is_refused_by_name(prepare, run, actor, said):
    file = run({"actor_state_dict": under("mlp", mlp())}, actor=ACTOR | actor)
    with pytest.raises(SetupError, match=said):
        prepare(env=PENDULUM, agent=file)


def test_only_the_record_says_that_half_of_the_outputs_are_deviations(prepare, run, tmp_path):
    network, gaussian = mlp(outputs=2), {"class_name": "HeteroscedasticGaussianDistribution"}
    file = run(
        {"actor_state_dict": under("mlp", network)}, actor=ACTOR | {"distribution_cfg": gaussian}
    )
    assert (
        returns_of(lambda seen: network(seen)[:, :1]) == prepare(env=PENDULUM, agent=file).returns()
    )
    (tmp_path / "params" / "agent.yaml").unlink()
    with pytest.raises(SetupError, match="two numbers for each action"):
        prepare(env=PENDULUM, agent=file)
