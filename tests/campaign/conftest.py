import pytest

from policyfuzz_services.campaign import preflight


@pytest.fixture(autouse=True)
def few_repeats(monkeypatch):
    """Running hundreds of cases twice, one at a time, would be most of each test's work."""
    for name in ("_BRIEF_REPEATS", "_THOROUGH_REPEATS"):
        monkeypatch.setattr(preflight, name, 8)
