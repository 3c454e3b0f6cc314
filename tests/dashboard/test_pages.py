"""What each page shows of stored campaigns, read directly from a folder and over gRPC."""

import csv
import html
import re
import shutil
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace
from urllib.parse import quote

import pytest

import policyfuzz
from policyfuzz_services.campaign import wire as campaign_wire
from policyfuzz_services.jobs import wire as jobs_wire
from policyfuzz_services.jobs.options import list_parameters
from policyfuzz_services.jobs.registry import JOBS
from policyfuzz_services.jobs.summary import JobSummary
from policyfuzz_services.metrics.queries import wire as queries_wire
from policyfuzz_services.runtime.rpc.serving import Server
from policyfuzz_services.wiring.dashboard import folder_site, server_site
from tests.dashboard.support import CAR, NAME, Visitor, words_of

PATH = quote(NAME)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("campaigns")
    (file := folder / "car.yaml").write_text(CAR)
    with pytest.warns(UserWarning):
        policyfuzz.run(file, tests=200, out=folder / NAME)
        policyfuzz.run(file, tests=50, agent="mountain-car-ppo", out=folder / "other")
    return folder


@pytest.fixture(scope="module")
def campaign(folder):
    return policyfuzz.Campaign(folder / NAME)


@pytest.fixture(scope="module")
def site(folder):
    with folder_site(folder) as site:
        yield site


@pytest.fixture(scope="module", params=["direct", "grpc"])
def visitor(request, site):
    with ExitStack() as opened:
        if request.param == "grpc":
            server = Server(
                "127.0.0.1:0",
                campaign_wire.service(site.campaigns),
                jobs_wire.service(site.jobs),
                queries_wire.service(site.queries),
            )
            opened.callback(server.stop)
            site = opened.enter_context(server_site(server.address))
        yield Visitor(site)


@pytest.fixture
def copy(campaign, tmp_path):
    """A visitor of a folder that holds only a copy of the campaign, named car."""
    shutil.copytree(campaign.path, tmp_path / "car")
    with folder_site(tmp_path) as site:
        yield Visitor(site)


def listed_ids(page):
    return list(map(int, re.findall(r'<tr id="test-(\d+)"', page)))


def link(page, name):
    return html.unescape(re.search(f'id="{name}" href="(.*?)"', page)[1]).partition("#tests")[0]


def with_jobs(site, *jobs):
    """Returns a visitor whose job service lists `jobs`, and only records what is submitted."""

    def submit(spec):
        service.submitted.append(spec)
        return JobSummary(id="new", kind=spec.kind, status="queued")

    service = SimpleNamespace(summaries=lambda: jobs, submit=submit, submitted=[])
    return Visitor(replace(site, jobs=service))


def test_the_list_shows_each_campaigns_totals_and_its_name_as_text(visitor, campaign):
    page = visitor.get("/").text
    row = f"{NAME} mountain-car-dqn mountain-car finished 100% 200"
    assert re.search(rf"{re.escape(row)} \S+ {campaign.summary.crashes}\b", words_of(page))
    assert "<b>" not in page


def test_the_search_shows_its_finding_its_verdicts_and_its_crashes(visitor, campaign):
    page = visitor.get(f"/campaign/{PATH}").text
    assert listed_ids(page) == campaign.tests(crashes=True)["id"].to_pylist()[:20]
    assert "slow" in re.search(r'id="verdicts".*?</table>', page, re.DOTALL)[0]
    assert f"{campaign.summary.tests_since_new_kind} tests since a new kind" in words_of(page)
    assert "What was not tested" in visitor.read(f"/setup/{PATH}")


@pytest.mark.parametrize(
    ("plot", "label"),
    [
        (f"discovery/{PATH}?beside=other", "other"),
        (f"margin/{PATH}", "Least margin"),
        (f"map/{PATH}?x=lag.by&y=velocity", "lag.by"),
    ],
)
def test_each_plot_is_drawn(visitor, plot, label):
    response = visitor.get(f"/plot/{plot}")
    assert response.mimetype == "image/svg+xml" and label in response.text


def test_the_table_filters_sorts_and_turns_pages(visitor, campaign):
    tests = campaign.tests().to_pylist()
    due = [test for test in tests if "slow" in test["broken"] and test["input_lag.by"] <= 9]
    due = [test["id"] for test in sorted(due, key=lambda test: -test["steps"])]
    assert len(due) > 20
    address = f"/campaign/{PATH}?show=broken:slow&column=input_lag.by&high=9&sort=steps&order=down"
    first = visitor.get(address).text
    second = visitor.get(link(first, "next")).text
    assert (listed_ids(first), listed_ids(second)) == (due[:20], due[20:40])
    assert listed_ids(visitor.get(link(second, "previous")).text) == due[:20]
    assert re.search('id="filter-error".*fast', visitor.get(f"{address}&low=fast").text)


