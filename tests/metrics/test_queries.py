"""The query service, called directly and over gRPC, against plain loops over the export."""

import io
import json
import math
import shutil
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from policyfuzz import Campaign
from policyfuzz_services.domain.errors import NotFoundError, SetupError
from policyfuzz_services.domain.input_space import SEED, Coordinate
from policyfuzz_services.domain.summary import Query
from policyfuzz_services.metrics.queries import wire
from policyfuzz_services.metrics.queries.service import LocalQueries
from policyfuzz_services.metrics.store.tree import CampaignTree
from policyfuzz_services.runtime.rpc.channels import Connection
from policyfuzz_services.runtime.rpc.serving import Server
from tests.analysis.stored import Row, passed, write_campaign

COORDINATES = [
    Coordinate.real("noise", 0, 1),
    Coordinate(name="surface", kind="categorical", low=0, high=2, labels=["ice", "mud", "road"]),
    Coordinate.real("speed", 0, 10),
]
TESTS = 1_300
RELEASED = Path(__file__).parents[1] / "released" / "format-1"


def scripted(rng):
    inputs = [rng.random(), rng.integers(3), round(10 * rng.random())]
    # Few different episodes, so that crashes repeat.
    states = [rng.integers(40)] * rng.integers(2, 6)
    if rng.random() < 0.05:
        return Row(inputs, "error", "none", states=states)
    if inputs[2] < 7 or (inputs[1] and rng.random() < 0.8):
        return passed(inputs, states=states)
    return Row(inputs, verdict=rng.choice(["valid", "unconfirmed"]), states=states)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("campaigns"), np.random.default_rng(0)
    write_campaign(folder / "deep" / "main", [scripted(rng) for _ in range(TESTS)], COORDINATES)
    write_campaign(folder / "empty", [], tests=5, status="interrupted")
    write_campaign(folder / "seeds", [Row(1), passed(2)], [SEED])
    write_campaign(folder / "torn", [Row(0.5)]).checkpoint_file.write_bytes(b"torn")
    rotten = write_campaign(folder / "rotten", [Row(0.5)]).segment_file(0)
    rotten.write_bytes(rotten.read_bytes()[::-1])
    (folder / "web-app").mkdir()
    (folder / "web-app" / "manifest.json").write_text("{}")
    return folder


@pytest.fixture(scope="module", params=["local", "grpc"])
def queries(request, folder):
    local = LocalQueries(CampaignTree(folder))
    with ExitStack() as opened:
        if request.param == "local":
            yield local
            return
        server = Server("127.0.0.1:0", wire.service(local))
        opened.callback(server.stop)
        yield wire.RemoteQueries(opened.enter_context(closing(Connection("a", server.address))))


@pytest.fixture(scope="module")
def exported(folder):
    return Campaign(folder / "deep" / "main").tests().to_pylist()


def test_the_listing_has_every_campaign_and_says_which_cannot_be_read(queries):
    listed = {own.id: own for own in queries.listing()}
    assert list(listed) == ["deep/main", "empty", "rotten", "seeds", "torn"]
    assert listed["deep/main"].summary.tests == TESTS
    assert listed["deep/main"].spec.agent.source == "a.zip"
    assert listed["torn"].summary is None
    assert "damaged" in listed["torn"].error


@settings(max_examples=20)
@given(
    sort=st.sampled_from(["id", "steps", "input_speed", "input_noise", "generation"]),
    descending=st.booleans(),
    outcome=st.sampled_from([None, "crash", "pass", "stopped"]),
    speeds=st.tuples(st.none() | st.integers(0, 10), st.none() | st.integers(0, 10)),
    ids=st.tuples(st.integers(0, 700), st.integers(600, TESTS)),
    limit=st.integers(150, 1_000),
)
def test_the_pages_together_are_the_filtered_and_sorted_export(
    queries, exported, sort, descending, outcome, speeds, ids, limit
):
    low, high = speeds
    due = [
        row
        for row in exported
        if outcome in (None, row["outcome"])
        and (low or 0) <= row["input_speed"] <= (10 if high is None else high)
        and ids[0] <= row["id"] <= ids[1]
    ]
    due.sort(key=lambda row: math.inf if row[sort] is None else row[sort] * (1 - 2 * descending))
    ranges = [{"column": "input_speed", "low": low, "high": high}]
    ranges.append({"column": "id", "low": ids[0], "high": ids[1]})
    stated = {"sort": sort, "descending": descending, "outcome": outcome, "ranges": ranges}
    query, found = Query(campaign="deep/main", limit=limit, **stated), []
    while True:
        page = queries.tests(query)
        assert (page.total, page.skipped) == (len(due), len(found))
        found += page.tests
        if page.next_after is None:
            break
        query = query.replace(after=page.next_after)
    assert found == due


