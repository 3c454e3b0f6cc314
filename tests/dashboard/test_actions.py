"""Starting, cancelling and resuming campaigns and jobs from the pages, on a folder and a server."""

import io
import re
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest

import policyfuzz
from policyfuzz_services.wiring.dashboard import folder_site, server_site
from tests.dashboard.support import CAR, Visitor, agent_bytes, upload, words_of
from tests.support.fork_server import ForkedProcess
from tests.support.stack import Stack
from tests.support.waiting import until

pytestmark = pytest.mark.slow
on_a_folder = pytest.mark.parametrize("place", ["folder"], indirect=True)


@dataclass
class Place:
    """A dashboard, and the folder in which its new campaigns are stored."""

    visitor: Visitor
    campaigns: Path

    def start(self, name, tests, agent="mountain-car-dqn"):
        """Uploads a campaign file with a policy, and returns the new campaign's id."""
        files = {
            "campaign": upload(f"{CAR}tests: {tests}"),
            "policy": (io.BytesIO(agent_bytes(agent)), "mine.safetensors"),
        }
        return self.visitor.press("/new", name=name, **files).removeprefix("/campaign/")

    def run(self, name, tests, agent="mountain-car-dqn"):
        *_, last = self.visitor.site.campaigns.watch(self.start(name, tests, agent))
        assert (last.status, last.tests) == ("finished", tests)
        return last

    def stored(self, name):
        return policyfuzz.Campaign(self.campaigns / name).summary


@pytest.fixture(scope="module", params=["folder", "server"])
def place(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    with ExitStack() as opened:
        if request.param == "server":
            site = server_site(opened.enter_context(Stack(folder, workers=1)).server)
        else:
            site = folder_site(folder)
        yield Place(Visitor(opened.enter_context(site)), folder / "campaigns")


@pytest.fixture(scope="module")
def car(place):
    return place.run("car", 60)


@pytest.mark.parametrize(
    ("text", "name", "words"),
    [
        ("env: mountain-car\nvalidator: own.py:policy", "refused", "neither an uploaded file"),
        ("env: own.py:make", "refused", "never runs"),
        (
            "env: {name: CartPole-v1, arguments: {render_mode: x}}\nagent: mountain-car-ppo",
            "refused",
            "no text",
        ),
        ("env: mountain-car\ntest: 5", "refused", "car.yaml: "),
        (CAR, "../refused", "plain folder name"),
    ],
)
def test_an_upload_is_refused_with_its_cause_and_none_of_its_code_runs(place, text, name, words):
    mark = place.campaigns.parent / "ran"
    code = upload(f"open({str(mark)!r}, 'w')", "own.py")
    refused = place.visitor.post("/new", name=name, campaign=upload(text), others=code)
    assert refused.status_code == 400 and words in words_of(refused.text)
    assert "uploaded/files" not in refused.text
    assert not mark.exists() and not (place.campaigns / name).exists()


def test_a_campaign_is_cancelled_and_resumed(place):
    visitor, tests, plots = place.visitor, 0, set()
    campaign = place.start("endless", 10**9)
    for is_last in (False, True):
        next(live for live in visitor.site.campaigns.watch(campaign) if live.tests > tests)
        assert "Status running" in visitor.read(f"/campaign/{campaign}")
        page = visitor.get(visitor.press(f"/cancel/{campaign}")).text
        plots.add(re.search('id="discovery" src="(.*?)"', page)[1])
        words = words_of(page)
        tests = place.stored("endless").tests
        assert "interrupted: cancelled" in words and f"Tests {tests:,}" in words
        if not is_last:
            # Under a second id, one campaign could run twice.
            assert visitor.post(f"/resume/./{campaign}").status_code in (400, 404)
            visitor.press(f"/resume/{campaign}")
    # A browser caches a plot by its address.
    assert len(plots) == 2


def test_a_job_is_listed_with_its_campaign_and_is_cancelled_and_resumed(place, car):
    visitor = place.visitor
    tab = visitor.press(f"/start/estimate/{car.id}", tests="1e8")
    (job,) = (job for job in visitor.site.jobs.summaries() if job.active)
    assert 'id="job-progress"' in visitor.get(tab).text
    assert f"estimate {car.id}" in visitor.read("/")
    for action in ("cancel", "resume", "cancel"):
        words = visitor.read(visitor.press(f"/job/{job.id}/{action}"))
        assert f"Estimate of {car.id}" in words
        assert ("interrupted: cancelled" in words) == (action == "cancel")


@on_a_folder
def test_a_jobs_result_appears_on_its_tab_and_in_the_report(place, car):
    visitor = place.visitor
    tab = visitor.finish_job(f"/start/estimate/{car.id}", tests="70")
    assert "of 70 random cases" in visitor.read(tab)
    assert (place.campaigns / "car" / "signoff" / "estimate.json").is_file()
    job_page = visitor.finish_job(f"/start/report/{car.id}")
    assert f'href="{job_page}/report"' in visitor.get(job_page).text
    assert "of 70 random cases" in visitor.read(f"{job_page}/report")


@pytest.mark.parametrize("place", ["server"], indirect=True)
def test_two_campaigns_get_a_paired_test(place, car):
    same = place.run("same", 10)
    job_page = place.visitor.finish_job(f"/compare?a={car.id}&b={same.id}")
    assert f"0 fixed, {car.crashes} still failing" in place.visitor.read(job_page)


@on_a_folder
def test_a_campaign_that_a_command_runs_is_shown_as_running_and_is_cancelled(place, tmp_path):
    (file := tmp_path / "car.yaml").write_text(CAR)
    out = place.campaigns.parent / "long"
    command = [sys.executable, "-m", "policyfuzz", "run", file, "--tests=1e9", f"--out={out}"]
    with ForkedProcess(command) as process:
        try:
            until(lambda: (out / "manifest.json").exists())
            until(lambda: "Status running" in place.visitor.read("/campaign/long"))
            assert place.visitor.post("/resume/long").status_code == 400
            place.visitor.press("/cancel/long")
            assert process.wait() == 130
        finally:
            process.kill()
    assert "interrupted: cancelled" in place.visitor.read("/campaign/long")
