"""A served result's references become the user's paths, and no other text changes."""

from pathlib import Path

import pytest

from policyfuzz.served_jobs import LocalPaths
from policyfuzz_services.jobs.triage.models import ExampleReplay

KNOWN = {"{input-1}/car": Path("runs/car"), "{output}": Path(), "{output}/a.gif": Path("v/a.gif")}
PATHS = LocalPaths(Path("jobs/7"), KNOWN)


@pytest.mark.parametrize(
    ("reference", "local"),
    [
        ("{input-1}/car", "runs/car"),
        ("{input-1}/car/triage/mode-1.gif", "runs/car/triage/mode-1.gif"),
        ("{input-1}/car-2/report.html", "jobs/7/car-2/report.html"),
        ("{output}/a.gif", "v/a.gif"),
        ("{output}/a-tables/t.csv", "a-tables/t.csv"),
        ("{input-2}/other", "jobs/7/other"),
    ],
)
def test_a_reference_resolves_by_its_longest_known_folder(reference, local):
    assert PATHS.resolve(reference) == Path(local)


def test_a_users_text_that_looks_like_a_reference_stays_as_it_is():
    facts = {"outcome": "crash", "verdict": None, "steps": 3, "identical": True, "repeatable": True}
    served = ExampleReplay(mode=1, case="name={output}/a.gif", video="{output}/a.gif", **facts)
    local = ExampleReplay.model_validate_json(served.model_dump_json(), context=PATHS.resolve)
    assert local == served.replace(video=str(Path("v/a.gif")))


def test_an_error_names_the_users_folders():
    message = PATHS.resolve_in_error("{input-1}/car/manifest.json is damaged; see {input-2}/x.")
    assert message == "runs/car/manifest.json is damaged; see jobs/7/x."
