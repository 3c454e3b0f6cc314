"""The regress command: fresh cases, stored tests, and its JUnit file."""

import shutil
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from scipy.stats import beta

import policyfuzz
from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.jobs.regress.evidence import min_default_cases
from policyfuzz_services.jobs.regress.models import RegressOptions
from policyfuzz_services.runtime.files import bundled_agents
from tests.signoff.beam import codes, env, file, named, option
from tests.support import faulty_environments, toys

HOSTILE = "<i>wet & \x07'cold'"
WIND = option("wind", range=[0, 1.25], nominal=0)
QUICK = ("--cases=100", "--passes=20", "--junit=j.xml", "--trust-code")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def car(tmp_path_factory):
    out = tmp_path_factory.mktemp("car")
    policyfuzz.run(env="mountain-car", tests=600, batch_size=600, strategy="random", out=out)
    return out


@pytest.fixture(scope="module")
def windy(tmp_path_factory):
    """A small campaign on a beam that has a requirement."""
    out = tmp_path_factory.mktemp("windy")
    beam = env(WIND, requirements={"easy": "always(observation[0] < 0.8)"})
    policyfuzz.run(env=beam, agent=named("steady"), strategy="random", tests=20, out=out)
    return out


@pytest.fixture(scope="module")
def icy(tmp_path_factory):
    """A campaign whose agent fails in strong wind and on ice, and its validator only in both."""
    out = tmp_path_factory.mktemp("icy") / "it's here"
    floor = option("floor", choices=["dry", HOSTILE, "ice"], nominal="dry")
    policies = {"agent": named("steady"), "validator": named("braced")}
    policyfuzz.run(env=env(WIND | floor), **policies, strategy="random", tests=200, out=out)
    return out


def regress(cli, campaign, agent, *options, status=0):
    command = ("regress", campaign, "--agent", named(agent), *QUICK, *options, "--json")
    return cli(*command, status=status).json


def junit_counts():
    """Maps each suite to its counts, having checked them against its test cases."""
    suites = {}
    for suite in ElementTree.parse("j.xml").getroot():
        tags = {"tests": "testcase", "failures": "*/failure", "errors": "*/error"}
        counts = {name: len(suite.findall(tag)) for name, tag in tags.items()}
        assert counts == {name: int(suite.get(name)) for name in tags}
        suites[suite.get("name").removeprefix("policyfuzz.")] = tuple(counts.values())
    return suites


def junit_statuses(suite):
    cases = ElementTree.parse("j.xml").iterfind(f"testsuite[@name='policyfuzz.{suite}']/testcase")
    return {case.get("name"): case[0].tag for case in cases}


def with_noisy_weights(bundle):
    model, rng = onnx.load_from_string(bundle.graph), np.random.default_rng(0)
    for tensor in model.graph.initializer:
        weights = onnx.numpy_helper.to_array(tensor)
        if weights.ndim == 2:
            noisy = weights + rng.normal(0, 0.3 * weights.std(), weights.shape)
            tensor.CopyFrom(onnx.numpy_helper.from_array(noisy.astype(weights.dtype), tensor.name))
    return replace(bundle, graph=model.SerializeToString())


def test_an_agent_passes_against_itself_with_nothing_newly_failing(cli, car):
    result = cli("regress", car, "--agent=mountain-car-dqn", *QUICK, "--json").json
    crashes = policyfuzz.Campaign(car).summary.unique_crashes
    assert (result["fixed"], result["still_failing"], result["newly_failing"]) == (0, crashes, 0)
    assert crashes > 0
    assert junit_counts() == {
        "gate": (1, 0, 0),
        "stored_crashes": (crashes, 0, 0),
        "stored_passes": (20, 0, 0),
    }


def test_an_agent_with_damaged_weights_fails(cli, car):
    bundle = Bundle.from_bytes(bundled_agents()["mountain-car-dqn"].read_bytes())
    Path("damaged.safetensors").write_bytes(with_noisy_weights(bundle).to_bytes())
    result = cli("regress", car, "--agent=damaged.safetensors", *QUICK, "--json", status=1).json
    assert result["worse"]
    assert result["newly_failing"] == len(result["failing_tests"]["newly_failing"]) > 0
    assert junit_counts()["gate"] == (1, 1, 0)


