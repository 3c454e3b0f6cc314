import json

import pytest

from policyfuzz_services.campaign_file.setup import Setup
from policyfuzz_services.domain.errors import LimitError, SetupError
from policyfuzz_services.runtime.user_code import CodeAccess

CLEAN = "# Größe\nenv:\n  name: mountain-car\n  horizon: 150\ntests: 100000\n"


@pytest.fixture
def read(tmp_path):
    def stated(content, name="campaign.yaml", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return Setup.of(tmp_path / name, options, trust_code=False).stated

    return stated


AS_JSON = json.dumps({"env": {"name": "mountain-car", "horizon": 150}, "tests": 1e5}, indent="\t")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.yaml", CLEAN.replace("\n", "\r\n")),
        ("a.yaml", CLEAN.encode("utf-8-sig")),
        ("a.yaml", CLEAN.encode("utf-16")),
        ("a.yml", f"---\n{CLEAN}...\n"),
        ("a.yaml", CLEAN.replace("100000", "1e5")),
        ("a.yaml", CLEAN.replace("100000", "100_000")),
        ("a.yaml", CLEAN.replace("100000", "'100000'")),
        ("a.yaml", CLEAN.replace("150", "0150")),
        ("a.json", AS_JSON),
        ("a.JSON", AS_JSON.encode("utf-8-sig")),
        ("a.json", AS_JSON.encode("utf-16")),
    ],
)
def test_files_as_people_save_them_mean_the_same(read, name, content):
    stated = read(content, name)
    assert (stated.env.name, stated.env.horizon, stated.tests) == ("mountain-car", 150, 100_000)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("12h", 43_200), ("1h30m", 5_400), ("1.5 min", 90), ("45", 45)],
)
def test_durations_mean_what_they_look_like(read, text, seconds):
    assert read(f"env: mountain-car\ntime: {text}").time == seconds


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("env: a\ntets: 5", "unknown key 'tets'; did you mean 'tests'"),
        ("env: {name: a, horizont: 5}", "unknown key 'env.horizont'; did you mean 'horizon'"),
        (
            "env: {name: a, inputs: {x: {rang: [0, 1]}}}",
            "'env.inputs.x.rang'; did you mean 'range'",
        ),
        ("env: {name: a, inputs: {x: {range: [2, 1]}}}", "'env.inputs.x.range'.*lower bound first"),
        (
            "env: {name: a, inputs: {x: {range: [0, .inf]}}}",
            "'env.inputs.x.range.1' should be a num",
        ),
        ("env: {name: a, crash: terminate}", "did you mean 'terminated'"),
        ("env: a\ntests: many", "'tests' should be a whole number"),
        ("env: a\ntests: 1.5", "'tests' should be a whole number"),
        ("env: a\ntests: true", "'tests' should be a whole number"),
        ("env: a\ntests: 1,000", "'tests' should be a whole number"),
        ("env: a\ntests: 0", "'tests' should be greater than 0"),
        ("env: a\ntime: 12:30", "'time' should be a duration"),
        ("env: a\ntests: 5\ntime: 5s", "not both"),
        ("env: a\ntests: 5\ntests: 6", 'line 3.*duplicate key "tests"'),
        ("env:\n\tname: a", "line 2.*not tabs"),
        ("env: {name: a, horizon: 1e9}", "'env.horizon' should be less than or equal to 100000"),
        ("tests: 5", "'env' is missing"),
        ("", "is empty"),
        ("env:\n  name:\u00a0a\n  horizon: 5", "no-break space"),
        (CLEAN.encode("cp1252"), "save it as UTF-8"),
        ("env: !!python/object/apply:os.getcwd []", "line 1"),
    ],
)
def test_a_wrong_file_is_refused_with_its_name_and_the_cause(read, content, message):
    with pytest.raises(SetupError, match=f"campaign.yaml.*{message}"):
        read(content)


def test_wrong_json_is_refused_with_the_cause(read):
    with pytest.raises(SetupError, match=r"a\.json, line 2"):
        read('{"env": "a",\n oops}', "a.json")
    with pytest.raises(SetupError, match="duplicate key 'tests'"):
        read('{"env": "a", "tests": 1, "tests": 2}', "a.json")


def test_files_beyond_the_limits_are_refused(read):
    with pytest.raises(LimitError, match="1 MiB"):
        read("#" * 2**21)
    with pytest.raises(LimitError, match="100,000 values"):
        read("env: &loop {name: a, arguments: *loop}")
    inputs = {f"x{i}": {"range": [0, 1]} for i in range(1_001)}
    with pytest.raises(SetupError, match="1001 coordinates; the limit is 1000"):
        read(json.dumps({"env": {"name": "a", "inputs": inputs}}), "a.json")


def test_paths_in_the_file_start_at_the_file_and_those_in_options_here(read, tmp_path, monkeypatch):
    (here := tmp_path / "elsewhere").mkdir()
    (tmp_path / "world.py").touch()
    monkeypatch.chdir(here)
    stated = read("env: world:make\nagent: models\\a.zip\nout: runs/1", validator="v.zip")
    assert stated.env.name == f"{tmp_path}/world.py:make"
    assert (stated.agent.source, stated.out) == (f"{tmp_path}/models/a.zip", f"{tmp_path}/runs/1")
    assert stated.validator.source == f"{here}/v.zip"


def test_options_override_the_file_and_keep_the_rest(read):
    content = "env: {name: a, inputs: {x: {range: [0, 1], option: x}}}\ntime: 1h\nenv_seed: vary"
    stated = read(content, tests="5", env_seed="3", inputs={"x": {"range": ["2", "4"]}})
    assert (stated.tests, stated.time, stated.env_seed, stated.vary_env_seed) == (5, None, 3, False)
    assert (stated.env.inputs["x"].range, stated.env.inputs["x"].option) == ([2, 4], "x")


def test_a_wrong_option_is_not_blamed_on_the_file(read):
    with pytest.raises(SetupError, match=r"^Invalid option: 'tests'"):
        read(CLEAN, tests="0")


def test_a_package_beside_the_file_is_found_and_keeps_its_own_imports(read, tmp_path):
    (package := tmp_path / "lab_code").mkdir()
    (package / "__init__.py").write_text("SPEED = 3")
    (package / "worlds.py").write_text("from . import SPEED")
    for name in ("lab_code.worlds:SPEED", "lab_code:SPEED", "lab_code\\worlds.py:SPEED"):
        assert CodeAccess(trusted=True).load(read(f"env: {name}").env.name) == 3
