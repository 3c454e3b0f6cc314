import numpy as np
import pytest
from gymnasium import spaces

from policyfuzz_services.domain.gym_compat import spaces_from_gymnasium
from policyfuzz_services.domain.spaces import ACTION_MASK
from policyfuzz_services.rollout.pipeline import ActionNoiseStage


def with_noise(action, noise, rows, mask=None):
    described = spaces_from_gymnasium(spaces.Discrete(1), action, mask is not None)
    stage = ActionNoiseStage(described, np.arange(4_000, dtype=np.uint64), noise)
    stage.observe(rows, {ACTION_MASK: mask} if mask else {})
    return stage.act(rows, np.zeros((len(rows), *action.shape), action.dtype))


@pytest.mark.parametrize(
    ("action", "mask", "changed"),
    [
        (spaces.Discrete(4), None, 0.15),
        (spaces.Discrete(4), [True, False, False, True], 0.1),
        (spaces.MultiDiscrete([2, 2]), None, 0.1),
        (spaces.MultiBinary(3), None, 0.1),
    ],
)
def test_a_discrete_action_is_now_and_then_a_random_legal_one(action, mask, changed):
    actions = with_noise(action, 0.2, np.arange(4_000), mask)
    assert np.mean(actions != 0) == pytest.approx(changed, abs=0.02)
    assert not mask or set(actions.tolist()) == {0, 3}


def test_noise_on_a_real_action_scales_with_its_range_and_not_with_the_batch():
    box = spaces.Box(np.float32([-1, -50, 0]), np.float32([1, 50, 1]))
    actions = with_noise(box, 0.01, np.arange(4_000))
    assert actions[:, :2].std(axis=0) == pytest.approx([0.02, 1], rel=0.05)
    assert actions[:, 2].min() == 0
    assert (with_noise(box, 0.01, np.array([7, 9])) == actions[[7, 9]]).all()
