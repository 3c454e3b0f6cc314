import hashlib
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import stable_baselines3
import torch
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import policyfuzz
from policyfuzz_services.agent.conversion.convert import live_model_bundle
from policyfuzz_services.domain.errors import ConflictError
from policyfuzz_services.domain.gym_compat import spaces_from_gymnasium
from policyfuzz_services.domain.records import Trajectories
from policyfuzz_services.jobs.repair import cases as case_splits
from policyfuzz_services.jobs.repair import trainable_policy
from policyfuzz_services.jobs.repair.exploration import network_inputs
from policyfuzz_services.jobs.repair.trainable_policy import TrainablePolicy
from policyfuzz_services.runtime.upgrade import upgrade_document
from policyfuzz_services.runtime.user_code import CodeAccess
from tests.repair import failing_agents, toy_environment
from tests.support.interruptions import RECHECKED, check_resumes

SMALL = {"held_out": 200, "fuzz_tests": 0, "workers": 1, "trust_code": True}
FLAGS = ("--held-out", 200, "--workers", 1, "--trust-code")


@pytest.fixture(scope="module")
def walked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sac")
    return failing_agents.campaign(folder, "SAC", validator=f"{toy_environment.__file__}:careful")


def falls(model, discrete, normalise=lambda observation: observation):
    """Counted with the library alone."""
    env, count = toy_environment.Ledge(discrete), 0
    for start in np.linspace(-0.5, 0.95, 30):
        observation, _ = env.reset(options={"start": start})
        for _ in range(5):
            action, _ = model.predict(normalise(observation), deterministic=True)
            observation, _, fell, _, _ = env.step(action)
            if fell:
                count += 1
                break
    return count


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "normalised"), [("PPO", True), ("DQN", False)])
def test_practice_mends_an_agent_that_the_library_loads(tmp_path, algorithm, normalised):
    campaign = failing_agents.campaign(tmp_path, algorithm, normalised)
    original = (tmp_path / "original.zip").read_bytes()
    (agent,) = policyfuzz.repair(campaign, tmp_path / "new.zip", episodes=3_000, **SMALL).agents
    assert agent.better
    assert agent.failures.after < agent.failures.before / 2
    assert (tmp_path / "original.zip").read_bytes() == original

    seen = {}
    if normalised:
        seen["normalise"] = VecNormalize.load(
            agent.statistics, DummyVecEnv([toy_environment.Ledge])
        ).normalize_obs
    old, new = (
        falls(getattr(stable_baselines3, algorithm).load(file), algorithm == "DQN", **seen)
        for file in (tmp_path / "original.zip", agent.file)
    )
    assert new < old / 2


@pytest.mark.slow
def test_the_command_with_a_control_and_its_report(cli, walked, tmp_path):
    walked = shutil.copytree(walked, tmp_path / "copy", ignore=shutil.ignore_patterns("repairs"))
    ran = cli("repair", walked, "--out", "<b>.zip", "--episodes", 4_000, "--control", *FLAGS)
    assert ran.stdout.startswith("The agent got better")
    (record,) = (json.loads(f.read_text()) for f in (walked / "repairs").glob("*.json"))
    assert [agent["file"] for agent in record["agents"]] == ["<b>.zip", "<b>-control.zip"]
    written = (tmp_path / "<b>.zip").read_bytes()
    assert record["agents"][0]["sha256"] == hashlib.sha256(written).hexdigest()
    repaired, control = record["agents"]
    assert (repaired["crash_cases"] > 0, control["crash_cases"]) == (True, 0)
    assert (tmp_path / "<b>-control.zip").is_file()
    distinct = repaired["fuzzed"]["random"]["distinct_crashes"]
    assert distinct["after"] < distinct["before"] / 2

    cli("report", walked)
    page = (walked / "report.html").read_text()
    assert "&lt;b&gt;.zip (practice)" in page and "<b>.zip" not in page


