"""Files of format 2. Never write them anew: a later format gets a new folder.

The set-up is a MountainCar with a delay and a requirement. The server's store holds a sign-off with
a second estimate and a repair's record, and a job that has replayed three of its tests. The study
was interrupted in its second campaign. `monitors` holds an evaluation of the monitor of format 1.
"""

import json
import shutil
from pathlib import Path

import pytest

import policyfuzz
from policyfuzz_services.domain.summary import FORMAT
from policyfuzz_services.jobs.monitor.models import EVALUATIONS
from policyfuzz_services.jobs.report.evidence import read_evidence
from policyfuzz_services.jobs.store import JobStore
from tests.support.studies import blank_plots

RELEASED = Path(__file__).with_name("format-2")
SIGNOFF = RELEASED / "store" / "campaigns" / "signoff"
# A report warns of its cautions.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_todays_format_is_the_one_that_is_pinned_here():
    assert {json.loads(file.read_bytes())["format"] for file in RELEASED.rglob("*.json")} == {
        FORMAT
    }


def test_the_campaign_its_results_and_the_job_open_whole():
    campaign, evidence = policyfuzz.Campaign(SIGNOFF), read_evidence(SIGNOFF)
    assert campaign.summary.digest.startswith("a9375fdd4d1a117f")
    assert (len(campaign.tests()), campaign.summary.crashes) == (225, 138)
    assert "preflight-skipped" in [notice.code for notice in campaign.summary.notices]
    assert [estimate.gate for estimate in evidence.estimates] == ["fail", "inconclusive"]
    assert (evidence.verdict.gate, evidence.estimate) == ("fail", evidence.estimates[0])
    assert EVALUATIONS.read(RELEASED, "early").file == "monitors/early.safetensors"
    job = JobStore(RELEASED / "store").read("replayed")
    assert (job.summary.campaign, json.loads(job.result)["identical"]) == ("signoff", 3)


@blank_plots()
def test_the_report_has_the_section_of_every_job_in_order(tmp_path):
    report = policyfuzz.report(SIGNOFF, out=tmp_path / "report.html")
    page = Path(report.file).read_text()
    titles = ["Safe envelope", "Failure rate", "Failure modes", "Repair", "Other results"]
    places = [page.index(f"<h2>{title}</h2>") for title in titles]
    assert places == sorted(places) and "damaged" not in page
    assert report.gate == "fail"


@pytest.mark.slow
@blank_plots()
def test_the_interrupted_study_goes_on_from_its_checkpoint(tmp_path):
    study = shutil.copytree(RELEASED / "study", tmp_path / "study")
    campaign = policyfuzz.Campaign(study / "campaigns" / "portfolio-1")
    before = campaign.tests().to_pylist()
    assert (campaign.summary.status, len(before)) == ("interrupted", 140)
    report = policyfuzz.study(study)
    assert [entry.metrics["tests"] for entry in report.campaigns] == [500, 500]
    assert campaign.tests().to_pylist()[:140] == before
