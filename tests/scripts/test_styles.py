"""Each style of script, as a campaign runs it, beside the same script run alone."""

import numpy as np
import pytest

from policyfuzz_services.campaign_file.setup import Setup
from policyfuzz_services.domain.records import Cases
from tests.scripts.catalogue import STYLES
from tests.support.services import rollout

pytestmark = pytest.mark.slow
STEPS, COMMAND = 100, (0.75, -0.125, 0.25)
TASKS = {"tracking": "tracking", "hand": "manipulation"}


@pytest.mark.parametrize("name", STYLES)
def test_an_undisturbed_episode_is_exactly_that_of_the_script_alone(local, robots, alone, name):
    style = STYLES[name]
    command = COMMAND if style.command else None
    robot = {"command": list(command)} if command else {"task": TASKS[name]}
    env = {"name": "script", "script": style.script(robots), "robot": robot, "horizon": STEPS}
    setup = Setup.of(None, {"env": env}, trust_code=True)
    spec = setup.spec(local.metrics.put_policy, local.simulation.describe)
    inputs = np.zeros((2, local.simulation.describe(spec.env).input_space.dim))

    results = rollout(local, spec.env, spec.agent, Cases.of(inputs), trajectories="all")

    expected, paths = alone(name, STEPS + 1, command)["observations"], results.trajectories
    assert results.steps.tolist() == [STEPS, STEPS]
    for span in paths.spans():
        # A tracking policy's second input, its frame, follows the observation.
        np.testing.assert_array_equal(paths.states[span][:, : expected.shape[1]], expected)
