"""An upload is never replaced by another file, and reads no other file."""

import hashlib
import io
import re
import shutil
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest

from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.campaign_file.setup import Setup
from policyfuzz_services.dashboard.site import Site
from policyfuzz_services.dashboard.uploads import uploaded_spec
from policyfuzz_services.domain.errors import SetupError
from tests.dashboard.support import Visitor, agent_bytes, upload

DQN, PPO = "mountain-car-dqn", "mountain-car-ppo"
CAR = "env: mountain-car\n"
MISTYPED = f"{CAR}test: 5"


def digest(agent):
    return hashlib.sha256(Bundle.from_bytes(agent_bytes(agent), agent).to_bytes()).hexdigest()


@dataclass
class Campaigns:
    """Stores uploads in the real service, and keeps agents spec in place of running it."""

    service: object
    specs: list = field(default_factory=list)

    def __getattr__(self, name):
        return getattr(self.service, name)

    def submit(self, spec, campaign=None):
        self.specs.append(spec)
        return SimpleNamespace(id="started")


@pytest.fixture
def site(local):
    return Site(
        campaigns=Campaigns(local.campaigns),
        jobs=None,
        queries=None,
        location="here",
        command_arguments=str,
        first_command="",
    )


@pytest.fixture
def post(site):
    """Sends the form as a browser without scripts would. Returns the page of a refusal."""
    visitor = Visitor(site)

    def send(text, policy=(), others=(), name="car.yaml", **fields):
        files = {
            key: [(io.BytesIO(agent_bytes(agent)), name) for name, agent in dict(agents).items()]
            for key, agents in (("policy", policy), ("others", others))
        }
        response = visitor.post("/new", campaign=upload(text, name), **files, **fields)
        assert response.status_code in (303, 400), response.text
        return response.text if response.status_code == 400 else None

    return send


@pytest.mark.parametrize(
    ("text", "policy", "others"),
    [
        (
            "agent: new/m.safetensors\nvalidator: old/m.safetensors",
            "m.safetensors",
            "m.safetensors",
        ),
        ("validator: m.safetensors", "m.safetensors", "m.safetensors"),
        ("validator: m.safetensors", "M.safetensors", "m.safetensors"),
        ("agent: m.safetensors\nvalidator: m.safetensors", "m.safetensors", "m.safetensors"),
        (f"agent: {DQN}\nvalidator: v.safetensors", "mine.safetensors", "v.safetensors"),
        ("validator: v.safetensors", DQN, "v.safetensors"),
        ("validator: v.safetensors", "none", "v.safetensors"),
        ("validator: car.yaml", "car.yaml", "car.yaml"),
    ],
)
def test_each_role_gets_its_own_upload(site, post, text, policy, others):
    assert post(CAR + text, {policy: PPO}, {others: DQN}) is None
    (spec,) = site.campaigns.specs
    assert (spec.agent.policy, spec.validator.policy) == (digest(PPO), digest(DQN))
    assert spec.agent.source.startswith(policy)
    assert spec.agent.source not in (DQN, "none")


def test_a_json_file_overwrites_no_upload(site, post):
    text = '{"env": "mountain-car", "agent": "car.yaml"}'
    assert post(text, others={"car.yaml": PPO}, name="car.json") is None
    assert site.campaigns.specs[0].agent.policy == digest(PPO)


def test_one_path_for_both_roles_is_one_upload(site, post):
    text = f"{CAR}agent: a/m.safetensors\nvalidator: ./a/m.safetensors"
    assert post(text, {"m.safetensors": PPO}) is None
    (spec,) = site.campaigns.specs
    assert spec.agent.policy == spec.validator.policy == digest(PPO)


