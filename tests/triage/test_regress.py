import shutil
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

import policyfuzz
from policyfuzz import regress
from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.runtime.files import bundled_agents
from tests.support import toys
from tests.triage import toy_environment

QUICK = ("--cases=200", "--passes=100", "--workers=1", "--junit=out/junit.xml")


def junit():
    """Maps each suite to its counts, having checked them against its test cases."""
    suites = {}
    for suite in ElementTree.parse("out/junit.xml").getroot():
        tags = {"tests": "testcase", "failures": "*/failure", "errors": "*/error"}
        counts = {name: len(suite.findall(tag)) for name, tag in tags.items()}
        assert counts == {name: int(suite.get(name)) for name in tags}
        suites[suite.get("name").removeprefix("policyfuzz.")] = tuple(counts.values())
    return suites


def damaged(bundle):
    model, rng = onnx.load_from_string(bundle.graph), np.random.default_rng(0)
    for tensor in model.graph.initializer:
        weights = onnx.numpy_helper.to_array(tensor)
        if weights.ndim == 2:
            noisy = weights + rng.normal(0, 0.3 * weights.std(), weights.shape)
            tensor.CopyFrom(onnx.numpy_helper.from_array(noisy.astype(weights.dtype), tensor.name))
    return replace(bundle, graph=model.SerializeToString())


def test_an_agent_passes_against_itself_with_nothing_newly_failing(cli, car):
    done = cli("regress", car, "--agent=mountain-car-dqn", *QUICK, "--json").json
    crashes = policyfuzz.Campaign(car).summary.unique_crashes
    assert (done["fixed"], done["still_failing"], done["newly_failing"]) == (0, crashes, 0)
    assert crashes > 0
    assert junit() == {
        "gate": (1, 0, 0),
        "stored_crashes": (crashes, 0, 0),
        "stored_passes": (100, 0, 0),
    }


def test_an_agent_with_damaged_weights_fails(cli, car):
    bundle = Bundle.from_bytes(bundled_agents()["mountain-car-dqn"].read_bytes())
    Path("damaged.safetensors").write_bytes(damaged(bundle).to_bytes())
    done = cli("regress", car, "--agent=damaged.safetensors", *QUICK, "--json", status=1).json
    assert done["worse"]
    assert done["newly_failing"] == len(done["failing_tests"]["newly_failing"]) > 0
    assert junit()["gate"] == (1, 1, 0)


def test_strict_fails_on_a_crash_that_remains_and_the_modes_say_which(cli, planted):
    folder, found = planted
    agent = f"--agent={toy_environment.named('half_mended')}"
    done = cli(
        "regress", folder, agent, "--strict", "--trust-code", *QUICK, "--json", status=1
    ).json
    band, corner, box, shared = (mode.unique_crashes for mode in found.modes)
    changes = [(own["fixed"], own["still_failing"]) for own in done["modes"]]
    assert changes == [(band, 0), (0, corner), (0, box)]
    assert not done["worse"]
    assert f"Left out: {shared} stored crashes" in str(done["remarks"])
    assert junit()["stored_crashes"] == (band + corner + box, corner + box, 0)
    assert toy_environment.HOSTILE.replace("\x07", "\\x07") in "".join(
        ElementTree.parse("out/junit.xml").getroot().itertext()
    )


def test_strict_passes_a_live_agent_that_fixes_everything(planted):
    options = {"cases": 100, "crashes": 50, "strict": True, "workers": 1, "trust_code": True}
    done = regress(planted[0], lambda observation: [1.0], passes=20, **options)
    assert (done.passed, done.fixed, done.still_passing) == (True, 50, 20)


def test_errors_never_look_like_a_clean_run(cli, planted):
    agent = f"--agent={toy_environment.named('jamming')}"
    ran = cli("regress", planted[0], agent, "--crashes=0", "--trust-code", *QUICK, status=3)
    assert "the <gearbox> jammed" in ran.stdout
    assert junit()["gate"][2] > 0


def test_reshuffled_crashes_do_not_fail_the_gate_and_a_lost_record_is_no_change(tmp_path):
    def reckless_in(low, high):
        return lambda observation: int(low < observation[0] < high or observation[0] > 0.97)

    options = {"env": toys.line(arguments={"speed": 2.0}), "strategy": "random", "workers": 1}
    policyfuzz.run(**options, agent=reckless_in(0.1, 0.3), tests=200, out=tmp_path)
    options = {"cases": 400, "workers": 1, "trust_code": True}
    done = regress(tmp_path, reckless_in(0.5, 0.7), old_agent=reckless_in(0.1, 0.3), **options)
    assert done.passed
    assert min(done.fixed, done.newly_failing, done.paired.broken) > 20
    # As on another CPU, the old agent itself now fails elsewhere.
    moved = regress(tmp_path, reckless_in(0.5, 0.7), old_agent=reckless_in(0.5, 0.7), **options)
    assert (moved.fixed, moved.newly_failing) == (0, 0)
    assert moved.unreproduced == done.fixed + done.newly_failing


def test_naming_a_new_agent_in_python_does_not_trust_the_campaigns_code(cli, planted):
    agent = f"--agent={toy_environment.named('careful')}"
    assert "--trust-code" in cli("regress", planted[0], agent, *QUICK, status=2).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--agent=absent.zip"], "There is no file"),
        (["--agent=none"], "Name the new agent"),
        (["--agent=bipedal-walker-sac"], "The new agent cannot run"),
        (["--alpha=1"], "'alpha' should be less than 1"),
        (["--junit=copy/manifest.json"], "ends in .xml"),
    ],
)
def test_bad_input_is_refused(cli, car, arguments, message):
    shutil.copytree(car, "copy")
    ran = cli("regress", "copy", "--agent=mountain-car-dqn", *QUICK, *arguments, status=2)
    assert message in ran.stderr
    assert not Path("out/junit.xml").exists()
