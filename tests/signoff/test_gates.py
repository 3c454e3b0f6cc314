"""A gate knows the notices, and passes only on evidence."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

import policyfuzz
from benchmarks.known_rates import estimated, normal_inputs
from policyfuzz_services.domain.gates import apply_waivers, decide_gate
from policyfuzz_services.domain.notices.notice import NoticeKind, notice_kinds
from policyfuzz_services.jobs.estimate.budget import Budget
from policyfuzz_services.jobs.estimate.gate import apply_gate
from tests.signoff.beam import SAFE, codes, file, named, option

GUESS = {"env.step_seconds": "A step may be longer."}
pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.usefixtures("blank_plots"),
]


def junit_failures(name):
    cases = ElementTree.parse(name).iter("testcase")
    return [case.get("name") for case in cases if case.find("failure") is not None]


@pytest.mark.parametrize(
    ("severity", "gates"),
    [
        ("information", ["pass", "fail"]),
        ("caution", ["pass", "fail"]),
        ("blocks-pass", ["inconclusive", "fail"]),
        ("blocks-gate", ["inconclusive", "inconclusive"]),
    ],
)
def test_a_severity_decides_which_answers_stand(severity, gates):
    notices = [NoticeKind("doubt", severity, "A doubt", "A doubt.", "Settle it.")()]
    assert [decide_gate(evidence, notices) for evidence in ("pass", "fail")] == gates
    assert decide_gate("pass", apply_waivers(notices, ["another"])) == gates[0]
    assert decide_gate("pass", apply_waivers(notices, ["doubt"])) == "pass"
    assert decide_gate("inconclusive", apply_waivers(notices, ["doubt"])) == "inconclusive"


def test_every_code_can_be_typed():
    assert all(re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", code) for code in notice_kinds())


@pytest.mark.slow
def test_a_notice_is_the_same_everywhere_and_a_waiver_lifts_it_alone(cli):
    beam = file(SAFE, unconfirmed=GUESS, force=True)
    gate = ("signoff", beam, "--tests=400", "--at-most=0.1", "--junit=j.xml", "--out=s")
    said = cli(*gate, status=1).stdout
    found = cli(*gate, "--json", status=1).json
    assert (found["gate"], found["passed"], found["report"]["gate"]) == (
        "inconclusive",
        False,
        "inconclusive",
    )
    assert junit_failures("j.xml") == ["failure rate", "unconfirmed-setting", "preflight-skipped"]
    for notice in found["notices"]:
        places = [said, Path("j.xml").read_text(), Path("s/report.html").read_text()]
        assert all(notice["message"] in place for place in places)
    in_python = policyfuzz.signoff("s", trust_code=True)
    assert [notice.model_dump() for notice in in_python.notices] == found["notices"]

    cli(*gate, "--accept=preflight-skipped", status=1)
    assert junit_failures("j.xml") == ["failure rate", "unconfirmed-setting"]

    file(SAFE, unconfirmed=GUESS, force=True, accept=["unconfirmed-setting"])
    passed = cli(*gate, "--accept=preflight-skipped", "--json").json
    assert (passed["gate"], passed["spent"]) == ("pass", found["spent"])
    assert codes(passed, accepted=True) == ["unconfirmed-setting", "preflight-skipped"]
    assert Path("s/report.html").read_text().count("<strong>Waived:") == 2
    assert not junit_failures("j.xml")
    # A waiver on the command line holds for that run alone.
    cli(*gate, status=1)


@pytest.mark.parametrize("command", ["estimate", "run"])
def test_a_misspelt_waiver_is_refused(cli, command):
    refused = cli(command, file(), "--accept=preflight-skiped", status=2)
    assert "did you mean 'preflight-skipped'" in refused.stderr


def test_an_ordinary_set_up_passes_with_no_waiver_and_a_hopeless_agent_fails(cli):
    gate = ("estimate", file(SAFE), "--at-most=0.05", "--tests=100", "--json")
    found = cli(*gate).json
    assert (found["gate"], found["notices"]) == ("pass", [])
    assert cli(*gate, "--agent", named("hopeless"), status=1).json["gate"] == "fail"
    assert cli(*gate, "--tests=50", status=1).json["gate"] == "inconclusive"


def test_a_failure_too_rare_to_meet_at_random_needs_no_waiver(cli):
    # The beam breaks only beyond six deviations, whatever the action.
    beam = file(option("wind", normal=[-70, 10]))
    found = cli("estimate", beam, "--at-most=0.05", "--tests=100", "--json").json
    assert (found["gate"], found["notices"]) == ("pass", [])


def test_identical_episodes_count_once(cli):
    beam = file(option("wind", choices=[0.1, 0.2]))
    gate = ("estimate", beam, "--at-most=0.05", "--tests=100", "--json")
    found = cli(*gate, status=1).json
    assert (found["gate"], found["different_episodes"]) == ("inconclusive", 2)
    assert found["high"] == pytest.approx(1 - 0.025 ** (1 / 2))
    assert codes(found, severity="blocks-pass") == ["identical-episodes"]
    assert cli(*gate, "--accept=identical-episodes").json["gate"] == "pass"


def test_subset_simulation_can_fail_a_gate_but_a_hidden_window_gets_no_pass():
    def gate(margin, at_most, seed):
        sampler = estimated(
            normal_inputs(2), margin, Budget(plain=10_000, rare=10_000, method="subset"), seed
        )
        found = apply_gate(sampler.estimate(), at_most, [])
        return found.gate, found.evidence

    def hidden(cases):
        x = cases.inputs
        return (4.753 - x[:, 0]) * (1 - 2 * (abs(x[:, 1] - 0.5) < 2.8e-4))

    assert gate(lambda cases: 4 - cases.inputs[:, 0], 1e-6, 0) == ("fail", "fail")
    gates, evidence = zip(*(gate(hidden, 1e-5, seed) for seed in range(6)), strict=True)
    assert "pass" in evidence and "pass" not in gates


def test_fail_on_crash_fails_on_every_crash_and_the_lenient_gate_is_the_special_flag(cli):
    beam = file(validator=named("twin"), strategy="random", tests=50)
    found = cli("run", beam, "--fail-on-crash", "--out=c", "--json", status=1).json
    assert found["gate"] == "fail" and found["unconfirmed"] == found["crashes"] > 0
    again = ("resume", "c", "--trust-code", "--json")
    assert cli(*again, "--fail-on-avoidable-crash").json["gate"] == "pass"
    assert policyfuzz.Campaign("c").summary.gate() == "fail"


def test_a_gate_on_a_search_varies_the_seed_and_heeds_the_notices(cli):
    beam = file(SAFE, strategy="random", tests=20, force=True)
    gate = ("run", beam, "--fail-on-crash", "--json")
    assert cli(*gate, "--out=c", status=1).json["gate"] == "inconclusive"
    assert json.loads(Path("c/manifest.json").read_text())["spec"]["vary_env_seed"]
    assert cli(*gate, "--accept=preflight-skipped").json["gate"] == "pass"


@pytest.mark.slow
def test_a_search_under_one_seed_passes_no_gate_that_is_asked_for_later(cli):
    # The seed 0 draws a mild gust, and a quarter of all seeds one that breaks the beam.
    beam = file(SAFE, gust=1.0, strategy="random", tests=20)
    found = cli("run", beam, "--out=c", "--json").json
    assert not found["crashes"] and not found["cautions"]
    again = ("resume", "c", "--trust-code", "--fail-on-crash", "--json")
    assert codes(cli(*again, status=1).json, severity="blocks-pass") == ["one-env-seed"]
    assert policyfuzz.Campaign("c").summary.gate() == "inconclusive"
    assert cli(*again, "--accept=one-env-seed").json["gate"] == "pass"
    study = ("study", beam, "--strategies=mdpfuzz", "--repeats=2", "--fail-on-crash", "--json")
    assert cli(*study, status=1).json["gate"] == "fail"


@pytest.mark.slow
def test_a_bundle_from_a_campaign_keeps_the_doubts_of_its_conversion(cli):
    import torch

    shapes = {"0.weight": (4, 2), "0.bias": (4,), "2.weight": (1, 4), "2.bias": (1,)}
    weights = {f"actor.{name}": torch.zeros(shape) for name, shape in shapes.items()}
    torch.save({"model_state_dict": weights}, "model_1.pt")
    beam = file(SAFE, agent="model_1.pt")
    cli("run", beam, "--tests=5", "--out=c")
    (bundle,) = Path("c/policies").iterdir()
    found = cli(
        "estimate", beam, "--agent", bundle, "--at-most=0.1", "--tests=50", "--json", status=1
    )
    assert codes(found.json, severity="blocks-gate") == ["activation-guessed"]

    # A user's own folder may look like a campaign's.
    Path("mine/policies").mkdir(parents=True)
    Path("mine/manifest.json").write_text("{}")
    policy = Path("model_1.pt").rename("mine/policies/model_1.pt")
    cli("estimate", beam, "--agent", policy, "--tests=5")