@pytest.mark.slow
def test_no_held_out_case_is_trained_on_and_a_seed_repeats(walked, tmp_path, monkeypatch):
    runs, run = [], case_splits.CaseSplits.run

    def noting(self, policy, cases, *more, **named):
        if policy.stochastic or cases is self.selection:
            runs.append(np.isin(cases.hashes(), self.held_out.hashes()).any())
        return run(self, policy, cases, *more, **named)

    monkeypatch.setattr(case_splits.CaseSplits, "run", noting)
    weights = []
    for workers in (1, 2):
        file = tmp_path / f"{workers}.zip"
        policyfuzz.repair(walked, file, episodes=100, **SMALL | {"workers": workers})
        weights.append(stable_baselines3.SAC.load(file).policy.parameters_to_vector())
    assert len(runs) > 20 and not any(runs)
    assert np.array_equal(*weights)


@pytest.mark.slow
def test_replay_takes_the_published_tiny_steps_and_admits_no_gain(walked, tmp_path):
    done = policyfuzz.repair(walked, tmp_path / "new.zip", method="replay", updates=50, **SMALL)
    assert not done.agents[0].better and "measurably" in done.finding[0]
    old, new = (
        stable_baselines3.SAC.load(file).policy
        for file in (walked.parent / "original.zip", tmp_path / "new.zip")
    )
    for part in ("actor", "critic"):
        pairs = zip(getattr(old, part).parameters(), getattr(new, part).parameters(), strict=True)
        # Adam moves a weight by about its learning rate in each update.
        assert 1e-6 < max(torch.dist(a, b, torch.inf) for a, b in pairs) < 2e-5


@pytest.mark.slow
def test_imitation_takes_on_the_validators_actions(walked, tmp_path, monkeypatch):
    monkeypatch.setattr("policyfuzz_services.jobs.repair.training._UPDATES_PER_ROUND", 150)
    policyfuzz.repair(walked, tmp_path / "new.zip", method="imitate", episodes=1_000, **SMALL)
    actions, _ = stable_baselines3.SAC.load(tmp_path / "new.zip").predict(
        np.array([[0.0], [1.0]]), deterministic=True
    )
    assert actions[0] == pytest.approx(0.6, abs=0.1) and actions[1] < 0.3


@pytest.mark.slow
def test_a_study_gives_a_matrix(tmp_path):
    options = failing_agents.subject(tmp_path, "TD3") | {"tests": 60}
    policyfuzz.study(**options, strategies=["mdpfuzz"], repeats=1, out=tmp_path / "study")
    done = policyfuzz.repair(
        tmp_path / "study",
        method="replay",
        updates=10,
        **SMALL | {"fuzz_tests": 20, "held_out": 20},
    )
    both = ["mdpfuzz", "random"]
    assert {agent.source: sorted(agent.fuzzed) for agent in done.agents} == dict.fromkeys(
        both, both
    )
    assert sorted(file.stem for file in (tmp_path / "study/repairs/replay").iterdir()) == both
    (record,) = (json.loads(f.read_text()) for f in (tmp_path / "study/repairs").glob("*.json"))
    assert sorted(agent["file"] for agent in record["agents"]) == [
        f"repairs/replay/{name}.zip" for name in both
    ]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (("--out", "taken.zip"), "a repair replaces nothing"),
        (("--out", "new.onnx"), "should end in .zip"),
        (("--updates", 5), "counts episodes, not updates"),
        (("--method", "magic"), "'practice', 'replay' or 'imitate'"),
        (("--held-out", "1e9"), "50000"),
    ],
)
def test_wrong_options_are_refused(cli, walked, tmp_path, options, complaint):
    (tmp_path / "taken.zip").write_text("mine")
    assert complaint in cli("repair", walked, "--trust-code", *options, status=2).stderr
    assert (tmp_path / "taken.zip").read_text() == "mine"


def test_what_cannot_be_repaired_is_named(cli, tmp_path):
    campaign = failing_agents.campaign(tmp_path, "PPO", tests=40)
    for method, complaint in (("replay", "off-policy"), ("imitate", "validator")):
        assert complaint in cli("repair", campaign, "--method", method, *FLAGS, status=2).stderr


