"""The upgrade of format 1 on reading, and what happens to a folder of format 1 that grows.

`format-1-notices` is a sign-off with a second estimate, without its triage, from the time when
format 1 had notices. `format-1-results` holds results as a server of the last release kept them.
Never write these files anew.
"""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.failures import CrashRule
from policyfuzz_services.domain.summary import FORMAT, Manifest
from policyfuzz_services.jobs.estimate.models import ESTIMATES, Estimate
from policyfuzz_services.jobs.regress.models import Regression
from policyfuzz_services.jobs.replay.models import Replay
from policyfuzz_services.jobs.report.evidence import read_evidence
from policyfuzz_services.jobs.signoff.models import Signoff
from policyfuzz_services.metrics.service import LocalMetrics
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.policies import PolicyFolder
from policyfuzz_services.runtime.files import parse_document
from policyfuzz_services.runtime.upgrade import upgrade_document

RELEASED = Path(__file__).parent
CAMPAIGNS = RELEASED / "format-1-store" / "campaigns"
FULL_RULE = {
    "terminated": False,
    "truncated": False,
    "return_below": 0.0,
    "last_reward_below": None,
    "info": "",
    "function": None,
}


def load(file):
    return json.loads(file.read_bytes())


def parse(document, model):
    return parse_document(json.dumps(document).encode(), model, "the document")


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def codes(result):
    return [notice.code for notice in result.notices]


def upgrade_job(kind, parameters=None, result=None):
    """Returns the upgraded job.json of a finished job with these parameters and this result."""
    job = load(RELEASED / "format-1-store" / "jobs" / "replayed" / "job.json")
    job["summary"]["kind"] = kind
    job["spec"] |= {"replay": None} | {kind: {"campaign": "{input-1}/signoff"} | (parameters or {})}
    job["result"] = json.dumps(result) if result else ""
    upgrade_document(job)
    return job


def upgrade_result(kind, model):
    stored = load(RELEASED / "format-1-results" / f"{kind}.json")
    return stored, model.model_validate_json(upgrade_job(kind, result=stored)["result"])


@pytest.mark.parametrize(
    ("sentences", "expected"),
    [
        ({"remarks": ["a", "b"], "cautions": ["b"]}, ["earlier-remark", "earlier-caution"]),
        ({"remarks": ["a"]}, ["earlier-caution"]),
        ({"cautions": ["a"]}, ["earlier-caution"]),
        ({}, []),
    ],
)
def test_sentences_become_notices(sentences, expected):
    stored = load(CAMPAIGNS / "signoff" / "signoff" / "estimate.json")
    del stored["remarks"], stored["cautions"]
    estimate = parse(stored | sentences, Estimate)
    assert (estimate.format, codes(estimate)) == (FORMAT, expected)


@pytest.mark.parametrize(
    ("at_most", "passed", "gate"),
    [(0.9, True, "pass"), (0.6, False, "inconclusive"), (0.5, False, "fail")],
)
def test_an_estimate_without_a_gate_keeps_its_verdict_and_so_does_its_signoff(
    tmp_path, at_most, passed, gate
):
    folder = shutil.copytree(CAMPAIGNS / "signoff" / "signoff", tmp_path / "signoff")
    file = folder / "estimate.json"
    file.write_text(json.dumps(load(file) | {"at_most": at_most, "passed": passed}))
    evidence = read_evidence(tmp_path)
    assert (evidence.estimate.gate, evidence.estimate.options) == (gate, {"at_most": at_most})
    assert evidence.verdict.gate == evidence.verdict.evidence == gate


@pytest.mark.parametrize(("stored_format", "is_upgraded"), [(1, True), (FORMAT, False)])
def test_a_crash_rule_with_every_key_replaces_the_known_one_only_in_format_1(
    stored_format, is_upgraded
):
    manifest = load(CAMPAIGNS / "signoff" / "manifest.json") | {"format": stored_format}
    manifest["spec"]["env"]["crash"] = FULL_RULE | {"info": None}
    rule = parse(manifest, Manifest).spec.env.crash
    assert (rule.replaces_known, rule.return_below) == (is_upgraded, 0)
    assert rule.terminated is (None if is_upgraded else False)


