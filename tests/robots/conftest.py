import functools
from pathlib import Path

import pytest

from benchmarks.sim2sim import policy_file
from policyfuzz_services.campaign_file.setup import Setup

EXAMPLES = Path(__file__).parents[2] / "examples" / "robots"


@pytest.fixture(scope="session")
def robots(third_party):
    return third_party.parent / "robots"


@pytest.fixture(scope="module")
def example(local, robots):
    """Returns the spec of a robot's example, with its scene and its policy stored."""

    @functools.cache
    def spec(name):
        files = {"scene": robots / name / "scene.xml", "agent": policy_file(robots / name)}
        setup = Setup.of(EXAMPLES / f"{name}.yaml", files, trust_code=True)
        return setup.spec(local.metrics.put_policy, local.simulation.describe)

    return spec
