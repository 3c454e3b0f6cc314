import pytest

from policyfuzz_services.campaign import preflight


@pytest.fixture(autouse=True)
def brief_repeatability_check(monkeypatch):
    """The preflight would rerun hundreds of cases one by one, which is most of a small campaign."""
    monkeypatch.setattr(preflight, "_BRIEF_REPEATS", 8)
    monkeypatch.setattr(preflight, "_THOROUGH_REPEATS", 8)
