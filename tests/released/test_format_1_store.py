"""A server's store, with what format 1 has gained since the first release. Never write it anew.

Its campaigns are a sign-off and an interrupted search, of a MountainCar with a delay and a
requirement, and a few tests of the quadruped. One job has replayed three tests.
"""

import json
import shutil
from pathlib import Path

import pytest

import policyfuzz
from policyfuzz_services.jobs.store import JobStore
from policyfuzz_services.metrics.queries.service import LocalQueries
from tests.support.studies import blank_plots

# A report warns of its cautions, which these tests read from its notices.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
DIGESTS = {
    "interrupted": "bb8269f6578b2111",
    "robot": "b7a7ff1e1788388e",
    "signoff": "3786fbb9123f7165",
}


@pytest.fixture
def store(tmp_path):
    return shutil.copytree(Path(__file__).with_name("format-1-store"), tmp_path / "store")


def test_its_campaigns_and_its_job_open_whole(store):
    listed = LocalQueries(JobStore(store)).listing()
    assert {own.id: own.summary.digest[:16] for own in listed} == DIGESTS
    tests = policyfuzz.Campaign(store / "campaigns" / "signoff").tests().to_pydict()
    assert (len(tests["id"]), tests["broken"].count(["slow"])) == (225, 78)
    assert {"margin", "margin_slow", "severity", "input_lag.by"} <= tests.keys()
    job = JobStore(store).read("replayed")
    assert (job.summary.status, json.loads(job.result)["identical"]) == ("finished", 3)


@blank_plots()
def test_the_report_shows_every_stage_of_the_signoff(store):
    page = Path(policyfuzz.report(store / "campaigns" / "signoff").file).read_text()
    for words in ("The envelope took 254 tests", "The failure rate is 64.7%", "It breaks slow"):
        assert words in page


@pytest.mark.slow
def test_the_default_portfolio_goes_on_from_its_checkpoint(store):
    def stop(summary):
        if summary.tests > 400:
            raise KeyboardInterrupt

    campaign = policyfuzz.Campaign(store / "campaigns" / "interrupted")
    before = campaign.tests().to_pylist()
    with pytest.raises(KeyboardInterrupt):
        policyfuzz.resume(campaign.path, progress=stop)
    after = campaign.tests().to_pylist()
    assert after[:320] == before
    assert (len(after) > 400, campaign.summary.reason, campaign.summary.errors) == (
        True,
        "cancelled",
        0,
    )


@pytest.mark.slow
def test_the_robots_packed_scene_still_runs(store):
    # Another version of MuJoCo may give other episodes.
    assert policyfuzz.replay(store / "campaigns" / "robot", range(6), workers=1).replayed == 6
