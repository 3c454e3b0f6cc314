"""Gymnasium's MuJoCo tasks: changed models, and simulations that blow up."""

import gymnasium
import mujoco
import numpy as np
import pytest

from policyfuzz_services.agent.conversion.convert import function_bundle
from policyfuzz_services.domain.errors import EpisodeError
from policyfuzz_services.domain.records import Cases, Outcome
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.rollout.runner import Runner
from tests.support.services import rollout

STEPS = 25
STIFF = {"stiff": {"kind": "damping", "scale": {"range": [1, 1e4]}}}
STEADY = {"name": "Hopper-v5", "horizon": STEPS, "arguments": {"terminate_when_unhealthy": False}}
STEADY["requirements"] = {"any": "always(time >= 0)"}


def lean(observation):
    return np.array([0.3, -0.2, 0.4], np.float32)


def plain_loop(change):
    """Returns the last observation, and whether MuJoCo has warned."""
    with gymnasium.make("Hopper-v5", terminate_when_unhealthy=False) as env:
        model, data = env.unwrapped.model, env.unwrapped.data
        change(model)
        mujoco.mj_setConst(model, mujoco.MjData(model))
        observation, _ = env.reset(seed=0)
        for _ in range(STEPS):
            observation = env.step(lean(observation))[0]
        return observation, data.warning.number.any()


@pytest.fixture
def policy(local):
    return local.stored(function_bundle(f"{__name__}:lean"))


@pytest.mark.slow
@pytest.mark.parametrize("as_input", [False, True])
@pytest.mark.parametrize(("field", "index"), [("geom_size", (4, 0)), ("body_mass", (4,))])
def test_a_changed_model_has_its_constants_set(local, policy, field, index, as_input):
    path = f"model.{field}{''.join(f'[{i}]' for i in index)}"
    value = {"range": [0.2, 0.4]}
    if as_input:
        keys = {"inputs": {"it": {"attribute": path, **value}}}
    else:
        keys = {"disturbances": {"it": {"kind": "attribute", "path": path, "value": value}}}
    results = rollout(local, STEADY | keys, policy, Cases.of(np.array([[0.3]])))
    expected, _ = plain_loop(lambda model: getattr(model, field).__setitem__(index, 0.3))
    np.testing.assert_allclose(results.final_states[0], expected, atol=1e-5)


def test_a_slippery_floor_is_not_masked_by_the_foot(local, policy):
    ice = {"kind": "friction", "value": {"range": [0, 3]}, "only": "floor"}
    env = STEADY | {"disturbances": {"ice": ice}}
    results = rollout(local, env, policy, Cases.of(np.array([[0.02]])))
    expected, _ = plain_loop(lambda model: model.geom_friction[:, 0].fill(0.02))
    np.testing.assert_allclose(results.final_states[0], expected, atol=1e-5)
    assert local.simulation.describe(EnvironmentSpec(**env)).input_space.coordinates[0].nominal == 2


@pytest.mark.parametrize(("name", "expected"), [("Hopper-v5", [True]), ("InvertedPendulum-v5", [])])
def test_a_slope_that_an_imu_would_show_blocks_a_pass(local, name, expected):
    env = EnvironmentSpec(name=name, disturbances={"hill": {"kind": "slope", "degrees": 3}})
    notices = [notice for finding in local.simulation.examine(env) for notice in finding.notices]
    assert [notice.is_blocking for notice in notices if notice.code == "slope-unseen"] == expected


def test_exactly_the_episodes_that_mujoco_calls_unstable_are_errors(services, capfd):
    policy, scales = services.stored(function_bundle(f"{__name__}:lean")), [1, 9e3, 20, 900, 3, 5e3]
    cases, env = Cases.of(np.array(scales, float)[:, None]), STEADY | {"disturbances": STIFF}
    results = rollout(services, env, policy, cases, trajectories="all")
    expected = [plain_loop(lambda model, s=s: model.dof_damping.__imul__(s)) for s in scales]
    warned = np.array([has_warned for _, has_warned in expected])
    assert 0 < warned.sum() < len(scales)
    np.testing.assert_array_equal(results.outcomes, np.where(warned, Outcome.ERROR, Outcome.PASS))
    np.testing.assert_array_equal(results.trajectories.lengths, np.where(warned, 0, STEPS + 1))
    for row in np.flatnonzero(~warned):
        np.testing.assert_allclose(results.final_states[row], expected[row][0], atol=1e-5)
    assert "WARNING" not in "".join(capfd.readouterr())
    with Runner(services.simulation, 1) as runner, pytest.raises(EpisodeError, match="9000"):
        runner.run(EnvironmentSpec(**env), policy, cases, stop_on_error=True)
