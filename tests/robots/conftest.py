import functools
from pathlib import Path

import pytest

from benchmarks.sim2sim import policy_file
from policyfuzz_services.campaign_file.setup import Setup
from tests.support.services import services_in

EXAMPLES = Path(__file__).parents[2] / "examples" / "robots"


@pytest.fixture(scope="session")
def robots(third_party):
    return third_party.parent / "robots"


@pytest.fixture(scope="session")
def converted_example(robots, tmp_path_factory):
    """Returns the spec of a robot's example and the files that it uploads, converted only once."""

    @functools.cache
    def convert(name):
        files = {"scene": robots / name / "scene.xml", "agent": policy_file(robots / name)}
        setup, uploads = Setup.of(EXAMPLES / f"{name}.yaml", files, trust_code=True), []
        with services_in(tmp_path_factory.mktemp(name)) as services:

            def upload(data):
                uploads.append(data)
                return services.metrics.put_policy(data)

            return setup.spec(upload, services.simulation.describe), uploads

    return convert


@pytest.fixture(scope="module")
def example(local, converted_example):
    """Returns the spec of a robot's example, with its scene and its policy stored in `local`."""

    @functools.cache
    def store(name):
        spec, uploads = converted_example(name)
        for data in uploads:
            local.metrics.put_policy(data)
        return spec

    return store
