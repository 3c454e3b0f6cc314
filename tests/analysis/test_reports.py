import base64
import csv
import json
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import policyfuzz
from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.domain.summary import FORMAT
from policyfuzz_services.metrics.store.directory import acquire_lock
from policyfuzz_services.reporting.case_text import abridge_reported_case
from policyfuzz_services.reporting.tables import Score, Table
from tests.analysis.stored import Row, crashing, mutant, passed, write_campaign, write_study
from tests.support.studies import blank_plots

# A report warns of its cautions, which these tests read from its notices.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TYPED = '=1+1 <b>"x"</b> $^_$ 50% 山'


def notices(report, code):
    return [notice for notice in report.notices if notice.code == code]


def weaknesses(report):
    return [notice.facts["text"] for notice in notices(report, "weak-comparison")]


class Html(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.text, self.plots, self.addresses = set(), "", {}, []
        self.feed(file.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        named = dict(attributes)
        self.tags.add((tag, named.get("class")))
        self.addresses += [named[key] for key in ("src", "href") if key in named]
        if tag == "img":
            svg = ElementTree.fromstring(base64.b64decode(named["src"].partition(",")[2]))
            self.plots[named["alt"]] = [e.text for e in svg.findall(".//{*}text")]

    def handle_data(self, data):
        self.text += data


def table(folder, name):
    with (folder / f"{name}.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_a_campaign_report_is_one_file_that_leads_with_the_finding(cli, tmp_path):
    band = [mutant(0.5 + index % 2 / 50 + index / 1e5, 0, 2) for index in range(20)]
    spread = [passed(x / 20) for x in range(18)]
    write_campaign(tmp_path / "c", [*spread, Row(0.99, verdict="unconfirmed"), *band])
    made = cli("report", "c", "--json").json
    assert (
        made["finding"][0] == "The agent fails: guided found 20 distinct crashes in 39 tests (1 s)."
    )
    assert "Nine in ten have x between 0.50002 and 0.52017" in made["finding"][1]
    assert "20 of 21 crashes" in made["finding"][2]
    assert made["campaigns"][0]["metrics"]["tests_to_first_crash"] == 20
    html = Html(tmp_path / made["file"])
    assert html.text.index(made["finding"][0]) < html.text.index("Outcomes")
    assert all(address.startswith(("data:", "#")) for address in html.addresses)
    assert "x, close up" in html.plots["Where the crashes lie"]
    assert {"Discovery curves", "Generations of the crashes"} <= html.plots.keys()
    assert re.findall(r".{19}failure rate", html.text) == ["is not the agent's failure rate"]
    values = {row["Metric"]: row["Value"] for row in table(tmp_path / made["tables"], "metrics")}
    assert float(values["Crash ratio (%)"]) == 100 * 20 / 39


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("rows", "finding"),
    [
        (crashing(0), "found no crash in 12 tests"),
        ([Row(0.1, verdict="unconfirmed")], "found no crash that counts in 1 test "),
        (crashing(1), "found 1 distinct crash in"),
        ([Row(x / 9, states=[1, 1]) for x in (1, 2, 8)], "found 1 distinct crash in"),
    ],
)
def test_few_crashes_make_a_report_too(cli, tmp_path, rows, finding):
    made = cli("report", write_campaign(tmp_path / "c", rows).path, "--json").json
    assert finding in made["finding"][0]
    assert not re.search(r"\b(nan|inf)\b", Html(tmp_path / made["file"]).text)


def test_a_campaign_without_a_test_yet(tmp_path):
    made = policyfuzz.report(write_campaign(tmp_path / "c", [], status="failed", tests=9).path)
    assert (made.notices[0].code, made.notices[0].facts["status"]) == (
        "campaign-unfinished",
        "failed",
    )
    assert made.campaigns[0].metrics["crash_ratio"] is None


@blank_plots()
def test_a_running_campaign_can_be_reported(tmp_path):
    directory = write_campaign(tmp_path / "c", crashing(1), status="running", tests=99)
    lock = acquire_lock(directory.path)
    try:
        made = policyfuzz.report(directory.path)
    finally:
        lock.release()
    assert notices(made, "campaign-unfinished")[0].facts["status"] == "running"
    assert made.campaigns[0].metrics["tests"] == 12


@blank_plots()
def test_errors_and_a_missing_validator_are_pointed_out(tmp_path):
    rows = [Row(0.1, verdict="unchecked"), Row(0.2, "error", "none")]
    made = policyfuzz.report(write_campaign(tmp_path / "c", rows, validator=None).path)
    assert notices(made, "errors-in-search")[0].facts == {"errors": 1}
    assert notices(made, "no-validator")


def test_users_text_stays_text_and_their_code_is_not_run(tmp_path):
    code = tmp_path / "envs.py"
    code.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    coordinates = [
        Coordinate.real(TYPED, 0, 1),
        Coordinate(name="two\nlines", kind="integer", low=0, high=3),
        Coordinate(name="k", kind="categorical", low=0, high=1, labels=[TYPED, "b"]),
    ]
    rows = [Row([0.1, 1, 0]), Row([0.9, 3, 1])]
    write_campaign(tmp_path / "c", rows, coordinates, env=f"{code}:make", source=TYPED)
    made = policyfuzz.report(tmp_path / "c")
    html, tables = Html(tmp_path / made.file), tmp_path / made.tables
    assert TYPED in html.text and ("b", None) not in html.tags
    assert {TYPED, r"two\nlines"} <= set(html.plots["Two coordinates together"])
    assert TYPED in html.plots["Which values the crashes have"]
    assert table(tables, "crashes")[0]["Case"].startswith(f"'{TYPED}=0.1")
    assert r"\$\textasciicircum{}\_\$ 50\% 山" in (tables / "setup.tex").read_text("utf-8")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("count", [6, 20])
def test_a_case_of_many_coordinates_shows_the_furthest_and_folds_the_whole(tmp_path, count):
    size = Coordinate.real("x", -1, 4).replace(nominal=0.0, role="disturbance")
    names = [TYPED, *(f"x{n}" for n in range(1, count))]
    values = [-0.9, 0.4, 4, 2, 3, *[0] * (count - 5)]
    write_campaign(tmp_path / "c", [Row(values)], [size.replace(name=name) for name in names])
    made = policyfuzz.report(tmp_path / "c")
    html, whole = Html(tmp_path / made.file), table(tmp_path / made.tables, "crashes")[0]["Case"]
    assert (f"x2=4, {TYPED}=-0.9, x4=3, x3=2{TYPED}" in html.text) == (count == 20)
    assert (("details", "abridged") in html.tags) == (count == 20) and ("b", None) not in html.tags
    assert whole.count("=0") == count - 4 and whole.removeprefix("'") in html.text


def test_a_reported_choice_is_ranked_by_its_meaning():
    size = Coordinate.real("x", 0, 1).replace(nominal=0.0, role="disturbance")
    choice = size.replace(kind="categorical", high=2)
    coordinates = [size.replace(name=f"x{n}") for n in range(20)]
    coordinates.append(choice.replace(name="lag", labels=["0s", "10ms", "40ms"]))
    coordinates.append(choice.replace(name="leg", labels=["none", "left", "right"]))
    reported = {c.name: 0.0 for c in coordinates} | {"x3": 0.5, "lag": 0.01, "leg": "right"}
    case = abridge_reported_case("all", reported, InputSpace(coordinates=coordinates))
    assert case.brief.endswith("leg=right, x3=0.5, lag=10ms") and case.whole == "all"
    corner = abridge_reported_case(
        "all", reported | {f"x{n}": 1.0 for n in range(5)}, InputSpace(coordinates=coordinates)
    )
    assert "=" not in corner.brief and re.findall(r"\d+", corner.brief) == ["7", "6"]


def test_the_walker_gets_concept_heatmaps(tmp_path):
    rows = [Row(x, states=np.full((9, 24), x)) for x in (0.0, 0.01, 0.02, 0.9)]
    write_campaign(tmp_path / "c", rows, state_size=24, env="bipedal-walker")
    texts = Html(tmp_path / policyfuzz.report(tmp_path / "c").file).plots["How the walker falls"]
    assert "Single-leg support" in texts
    assert any(text.endswith("(3 falls), typical: test 1") for text in texts)


def test_scores_in_csv_and_latex():
    scores = Table("t", "T", ["Name", "Gain"], [["a_b", Score(-1234.5, 2.25, 2, 3, "a")]])
    assert scores.to_csv() == "Name,Gain,Gain RSD (%),Gain n,Gain group\na_b,-1234.5,2.25,2,a\n"
    assert r"a\_b & $-$1,234 $\pm$ 2.2\% (2 of 3)\textsuperscript{a} \\" in scores.to_latex()


@given(st.text(st.sampled_from(list("\\{}$&#^_~%[]*=+-@,\"' \t\r\na\x00\udc80é")), min_size=1))
def test_any_text_stays_in_its_cell(text):
    made = Table("t", text, ["One", "Two"], [[text, "end"]])
    _, (cell, end) = csv.reader(made.to_csv().encode().decode().splitlines())
    assert end == "end" and not cell.startswith(tuple("=+-@"))
    comment, _, _, _, _, row, _, _ = made.to_latex().splitlines()
    bare = re.sub(r"\\text[a-z]+\{\}|\\[&%$#_{}]|\{[][*-]\}", "", row.removesuffix(r" & end \\"))
    assert comment.startswith("%") and not set(bare) & set("\\{}$&#^_~%[*")


@pytest.fixture(scope="module")
def six(tmp_path_factory):
    counts = {"random": [2] * 6, "good": [3, 4, 5, 6, 7, 8], "bad": [0, 0, 0, 1, 1, 1]}
    campaigns = {name: list(map(crashing, own)) for name, own in counts.items()}
    with blank_plots():
        return policyfuzz.report(write_study(tmp_path_factory.mktemp("six"), campaigns))


def test_a_study_says_who_wins(six):
    assert six.finding[0].endswith(
        "good found the most distinct crashes: 5.5 on average over 6 repeats, against 2 for "
        "random, or 2.75 times as many."
    )
    assert six.finding[1] == (
        "Significantly better than random: good. Significantly worse than random: bad."
    )
    assert six.finding[2].endswith("Less varied than good, the best: random and bad.")
    assert "only if at least 2 of the 3 pairs" in weaknesses(six)[0]


def test_the_tables_of_a_study(six, tmp_path):
    folder = tmp_path / six.tables
    rows = [list(row.values())[:5] for row in table(folder, "crashes")]
    assert [(r[0], float(r[1]), round(float(r[2]), 1), r[4]) for r in rows] == [
        ("good", 5.5, 34.0, "a"),
        ("random", 2, 0, "b"),
        ("bad", 0.5, 109.5, "c"),
    ]
    costs = {row["Strategy"]: row for row in table(folder, "efficiency")}
    assert [row["Tests per crash group"] for row in costs.values()] == ["a", "b", "c"]
    assert costs["bad"]["Tests per crash n"] == "3"
    assert costs["good"]["UD-AUC group"] == ""
    gain = table(folder, "baseline")[0]
    assert (gain["Strategy"], gain["Mean gain"], gain["Won"]) == ("good", "3.5", "6")
    assert {file.stem for file in folder.glob("*.tex")} == {f.stem for f in folder.glob("*.csv")}


def tiny(path, repeats=1, names=("random", "other"), **settings):
    """A study without crashes, which is quick since it has nothing to draw."""
    return write_study(path, {name: [crashing(0, 2)] * repeats for name in names}, **settings)


@pytest.mark.slow
def test_too_few_repeats_are_called_so_and_overlap_is_drawn(tmp_path):
    corpus = [passed(x / 4, phase="initial") for x in range(4)]
    campaigns = {
        "random": [crashing(0, 6)],
        "one": [[*corpus, mutant(0.1, root=0), mutant(0.2, root=1)]],
        "two": [[*corpus, mutant(0.3, root=1), mutant(0.3, root=3)]],
    }
    made = policyfuzz.report(write_study(tmp_path, campaigns))
    assert made.finding[1] == "The repeats are too few to tell that from chance."
    assert "With 1 repeat, no difference can be significant" in weaknesses(made)[0]
    (pair,) = table(tmp_path / made.tables, "overlap")
    assert list(pair.values()) == ["one", "two", "2", "1", "1", "0.5"]
    assert {"one", "two"} <= set(Html(tmp_path / made.file).plots["Overlap of initial inputs"])


@blank_plots()
def test_two_benchmarks_pool_to_significance(tmp_path):
    campaigns = {"random": [crashing(0)] * 3, "good": [crashing(1)] * 3}
    studies = [write_study(tmp_path / env, campaigns, env=env) for env in ("first", "second")]
    made = policyfuzz.report(*studies, out=tmp_path / "all.html")
    assert made.finding[0].endswith("Significantly better than random: good.")
    assert all("too few" in sentence for sentence in made.finding[1:])
    assert float(table(tmp_path / "all-tables", "pooled-1-pairs")[0]["p"]) == 2 / 64
    assert float(table(tmp_path / "all-tables", "benchmark-2-pairs")[0]["p"]) == 2 / 8


def test_studies_of_one_benchmark_merge_and_no_campaign_counts_twice(tmp_path):
    studies = [tiny(tmp_path / "a", 2), tiny(tmp_path / "b", 2, seed=1)]
    made = policyfuzz.report(*studies, studies[0], out=tmp_path / "all.html")
    assert [own.seed for own in made.campaigns] == [0, 0, 1, 1, 2, 2]
    assert "several studies hold them: 2 of 8 campaigns." in weaknesses(made)[0]


def test_a_later_study_can_add_a_strategy(tmp_path):
    studies = [tiny(tmp_path / "a"), tiny(tmp_path / "b", names=("random", "new"))]
    made = policyfuzz.report(*studies, out=tmp_path / "all.html")
    assert [own.strategy for own in made.campaigns] == ["random", "other", "new"]


def test_other_settings_are_not_taken_for_repeats(tmp_path):
    studies = [tiny(tmp_path / f"{n}", seed=n, settings={"other": {"size": n}}) for n in (1, 2)]
    with pytest.raises(policyfuzz.SetupError, match="with different settings"):
        policyfuzz.report(*studies, out=tmp_path / "all.html")


def test_time_is_not_pooled_with_tests_and_shared_seeds_are_pointed_out(tmp_path):
    studies = [tiny(tmp_path / "a"), tiny(tmp_path / "b", tests=3), tiny(tmp_path / "c", time=5)]
    made = policyfuzz.report(*studies, out=tmp_path / "all.html")
    assert [s for s in made.finding if "pooled" in s] == made.finding[:1]
    assert "2 pooled benchmarks under equal tests" in made.finding[0]
    assert any("not independent" in caution for caution in weaknesses(made))
    assert table(tmp_path / "all-tables", "benchmark-3-efficiency")[0]["UD-AUC group"] == "a"


@pytest.mark.parametrize(("first", "compared"), [(crashing(0), 2), (None, 0)])
def test_an_unfinished_study_compares_its_complete_repeats(tmp_path, first, compared):
    campaigns = {"random": [crashing(0), crashing(9)], "other": [first, None]}
    made = policyfuzz.report(write_study(tmp_path, campaigns))
    assert len(made.campaigns) == compared
    assert weaknesses(made)[0].startswith("Not finished")
    assert ("No repeat is complete" in made.finding[0]) == (not compared)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "There is no campaign or study in nowhere."),
        (["c", "s", "--out", "all.html"], "c is a campaign"),
        (["s", "newer"], "Name the file"),
        (["c", "--out", "c/manifest.json"], "ends in .html"),
        (["newer"], "written by a newer policyfuzz"),
        (["cut"], "study.json is missing or damaged"),
    ],
)
def test_wrong_arguments(cli, tmp_path, arguments, message):
    write_campaign(tmp_path / "c", crashing(0))
    tiny(tmp_path / "s")
    for name, text in {
        "newer": json.dumps({"format": FORMAT + 1}),
        "cut": '{"format": 1, "i',
    }.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "study.json").write_text(text)
    assert message in cli("report", *arguments, status=2).stderr
    assert not list(tmp_path.rglob("*.html"))
