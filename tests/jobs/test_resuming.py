"""A triage, a repair and a monitor's training resume on a server after their process is killed."""

import json
import shutil
import threading

import pytest

import policyfuzz
from policyfuzz_services.wiring.addresses import DEFAULT_ADDRESSES
from policyfuzz_services.wiring.served import Deployment, run_service
from tests.support.interruptions import EpisodeCounter, comparable
from tests.support.ports import free_addresses
from tests.support.waiting import until

pytestmark = pytest.mark.slow

JOBS = {
    "triage": {"cases": 20, "reruns": 1},
    "repair": {"episodes": 100, "held_out": 40, "fuzz_tests": 0},
    "train_monitor": {"epochs": 1, "episodes": 200, "false_alarms": 0.2},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """All services in this process, with the campaign `car`. Each job has a process of its own."""
    addresses = dict(zip(DEFAULT_ADDRESSES, free_addresses(len(DEFAULT_ADDRESSES)), strict=True))
    store = tmp_path_factory.mktemp("store")
    deployment = Deployment(
        listen=addresses["campaign"], addresses=addresses, store=store, workers=1
    )
    with run_service("all", deployment), policyfuzz.Server(deployment.listen) as remote:
        car = {"env": "mountain-car", "horizon": 115, "agent": "mountain-car-ppo", "force": True}
        size = {"tests": 600, "batch_size": 600}
        remote.submit(name="car", strategy="random", validator="mountain-car-dqn", **car, **size)
        remote.watch("car")
        yield remote, remote.download("car", tmp_path_factory.mktemp("copy") / "car").path, store


def stored_records(campaign):
    """Returns the triages, repairs and evaluations in a campaign's folder, by their paths."""
    return {
        file.relative_to(campaign): comparable(json.loads(file.read_text()), "no local path")
        for folder in ("triage", "repairs", "monitors")
        for file in (campaign / folder).glob("*.json")
    }


@pytest.mark.parametrize("kind", JOBS)
def test_a_cancelled_job_goes_on_and_stores_what_an_embedded_one_does(
    server, kind, tmp_path, monkeypatch
):
    remote, downloaded, store = server
    campaign, episodes = shutil.copytree(downloaded, tmp_path / "car"), EpisodeCounter(monkeypatch)
    getattr(policyfuzz, kind)(campaign, workers=1, **JOBS[kind])
    total, episodes.count = episodes.count, 0
    is_held, may_go_on = threading.Event(), threading.Event()

    def hold_after_most_episodes():
        if episodes.count >= 0.6 * total and not may_go_on.is_set():
            is_held.set()
            may_go_on.wait()
            raise policyfuzz.SetupError("The job that asked for these episodes is gone.")

    episodes.before_rollout = hold_after_most_episodes
    job = remote.submit_job(kind, "car", **JOBS[kind]).id
    try:
        until(is_held.is_set)
        assert remote.cancel_job(job).status == "interrupted"
    finally:
        may_go_on.set()
    episodes.count = 0
    remote.resume_job(job)
    assert remote.watch_job(job).status == "finished"
    assert episodes.count < 0.7 * total
    expected, served = stored_records(campaign), stored_records(store / "campaigns" / "car")
    assert expected and {path: served[path] for path in expected} == expected
