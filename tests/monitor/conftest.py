from pathlib import Path

import pytest

import policyfuzz
from tests.monitor import toy_environment


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    out = tmp_path_factory.mktemp("masts") / "study"
    policyfuzz.study(**toy_environment.subject(700), strategies=["mdpfuzz"], repeats=1, out=out)
    return out


@pytest.fixture(scope="session")
def early(study):
    """The evaluation of a default monitor."""
    options = {"lead": 8, "false_alarms": 0.05, "epochs": 3}
    return policyfuzz.train_monitor(study, workers=1, trust_code=True, **options)[0]


@pytest.fixture
def file(early):
    return Path(early.file)
