"""Studies with real campaigns, on a MountainCar whose horizon is too short to reach the goal."""

import json
import shutil
from pathlib import Path

import pytest

import policyfuzz
from policyfuzz_services.metrics.store.studies import StudyDirectory
from policyfuzz_services.runtime.files import bundled_agents
from tests.analysis.stored import crashing, write_study
from tests.support.studies import blank_plots, planned

# A report warns of its cautions, which these tests read from its notices.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUICK = {"env": "mountain-car", "horizon": 2, "force": True, "validator": "none", "workers": 1}
SMALL = QUICK | {"tests": 8, "batch_size": 4, "initial_size": 2, "strategies": "mdpfuzz", "seed": 5}


def flags(**options):
    words = [(f"--{key.replace('_', '-')}", value) for key, value in options.items()]
    return [word for pair in words for word in (pair[:1] if pair[1] is True else pair)]


def digests(folder):
    return {slot.name: slot.summary().digest for slot in StudyDirectory(Path(folder)).slots()}


@pytest.fixture(scope="module")
@blank_plots()
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("finished") / "study"
    policyfuzz.study(**SMALL, repeats=2, out=out)
    return out


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def test_random_joins_and_each_repeat_has_one_corpus(finished):
    assert list(digests(finished)) == ["random-1", "mdpfuzz-1", "random-2", "mdpfuzz-2"]
    inputs = {
        name: policyfuzz.Campaign(finished / "campaigns" / name).tests()["input"].to_pylist()
        for name in digests(finished)
    }
    assert {len(own) for own in inputs.values()} == {8}
    assert inputs["random-1"][:2] == inputs["mdpfuzz-1"][:2] != inputs["mdpfuzz-2"][:2]
    assert inputs["random-2"][:2] == inputs["mdpfuzz-2"][:2]
    assert "mountain-car in 8 tests" in (finished / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
@blank_plots()
def test_a_study_that_was_cut_short_and_grew_equals_an_unbroken_one(cli, finished, tmp_path):
    agent = shutil.copy(bundled_agents()["mountain-car-dqn"], tmp_path / "agent.safetensors")

    def interrupt(summary):
        if summary.strategy == "mdpfuzz":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        policyfuzz.study(**SMALL, agent=agent, repeats=1, out="s", progress=interrupt)
    assert policyfuzz.Campaign("s/campaigns/mdpfuzz-1").summary.status == "interrupted"
    agent.unlink()
    # As a kill leaves a campaign that was being created.
    (tmp_path / "s/campaigns/random-2/tests").mkdir(parents=True)
    ran = cli("study", "s", "--repeats", 2, "--json")
    assert "random-1" not in ran.stderr and "Campaign 2 of 4: mdpfuzz-1" in ran.stderr
    assert [own["seed"] for own in ran.json["campaigns"]] == [5, 5, 6, 6]
    assert digests("s") == digests(finished)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"strategies": "mdpfuzz,qdfuz"}, "no strategy 'qdfuz'; did you mean 'qdfuzz'?"),
        ({"strategies": "random"}, "Name the strategies to compare with random"),
        ({"strategy": "qdfuzz"}, "--strategies or --strategy, not both"),
        ({"repeats": "0"}, "'repeats' should be greater than 0"),
        ({"repeats": "six"}, "'repeats' should be a whole number"),
    ],
)
def test_a_wrong_study_leaves_nothing_behind(cli, tmp_path, changes, message):
    assert message in cli("study", *flags(**SMALL | changes, out="s"), status=2).stderr
    assert not list(tmp_path.iterdir())


def test_a_study_that_the_preflight_refused_can_be_corrected(cli):
    unforced = {key: value for key, value in SMALL.items() if key != "force"}
    refused = cli("study", *flags(**unforced, out="s"), status=2)
    assert "pass --force" in refused.stderr and "To continue" not in refused.stderr
    _, corrected = planned(**SMALL | {"horizon": 200, "out": "s"})
    assert corrected.spec.env.horizon == 200


