"""A stored result is reused only while it holds, and is never replaced."""

import json
from pathlib import Path

import pytest

import policyfuzz
from policyfuzz_services.domain.summary import Summary
from policyfuzz_services.jobs.signoff.models import SignoffOptions, SignoffPlan, Spent
from policyfuzz_services.jobs.signoff.plan import stage_budget
from tests.signoff.beam import GAINS, SAFE, codes, file, named, option

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.usefixtures("blank_plots"),
]


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("[!.]*") if file.is_file()}


@pytest.mark.parametrize(
    ("name", "text"),
    [("own_gains.py", GAINS.format("9 * (observation[0] > 0.2)")), ("bias.txt", "0.7")],
    ids=["an imported module", "a file that it reads"],
)
@pytest.mark.slow
def test_a_repeated_sign_off_is_measured_anew_after_a_change(cli, own_agent, name, text):
    gate = ("signoff", own_agent, "--tests=400", "--at-most=0.1", "--out=s", "--json")
    first = cli(*gate).json
    before = contents("s")
    Path(name).write_text(text)
    found = cli(*gate, status=1).json
    assert (first["gate"], found["gate"]) == ("pass", "fail") and "signoff-moved" in codes(found)
    assert list(contents("s-earlier-1").values()) == list(before.values())


@pytest.mark.slow
def test_a_stored_campaign_of_other_code_or_libraries_passes_no_gate(cli, own_agent):
    cli("run", own_agent, "--tests=20", "--fail-on-crash", "--out=c")
    again = ("resume", "c", "--trust-code", "--fail-on-crash", "--json")
    cli(*again)
    manifest = json.loads(text := Path("c/manifest.json").read_text())
    manifest["versions"]["numpy"] = "0.1"
    Path("c/manifest.json").write_text(json.dumps(manifest))
    assert "stale-campaign" in codes(cli(*again, status=1).json)
    Path("c/manifest.json").write_text(text)

    # None of the stored tests would show this change.
    Path("own_gains.py").write_text(GAINS.format("9 * (observation[0] > 0.6)"))
    assert cli(*again, status=1).json["gate"] == "inconclusive"
    gate = ("signoff", "c", "--trust-code", "--tests=400", "--at-most=0.1", "--json")
    found = cli(*gate, status=1).json
    assert found["gate"] == "inconclusive" and "tests-pooled" not in codes(found)
    assert found["notices"][0]["facts"] == {"changed": ["own_gains"]}


@pytest.mark.slow
def test_what_a_stale_sign_off_measured_does_not_count_once_the_change_is_undone(cli, own_agent):
    good, bad = Path("bias.txt").read_text(), "0.7"
    Path("bias.txt").write_text(bad)
    cli("signoff", own_agent, "--tests=400", "--at-most=0.1", "--out=s", status=1)
    for weights, gate in ((good, "inconclusive"), (bad, "fail")):
        Path("bias.txt").write_text(weights)
        assert cli("signoff", "s", "--trust-code", "--json", status=1).json["gate"] == gate


@pytest.mark.slow
def test_a_gate_notices_other_weights_in_as_few_cases_as_would_turn_it(cli, own_agent):
    gate = ("signoff", own_agent, "--tests=1600", "--at-most=0.02", "--strategy=random", "--out=s")
    Path("own_gains.py").write_text(
        "import pathlib\n"
        "FROM = float(pathlib.Path(__file__).with_name('from.txt').read_text())\n"
        + GAINS.format("9 * (FROM < observation[0] < FROM + 0.03)")
    )
    Path("from.txt").write_text("1")
    cli(*gate)
    winds = [case[0] for case in policyfuzz.Campaign("s").tests().to_pydict()["input"][:16]]
    unseen = next(low for low in sorted(winds) if not any(0 < w - low < 0.031 for w in winds))
    Path("from.txt").write_text(str(unseen + 1e-4))
    assert cli(*gate, "--json", status=1).json["gate"] == "fail"


@pytest.mark.slow
def test_a_stale_search_does_not_vouch_for_a_crash_rule_that_has_broken_since(cli, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    rule = "def fell(observation, reward, terminated, truncated, info):\n    return {}\n"
    Path("own_rule.py").write_text(rule.format("bool(observation[0] > 0.2)"))
    beam = json.loads(Path(file(SAFE)).read_text())
    beam["env"]["crash"] = {"function": "own_rule:fell", "terminated": False}
    Path("beam.json").write_text(json.dumps(beam))
    assert cli("run", "beam.json", "--tests=40", "--out=c", "--json").json["crashes"]
    Path("own_rule.py").write_text(rule.format("info.get('misspelt')"))
    for gate in (
        ("estimate", "c", "--at-most=0.1", "--tests=100"),
        ("regress", "c", "--agent", named("hopeless"), "--cases=100"),
    ):
        found = cli(*gate, "--trust-code", "--json", status=1).json
        assert found["gate"] == "inconclusive" and "crash-rule-unmet" in codes(found)


@pytest.mark.slow
def test_later_results_stand_beside_a_sign_off_and_keep_its_gate(cli):
    beam = file(option("wind", range=[0, 1.25], nominal=0), env_seed="vary")
    gate = ("--tests=600", "--at-most=0.01", "--tolerate=0.2", "--out=s", "--json")
    found = cli("signoff", beam, *gate, status=1).json
    before = contents("s")
    pooled = next(n["facts"]["tests"] for n in found["notices"] if n["code"] == "tests-pooled")
    searched = policyfuzz.Campaign("s").tests().to_pydict()["origin"].count("random")
    assert 0 < searched < pooled == found["tests"] - found["spent"]["estimate"]["episodes"]

    stored = ("s", "--trust-code", "--json")
    assert cli("estimate", *stored, "--tests=3", status=1).json["at_most"] == 0.01
    assert cli("estimate", *stored, "--at-most=0.999", "--seed=1").json["tests"] == 3
    assert cli("envelope", *stored, "--tests=100").json["tolerate"] == 0.2
    cli("triage", *stored, "--cases=10")
    made = cli("report", "s", "--json").json
    assert (made["gate"], made["file"]) == ("fail", "s/report-2.html")
    assert len(Path(made["tables"], "other-estimates.csv").read_text().splitlines()) == 4
    assert before.items() <= contents("s").items()


def test_a_report_replaces_neither_an_earlier_one_nor_a_users_file(cli):
    cli("run", file(SAFE), "--tests=20", "--out=c")
    Path("c/report.html").write_text("my notes")
    assert cli("report", "c", "--json").json["file"] == "c/report-2.html"
    assert "is not replaced" in cli("report", "c", "--out=c/report.html", status=2).stderr
    assert Path("c/report.html").read_text() == "my notes"
    first = Path("c/report-2.html").read_text()
    cli("estimate", "c", "--trust-code", "--tests=20")
    cli("report", "c", "--out=c/report-2.html")
    assert Path("c/report-2-earlier-1.html").read_text() == first


def test_the_estimate_keeps_its_share_when_the_other_stages_have_used_up_the_time():
    spent = {
        "campaign": Spent(episodes=2_500, seconds=45),
        "triage": Spent(episodes=2_400, seconds=50),
        "envelope": Spent(episodes=3_100, seconds=31),
    }
    plan = SignoffPlan(spec=None, options=SignoffOptions(time=100), spent=spent)
    campaign = Summary(id="", status="finished", env="", strategy="", tests=2_500, seconds=25)
    assert stage_budget("estimate", plan, campaign) == 2_000
