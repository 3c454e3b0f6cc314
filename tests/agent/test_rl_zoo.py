"""What RL Zoo records about the environment, in its own folders and on the Hub."""

import hashlib
import json
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants as hub_settings

from policyfuzz_services.campaign_file.setup import Setup
from policyfuzz_services.domain.errors import SetupError
from tests.agent.trained import PENDULUM, own_returns, trained, zoo_yaml

REPOSITORY = "hf:team/ppo-Pendulum-v1"


@pytest.fixture(scope="module")
def model():
    return trained()


@pytest.fixture
def zoo_folder(model, tmp_path):
    def write(config="null", args="null", name="run", env=PENDULUM):
        (settings := tmp_path / name / PENDULUM).mkdir(parents=True)
        model.save(f"{settings}.zip")
        model.get_vec_normalize_env().save(settings / "vecnormalize.pkl")
        (settings / "config.yml").write_text(zoo_yaml(normalize="true", env_kwargs=config))
        (settings / "args.yml").write_text(zoo_yaml(env=env, env_kwargs=args))
        return settings.parent

    return write


@pytest.fixture
def upload(model, tmp_path):
    """The files of a repository on the Hub."""
    (folder := tmp_path / "upload").mkdir()
    model.save(folder / "ppo-Pendulum-v1.zip")
    model.get_vec_normalize_env().save(folder / "vec_normalize.pkl")
    name = (
        "!!python/object/new:huggingface_sb3.naming_schemes.EnvironmentName {args: [Pendulum-v1]}"
    )
    (folder / "args.yml").write_text(zoo_yaml(env=name, env_kwargs="null"))
    (folder / "config.yml").write_text(zoo_yaml(normalize="true"))
    (folder / "env_kwargs.yml").write_text("g: 3.0\nrender_mode: human\n")
    with zipfile.ZipFile(folder / "train_eval_metrics.zip", "w") as metrics:
        metrics.writestr("0.monitor.csv", "")
    return folder


