"""Every key that takes a time reads the same forms."""

import numpy as np
import pytest

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.formulas.requirements import Requirements
from policyfuzz_services.domain.input_space import Varying
from policyfuzz_services.domain.spec import CampaignSettings, DisturbanceSpec, EnvironmentSpec
from policyfuzz_services.domain.times import Clock, parse_duration
from policyfuzz_services.robot.spec import RobotSpec
from policyfuzz_services.rollout.disturbances.declared import DeclaredDisturbance

CLOCK = Clock(0.01)


def window_seconds(text):
    requirements = Requirements({"it": f"always[0, {text}](x < 1)"}, {}, CLOCK)
    return requirements.window(requirements.formulas["it"].root)[1] / 100


def start_seconds(text):
    spec = DisturbanceSpec(kind="kick", parameters={"velocity_x": 1, "at": text})
    return DeclaredDisturbance("it", spec, CLOCK).values(np.zeros((1, 0)))["at"][0] / 100


def environment(**keys):
    return EnvironmentSpec.parse({"name": "CartPole-v1", **keys}, "It")


READERS = {
    "time": lambda text: CampaignSettings.parse({"env": "it", "time": text}, "It").time,
    "horizon": lambda text: environment(horizon=text).horizon_seconds,
    "step_timeout": lambda text: environment(step_timeout=text).step_timeout,
    "step_seconds": lambda text: environment(step_seconds=text).step_seconds,
    "timestep": lambda text: RobotSpec.parse({"timestep": text}, "It").timestep,
    "at": start_seconds,
    "window": window_seconds,
}
SECONDS = {
    "500ms": 0.5,
    "1m": 60,
    "1.5 s": 1.5,
    ".5S": 0.5,
    "2e-1s": 0.2,
    "1_000ms": 1,
    "2 minutes": 120,
    "1h30m": 5_400,
    "1m 30s": 90,
    "1d": 86_400,
}


@pytest.mark.parametrize("key", READERS)
def test_every_key_takes_every_form(key):
    assert {text: READERS[key](text) for text in SECONDS} == SECONDS


@pytest.mark.parametrize("key", READERS)
def test_every_key_refuses_what_is_no_duration(key):
    for text in ("5 parsecs", "1h30", "1h-30m", "-5s", "s"):
        with pytest.raises(SetupError):
            READERS[key](text)


def test_a_bare_number_is_steps_in_an_episode_and_seconds_elsewhere():
    assert parse_duration("90") is parse_duration(90) is None
    assert environment(horizon="90").horizon == 90
    assert start_seconds(90) == window_seconds("90") == 0.9
    assert READERS["time"]("90") == READERS["step_seconds"](90) == 90


def test_metres_are_not_read_as_minutes():
    with pytest.raises(SetupError, match="column 13"):
        Requirements({"it": "always(x < 5m)"}, {}, CLOCK)
    lengths, times = (
        Varying(choices=choices).coordinate("it") for choices in (["1m", "2m"], ["40ms", "2s"])
    )
    assert lengths.amounts(np.arange(2.0)) is None
    assert times.amounts(np.arange(2.0)).tolist() == [0.04, 2]
