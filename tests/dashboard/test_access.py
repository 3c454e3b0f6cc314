"""Who may use the dashboard, and which code it runs."""

import http.cookiejar
import ssl
import urllib.error
import urllib.request

import pytest
import trustme

import policyfuzz
from policyfuzz_services.dashboard.app import create_app
from policyfuzz_services.wiring.dashboard import folder_site
from tests.dashboard.support import Visitor, dashboard_process, upload
from tests.support.ports import free_addresses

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


@pytest.fixture
def empty_site(tmp_path):
    with folder_site(tmp_path) as site:
        yield site


def test_without_a_token_a_foreign_host_name_is_refused(empty_site):
    client = create_app(empty_site).test_client()
    assert client.get("/", headers={"Host": "localhost:8050"}).status_code == 200
    assert client.get("/", headers={"Host": "rebound.example"}).status_code == 403


def test_with_a_token_everything_but_the_health_check_asks_for_it(empty_site):
    client = create_app(empty_site, "Bearer secret").test_client()
    for path, status in (("/", 200), ("/export/csv/none", 404), ("/plot/margin/none", 404)):
        assert client.get(path).status_code == 401
        assert client.get(path, headers={"Authorization": "Bearer secre"}).status_code == 401
        assert client.get(path, headers={"Authorization": "Bearer secret"}).status_code == status
    assert client.post("/cancel/none").status_code == 401
    assert client.get("/health").status_code == 200


def test_the_login_form_takes_the_token_and_leads_to_the_page_that_was_wanted(empty_site):
    client, wanted = create_app(empty_site, "Bearer secret").test_client(), "/compare?a=car"
    assert 'name="token"' in client.get(wanted).text
    wrong = client.post(wanted, data={"token": "wrong"})
    assert (wrong.status_code, 'role="alert">That' in wrong.text) == (401, True)
    assert client.post(wanted, data={"token": "secret"}).location == wanted
    assert client.get(wanted).status_code == 200


@pytest.mark.slow
def test_the_command_serves_one_campaign_with_a_token_over_tls(folder, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    files = dict.fromkeys(("POLICYFUZZ_TLS_CERT", "POLICYFUZZ_TLS_KEY"), str(tmp_path / "pem"))
    cookies = http.cookiejar.CookieJar()
    client = urllib.request.build_opener(
        urllib.request.ProxyHandler({}),
        urllib.request.HTTPSHandler(context=context),
        urllib.request.HTTPCookieProcessor(cookies),
    )
    with dashboard_process(tmp_path, folder / "own", POLICYFUZZ_TOKEN="secret", **files) as address:
        with pytest.raises(urllib.error.HTTPError, match="401"):
            client.open(f"{address}/campaign/own")
        with client.open(f"{address}/campaign/own", b"token=secret") as page:
            assert b'id="discovery"' in page.read()
    assert [cookie.secure for cookie in cookies] == [True]


@pytest.mark.slow
def test_a_campaigns_code_runs_only_with_trust_code(folder):
    with folder_site(folder) as site:
        visitor = Visitor(site)
        visitor.press("/test/0/own")
        *_, refused = site.jobs.watch(site.jobs.summaries()[0].id)
        assert (refused.reason, "--trust-code" in refused.error) == ("setup", True)
        page = visitor.get("/test/0/own").text
        assert 'id="job-error"' in page and "--trust-code</code>" in page
    assert not (folder / "ran").exists()
    with folder_site(folder, trust_code=True) as site:
        visitor = Visitor(site)
        code = f"env: {{name: '{folder / 'marking_car.py'}:make'}}\nagent: mountain-car-dqn"
        assert "never runs" in visitor.post("/new", campaign=upload(code)).text
        assert not (folder / "ran").exists()
        assert 'id="player"' in visitor.get(visitor.finish_job("/test/0/own")).text
    assert (folder / "ran").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--listen=0.0.0.0:0"], "POLICYFUZZ_TOKEN"),
        (["missing"], "no folder missing"),
        ([".", f"--server={free_addresses(1)[0]}"], "leave out FOLDER"),
    ],
)
def test_the_command_refuses(cli, options, words):
    assert words in cli("dashboard", *options, status=2).stderr