def test_statistics_outside_a_frame_stack_are_trained_with_and_written_back(tmp_path):
    env = VecNormalize(VecFrameStack(DummyVecEnv([toy_environment.Ledge]), 2))
    model = stable_baselines3.PPO("MlpPolicy", env, n_steps=64, seed=0).learn(64)
    original, seen = (
        live_model_bundle(model),
        spaces_from_gymnasium(env.unwrapped.observation_space, env.action_space),
    )
    info = SimpleNamespace(spaces=seen, state_size=seen.observations[0].size)
    statistics = trainable_policy.save_checkpoint(
        TrainablePolicy(original, info, CodeAccess()), seen, tmp_path / "new.zip"
    )
    written = VecNormalize.load(statistics, VecFrameStack(DummyVecEnv([toy_environment.Ledge]), 2))

    states = np.random.default_rng(0).random((2, info.state_size), dtype=np.float32)
    paths = Trajectories(lengths=np.array([2]), states=states, actions=states, rewards=np.zeros(2))
    due = env.normalize_obs(states.ravel())
    assert written.normalize_obs(states.ravel()) == pytest.approx(due)
    assert network_inputs(paths, seen, original)["observation"][1] == pytest.approx(due)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "stops"),
    [
        # By the control's turn, the first agent is written and its campaigns have ended.
        (
            {"episodes": 300, "control": True, "fuzz_tests": 80},
            [("random: training", 0.5), ("control: training", 0.1)],
        ),
        ({"method": "imitate", "episodes": 200}, [("random: training", 0.2)]),
        ({"method": "replay", "updates": 60}, [("random: training", 0.5)]),
    ],
    ids=["practice", "imitate", "replay"],
)
def test_an_interrupted_repair_resumes_to_the_same_weights(
    walked, tmp_path, monkeypatch, options, stops
):
    monkeypatch.setattr("policyfuzz_services.jobs.repair.training._UPDATES_PER_ROUND", 3)

    def run(campaign, progress):
        return policyfuzz.repair(campaign, progress=progress, **SMALL | options)

    # The original is checked, and each of the policies whose episodes were kept.
    folders = check_resumes(run, walked, stops, 4 * RECHECKED, tmp_path, monkeypatch)
    whole, resumed = (
        [
            stable_baselines3.SAC.load(file).policy.parameters_to_vector()
            for file in sorted(folder.glob("repairs/*.zip"))
        ]
        for folder in folders
    )
    assert whole and np.array_equal(whole, resumed)


@pytest.mark.slow
def test_a_repair_resumes_its_campaign_and_replaces_no_file_that_it_did_not_write(walked, tmp_path):
    campaign, out = shutil.copytree(walked, tmp_path / "copy"), tmp_path / "new.zip"
    options = SMALL | {"method": "replay", "updates": 1, "held_out": 20, "fuzz_tests": 40}

    def interrupt(stage, share):
        if "fuzzing" in stage:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        policyfuzz.repair(campaign, out, progress=interrupt, **options)
    written = out.read_bytes()
    out.write_text("mine")
    with pytest.raises(ConflictError):
        policyfuzz.repair(campaign, out, **options)
    out.write_bytes(written)
    (resumed,) = policyfuzz.repair(campaign, out, **options).agents
    (whole,) = policyfuzz.repair(campaign, tmp_path / "other.zip", **options).agents
    assert resumed.fuzzed == whole.fuzzed and whole.fuzzed["random"].crashes.before


@pytest.mark.parametrize(
    ("stored", "upgraded"),
    [
        ("/home/me/runs/walk/repairs/practice.zip", "repairs/practice.zip"),
        ("study\\repairs\\replay\\random.zip", "repairs/replay/random.zip"),
        ("/home/me/new.zip", "new.zip"),
        ("{output}/new.zip", "{output}/new.zip"),
    ],
)
def test_the_local_paths_in_an_old_record_become_references(stored, upgraded):
    record = {"format": 1, "agents": [{"source": "random", "file": stored, "statistics": None}]}
    upgrade_document(record)
    assert record["agents"] == [{"source": "random", "file": upgraded, "statistics": None}]
