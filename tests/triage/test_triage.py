import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import policyfuzz
from policyfuzz import triage
from policyfuzz_services.jobs.measurement import Share
from policyfuzz_services.jobs.triage import episodes, plots
from policyfuzz_services.jobs.triage import report as triage_text
from policyfuzz_services.jobs.triage.report import triage_section
from policyfuzz_services.reporting.page import Page, SectionSource
from tests.support import toys
from tests.support.interruptions import RECHECKED, check_resumes
from tests.triage import toy_environment


def conditions(mode):
    (clause,) = mode.trigger.rule.clauses
    return {condition.coordinate: condition for condition in clause}


def html_of(campaign, tmp_path):
    page = Page(
        title="", finding=[], notices=[], sections=[triage_section(SectionSource(campaign))]
    )
    page.write(tmp_path / "page.html")
    return (tmp_path / "page.html").read_text()


def test_the_planted_regions_give_a_mode_each_and_their_rules(planted):
    band, corner, box, unavoidable = map(conditions, planted[1].modes)
    assert [mode.shared for mode in planted[1].modes] == [False, False, False, True]
    assert (unavoidable["x"].low, unavoidable["x"].high) == pytest.approx((0.2, 0.25), abs=0.01)
    assert (set(band), set(corner), set(box)) == ({"x"}, {"x", "surface"}, {"x", "load"})
    # The unavoidable crashes from 0.2 to 0.25 end alike, and must not widen the band.
    assert (band["x"].low, band["x"].high) == pytest.approx((0.1, 0.2), abs=0.01)
    assert (corner["x"].low, corner["x"].high) == (pytest.approx(0.8, abs=0.01), None)
    assert corner["surface"].labels == [toy_environment.HOSTILE]
    assert (box["x"].low, box["x"].high) == pytest.approx((0.3, 0.6), abs=0.01)
    assert str(box["load"]) == "load at least 5"


def test_rates_on_fresh_cases_are_those_of_the_planted_regions(planted):
    folder, found = planted
    rates = [mode.rate for mode in found.modes]
    assert rates == pytest.approx([0.1, 0.2 / 3, 0.15, 0.05], abs=0.015)
    assert found.base.rate == pytest.approx(0.367, abs=0.06)
    assert all(
        m.trigger.same_mode.of == 250 and m.trigger.same_mode.rate > 0.95 for m in found.modes
    )
    total = policyfuzz.Campaign(folder).summary.unique_crashes
    assert sum(mode.unique_crashes for mode in found.modes[:3]) == found.unique_crashes == total
    assert found.modes[3].unique_crashes == found.shared_crashes
    assert found.unexplained == Share(count=0, of=total + found.shared_crashes)


def test_a_mode_is_one_sentence_in_the_json_and_the_report(planted, tmp_path):
    sentence = "It crashes when x is between 0.3 and 0.6 and load is at least 5; "
    sentence += "mildest example: load=5."
    assert planted[1].modes[2].sentence == sentence
    html = html_of(planted[0], tmp_path)
    assert f"Mode 3: {sentence}" in html
    assert "Mode 4 (shared): " in html
    assert "The rules leave 0% of the crashes unexplained" in html


@pytest.mark.parametrize(
    ("count", "of", "doubted"), [(30, 600, False), (6, 600, True), (0, 600, True), (0, 0, True)]
)
def test_a_stored_rule_that_fresh_cases_did_not_confirm_is_no_title(planted, count, of, doubted):
    mode = planted[1].modes[0]
    assert triage_text.rule_text(mode) == mode.trigger.text
    trigger = mode.trigger.replace(same_mode=Share(count=count, of=of))
    rare = mode.replace(trigger=trigger, base=Share(count=7, of=1_200))
    assert ("x is between" not in triage_text.mode_heading(rare)) == doubted
    assert ("not confirmed" in triage_text.mode_facts(rare, planted[1])["Rule"]) == doubted


def test_the_commonest_mode_ranks_last_because_noise_removes_it(planted):
    modes = planted[1].modes
    assert [mode.sturdiness.rate for mode in modes] == [1, 1, 0, 1]
    assert modes[2].unique_crashes > modes[0].unique_crashes


def test_examples_are_shrunk_as_far_as_the_validator_still_succeeds(planted):
    band, corner, box = (mode.example for mode in planted[1].modes[:3])
    assert {band.verdict, corner.verdict, box.verdict} == {"valid"}
    assert [e.off_nominal for e in (band, corner, box)] == [["x"], ["x", "surface"], ["load"]]
    assert band.input[:3] == [pytest.approx(0.2, abs=0.005), 0.5, 4]
    assert corner.input[0] == pytest.approx(0.8, abs=0.01)
    assert box.input[:3] == [0.5, 0.5, 5]


def test_the_printed_command_replays_the_example_and_notices_a_change(cli, planted):
    folder, found = planted
    assert "identical" in cli(*shlex.split(found.modes[1].replay)[1:]).stdout
    stored = Path(shutil.copytree(folder, "copy"), "triage/triage.json")
    document = json.loads(stored.read_text())
    document["modes"][0]["example"]["input"][0] = 0.27
    stored.write_text(json.dumps(document))
    replayed = cli("triage", "copy", "--replay=1", "--trust-code", "--json", status=1).json
    assert replayed["outcome"] == "pass"