@pytest.mark.slow
def test_strict_fails_on_a_crash_that_remains_and_the_modes_say_which(cli, icy):
    triage = policyfuzz.triage(shutil.copytree(icy, "c"), cases=40, trust_code=True)
    on_ice, in_wind = (mode.unique_crashes for mode in triage.modes if not mode.shared)
    result = regress(cli, "c", "stiff", "--strict", status=1)
    changes = [(mode["fixed"], mode["still_failing"]) for mode in result["modes"]]
    assert changes == [(0, on_ice), (in_wind, 0)]
    assert not result["worse"] and "unconfirmed-left-out" in codes(result)
    assert junit_counts()["stored_crashes"] == (on_ice + in_wind, on_ice, 0)
    text = "".join(ElementTree.parse("j.xml").getroot().itertext())
    assert HOSTILE.replace("\x07", "\\x07") in text


def test_strict_passes_a_live_agent_that_fixes_everything(icy):
    options = {"cases": 100, "crashes": 30, "passes": 20, "strict": True, "trust_code": True}
    result = policyfuzz.regress(icy, lambda observation: [-3.0], **options)
    assert (result.passed, result.fixed, result.still_passing) == (True, 30, 20)


def test_a_damaged_triage_costs_only_the_modes_and_its_notice_holds_no_path(cli, windy):
    (Path(shutil.copytree(windy, "copy")) / "triage").mkdir()
    Path("copy/triage/triage.json").write_text("{")
    result = regress(cli, "copy", "twin")
    assert codes(result)[0] == "triage-unreadable" and "copy" not in str(result["notices"])


@pytest.mark.slow
def test_errors_never_look_like_a_clean_run(cli, windy):
    ran = cli("regress", windy, "--agent", named("jamming"), *QUICK, "--cases=40", status=3)
    assert "the <gearbox> jammed" in ran.stdout
    assert junit_counts()["gate"][2] > 0


@pytest.mark.slow
def test_reshuffled_crashes_do_not_fail_the_gate_and_a_lost_record_is_no_change(tmp_path):
    def reckless_in(low, high):
        return lambda observation: int(low < observation[0] < high or observation[0] > 0.97)

    line, old, new = toys.line(arguments={"speed": 2.0}), (0.1, 0.3), (0.5, 0.7)
    policyfuzz.run(env=line, agent=reckless_in(*old), strategy="random", tests=200, out=tmp_path)
    options = {"cases": 400, "trust_code": True}
    result = policyfuzz.regress(tmp_path, reckless_in(*new), old_agent=reckless_in(*old), **options)
    assert result.passed
    assert min(result.fixed, result.newly_failing, result.paired.broken) > 20
    # As on another CPU, the old agent itself now fails elsewhere.
    moved = policyfuzz.regress(tmp_path, reckless_in(*new), old_agent=reckless_in(*new), **options)
    assert (moved.fixed, moved.newly_failing) == (0, 0)
    assert moved.unreproduced == result.fixed + result.newly_failing


@pytest.mark.slow
def test_fresh_cases_show_a_loss_that_the_campaigns_seed_hides(cli):
    # The start is drawn from the seed, and `bold` falls from beyond 1 - 5 * speed.
    line = toys.line(inputs={"speed": {"choices": [0.02, 0.04, 0.06], "argument": "speed"}})
    policyfuzz.run(
        env=line, agent=toys.named("timid"), strategy="random", tests=3, force=True, out="c"
    )
    command = (
        "regress",
        "c",
        "--agent",
        toys.named("bold"),
        "--trust-code",
        "--cases=200",
        "--json",
    )
    paired = cli(*command, status=1).json["paired"]
    assert (paired["cases"], paired["before"]) == (200, 0) and 25 < paired["after"] < 60
    fixed = cli(*command, "--env-seed=0", status=1).json
    assert (fixed["gate"], fixed["paired"]["cases"]) == ("inconclusive", 3)


