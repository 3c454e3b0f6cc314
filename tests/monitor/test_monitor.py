import json
import shutil
from contextlib import closing
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import safetensors.numpy
from scipy.stats import norm

import policyfuzz
from policyfuzz_services.domain.errors import LimitError, SetupError
from policyfuzz_services.domain.spaces import OBSERVATION
from policyfuzz_services.jobs.monitor import training
from policyfuzz_services.jobs.monitor.episodes import EpisodeIndex, Split
from policyfuzz_services.jobs.monitor.evaluation import NO_ALARM, warning_time
from policyfuzz_services.jobs.monitor.networks import TodyNet
from policyfuzz_services.jobs.monitor.training import calibrate_threshold, passes_needed
from policyfuzz_services.monitor import wire
from policyfuzz_services.monitor.model import Monitor, monitor_rows
from policyfuzz_services.monitor.service import LocalMonitoring
from policyfuzz_services.runtime.rpc.channels import Connection
from policyfuzz_services.wiring.served import Deployment, run_service
from tests.monitor import toy_environment
from tests.support.interruptions import RECHECKED, check_resumes

FLAGS = ("--workers", 1, "--trust-code")


def watched(file, load, seed=0):
    """The observations and infos of one episode under the wrapper."""
    env = policyfuzz.SafetyMonitor(toy_environment.Mast(), file)
    observation, info = env.reset(seed=seed, options={"load": load})
    seen, snapped = [(observation, info)], False
    while len(seen) <= toy_environment.HORIZON and not snapped:
        observation, _, snapped, _, info = env.step(0)
        seen.append((observation, info))
    observations, infos = zip(*seen, strict=True)
    return np.array(observations), infos


def test_it_warns_in_time_where_a_plain_threshold_cannot(early):
    own, plain = early.episodes.overall, early.baseline.episodes.overall
    assert own.crashes > 30 and own.passes > 100
    assert own.recall > 0.95 and own.false_alarms <= 0.05
    assert plain.recall < 0.5
    assert early.episodes.recall_by_lead[toy_environment.WARNING + 2] < 0.2


def test_the_parts_share_no_root_and_no_trajectory(study, file):
    tests = EpisodeIndex(study).tests()
    assert len(np.unique(tests.roots)) < len(tests.distinct()) < len(tests)
    test, rest = tests.in_splits(Split.TEST), tests.in_splits(Split.TRAINING, Split.VALIDATION)
    for known in (np.union1d(rest.roots, rest.hashes), Monitor.load(file).seen):
        assert not np.isin(np.union1d(test.roots, test.hashes), known).any()


def test_the_wrapper_gives_the_risks_that_were_evaluated(file):
    observations, infos = watched(file, load=0.9)
    recorded = monitor_rows(observations, np.zeros(len(observations)))
    risks = [info["risk"] for info in infos]
    assert risks == pytest.approx(Monitor.load(file).network.episode_risks(recorded), abs=1e-5)
    alarms = np.array([info["alarm"] for info in infos])
    assert 8 <= warning_time(alarms) <= toy_environment.WARNING
    assert alarms[alarms.argmax() :].all()
    assert warning_time(np.array([info["alarm"] for info in watched(file, 0.1)[1]])) == NO_ALARM
    with pytest.raises(SetupError, match="The monitor takes"):
        policyfuzz.SafetyMonitor(gymnasium.make("CartPole-v1"), file)


@pytest.fixture(params=["local", "grpc"])
def monitoring(request, file, tmp_path):
    if request.param == "local":
        yield LocalMonitoring.from_file(file)
        return
    deployment = Deployment(listen="127.0.0.1:0", addresses={}, store=tmp_path, model=file)
    with (
        run_service("monitor", deployment) as server,
        closing(Connection("monitor", server.address)) as to,
    ):
        yield wire.RemoteMonitoring(to)


def test_the_service_follows_episodes_side_by_side(monitoring, file):
    assert monitoring.describe().false_alarms == 0.05
    episodes = [watched(file, 0.9), watched(file, 0.1, seed=1)]
    with closing(monitoring.open(2)) as session:
        for step in range(toy_environment.HORIZON + 1):
            rows = np.array([n for n, (seen, _) in enumerate(episodes) if step < len(seen)])
            observations = {OBSERVATION: np.array([episodes[n][0][step] for n in rows])}
            answer = session.assess(rows, observations, np.zeros(len(rows)) if step else None)
            due = [episodes[n][1][step] for n in rows]
            assert answer.risks == pytest.approx([info["risk"] for info in due], abs=1e-5)
            assert answer.alarms.tolist() == [info["alarm"] for info in due]


@pytest.mark.parametrize(
    ("observation", "actions", "complaint"),
    [([0, np.nan], None, "NaN"), ([0, 0], np.zeros(1), "reset"), ([0, 0, 0], None, "shape")],
)
def test_the_service_refuses_wrong_steps(monitoring, observation, actions, complaint):
    with closing(monitoring.open(1)) as session, pytest.raises(SetupError, match=complaint):
        session.assess(np.arange(1), {OBSERVATION: np.array([observation], float)}, actions)
    with pytest.raises(LimitError):
        monitoring.open(10_000)