def test_a_test_shows_what_broke_its_inputs_and_how_to_replay_it(visitor, campaign):
    test = next(test for test in campaign.tests().to_pylist() if "slow" in test["broken"])
    words = visitor.read(f"/test/{test['id']}/{PATH}")
    for due in ("breaks slow", "lag.by", "policyfuzz replay"):
        assert due in words
    visitor.get(f"/test/200/{PATH}", status=404)


def test_the_crashes_are_exported(visitor, campaign):
    rows = csv.DictReader(visitor.get(f"/export/csv/{PATH}?crashes=1").text.splitlines())
    assert [int(row["id"]) for row in rows] == campaign.tests(crashes=True)["id"].to_pylist()


def test_two_campaigns_stand_side_by_side(visitor, folder):
    words = visitor.read(f"/compare?a={PATH}&b=other")
    first, second = (policyfuzz.Campaign(folder / name).summary.crashes for name in (NAME, "other"))
    for due in (f"Crashes {first} {second}", "not measured", "the number of tests"):
        assert due in words


def test_a_job_belongs_to_the_campaign_that_it_names_unless_that_is_newer(site):
    def job(name, campaign, year):
        facts = {"campaign": campaign, "created": f"{year}-01-01", "error": f"{name} broke."}
        return JobSummary(id=name, kind="triage", status="failed", **facts)

    visitor = with_jobs(site, job("mine", NAME, 2999), job("earlier", "other", 1999))
    assert "mine broke." in visitor.read(f"/modes/{PATH}")
    assert "broke." not in visitor.read("/modes/other")
    assert f"triage {NAME} failed" in visitor.read("/")
    assert "earlier failed" in visitor.read("/")


@pytest.mark.parametrize(
    ("kind", "tab", "fields", "options"),
    [
        ("triage", "modes", {"noise": "0.5", "search_tests": "9"}, {"noise": 0.5}),
        ("envelope", "envelope", {"tests": "200"}, {"tests": 200}),
        ("estimate", "rate", {"tests": " 1e3 "}, {"tests": 1_000}),
        ("estimate", "rate", {"tests": "", "method": "subset"}, {"method": "subset"}),
    ],
)
def test_a_tabs_form_submits_its_job_with_only_the_options_given(site, kind, tab, fields, options):
    visitor = with_jobs(site)
    assert f'action="/start/{kind}/other"' in visitor.get(f"/{tab}/other").text
    assert visitor.press(f"/start/{kind}/other", **fields) == f"/{tab}/other"
    (spec,) = visitor.site.jobs.submitted
    assert (spec.kind, spec.work.campaign) == (kind, "other")
    assert spec.work.options.model_dump(exclude_unset=True) == options


def test_a_tabs_form_has_the_help_and_the_defaults_of_the_jobs_options(site):
    page = with_jobs(site).get("/rate/other").text
    for option in list_parameters(JOBS["estimate"].options):
        if option.name != "accept":
            assert f'name="{option.name}"' in page
            assert option.help in words_of(page) and option.default_text in words_of(page)


def test_a_wrong_option_starts_no_job(site):
    visitor = with_jobs(site)
    refused = visitor.post("/start/estimate/other", tests="many")
    assert (refused.status_code, visitor.site.jobs.submitted) == (400, [])
    assert "many" in refused.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "tab", "words"),
    [
        (["triage", "--cases=20"], "modes", "Mode 1"),
        (["envelope", "--tests=100"], "envelope", "Tolerated"),
    ],
)
def test_a_stored_result_appears_on_its_tab(copy, cli, command, tab, words):
    assert words not in copy.read(f"/{tab}/car")
    cli(*command, "car")
    assert words in copy.read(f"/{tab}/car")
    assert 'src="data:image/' in copy.get(f"/{tab}/car").text


def test_damage_is_a_message_on_the_page(copy, tmp_path):
    (tmp_path / "car" / "signoff").mkdir()
    (tmp_path / "car" / "signoff" / "estimate.json").write_text("{")
    assert "estimate.json is missing or damaged" in copy.read("/campaign/car")

    shutil.copytree(tmp_path / "car", tmp_path / "torn")
    (tmp_path / "torn" / "checkpoint.safetensors").write_text("torn")
    assert "damaged" in copy.read("/campaign/torn", status=400)
    assert "torn damaged" in copy.read("/")
    assert 'href="/campaign/car"' in copy.get("/").text
