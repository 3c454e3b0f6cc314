"""Who may use the dashboard, and which code it runs."""

import ssl
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trustme
from playwright.sync_api import expect

import policyfuzz
from policyfuzz_services.campaign_file.setup import Setup
from policyfuzz_services.dashboard.uploads import uploaded_spec
from policyfuzz_services.domain.errors import SetupError
from tests.dashboard.serving import dashboard
from tests.support.waiting import until

ENVIRONMENT = """
import pathlib, gymnasium

def make(**arguments):
    pathlib.Path(__file__).with_name("ran").touch()
    return gymnasium.make("MountainCar-v0", max_episode_steps=20, **arguments)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has a campaign whose environment is code that leaves the file `ran`."""
    folder = tmp_path_factory.mktemp("own")
    (folder / "marking_car.py").write_text(ENVIRONMENT)
    env = {"name": f"{folder / 'marking_car.py'}:make", "crash": "truncated"}
    with pytest.warns(UserWarning):
        policyfuzz.run(env=env, agent="mountain-car-dqn", tests=4, force=True, out=folder / "own")
    (folder / "ran").unlink()
    return folder


@pytest.fixture(scope="module")
def untrusting(folder):
    with dashboard(folder) as address:
        yield address


def status_of(address, context=None, data=None, **headers):
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    try:
        request = urllib.request.Request(address, data, headers)
        with urllib.request.build_opener(*handlers).open(request) as response:
            return response.status
    except urllib.error.HTTPError as error:
        return error.code


def test_another_site_can_neither_act_nor_start_a_replay(page, untrusting, tmp_path):
    (tmp_path / "index.html").write_text(
        f"<form method=post action='{untrusting}/start/report/own'><button>Go</button></form>"
        f"<a href='{untrusting}/test/1/own'>Look</a><img src='{untrusting}/plot/margin/own'>"
    )
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        page.goto(f"{untrusting}/new")
        page.goto(elsewhere := f"http://127.0.0.1:{other.server_port}")
        assert page.locator("img").evaluate("image => image.naturalWidth") == 0
        page.get_by_role("button").click()
        expect(page.locator("#message")).to_contain_text("not from this dashboard")
        page.goto(elsewhere)
        page.get_by_role("link").click()
        expect(page.locator("#start-replay")).to_be_visible()
        assert page.locator("[data-presses-itself]").count() == 0
        other.shutdown()
    page.goto(untrusting)
    assert page.locator("#jobs").count() == 0


def test_without_a_token_a_foreign_host_name_is_refused(untrusting):
    assert status_of(untrusting, Host="localhost:1") == 200
    assert status_of(untrusting, Host="rebound.example") == 403


def test_a_campaigns_code_runs_only_with_trust_code(page, folder, untrusting):
    page.goto(f"{untrusting}/test/0/own")
    expect(page.locator("#job-error")).to_contain_text("--trust-code")
    expect(page.locator("#command")).to_contain_text("--trust-code")
    assert not (folder / "ran").exists()
    (beside := folder / "beside").mkdir()
    with dashboard(beside, folder / "own", "--trust-code") as trusting:
        page.goto(f"{trusting}/test/0/own")
        expect(page.locator("#player")).to_be_visible()
    assert (folder / "ran").exists()


def test_with_a_token_it_asks_for_it_also_over_tls(browser, folder, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    files = dict.fromkeys(("POLICYFUZZ_TLS_CERT", "POLICYFUZZ_TLS_KEY"), str(tmp_path / "pem"))
    with (
        dashboard(tmp_path, folder, POLICYFUZZ_TOKEN="secret", **files) as address,
        browser.new_context(ignore_https_errors=True) as trusting,
    ):
        for path in ("", "/export/csv/own", "/plot/margin/own"):
            assert status_of(address + path, context) == 401
            assert status_of(address + path, context, Authorization="Bearer secret") == 200
        assert status_of(f"{address}/cancel/own", context, data=b"") == 401
        (page := trusting.new_page()).goto(wanted := f"{address}/campaign/own?sort=steps")
        for token, shown in (("wrong", "That is not the token"), ("secret", "Discovery curve")):
            page.get_by_label("Token").fill(token)
            page.keyboard.press("Enter")
            expect(page.locator("main")).to_contain_text(shown)
        assert page.url == wanted


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--listen=0.0.0.0:0"], "POLICYFUZZ_TOKEN"),
        (["missing"], "no folder missing"),
        ([".", "--server=127.0.0.1:1"], "leave out FOLDER"),
    ],
)
def test_the_command_refuses(cli, options, words):
    assert words in cli("dashboard", *options, status=2).stderr


def test_it_cancels_a_campaign_that_a_command_runs(page, folder, untrusting):
    command = ["run", "--env=mountain-car", "--strategy=random", "--tests=1e9", "--out=long"]
    with subprocess.Popen([sys.executable, "-m", "policyfuzz", *command], cwd=folder) as process:
        try:
            until((folder / "long" / "tests" / f"{0:012d}.parquet").exists)
            page.goto(f"{untrusting}/campaign/long")
            page.get_by_role("button", name="Cancel").click()
            expect(page.locator("#figures .status")).to_have_text("interrupted: cancelled")
            assert process.wait() == 130
        finally:
            process.kill()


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
    due = Setup.of(file, {}, trust_code=False).spec(local.campaigns.upload)
    uploaded = uploaded_spec(file, None, local.campaigns)
    assert uploaded.model_dump_json() == due.model_dump_json()
    assert list(uploaded.env.disturbances) == ["z", "a"]
