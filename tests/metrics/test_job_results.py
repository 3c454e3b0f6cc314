"""The interface through which jobs keep results and files."""

from pathlib import Path

import pytest

from policyfuzz_services.domain.errors import NewerFormatError, SetupError
from policyfuzz_services.domain.model import Model
from policyfuzz_services.domain.summary import FORMAT
from policyfuzz_services.metrics.store import transfer
from policyfuzz_services.metrics.store.job_results import (
    REPAIRS,
    RESULTS,
    Attachments,
    Records,
    ResultSeries,
    series_for_file,
)
from policyfuzz_services.reporting.page import SectionSource


class Count(Model):
    format: int = FORMAT
    value: int
    folder: str = ""


COUNTS = ResultSeries(RESULTS, "count", Count, "count")
RECORDS = Records(REPAIRS, Count, "remove it")
PICTURES = Attachments(RESULTS, "draw it again")


def test_results_are_added_in_order_and_found_by_their_digests(tmp_path):
    assert COUNTS.latest(tmp_path) is None
    digests = [COUNTS.add(tmp_path, Count(value=n, folder="/home/me")) for n in [*range(11), 10]]
    assert len(COUNTS.files(tmp_path)) == 11
    assert COUNTS.files(tmp_path)[1].name == f"count-2-{digests[1]}.json"
    assert COUNTS.latest(tmp_path) == Count(value=10)
    assert (COUNTS.find(tmp_path, digests[3]).value, COUNTS.find(tmp_path, "0")) == (3, None)


def test_a_section_gets_the_deciding_result_or_else_the_latest(tmp_path):
    COUNTS.add(tmp_path, Count(value=1))
    assert SectionSource(tmp_path).result(COUNTS).value == 1
    assert SectionSource(tmp_path, [Count(value=7)]).result(COUNTS).value == 7


def test_a_new_jobs_files_travel_and_its_results_join_those_that_are_there(tmp_path):
    here, there = tmp_path / "here", tmp_path / "there"
    COUNTS.add(here, Count(value=1))
    COUNTS.add(there, Count(value=2))
    assert PICTURES.add(there, "plot.png", b"pixels") == "results/plot.png"
    result, picture = transfer.stored_files(there)
    assert series_for_file(picture) is None
    series_for_file(result).add_bytes(here, result.read_bytes())
    assert (len(COUNTS.files(here)), COUNTS.latest(here).value) == (2, 2)


@pytest.mark.parametrize("path", ["signoff/plan.json", "monitors/early.json", "manifest.json"])
def test_a_document_that_is_replaced_belongs_to_no_series(path):
    assert series_for_file(Path(path)) is None


def test_a_series_is_refused_where_its_results_would_not_be_found():
    with pytest.raises(ValueError, match="put it in results"):
        ResultSeries(REPAIRS, "count", Count, "count")


def test_a_record_is_replaced_by_its_name(tmp_path):
    for name, value in (("b", 1), ("a", 2), ("b", 3)):
        RECORDS.write(tmp_path, name, Count(value=value))
    (tmp_path / REPAIRS / ".partial-0.json").touch()
    assert RECORDS.names(tmp_path) == ["a", "b"]
    assert (RECORDS.read(tmp_path, "b").value, RECORDS.read(tmp_path, "c")) == (3, None)


def test_what_is_missing_damaged_or_newer_is_refused_with_its_remedy(tmp_path):
    with pytest.raises(SetupError, match="draw it again"):
        PICTURES.read(tmp_path, "plot.png")
    COUNTS.add_bytes(tmp_path, b'{"format": 2, "val')
    with pytest.raises(SetupError, match="run policyfuzz count again"):
        COUNTS.latest(tmp_path)
    COUNTS.add(tmp_path, Count(value=1, format=FORMAT + 1))
    with pytest.raises(NewerFormatError):
        COUNTS.latest(tmp_path)
