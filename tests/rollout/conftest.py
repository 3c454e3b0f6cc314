import pytest


@pytest.fixture(autouse=True)
def short_preflight(brief_repeatability_check):
    """Keeps the preflight short, since it is most of a small campaign."""