def test_the_report_embeds_a_picture_for_each_mode_and_keeps_labels_as_text(planted, tmp_path):
    html = html_of(planted[0], tmp_path)
    assert html.count("data:image/png;base64,") == 4
    assert "&lt;i&gt;ice &amp; \\x07" in html
    assert "<i>" not in html


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:99], "run policyfuzz triage again"),
        (lambda text: text.replace('"format":2', '"format":3'), "newer policyfuzz"),
        (lambda text: text.replace('"picture":"', '"picture":"../triage/'), "damaged"),
        (lambda text: text.replace('"tests":1200', '"tests":900'), "has gone on since"),
    ],
)
def test_the_report_says_when_a_triage_is_unusable_or_old(planted, tmp_path, change, message):
    copy = shutil.copytree(planted[0], tmp_path / "copy")
    stored = copy / "triage/triage.json"
    stored.write_text(change(stored.read_text()))
    assert message in html_of(copy, tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--cases=0"], "'cases' should be greater than 0"),
        (["--noise=2"], "'noise' should be less than or equal to 1"),
        (["--nominal=wind"], "NAME=VALUE"),
        (["--nominal=wnd=0"], "did you mean 'wind'"),
        (["--nominal=load=0.5"], "a whole number from 0 to 9"),
        (["--nominal=surface=tat"], "did you mean 'tar'"),
        (["--replay=5"], "the triage found 4"),
        (["--replay=1", "--seed=3"], "does not go with --seed"),
        (["--video=a.gif"], "only with --replay"),
        (["--workers=1"], "--trust-code"),
    ],
)
def test_bad_input_is_refused_and_the_stored_triage_stays(cli, planted, arguments, message):
    before = {file: file.read_bytes() for file in (planted[0] / "triage").iterdir()}
    assert message in cli("triage", planted[0], *arguments, status=2).stderr
    assert {file: file.read_bytes() for file in (planted[0] / "triage").iterdir()} == before


def test_counts_are_estimated_from_a_sample_and_unstored_states_are_recomputed(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(episodes, "_MOST_SAMPLED", 30)
    live = {"agent": lambda observation: [0.0], "workers": 1}
    options = {"tests": 400, "keep_megabytes": 0, "force": True, "out": tmp_path}
    total = policyfuzz.run(
        env=toy_environment.env(inputs={}), **live, **options
    ).summary.unique_crashes
    found = triage(tmp_path, cases=40, trust_code=True, **live)
    (mode,) = found.modes
    assert found.grouped == len(mode.tests) == 30 < total == mode.unique_crashes
    # Nothing can be said of a bare seed, or shrunk in it.
    assert (mode.trigger, mode.example.off_nominal, mode.example.verdict) == (None, [], "unchecked")


def test_one_crash_is_one_mode_and_none_is_none(cli):
    options = {"env": toys.line(), "strategy": "random", "workers": 1, "tests": 3, "force": True}
    campaign = policyfuzz.run(**options, agent=toys.named("bold"), out="one")
    assert campaign.summary.crashes == 1
    text = cli("triage", "one", "--cases=20", "--workers=1", "--trust-code").stdout
    assert "1 failure mode in 1 unique crash" in text
    policyfuzz.run(**options, agent=toys.named("timid"), out="none")
    assert cli("triage", "none", "--json").json["modes"] == []
    assert triage_section(SectionSource(Path("none"))) is None


@pytest.mark.slow
def test_the_rules_cover_the_failing_band_of_the_zoos_mountain_car(cli, third_party):
    policyfuzz.run(
        env="mountain-car",
        agent=str(third_party / "zoo/dqn/MountainCar-v0_1"),
        inputs={"position": {"range": [-1.2, 0.6]}},
        strategy="random",
        tests=4_000,
        batch_size=1_000,
        workers=1,
        out="zoo",
    )
    modes = triage("zoo", cases=100, workers=1).modes
    space = policyfuzz.Campaign("zoo")._directory.manifest.environment.input_space
    positions = np.linspace(-1.2, 0.6, 18_001)
    inputs = np.column_stack([positions, 0 * positions])
    covered = np.any([m.trigger.rule.holds(inputs, space) for m in modes if m.trigger], axis=0)
    band = (positions > -0.684) & (positions < -0.638)
    assert covered[band].mean() > 0.9
    assert covered[~band].sum() < 0.1 * band.sum()
    with Image.open(f"zoo/triage/{modes[0].picture}") as clip:
        assert clip.n_frames > 20


@pytest.mark.slow
def test_an_interrupted_triage_resumes(planted, tmp_path, monkeypatch):
    # Drawing would take most of the time, and depends on nothing that is cached.
    monkeypatch.setattr(
        plots, "_plot_endings", lambda endings, members, _: endings[members].tobytes()
    )

    def run(campaign, progress):
        return triage(campaign, cases=50, reruns=1, workers=1, trust_code=True, progress=progress)

    stops = [("shrinking crashes", 0.2), ("examining", 0.5)]
    # The agent alone and the agent with its validator are checked apart.
    check_resumes(run, planted[0], stops, 3 * RECHECKED, tmp_path, monkeypatch)
