"""What every metrics service must do, local or remote."""

import hashlib
import json
import os
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import policyfuzz
from policyfuzz_services.domain import records
from policyfuzz_services.domain.errors import ConflictError, NotFoundError, SetupError
from policyfuzz_services.domain.notices.campaigns import CAMPAIGN_STOPPED
from policyfuzz_services.domain.spec import EnvironmentSpec, ResolvedSpec
from policyfuzz_services.domain.summary import Checkpoint, Manifest, Summary
from policyfuzz_services.metrics.service import LocalMetrics, TreeMetrics
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.policies import PolicyFolder
from policyfuzz_services.metrics.store.tree import CampaignTree
from tests.support.services import toy
from tests.support.toys import line


def create(services, name):
    env = EnvironmentSpec(**line())
    sizes = {"batch_size": 1, "lag": 1, "initial_size": 1}
    spec = ResolvedSpec(env=env, agent=toy(services, "bold"), strategy="random", **sizes)
    info = services.simulation.describe(env)
    manifest = Manifest(
        spec=spec, environment=info, versions={"a": "1"}, created="", status="queued"
    )
    summary = Summary(id=name, status="running", env="line", strategy="random")
    services.metrics.create(manifest, summary)
    return manifest, summary


def recorded(manifest, start, end):
    ids, ones = np.arange(start, end), np.ones(end - start, dtype=np.int8)
    cases = records.Cases(ids=ids, inputs=np.zeros((len(ids), 1)), env_seeds=ids)
    proposals = records.Proposals(
        cases=cases, phases=ones, origins=ones, generations=ids, roots=ids, parents=ids
    )
    results = manifest.environment.error_results(["x"] * len(ids), records.Needs())
    return records.Tests(proposals=proposals, results=results, seconds=ids * 1.0)


def record(services, manifest, name, start, end):
    services.metrics.record(name, recorded(manifest, start, end))


def stored_ids(path):
    return [i for table in CampaignDirectory(path).tables(["id"]) for i in table["id"].to_pylist()]


def test_a_policy_beyond_4_mb_is_kept_under_its_hash(services):
    bundle = os.urandom(5 * 2**20)
    policy = services.metrics.put_policy(bundle)
    assert policy == hashlib.sha256(bundle).hexdigest()
    assert services.metrics.get_policy(policy) == bundle


def test_only_committed_tests_count_and_a_reopening_discards_the_rest(services):
    manifest, summary = create(services, "commits")
    state = os.urandom(5 * 2**20)
    record(services, manifest, "commits", 0, 3)
    record(services, manifest, "commits", 0, 3)
    services.metrics.commit(Checkpoint(summary.replace(tests=3), state))
    record(services, manifest, "commits", 3, 50_000)
    assert stored_ids(services.root / "commits") == [0, 1, 2]

    reopened, checkpoint = services.metrics.reopen("commits")
    assert reopened == manifest.replace(status="running")
    assert checkpoint == Checkpoint(summary.replace(tests=3), state)
    assert list(CampaignDirectory(services.root / "commits").segments()) == [0]


def test_committed_tests_are_never_overwritten(services):
    manifest, summary = create(services, "fixed")
    record(services, manifest, "fixed", 0, 3)
    services.metrics.commit(Checkpoint(summary.replace(tests=3)))
    with pytest.raises(ConflictError, match="already committed"):
        record(services, manifest, "fixed", 0, 2)
    with pytest.raises(ConflictError, match="already holds a campaign"):
        create(services, "fixed")
    assert stored_ids(services.root / "fixed") == [0, 1, 2]


def test_one_writer_holds_a_campaign_until_it_ends(services, tmp_path):
    _, summary = create(services, "locked")
    other = LocalMetrics(services.root, PolicyFolder(tmp_path))
    assert other.summarise("locked").status == "running"
    with pytest.raises(ConflictError, match="Another process"):
        other.reopen("locked")
    services.metrics.commit(Checkpoint(summary.replace(status="interrupted")))
    other.commit(Checkpoint(summary))
    other.close()
    assert services.metrics.summarise("locked") == summary.killed()


