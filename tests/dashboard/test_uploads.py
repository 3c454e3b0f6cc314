"""An upload is never replaced by another file, in a folder's services and over gRPC."""

import hashlib
import io
import re
import shutil
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.dashboard.app import create_app
from policyfuzz_services.dashboard.site import Site
from policyfuzz_services.dashboard.uploads import uploaded_spec
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.runtime.files import bundled_agents
from policyfuzz_services.wiring.dashboard import serving

DQN, PPO = "mountain-car-dqn", "mountain-car-ppo"
CAR = "env: mountain-car\n"
MISTYPED = f"{CAR}test: 5"


def content(agent):
    return bundled_agents()[agent].read_bytes()


def digest(agent):
    return hashlib.sha256(Bundle.from_bytes(content(agent), agent).to_bytes()).hexdigest()


@dataclass
class Campaigns:
    """Stores uploads in the real service, and keeps each spec in place of running it."""

    service: object
    specs: list = field(default_factory=list)

    def __getattr__(self, name):
        return getattr(self.service, name)

    def submit(self, spec, campaign=None):
        self.specs.append(spec)
        return SimpleNamespace(id="started")


@pytest.fixture
def site(services):
    return Site(
        campaigns=Campaigns(services.campaigns),
        jobs=None,
        queries=None,
        read_spec=uploaded_spec,
        place="here",
        typed=str,
        first_command="",
    )


@pytest.fixture
def post(site):
    """Sends the form as a browser without scripts would. Returns the page of a refusal."""
    client = create_app(site).test_client()
    token = re.search(r'name="csrf_token" value="(.+?)"', client.get("/new").text)[1]

    def send(text, policy=(), others=(), name="car.yaml", **fields):
        files = {
            key: [(io.BytesIO(content(agent)), name) for name, agent in dict(each).items()]
            for key, each in (("policy", policy), ("others", others))
        }
        campaign = (io.BytesIO(text.encode()), name)
        data = {"csrf_token": token, "campaign": campaign, **files, **fields}
        response = client.post("/new", data=data)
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


def test_in_a_browser_a_refused_form_keeps_its_files(site, page):
    def choose(field, name, data):
        file = {"name": name, "mimeType": "application/octet-stream", "buffer": data}
        page.locator(f"[name={field}]").set_input_files(file)

    def start(text):
        choose("campaign", "car.yaml", text.encode())
        page.get_by_role("button", name="Start").click()

    page.route("**/campaign/started", lambda route: route.fulfill(body="started"))
    with serving(site, "127.0.0.1:0") as address:
        page.goto(f"{address}new")
        choose("policy", "mine.safetensors", content(PPO))
        start(MISTYPED)
        expect(page.locator("#message")).to_contain_text("car.yaml: ")
        start(CAR)
        page.wait_for_url("**/campaign/started")
        assert site.campaigns.specs.pop().agent.policy == digest(PPO)

        # Leaving the refused form and coming back empties it.
        page.goto(f"{address}new")
        choose("policy", "mine.safetensors", content(PPO))
        start(MISTYPED)
        expect(page.locator("#message")).to_be_visible()
        page.goto(f"{address}health")
        page.go_back()
        start(CAR)
        expect(page.locator("#message")).to_contain_text("mine.safetensors")
        assert not site.campaigns.specs
        page.get_by_role("checkbox").check()
        start(CAR)
        page.wait_for_url("**/campaign/started")
        assert site.campaigns.specs.pop().agent is None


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