@pytest.mark.parametrize(
    ("changes", "differing"),
    [({"tests": 9}, "tests"), ({"horizon": 3, "seed": 0}, "env, seed")],
)
def test_a_study_that_has_begun_cannot_change(cli, copy, changes, differing):
    before = (copy / "study.json").read_bytes()
    refused = cli("study", *flags(**SMALL | changes, out=copy), status=2)
    assert f"differs in {differing};" in refused.stderr
    assert (copy / "study.json").read_bytes() == before


def test_a_study_grows_and_never_shrinks(copy):
    more = {"strategies": "qdfuzz", "repeats": 1, "workers": 2, "settings": {"qdfuzz": {"a": 1}}}
    _, settled = planned(**SMALL | more | {"out": copy})
    assert (settled.strategies, settled.repeats) == (["random", "mdpfuzz", "qdfuzz"], 2)


def test_a_timed_study_stays_on_its_workers(cli, copy):
    study = StudyDirectory(copy)
    study.write(study.read().replace(spec=study.read().spec.replace(tests=None, time=1.0)))
    assert "differs in workers;" in cli("study", copy, "--workers", 2, status=2).stderr


def test_a_folder_fixes_the_conditions(cli, copy):
    assert "fixes tests already" in cli("study", copy, "--tests", 9, status=2).stderr


def test_a_folder_in_other_use_is_left_alone(cli, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "in use for something else" in cli("study", *flags(**SMALL, out="."), status=2).stderr
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


def test_one_process_runs_a_study_at_a_time(cli, copy):
    with StudyDirectory(copy).locked():
        assert "Another process is running" in cli("study", copy, status=2).stderr


def test_stored_code_needs_trust(cli, copy, tmp_path):
    code = tmp_path / "envs.py"
    code.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    manifest = json.loads((copy / "study.json").read_bytes())
    manifest["spec"]["env"]["name"] = f"{code}:make"
    (copy / "study.json").write_text(json.dumps(manifest))
    assert "--trust-code" in cli("study", copy, status=2).stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "line",
    [
        "strategies: [mdpfuzz, qdfuzz]",
        "strategies: mdpfuzz, qdfuzz,",
        "strategies: mdpfuzz qdfuzz random mdpfuzz",
        "strategies:\r\n  - mdpfuzz\r\n  - qdfuzz",
    ],
)
def test_a_study_file_as_people_type_it(tmp_path, line):
    file = tmp_path / "study.yaml"
    file.write_text(f"env: mountain-car\n{line}\nrepeats: '6'\ntime: 1m\nout: s", "utf-8-sig")
    directory, manifest = planned(file, tests="1e3")
    assert manifest.strategies == ["random", "mdpfuzz", "qdfuzz"]
    assert (manifest.repeats, manifest.spec.tests) == (6, 1_000)
    assert directory.path == tmp_path / "s"


def test_a_misspelt_key_of_a_study_file(cli, tmp_path):
    (tmp_path / "study.yaml").write_text("env: mountain-car\nstrategies: qdfuzz\nrepeat: 6")
    assert "did you mean 'repeats'?" in cli("study", "study.yaml", status=2).stderr


def test_too_few_repeats_are_a_caution_before_anything_runs(cli):
    design = ("--strategies=misspelt,mdpfuzz,curefuzz,gmodel", "--repeats=6")
    stderr = cli("study", *flags(**QUICK), *design, status=2).stderr
    assert stderr.index("only if at least 7 of the 10 pairs") < stderr.index("Error")


def test_later_repeats_keep_the_defaults_that_the_first_campaign_had(tmp_path):
    earlier = {"batch_size": 7, "lag": 5, "initial_size": 3, "source": "bipedal-walker-sac"}
    rows = {"random": [crashing(2), None], "mdpfuzz": [None, None]}
    write_study(tmp_path / "study", rows, env="bipedal-walker", **earlier)
    for slot in StudyDirectory(tmp_path / "study").slots():
        spec = slot.spec
        assert [spec.batch_size, spec.lag, spec.initial_size, spec.validator.policy] == [
            *earlier.values()
        ]