@pytest.mark.parametrize(
    ("text", "policy", "others", "named"),
    [
        ("validator: old/m.safetensors", ["m.safetensors"], [], "old/m.safetensors"),
        ("agent: a/m.safetensors\nvalidator: b/m.safetensors", [], ["m.safetensors"], "b/m."),
        ("agent: a/m.safetensors\nvalidator: b/m.safetensors", ["m.safetensors"], [], "b/m."),
        ("agent: m.safetensors\nvalidator: M.safetensors", [], ["m.safetensors"], "M.safet"),
        ("agent: m.safetensors", [], ["a/m.safetensors", "b/m.safetensors"], "m.safetensors"),
        ("validator: m.onnx", ["m.onnx"], ["m.onnx", "m.onnx.data"], "m.onnx.data"),
        ("", [], ["mine.safetensors"], "mine.safetensors"),
        (f"agent: {DQN}", [], [DQN], DQN),
        ("agent: old.safetensors", ["new.safetensors"], ["old.safetensors"], "old.safetensors"),
        ("", ["a.safetensors", "b.safetensors"], [], "one policy"),
    ],
)
def test_an_upload_that_could_be_mistaken_is_refused(site, post, text, policy, others, named):
    page = post(CAR + text, dict.fromkeys(policy, PPO), dict.fromkeys(others, DQN))
    assert named in re.search(r'id="message".*?</div>', page, re.DOTALL)[0]
    assert not site.campaigns.specs


def test_without_scripts_a_corrected_form_needs_its_policy_again(site, post):
    assert "car.yaml: " in post(MISTYPED, {"mine.safetensors": PPO})
    assert "mine.safetensors" in post(CAR)
    assert not site.campaigns.specs
    assert post(CAR, {"mine.safetensors": PPO}) is None
    # The form of another tab, which was refused earlier.
    assert "other.zip" in post(CAR, untested_policy="other.zip")
    assert post(CAR, untested_policy="other.zip", without_policy="on") is None
    assert [spec.agent and spec.agent.policy for spec in site.campaigns.specs] == [
        digest(PPO),
        None,
    ]


@pytest.mark.slow
def test_the_agent_does_not_get_the_validator_s_statistics(local, third_party, tmp_path):
    run = third_party / "zoo" / "ppo" / "MountainCar-v0_1"

    def spec(folder, agent):
        (folder := tmp_path / folder / "files").mkdir(parents=True)
        for name in ("new.zip", "old.zip"):
            shutil.copy(run / "MountainCar-v0.zip", folder / name)
        shutil.copy(run / "MountainCar-v0" / "vecnormalize.pkl", folder / "new.vecnormalize.pkl")
        validator = "validator: {source: old/old.zip, statistics: old/new.vecnormalize.pkl}"
        (file := folder / "car.yaml").write_text(f"{CAR}agent: {agent}\n{validator}")
        return uploaded_spec(file, "new.zip", local.campaigns)

    beside = spec("beside", "old/new.zip")
    assert beside.agent.policy == beside.validator.policy
    with pytest.raises(SetupError, match="statistics"):
        spec("apart", "new/new.zip")


@pytest.mark.parametrize(
    "text",
    [
        "env: mountain-car\nagent: {secret}",
        "env: mountain-car\nagent: hf:someone/model",
        "env: mountain-car\nagent: {{source: mountain-car-dqn, statistics: {secret}}}",
        "env: {{name: robot, robot: {{scene: {secret}}}}}",
        "env: {{name: robot, robot: {{scene: scene.xml}}}}",
    ],
)
def test_an_upload_reads_no_other_file_of_the_dashboards_machine(tmp_path, text):
    (secret := tmp_path / "secret.xml").write_text("<mujoco/>")
    (folder := tmp_path / "upload").mkdir()
    (folder / "scene.xml").write_text(f'<mujoco><include file="{secret}"/></mujoco>')
    (file := folder / "campaign.yaml").write_text(text.format(secret=secret))
    with pytest.raises(SetupError, match=r"neither an uploaded file|not among its files"):
        uploaded_spec(file, None, campaigns=None)


def test_an_uploaded_file_means_what_it_means_to_the_command(tmp_path, local):
    (file := tmp_path / "campaign.json").write_text(
        '{"env": {"name": "mountain-car", "disturbances": {"z": {"kind": "action_delay", "by": 1},'
        ' "a": {"kind": "action_noise", "chance": 1e-2}}},'
        ' "agent": "mountain-car-ppo", "time": "1m"}'
    )
    due = Setup.of(file, {}, trust_code=False).spec(
        local.campaigns.upload, local.campaigns.describe
    )
    uploaded = uploaded_spec(file, None, local.campaigns)
    assert uploaded.model_dump_json() == due.model_dump_json()
    assert list(uploaded.env.disturbances) == ["z", "a"]
