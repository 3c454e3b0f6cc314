"""TorchScript beyond plain layers: other operators, a GPU's name, and what cannot be converted."""

import copy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from policyfuzz_services.agent.bundle import validate_upload
from policyfuzz_services.agent.conversion.convert import convert
from policyfuzz_services.agent.conversion.policy_source import PolicySource
from policyfuzz_services.agent.service import LocalAgent
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.gym_compat import spaces_from_gymnasium
from policyfuzz_services.domain.services import PolicyStart
from policyfuzz_services.domain.spec import PolicySpec
from policyfuzz_services.runtime.user_code import CodeAccess
from tests.agent.conftest import plain_returns
from tests.agent.trained import trained
from tests.support.policies import act

SIZE = 3
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


class Linear(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(SIZE, 1)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Sequential(nn.Linear(SIZE, 4), nn.LayerNorm(4), nn.Softmax(-1))
        self.experts = nn.Sequential(nn.Linear(SIZE, 4), nn.BatchNorm1d(4), nn.Mish())

    def forward(self, x):
        return (self.gate(x) * nn.functional.normalize(self.experts(x))).sum(-1, keepdim=True)


class Latch(Linear):
    def __init__(self):
        super().__init__()
        self.register_buffer("tripped", torch.zeros(1))

    def forward(self, x):
        self.tripped.copy_(torch.maximum(self.tripped, (x.abs().max() > 6).float()))
        return self.layer(x) + self.tripped


class Counting(Linear):
    def __init__(self):
        super().__init__()
        self.count = 0

    def forward(self, x):
        self.count += 1
        return self.layer(x) * (self.count % 5)


class Branching(Linear):
    def forward(self, x):
        if x.abs().max() > 6:
            return torch.tanh(-self.layer(x))
        return torch.tanh(self.layer(x))


class Noisy(Linear):
    def forward(self, x):
        return self.layer(x) + torch.randn(1, 1)


class OnGpu(Linear):
    def __init__(self):
        super().__init__()
        self.place, self.name = torch.device("cuda:1"), "cuda"

    def forward(self, x):
        moved = x.cuda().to(self.place).to(self.name)
        return self.layer(moved + torch.ones(1, 3, device="cuda:0"))


@pytest.fixture
def saved(tmp_path):
    def save(make):
        torch.manual_seed(0)
        torch.jit.script(module := make().eval()).save(file := tmp_path / "policy.pt")
        return module, file

    return save


def opened(bundle, seeds, code=None):
    agent = LocalAgent(lambda _: bundle.to_bytes(), code or CodeAccess(trusted=True))
    described = spaces_from_gymnasium(*(spaces.Box(-np.inf, np.inf, (size,)) for size in (SIZE, 1)))
    seeds = np.array(seeds, np.uint64)
    return agent.open(PolicyStart(policy=PolicySpec(policy=""), spaces=described, seeds=seeds))


@pytest.mark.parametrize(
    ("make", "converts"), [(Experts, True), (Latch, True), (Counting, False), (Branching, False)]
)
@pytest.mark.slow
def test_each_episode_acts_as_its_own_module_would(saved, capfd, make, converts):
    module, file = saved(make)
    bundle = convert(PolicySource(source=file), trust_code=True)
    assert bool(bundle.graph) == converts
    assert tuple(capfd.readouterr()) == ("", "")
    observations = np.random.default_rng(0).normal(size=(12, 3, SIZE)).astype("f4")
    observations[4, 2, 0] = 9
    for _ in range(2):
        session, sources = opened(bundle, range(3)), [copy.deepcopy(module) for _ in range(3)]
        for step, seen in enumerate(observations):
            rows = np.arange(3) if step < 7 else np.array([0, 2])
            with torch.no_grad():
                due = torch.cat([sources[row](torch.tensor(seen[[row]])) for row in rows])
            np.testing.assert_allclose(act(session, seen[rows], rows), due, atol=1e-5)


def test_a_module_that_cannot_run_is_refused_with_the_cause(saved):
    with pytest.raises(SetupError, match="Double"):
        convert(PolicySource(source=saved(lambda: nn.Linear(SIZE, 1).double())[1]), trust_code=True)


def test_the_case_fixes_the_random_numbers_of_a_module(saved):
    bundle = convert(PolicySource(source=saved(Noisy)[1]), trust_code=True)
    together, alone, seen = opened(bundle, [7, 8]), opened(bundle, [8]), np.zeros((2, SIZE), "f4")
    actions = np.array([act(together, seen) for _ in range(3)])
    assert len(np.unique(actions)) == actions.size
    assert actions[:, 1].tolist() == [act(alone, seen[:1])[0].tolist() for _ in range(3)]


def test_a_module_that_names_a_gpu_runs_on_the_cpu(saved):
    module, file = saved(OnGpu)
    bundle, seen = convert(PolicySource(source=file), trust_code=True), np.ones((1, SIZE), "f4")
    due = module.layer(torch.tensor(seen) + 1).detach()
    np.testing.assert_allclose(act(opened(bundle, [0]), seen), due, atol=1e-6)


@pytest.mark.parametrize("make", [Counting, lambda: nn.Linear(SIZE, 1)])
def test_statistics_beside_a_module_block_the_gate(prepare, saved, tmp_path, make):
    trained().get_vec_normalize_env().save(tmp_path / "vecnormalize.pkl")
    made = prepare(env="Pendulum-v1", agent=saved(make)[1], trust_code=True)
    assert made.cautions == {"statistics-unused": "blocks-gate"}


def test_an_unconverted_module_is_code_wherever_it_goes(saved, tmp_path):
    bundle = convert(PolicySource(source=saved(Counting)[1]), trust_code=True)
    (file := tmp_path / "stored.safetensors").write_bytes(bundle.to_bytes())
    for attempt in (
        lambda: convert(PolicySource(source=file)),
        lambda: opened(bundle, [0], CodeAccess()),
    ):
        with pytest.raises(SetupError, match="--trust-code"):
            attempt()
    on_server = CodeAccess(trusted=True, on_server=True)
    for attempt in (
        lambda: validate_upload(bundle.to_bytes()),
        lambda: opened(bundle, [0], on_server),
    ):
        with pytest.raises(SetupError, match="server never runs"):
            attempt()


@pytest.mark.parametrize("make", [Branching, lambda: nn.Sequential(nn.Linear(SIZE, 1), nn.Tanh())])
def test_a_final_tanh_blocks_the_gate_until_the_user_decides(prepare, saved, make):
    module, file = saved(make)
    made = prepare(env="Pendulum-v1", agent=file, trust_code=True)
    assert made.cautions == {"tanh-not-rescaled": "blocks-gate"}
    agent = {"source": file, "rescale_actions": True}
    made = prepare(env="Pendulum-v1", agent=agent, trust_code=True)
    assert not made.cautions

    def doubled(seen):
        return 2 * module(torch.tensor(seen)).detach().numpy()

    assert plain_returns(gymnasium.make("Pendulum-v1"), doubled) == made.returns()
