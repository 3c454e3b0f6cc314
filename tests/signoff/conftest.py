"""What the tests of estimates, envelopes, comparisons, sign-offs and regression gates share."""

from pathlib import Path

import pytest

from policyfuzz_services.campaign import preflight
from policyfuzz_services.reporting import canvas
from tests.signoff.beam import GAINS, SAFE, file

AGENT = """
import pathlib

import own_gains

BIAS = float(pathlib.Path(__file__).with_name("bias.txt").read_text())

def act(observation):
    return [BIAS + own_gains.extra(observation)]
"""


@pytest.fixture
def own_agent(cli, monkeypatch):
    """A campaign file whose agent is a function that imports a module and reads a file."""
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    Path("own_agent.py").write_text(AGENT)
    Path("own_gains.py").write_text(GAINS.format(0))
    Path("bias.txt").write_text("0")
    return file(SAFE, agent="own_agent:act")


@pytest.fixture
def blank_plots(monkeypatch):
    """Builds each figure of a report but renders none, which is most of a report's cost."""
    monkeypatch.setattr(canvas, "as_svg", lambda figure: b"<svg/>")


@pytest.fixture(scope="module", autouse=True)
def brief_preflight():
    """Shortens the test of repeatability, which is most of the cost of a small measurement."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(preflight, "_BRIEF_REPEATS", 8)
        yield