def test_the_files_of_a_running_campaign_make_a_directory_that_opens(services, tmp_path):
    manifest, summary = create(services, "copied")
    record(services, manifest, "copied", 0, 2)
    services.metrics.commit(Checkpoint(summary.replace(tests=2), os.urandom(3 * 2**20)))
    record(services, manifest, "copied", 2, 4)
    for chunk in services.metrics.read_files("copied"):
        (tmp_path / chunk.path).parent.mkdir(exist_ok=True)
        with (tmp_path / chunk.path).open("ab") as file:
            file.write(chunk.data)
    assert stored_ids(tmp_path) == [0, 1]
    assert CampaignDirectory(tmp_path).policies.get_policy(manifest.spec.agent.policy)


@pytest.mark.parametrize("name", ["..", "../policies", "/etc", "a\\b", ""])
def test_a_name_cannot_lead_out_of_the_store(services, name):
    with pytest.raises(SetupError, match="plain folder name"):
        list(services.metrics.read_files(name))
    with pytest.raises(NotFoundError, match="SHA-256"):
        services.metrics.get_policy(name)


def test_an_unknown_campaign_suggests_the_nearest(services):
    create(services, "nightly")
    assert "nightly" in [summary.id for summary in services.metrics.summarise_all()]
    with pytest.raises(NotFoundError, match="did you mean 'nightly'"):
        services.metrics.summarise("nigthly")


def test_in_a_users_folder_a_campaign_has_its_path_as_its_only_id(local, tmp_path):
    manifest, summary = create(local, "model")
    tree = CampaignTree(tmp_path)
    with closing(TreeMetrics(tree, local.metrics)) as metrics:
        metrics.create(manifest, summary.replace(id=tree.new_id("new")))
        assert [stored.id for stored in metrics.summarise_all()] == ["campaigns/new"]
        assert metrics.reopen("campaigns/new")[1].summary.id == "campaigns/new"
        for spelling in ("./campaigns/new", "campaigns/new/", "new"):
            with pytest.raises(NotFoundError):
                metrics.summarise(spelling)
        for unfit in ("elsewhere/new", "campaigns/..", "campaigns/a\\b"):
            with pytest.raises(SetupError):
                metrics.create(manifest, summary.replace(id=unfit))


def test_a_running_campaign_is_not_renamed(local, tmp_path):
    _, summary = create(local, "moving")
    directory = CampaignDirectory(local.root / "moving")
    with pytest.raises(ConflictError):
        directory.rename(tmp_path / "moved")
    local.metrics.commit(Checkpoint(summary.replace(status="finished")))
    directory.rename(tmp_path / "moved")
    assert not directory.exists and CampaignDirectory(tmp_path / "moved").summary().id == "moved"


def test_any_error_is_stored_summarised_and_exported(services, tmp_path):
    # Over gRPC it is longer than any message may be.
    text = "bad \udc80\0 é" + "x" * (70_000_000 if services.addresses else 10_000) + " the cause"
    manifest, summary = create(services, "garbled")
    tests = recorded(manifest, 0, 1)
    services.metrics.record(
        "garbled", replace(tests, results=replace(tests.results, errors=[text]))
    )
    ended = summary.replace(tests=1, status="finished", notices=[CAMPAIGN_STOPPED(cause=text)])
    services.metrics.commit(Checkpoint(ended))
    campaign = policyfuzz.Campaign(services.root / "garbled")
    for suffix in ("jsonl", "csv", "parquet"):
        assert campaign.export(tmp_path / f"tests.{suffix}") == 1
    error = json.loads((tmp_path / "tests.jsonl").read_text())["error"]
    assert error.startswith(r"bad \udc80\x00 éx") and error.endswith("x the cause")
    summary = services.metrics.summarise("garbled")
    assert summary.remarks == summary.cautions == [error]