@pytest.mark.slow
def test_todynet_gives_a_matrix_and_the_report_shows_it(cli, study, early):
    study = shutil.copytree(study, "study")
    brief = ("--epochs", 4, "--batch-size", 32, "--learning-rate", "1e-3")
    ran = cli("monitor", "train", study, "--model", "todynet", "--matrix", *brief, *FLAGS, "--json")
    cells = {own["trained_on"]: own["windows"]["by_strategy"] for own in ran.json}
    both = ["mdpfuzz", "random"]
    assert {name: sorted(row) for name, row in cells.items()} == dict.fromkeys(both, both)
    assert all(cells[name][name]["accuracy"] >= 0.95 for name in both)

    again = cli("monitor", "evaluate", study, *FLAGS).stdout
    assert "Accuracy / false-positive rate on windows" in again and "plain threshold" in again
    cli("report", study)
    page = Path(study, "report.html").read_text()
    assert "Recall against warning time" in page and "todynet-mdpfuzz" in page


def test_todynet_has_the_published_size():
    assert sum(each.numel() for each in TodyNet(28).parameters()) == 494_031


def test_too_few_crashes_are_counted(cli, tmp_path):
    policyfuzz.run(**toy_environment.subject(40), strategy="random", out=tmp_path / "few")
    ran = cli("monitor", "train", "few", *FLAGS, status=2)
    assert "needs 20 crashes of 20 steps or more" in ran.stderr and "times as long" in ran.stderr


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ((), "early.safetensors exists"),
        (("--out", "m.pkl"), "should end in .safetensors"),
        (("--batch-size", 8), "goes only with --model todynet"),
        (("--false-alarms", "2%"), "a number such as"),
        (("--false-alarms", "1e-4"), "needs 29,956 more passes"),
        (("--strategy", "mdpfuz"), "mdpfuzz"),
    ],
)
def test_wrong_options_are_refused(cli, study, early, options, complaint):
    ran = cli("monitor", "train", study, "--false-alarms", 0.05, *options, *FLAGS, status=2)
    assert complaint in ran.stderr


def test_a_damaged_file_is_refused(file, tmp_path):
    whole, copy = file.read_bytes(), tmp_path / "copy.safetensors"
    flipped = bytearray(whole)
    flipped[len(whole) // 2] ^= 1
    for damaged in (b"", whole[:-9], flipped, safetensors.numpy.save({"other": np.zeros(1)})):
        copy.write_bytes(damaged)
        with pytest.raises(SetupError, match=r"is damaged|is no monitor"):
            Monitor.load(copy)


@pytest.mark.parametrize("passes", [passes_needed(0.02), 1_000])
def test_a_threshold_keeps_its_rate_nineteen_times_in_twenty(passes):
    peaks = np.random.default_rng(0).normal(size=(2_000, passes))
    rates = norm.sf([calibrate_threshold(row, 0.02, np.arange(passes)) for row in peaks])
    assert 0.02 < np.mean(rates > 0.02) < 0.06


def test_a_threshold_keeps_its_promise_when_passes_are_relatives():
    rng, roots = np.random.default_rng(0), np.repeat(np.arange(400), 5)
    # Uniform peaks, so a threshold t is exceeded by 1 - t of new episodes.
    samples = [(rng.random(400) + 1e-6 * rng.random((5, 400))).T.ravel() for _ in range(200)]

    def broken(known):
        return np.mean([1 - calibrate_threshold(peaks, 0.02, known) > 0.02 for peaks in samples])

    assert broken(roots) < 0.08
    assert broken(np.arange(len(roots))) > 0.15


def test_a_stored_evaluation_names_its_monitor_without_a_local_path(study, file, tmp_path):
    copy, elsewhere = shutil.copytree(study, tmp_path / "copy"), tmp_path / "mine.safetensors"
    shutil.copy(file, elsewhere)
    (scored,) = policyfuzz.evaluate_monitor(copy, elsewhere, episodes=5, workers=1, trust_code=True)
    assert scored.file == str(elsewhere)
    stored = [json.loads(record.read_text()) for record in sorted(copy.glob("monitors/*.json"))]
    assert [record["file"] for record in stored] == ["monitors/early.safetensors", elsewhere.name]
    assert stored[0]["sha256"] == stored[1]["sha256"] != ""


@pytest.mark.slow
def test_interrupted_training_resumes_to_the_same_monitor(study, tmp_path, monkeypatch):
    fits, fit = [], training.fit_early_warning
    monkeypatch.setattr(training, "fit_early_warning", lambda *given: fits.append(1) or fit(*given))
    options = {"strategy": "random", "lead": 8, "false_alarms": 0.2, "epochs": 1}

    def run(folder, progress):
        return policyfuzz.train_monitor(
            folder, workers=1, trust_code=True, progress=progress, **options
        )

    stops = [("training", 0), ("following episodes", 0)]
    check_resumes(run, study, stops, RECHECKED, tmp_path, monkeypatch)
    # Once without interruption, once interrupted, and once more; the last attempt only scores.
    assert len(fits) == 3
