import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from policyfuzz import Campaign
from tests.support.services import services_in

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("example", "tests"), [("lunar_lander", 60), ("custom_environment", 300), ("highway", 10)]
)
def test_an_example_finds_valid_crashes_that_replay(cli, example, tests):
    file = EXAMPLES / example / "campaign.yaml"
    summary = cli("run", file, "--tests", tests, "--out=out", "--json").json
    assert summary["valid"] > 0
    assert (
        cli("replay", "out", "--all", "--trust-code", "--json").json["identical"]
        == summary["crashes"]
    )


def test_the_zoo_lander_crashes_under_wind(cli, third_party):
    agent = third_party / "zoo/ppo/LunarLander-v2_1"
    file = EXAMPLES / "lunar_lander" / "campaign.yaml"
    cli(
        "run",
        file,
        "--agent",
        agent,
        "--validator=none",
        "--strategy=mdpfuzz",
        "--tests=80",
        "--batch-size=20",
        "--out=out",
    )
    assert max(wind for wind, *_ in Campaign("out").tests(crashes=True)["input"].to_pylist()) > 10
    replay = cli("replay", "out", "--all", "--json").json
    assert replay["identical"] == replay["replayed"] > 0


def test_the_live_model_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    crashes = runpy.run_path(str(EXAMPLES / "live_model" / "fuzz_cart_pole.py"))["crashes"]
    assert 0 < len(crashes) < 500


def test_the_grpc_tool(tmp_path):
    with services_in(tmp_path, over_grpc=True) as services:
        script = [sys.executable, EXAMPLES / "grpc_tool" / "drive.py"]
        printed = subprocess.check_output([*script, services.addresses["simulation"]], text=True)
    assert printed == "100 of 100 cars reached the goal.\n"


def test_the_hopper_example_breaks_requirements_and_replays(cli):
    file = EXAMPLES / "hopper" / "campaign.yaml"
    options = ["--tests=24", "--horizon=400", "--range=shove.force_x=-300:-200", "--force"]
    summary = cli("run", file, *options, "--out=out", "--json").json
    assert summary["broken"]["upright"] > 0
    assert cli("replay", "out", "--all", "--json").json["identical"] == summary["crashes"]