@pytest.fixture
def hub(upload, tmp_path, monkeypatch):
    """Serves `upload` on loopback. Yields the statuses to answer with instead, by file name."""
    statuses = {}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = upload / self.path.rpartition("/")[2]
            body = file.read_bytes() if file.is_file() else b""
            if self.path.startswith("/api/"):
                entries = [
                    {"type": "file", "path": each.name, "size": 1, "oid": ""}
                    for each in upload.iterdir()
                ]
                body = json.dumps(entries).encode()
            self.send_response(status := statuses.get(file.name, 200 if body else 404))
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            if status == 404:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def do_GET(self):
            self.do_HEAD()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(hub_settings, "ENDPOINT", address)
        monkeypatch.setattr(hub_settings, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(hub_settings, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(hub_settings, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hub_settings, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield statuses
        server.shutdown()


@pytest.mark.parametrize(
    ("config", "args"),
    [("{g: 3.0}", "null"), ("null", "{g: 3.0}"), ("{g: 9, x: 1}", "{g: 3}"), ("dict(g=3)", "{}")],
)
def test_a_zoo_folder_names_its_environment_and_arguments(prepare, model, zoo_folder, config, args):
    made = prepare(agent=zoo_folder(config, args))
    assert (made.spec.env.name, made.spec.env.arguments) == (PENDULUM, {"g": 3})
    assert own_returns(model, g=3) == made.returns()
    assert not made.cautions


def test_recorded_values_keep_their_types(prepare, zoo_folder):
    args = "{a: '1', b: false, c: !!python/tuple [1, 2.5], n: null, max_episode_steps: 7}"
    env = prepare(agent=zoo_folder(args=args), horizon=None).spec.env
    assert (env.arguments, env.horizon) == ({"a": "1", "b": False, "c": [1, 2.5], "n": None}, 7)


def test_an_object_or_an_import_in_the_record_is_refused_by_name(prepare, zoo_folder):
    with pytest.raises(SetupError, match=r"g=os\.getcwd"):
        prepare(agent=zoo_folder(args="{g: !!python/name:os.getcwd ''}"))
    with pytest.raises(SetupError, match="--trust-code"):
        prepare(agent=zoo_folder(name="other", env="theirs:Pendulum-v1"))


def test_the_campaign_wins_and_says_so(prepare, model, zoo_folder):
    agent = zoo_folder(args="{g: 3.0}")
    made = prepare(agent=agent, arguments={"g": 5})
    assert own_returns(model, g=5) == made.returns()
    assert made.cautions == {"env-kwargs-overridden": "caution"}
    assert not prepare(agent=agent, arguments={"g": 3}).cautions
    varied = prepare(agent=agent, inputs={"weight": {"range": [1, 2], "argument": "g"}})
    assert varied.cautions == {"env-kwargs-overridden": "caution"}
    benchmark = prepare(agent=agent, env="mountain-car")
    assert not benchmark.spec.env.arguments
    assert benchmark.cautions == {"env-kwargs-missing": "blocks-gate"}
    assert benchmark.facts("env-kwargs-missing")[0]["arguments"] == ["g=3.0"]


@pytest.mark.parametrize(
    ("args", "codes"),
    [("{g: 4}", ["env-kwargs-overridden"]), ("null", ["env-kwargs-added"]), ("{g: 3}", [])],
)
def test_a_validator_with_other_arguments_is_a_caution(prepare, zoo_folder, args, codes):
    made = prepare(agent=zoo_folder(args="{g: 3}"), validator=zoo_folder(args=args, name="other"))
    assert [notice.code for notice in made.spec.validator.notices] == codes


def test_a_doubt_that_would_block_an_agent_is_a_caution_for_a_validator(prepare, zoo_folder):
    made = prepare(env="mountain-car", validator=zoo_folder(args="{g: 3}"))
    (notice,) = made.spec.validator.notices
    assert (notice.severity, notice.facts["code"]) == ("caution", "env-kwargs-missing")


def test_a_policy_for_a_settled_environment_comes_with_its_record(prepare, local, zoo_folder):
    env = prepare(agent=zoo_folder(args="{g: 3}")).spec.env
    setup = Setup.of(None, {"agent": zoo_folder(args="{g: 4}", name="new")}, trust_code=False)
    made = setup.convert(setup.stated.agent, env, local.simulation.describe)
    assert [(each.facts["trained"], each.facts["change"]) for each in made.notices] == [
        ("4", "has 3")
    ]


def test_a_downloaded_repository_and_the_hub_give_the_same_agent(prepare, model, upload, hub):
    for agent in (upload, REPOSITORY):
        made = prepare(agent=agent)
        assert made.spec.env.arguments == {"g": 3}
        assert own_returns(model, g=3) == made.returns()
        assert not made.cautions


def test_statistics_under_another_name_are_fetched(prepare, model, upload, hub):
    (upload / "vec_normalize.pkl").rename(upload / "obs_stats.pkl")
    assert own_returns(model, g=3) == prepare(agent=REPOSITORY).returns()


def test_a_hub_that_does_not_answer_is_not_a_missing_file(prepare, hub, monkeypatch):
    hub["vec_normalize.pkl"] = 418
    with pytest.raises(SetupError, match=r"Cannot download vec_normalize\.pkl.*cannot be reached"):
        prepare(agent=REPOSITORY)
    monkeypatch.setattr(hub_settings, "HF_HUB_OFFLINE", True)
    with pytest.raises(SetupError, match="not in the cache and the Hub is offline"):
        prepare(agent=REPOSITORY)
    assert prepare(agent=REPOSITORY, statistics="none").cautions == {"hub-offline": "blocks-gate"}
    with pytest.raises(SetupError, match=r"Cannot download other\.zip from team/other"):
        prepare(agent="hf:team/other")


def test_what_the_hub_has_said_is_missing_stays_settled_offline(prepare, model, hub, monkeypatch):
    hub["env_kwargs.yml"] = 404
    prepare(agent=REPOSITORY)
    monkeypatch.setattr(hub_settings, "HF_HUB_OFFLINE", True)
    made = prepare(agent=REPOSITORY)
    assert own_returns(model) == made.returns()
    assert not made.cautions
