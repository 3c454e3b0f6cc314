"""The PCLA adapter as a real second client, with a substitute that has PCLA's traps."""

import importlib.util
import signal
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest

from policyfuzz_services.agent.conversion.convert import convert
from policyfuzz_services.agent.conversion.policy_source import PolicySource
from policyfuzz_services.domain.environment import World
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.records import Outcome
from policyfuzz_services.domain.services import PolicyStart
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.simulation.environments.carla import driving, locations
from tests.carla.driving import drawn, drive, town

pytestmark = [pytest.mark.carla, pytest.mark.slow]

BRIEF = town(horizon=5)


def test_it_drives_without_ticking_and_its_clean_up_harms_no_episode(services, stand_in, checkout):
    results = drive(services, drawn(services, 2), "pcla:carl_carlv11", town(2))
    assert results.passed.all()
    report = stand_in.report()
    assert report["tickers"] == 1
    assert report["spawned"].count("sensor.other.collision") == 4
    # Only its own sensor was left for it to destroy, and it had done so before the next episode.
    assert [end["sensors"] for end in checkout.noted("end")] == [1, 1]
    first, second = checkout.noted("begin")
    assert first["pid"] == second["pid"]
    assert first["route"][:2] == ["_", "_"] and first["route"][2] > 14


def test_it_waits_for_the_frame_when_its_client_lags(local, stand_in, checkout):
    cases = drawn(local)
    stand_in.inject(lag=0.05)
    drive(local, cases, "pcla:carl_lagging", BRIEF)
    frames = [act["frame"] for act in checkout.noted("act")]
    assert np.diff(frames).tolist() == [1] * 4


def test_roach_never_changes_how_carl_samples(local, stand_in, checkout, monkeypatch):
    monkeypatch.setenv("SAMPLE_TYPE", "sample")
    roach = drive(local, agent="pcla:carl_roach_0", env=BRIEF, trajectories="all")
    drive(local, agent="pcla:carl_carl_0", env=BRIEF)
    assert [begin["sampling"] for begin in checkout.noted("begin")] == ["roach", "mean"]
    assert roach.trajectories.actions[1:3] == pytest.approx(np.array([[0, 0, 1], [1, 0.8, 0]]))


def test_two_episodes_at_once_get_a_process_each(local, stand_in, checkout):
    policy = local.stored(convert(PolicySource(source="pcla:carl_twice")))
    episode = local.simulation.environment(EnvironmentSpec.model_validate(BRIEF)).start(
        drawn(local)
    )
    start = PolicyStart(
        policy=policy, spaces=driving.SPACES, seeds=np.zeros(1), worlds=episode.worlds
    )
    for opened in (local.agent.open(start), local.agent.open(start), episode):
        opened.close()
    assert len({begin["pid"] for begin in checkout.noted("begin")}) == 2


@pytest.mark.parametrize(
    ("variant", "cause"),
    [("aborting", "died (signal 6"), ("slow", "watchdog"), ("nan", "returned NaN")],
)
def test_a_broken_agent_is_an_error(local, stand_in, checkout, variant, cause):
    # As in a shell's background job, whose children inherit it.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        results = drive(local, agent=f"pcla:carl_{variant}", env=BRIEF)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert results.outcomes[0] == Outcome.ERROR
    assert cause in results.errors[0]


def test_a_failed_clean_up_costs_only_the_process(local, stand_in, checkout):
    assert drive(local, drawn(local, 2), "pcla:carl_untidy", BRIEF).complete.all()
    # CARLA's client hangs now and then, and the episode then begins again.
    processes = [begin["pid"] for begin in checkout.noted("begin")]
    assert len(set(processes)) == len(processes) >= 2


def test_a_refused_ego_is_invalid(services, stand_in, checkout):
    cases = drawn(services)
    stand_in.inject(refuse_ego=2)
    assert drive(services, cases, "pcla:carl_carlv11").outcomes[0] == Outcome.INVALID


def test_it_runs_on_the_checkouts_own_python_which_has_only_carla(local, stand_in, checkout):
    own = checkout.path / ".venv"
    venv.create(own, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": own}))
    for installed in Path(importlib.util.find_spec("carla").origin).parents[1].glob("carla*"):
        (packages / installed.name).symlink_to(installed)
    assert drive(local, agent="pcla:carl_alone", env=BRIEF).complete.all()
    assert [begin["prefix"] for begin in checkout.noted("begin")] == [str(own)]


def test_a_wrong_set_up_is_named(local, stand_in, checkout, monkeypatch):
    with pytest.raises(SetupError, match="PCLA cannot load carl_unknown"):
        drive(local, agent="pcla:carl_unknown")
    monkeypatch.setenv(locations.PCLA, str(checkout.path.parent))
    with pytest.raises(SetupError, match=r"holds no PCLA\.py"):
        drive(local, agent="pcla:carl_carlv11")
    monkeypatch.delenv(locations.PCLA)
    with pytest.raises(SetupError, match="`make pcla` fetches one"):
        drive(local, agent="pcla:carl_carlv11")


def test_the_agent_connects_only_to_a_named_server(services, stand_in, spare, checkout):
    start = PolicyStart(
        policy=services.stored(convert(PolicySource(source="pcla:carl_carlv11"))),
        spaces=driving.SPACES,
        seeds=np.zeros(1),
        worlds=[World(address=spare.address, actor=1, route=np.zeros((2, 6)))],
    )
    with pytest.raises(SetupError, match="its operator can name that server"):
        services.agent.open(start)
    assert "worlds" not in spare.report()