def test_few_cases_are_inconclusive_and_name_enough_to_decide(cli, windy):
    result = regress(cli, windy, "twin", "--cases=20", status=1)
    assert (result["gate"], result["passed"]) == ("inconclusive", False)
    assert "too-few-cases" in junit_statuses("notices")
    # Five cases must break and none mend at 5%, and six at a third of that.
    assert result["smallest_visible_loss"] == pytest.approx(beta.ppf(0.8, 6, 15))
    needed = result["notices"][codes(result).index("too-few-cases")]["facts"]["needed"]
    assert needed == min_default_cases(RegressOptions())
    result = regress(cli, windy, "twin", f"--cases={needed}", "--margin=5%")
    assert result["passed"] and result["difference"]["high"] < 0.05
    assert junit_statuses("requirements") == {"crash rule": "system-out", "easy": "system-out"}


def test_junit_names_the_requirement_that_got_worse_and_returns_are_compared(cli, windy):
    result = regress(cli, windy, "lazy", "--cases=200", status=1)
    assert junit_statuses("requirements") == {"crash rule": "system-out", "easy": "failure"}
    assert result["difference"]["low"] < 0.64 < result["difference"]["high"]
    change = result["returns"]["difference"]
    assert change["low"] < -(0.9**2) / 2 / 1.25 < change["high"] < 0
    assert Path("j.xml").read_text().count("<failure") == 2


@pytest.mark.slow
def test_the_old_campaigns_doubts_and_changed_code_block_a_pass(cli):
    Path("old.py").write_text("def act(observation):\n    return [0.0]\n")
    cli(
        "run",
        file(WIND, agent="old.py:act"),
        "--tests=20",
        "--strategy=random",
        "--force",
        "--out=c",
    )
    result = regress(cli, "c", "twin", status=1)
    assert (result["evidence"], result["gate"]) == ("pass", "inconclusive")
    assert junit_statuses("notices")["preflight-skipped"] == "failure"
    waiver = "--accept=preflight-skipped"
    assert codes(regress(cli, "c", "twin", waiver), accepted=True) == ["preflight-skipped"]
    Path("old.py").write_text("def act(observation):\n    return [5.0]  # broken since\n")
    result = regress(cli, "c", "twin", waiver, status=1)
    assert result["gate"] == "inconclusive" and "stale-agent" in codes(result)


@pytest.mark.slow
def test_the_new_agent_is_loaded_in_the_workers_alone(cli, car):
    Path("quits.py").write_text("import sys\nsys.exit()\n")
    assert "SystemExit" in cli("regress", car, "--agent=quits:act", status=2).stderr
    steering = faulty_environments.named("steer")
    cli("regress", car, "--agent", steering, "--cases=20", "--passes=5", status=1)


def test_naming_a_new_agent_in_python_does_not_trust_the_campaigns_code(cli, windy):
    assert "--trust-code" in cli("regress", windy, "--agent", named("twin"), status=2).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--agent=absent.zip"], "There is no file"),
        (["--agent=none"], "Name the new agent"),
        (["--agent=bipedal-walker-sac"], "The new agent cannot run"),
        (["--alpha=1"], "less than 1"),
        (["--junit=copy/manifest.json"], "ends in .xml"),
    ],
)
def test_bad_input_is_refused(cli, car, arguments, message):
    shutil.copytree(car, "copy")
    ran = cli("regress", "copy", "--agent=mountain-car-dqn", *QUICK, *arguments, status=2)
    assert message in ran.stderr
    assert not Path("j.xml").exists()


def test_a_file_gives_the_new_agent_its_keys_and_nothing_else(cli, windy):
    options = ("--cases=100", "--passes=0", "--trust-code", "--json")
    Path("new.yaml").write_text(f"agent: {{source: '{named('steady')}'}}")
    assert cli("regress", windy, "--agent=new.yaml", *options).json["paired"]["broken"] == 0
    Path("new.yaml").write_text(f"{{agent: '{named('steady')}', env: {{horizon: 2}}}}")
    assert "`env`" in cli("regress", windy, "--agent=new.yaml", *options, status=2).stderr
