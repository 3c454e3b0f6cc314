import pyarrow as pa
import pytest

import policyfuzz
from policyfuzz_services.domain.statistics import clopper_pearson_interval
from tests.support.toys import Line

START = {"start": {"range": [0, 1], "option": "start"}}


def test_live_objects_reach_the_workers_and_are_never_stored(tmp_path):
    secret = "kept in a closure"
    live = {
        "env": lambda: Line(speed=len(secret) / 170),
        "agent": lambda observation: 1,
        "crash": lambda observation, *_: observation[0] > 1,
    }
    campaign = policyfuzz.run(**live, inputs=START, horizon=2, tests=200, out=tmp_path, workers=1)
    crashes = campaign.tests(crashes=True)
    assert isinstance(crashes, pa.Table)
    assert campaign.input_names == ["start"]
    assert campaign.summary.remarks == []
    assert 0.8 < min(crashes["input"].to_pylist())[0] < 0.83
    assert not any(secret.encode() in f.read_bytes() for f in tmp_path.rglob("*") if f.is_file())

    with pytest.raises(policyfuzz.SetupError, match="never stored"):
        policyfuzz.replay(tmp_path, workers=1)
    assert policyfuzz.replay(tmp_path, workers=1, **live).identical == len(crashes)


def test_a_broken_campaign_raises_and_resumes_once_it_is_mended(tmp_path):
    options = {"inputs": START, "horizon": 2, "crash": "terminated", "strategy": "random"}
    agent = {"agent": lambda observation: 0, "workers": 1}
    with pytest.raises(policyfuzz.InfrastructureError, match="the gearbox jammed"):
        policyfuzz.run(
            env=lambda: Line("raise"), **agent, **options, tests=100, max_errors=1, out=tmp_path
        )
    with pytest.warns(UserWarning, match="ended in an error"):
        assert policyfuzz.resume(tmp_path, env=Line, **agent).summary.tests == 100


def test_a_stochastic_agents_crashes_replay_and_are_rerun_with_other_noise(tmp_path):
    agent = {"source": "mountain-car-ppo", "stochastic": True}
    options = {"tests": 100, "batch_size": 100, "strategy": "random", "validator": "none"}
    policyfuzz.run(
        env="mountain-car", horizon=114, agent=agent, **options, force=True, out=tmp_path
    )
    replay = policyfuzz.replay(tmp_path, reruns=5, workers=1)
    assert replay.identical == replay.replayed == len(replay.crashes_in_reruns)
    assert any(0 < count < 5 for count in replay.crashes_in_reruns.values())


def test_wrong_arguments_say_what_is_due():
    with pytest.raises(policyfuzz.SetupError, match="pass a function that makes one"):
        policyfuzz.run(env=Line())
    with pytest.raises(policyfuzz.SetupError, match="did you mean 'tests'"):
        policyfuzz.run(env="mountain-car", test=5)


def test_every_public_name_exists():
    assert all(getattr(policyfuzz, name) for name in policyfuzz.__all__)


def test_the_interval_is_clopper_pearsons():
    # For 1 of 2, the bounds solve 1 - (1 - p)^2 = 0.025 and p^2 = 0.975.
    assert clopper_pearson_interval(1, 2) == pytest.approx((1 - 0.975**0.5, 0.975**0.5))
