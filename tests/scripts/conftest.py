import functools

import pytest

from tests.scripts.catalogue import STYLES


@pytest.fixture(scope="session")
def robots(third_party):
    return third_party.parent / "robots"


@pytest.fixture(scope="session")
def alone(robots):
    """Returns what a style's script does without policyfuzz, by its name; see alone.py."""

    @functools.cache
    def run(name, calls=50, command=None):
        return STYLES[name].run_alone(robots, calls, command)

    return run
