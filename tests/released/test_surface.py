"""surface.txt only grows, since users' programs and files rely on its lines."""

from pathlib import Path

import pytest

from tests.released.surface import surface

PINNED = set(Path(__file__).with_name("surface.txt").read_text().splitlines())


@pytest.fixture(scope="module")
def present():
    return set(surface())


def test_nothing_that_was_released_is_gone(present):
    assert sorted(PINNED - present) == []


def test_what_is_new_is_pinned_too(present):
    assert sorted(present - PINNED) == []