def test_the_trend_counts_distinct_crashes_as_a_plain_loop_does(queries, exported):
    overview, seen, counts = queries.overview("deep/main"), set(), []
    for row in exported:
        if row["verdict"] == "valid":
            seen.add(row["trajectory_hash"])
        counts.append(len(seen))
    trend = overview.trend
    assert trend.tests == [*range(4, TESTS + 1, 4)]
    assert trend.distinct_crashes == [counts[tests - 1] for tests in trend.tests]
    assert counts[-1] == overview.summary.distinct_crashes < overview.summary.unique_crashes
    assert overview.first_crash == counts.index(1)
    assert overview.met_crash_rule == overview.summary.crashes


def test_the_map_counts_each_cell_and_starts_with_the_coordinates_that_matter(queries, exported):
    found = queries.outcomes("deep/main")
    assert (found.x.coordinate, found.y.coordinate) == ("speed", "surface")
    for outcomes, counts in (({"pass", "crash"}, found.tests), ({"crash"}, found.crashes)):
        _, surfaces, speeds = np.array([r["input"] for r in exported if r["outcome"] in outcomes]).T
        due, *_ = np.histogram2d(surfaces, speeds, [found.y.edges, found.x.edges])
        assert counts == due.ravel().tolist()
    assert queries.outcomes("deep/main", y="speed").x.coordinate == "surface"
    assert queries.outcomes("deep/main", "noise", "noise").y is None


def test_a_campaign_without_tests_has_empty_answers(queries):
    assert queries.tests(Query(campaign="empty", sort="steps")).total == 0
    assert queries.overview("empty").trend.distinct_crashes == [0]
    assert not any(queries.outcomes("empty").tests)


def test_exports_and_artifacts_are_the_stored_data(queries, folder, exported):
    lines = b"".join(queries.export("deep/main", "jsonl")).splitlines()
    assert list(map(json.loads, lines)) == exported
    crashes = pq.read_table(io.BytesIO(b"".join(queries.export("deep/main", "parquet", True))))
    assert crashes.to_pylist() == [row for row in exported if row["outcome"] == "crash"]
    (policy,) = queries.artifacts("deep/main")
    assert b"".join(queries.artifact("deep/main", policy.path)) == b"weights"
    assert policy.size == len(b"weights")


@pytest.mark.parametrize(
    ("ask", "error", "words"),
    [
        (lambda q: q.overview("deep/../deep/main"), NotFoundError, "no campaign"),
        (lambda q: q.overview("web-app"), NotFoundError, "no campaign"),
        (lambda q: q.overview("rotten"), SetupError, "damaged"),
        (lambda q: q.tests(Query(campaign="rotten")), SetupError, "damaged"),
        (lambda q: q.tests(Query(campaign="empty", sort="stesp")), SetupError, "mean 'steps'"),
        (lambda q: q.tests(Query(campaign="empty", broken="x")), SetupError, "no requirement"),
        (lambda q: q.tests(Query(campaign="seeds", after=2)), NotFoundError, "no test 2"),
        (lambda q: q.outcomes("seeds"), SetupError, "only in their seeds"),
        (lambda q: q.outcomes("deep/main", "sped"), SetupError, "mean 'speed'"),
        (lambda q: next(q.export("seeds", "xls")), SetupError, "no format"),
        (lambda q: next(q.artifact("seeds", "../torn/manifest.json")), NotFoundError, "no file"),
    ],
)
def test_what_cannot_be_answered_is_refused_with_its_cause(queries, ask, error, words):
    with pytest.raises(error, match=words):
        ask(queries)


def test_a_campaign_that_replaces_another_is_read_anew(tmp_path):
    queries = LocalQueries(CampaignTree(tmp_path))
    for crashes in (3, 1):
        write_campaign(tmp_path / "a", [*map(Row, range(crashes)), *map(passed, range(crashes, 4))])
        assert queries.overview("a").trend.distinct_crashes[-1] == crashes
        shutil.rmtree(tmp_path / "a")


def test_the_first_releases_campaigns_are_answered_too():
    queries = LocalQueries(CampaignTree(RELEASED))
    stored = [own.id for own in queries.listing() if own.summary.tests]
    assert len(stored) > 1
    for name in stored:
        overview, tests = queries.overview(name), Campaign(RELEASED / name).tests().to_pydict()
        assert overview.trend.distinct_crashes[-1] == overview.summary.distinct_crashes
        assert overview.trend.least_margins[-1] == min(tests["return"])
        assert queries.tests(Query(campaign=name, limit=9)).tests[8]["input"] == tests["input"][8]
