import gymnasium
import numpy as np
import pytest

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.records import Cases, Outcome
from policyfuzz_services.domain.spec import EnvironmentSpec
from tests.support.services import rollout

STUDY = EnvironmentSpec(name="mountain-car")
WIDE = EnvironmentSpec(
    name="mountain-car",
    horizon=90,
    inputs={"position": {"range": [-1.2, 0.6]}, "velocity": {"range": [-0.07, 0.07]}},
)


@pytest.mark.parametrize(("env", "count"), [(STUDY, 400), (WIDE, 200)], ids=["study", "wide"])
def test_episodes_equal_gymnasiums_under_the_same_actions(local, env, count):
    cases = Cases.of(local.simulation.sample(env, count, 0))
    results = rollout(local, env, local.bundled("mountain-car-dqn"), cases, trajectories="all")
    paths, stock = results.trajectories, gymnasium.make("MountainCar-v0", env.horizon)
    assert 0 < results.crashed.sum() < count
    for row, span in enumerate(paths.spans()):
        stock.reset()
        stock.unwrapped.state = cases.inputs[row]
        steps = [stock.step(action) for action in paths.actions[span][1:].tolist()]
        observations, rewards, terminations, truncations, _ = zip(*steps, strict=True)
        assert np.array_equal(paths.states[span], np.float32([cases.inputs[row], *observations]))
        ended = np.logical_or(terminations, truncations)
        assert np.flatnonzero(ended).tolist() == [results.steps[row] - 1]
        assert results.returns[row] == sum(rewards)
        expected = Outcome.CRASH if stock.unwrapped.state[0] < 0.5 else Outcome.PASS
        assert results.outcomes[row] == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "least", "most"), [("mountain-car-dqn", 0.005, 0.05), ("mountain-car-ppo", 0, 0)]
)
def test_the_bundled_agents_fail_as_often_as_they_should(local, name, least, most):
    cases = Cases.of(local.simulation.sample(STUDY, 3_000, 99))
    assert least <= rollout(local, STUDY, local.bundled(name), cases).crashed.mean() <= most


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"inputs": {"positon": {"range": [0, 1]}}}, "did you mean 'position'"),
        ({"inputs": {"position": {"range": [-2, 0]}}}, r"within \[-1.2, 0.6\]"),
        ({"crash": "terminated"}, "use the Gymnasium id MountainCar-v0"),
    ],
)
def test_changes_that_the_benchmark_cannot_take_are_refused(local, changes, message):
    with pytest.raises(SetupError, match=message):
        local.simulation.describe(EnvironmentSpec(name="mountain-car", **changes))
