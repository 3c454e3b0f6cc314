"""What the first release stored. Never write these files anew: a later format gets a new folder.

The agent is mountain-car-ppo acting stochastically within 115 steps, and the validator the same
policy acting deterministically. The study was interrupted in its second campaign.
"""

import hashlib
import json
import shutil
import struct
from pathlib import Path

import gymnasium
import pytest

import policyfuzz
from policyfuzz_services.domain.summary import FORMAT, Summary
from policyfuzz_services.metrics.store.job_results import REPAIRS, Records
from tests.support.studies import blank_plots

# A report warns of its cautions, which these tests read from its notices.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
DIGEST = "d17c311f2db6a6f9afc32143847b85408574440d2d584c078a366d9fcc0264da"
COLUMNS = """id input env_seed outcome verdict steps return phase generation root seconds
    trajectory_hash origin parent error extra_validator_outcome extra_validator_return
    extra_weak_verdict actions"""
OUTCOMES = {"pass": 1, "crash": 2, "stopped": 3}
VERDICTS = {None: 0, "valid": 1, "unconfirmed": 2}


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "stored")


def digest_of(rows):
    """As docs/format.md defines it."""
    digest = b""
    for row in rows:
        whole = (row["env_seed"], OUTCOMES[row["outcome"]], VERDICTS[row["verdict"]], row["steps"])
        link = struct.pack("<3d4q", *row["input"], row["return"], *whole)
        digest = hashlib.sha256(digest + link).digest()
    return digest.hex()


def test_a_campaign_opens_whole(stored):
    campaign = policyfuzz.Campaign(stored / "campaign")
    summary, tests = campaign.summary, campaign.tests(actions=True)
    assert summary.status == "finished"
    assert (summary.tests, summary.crashes, summary.valid) == (1_500, 748, 51)
    assert (campaign.path, campaign.input_names) == (stored / "campaign", ["position", "velocity"])
    assert set(COLUMNS.split()) <= set(tests.column_names)
    assert digest_of(tests.to_pylist()) == summary.digest == DIGEST
    assert [len(own) for own in tests["actions"].to_pylist() if own] == [115] * 15


@pytest.mark.slow
def test_its_policies_and_its_triage_still_run(stored, cli):
    replay = policyfuzz.replay(stored / "campaign", range(100), workers=1)
    # Another CPU may tip a near tie between two actions.
    assert replay.identical >= 98
    example = cli("triage", stored / "campaign", "--replay", 1, "--json").json
    assert (example["outcome"], example["verdict"]) == ("crash", "valid")


@blank_plots()
def test_its_report_shows_its_triage_its_repair_and_its_monitor(stored):
    page = Path(policyfuzz.report(stored / "campaign").file).read_text()
    assert "position between -0.467 and -0.4613" in page
    assert "it fails on 52.00% of 50 held-out cases" in page
    assert "50 held-out crashes and 50 passing episodes" in page


def test_a_monitor_gives_the_risks_that_it_gave(stored):
    file = stored / "campaign" / "monitors" / "early.safetensors"
    env = policyfuzz.SafetyMonitor(gymnasium.make("MountainCar-v0"), file)
    env.reset(options={"low": -0.5, "high": -0.5})
    infos = [env.step(2 * (step // 40 % 2))[-1] for step in range(100)]
    risks = [0.00019448, 0.00040366, 0.0083906, 0.0086146]
    assert [info["risk"] for info in infos[::25]] == pytest.approx(risks, rel=1e-3)
    assert [info["alarm"] for info in infos].index(True) == 80


@pytest.mark.slow
@blank_plots()
def test_an_interrupted_study_goes_on_from_its_checkpoint(stored):
    campaign = policyfuzz.Campaign(stored / "study" / "campaigns" / "portfolio-1")
    before = campaign.tests().to_pylist()
    assert (campaign.summary.status, len(before)) == ("interrupted", 320)
    made = policyfuzz.study(stored / "study")
    after = campaign.tests().to_pylist()
    assert [own.metrics["tests"] for own in made.campaigns] == [600, 600]
    assert after[:320] == before and digest_of(after) == campaign.summary.digest


def test_adding_a_record_upgrades_the_folder_that_an_older_release_would_misread(stored):
    folder = next(file.parent for file in stored.glob("*/manifest.json"))
    summary = policyfuzz.Campaign(folder).summary
    Records(REPAIRS, Summary, "remove it").write(folder, "new", summary)
    assert json.loads((folder / "manifest.json").read_text())["format"] == FORMAT