def test_the_crash_rule_is_upgraded_in_a_study_a_plan_and_a_job():
    study = load(RELEASED / "format-1" / "study" / "study.json")
    plan = load(CAMPAIGNS / "signoff" / "signoff" / "plan.json")
    for document in (study, plan):
        document["spec"]["env"]["crash"] = dict(FULL_RULE)
        upgrade_document(document)
    job = upgrade_job("estimate", {"spec": {"env": {"crash": dict(FULL_RULE)}}})
    for holder in (study, plan, job["spec"]["estimate"]):
        rule = CrashRule(**holder["spec"]["env"]["crash"])
        assert rule == CrashRule(return_below=0, replaces_known=True)


def test_a_robot_keeps_the_requirements_that_it_ran_with_and_cannot_pass_on_them():
    manifest = CampaignDirectory(CAMPAIGNS / "robot").manifest
    dropped = {"no_hopping": None, "no_body_contact": None}
    assert manifest.spec.env.requirements == dropped | manifest.environment.requirements
    (notice,) = manifest.spec.agent.notices
    assert (notice.code, notice.is_blocking) == ("earlier-requirements", True)
    assert parse_document(manifest.model_dump_json().encode(), Manifest, "again") == manifest


def test_a_servers_signoff_without_a_gate_gets_that_of_its_estimate():
    stored, signoff = upgrade_result("signoff", Signoff)
    assert (signoff.gate, signoff.evidence, signoff.passed) == ("fail", "fail", False)
    assert signoff.cautions == stored["cautions"]
    assert signoff.report.cautions == stored["report"]["cautions"]
    for stage in ("campaign", "triage", "envelope", "estimate"):
        assert getattr(signoff, stage).remarks == stored[stage]["remarks"]


def test_a_servers_regression_has_its_counts_moved_out_of_its_gate():
    stored, regression = upgrade_result("regress", Regression)
    assert (regression.gate, regression.paired.model_dump()) == ("pass", stored["gate"])
    assert codes(regression) == ["earlier-caution"]
    assert upgrade_result("replay", Replay)[1].identical == 1


def test_format_1_with_notices_keeps_them_and_its_verdict():
    folder = RELEASED / "format-1-notices"
    summary, evidence = CampaignDirectory(folder).summary(), read_evidence(folder)
    assert summary.digest.startswith("a9375fdd4d1a117f") and "preflight-skipped" in codes(summary)
    assert [estimate.gate for estimate in evidence.estimates] == ["fail", "inconclusive"]
    assert (evidence.verdict.gate, evidence.estimate) == ("fail", evidence.estimates[0])
    assert codes(evidence.verdict)[:2] == ["tests-pooled", "preflight-skipped"]
    assert not any(code.startswith("earlier") for code in codes(summary) + codes(evidence.verdict))


@pytest.mark.parametrize("spec", [None, 3, {"env": "mountain-car"}])
def test_a_damaged_document_of_format_1_is_reported_as_damaged(tmp_path, spec):
    manifest = load(CAMPAIGNS / "robot" / "manifest.json") | {"spec": spec}
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(SetupError, match="damaged"):
        _ = CampaignDirectory(tmp_path).manifest


def test_reading_changes_no_file_and_a_new_result_changes_only_the_manifest(tmp_path):
    folder = shutil.copytree(CAMPAIGNS / "signoff", tmp_path / "signoff")
    before, directory = contents(folder), CampaignDirectory(folder)
    directory.verify()
    estimate = read_evidence(folder).estimate
    assert contents(folder) == before

    ESTIMATES.add(folder, estimate.replace(failures=0))
    # Otherwise the last release would open the folder, and show the first estimate as the only one.
    assert load(directory.manifest_file)["format"] == FORMAT
    assert CampaignDirectory(folder).manifest == directory.manifest
    del before[directory.manifest_file]
    assert before.items() <= contents(folder).items()
    evidence = read_evidence(folder)
    assert (evidence.estimate, len(evidence.later_estimates)) == (estimate, 1)


def test_the_manifest_is_upgraded_before_the_first_new_checkpoint(tmp_path):
    directory = CampaignDirectory(shutil.copytree(CAMPAIGNS / "interrupted", tmp_path / "c"))
    with closing(LocalMetrics(tmp_path, PolicyFolder(tmp_path / ".policies"))) as metrics:
        manifest, checkpoint = metrics.reopen("c")
        assert load(directory.manifest_file)["format"] == 1
        metrics.commit(checkpoint)
        assert load(directory.manifest_file)["format"] == FORMAT
        assert metrics.reopen("c") == (manifest, checkpoint)
