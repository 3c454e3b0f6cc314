"""What a policy in Python may return."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from policyfuzz_services.agent.function_policy import FunctionPolicy
from policyfuzz_services.domain.errors import EpisodeError, SetupError
from policyfuzz_services.domain.gym_compat import spaces_from_gymnasium
from policyfuzz_services.domain.services import PolicyStart
from policyfuzz_services.domain.spec import PolicySpec
from tests.support.policies import act

CHOICE, PEDALS = spaces.Discrete(3), spaces.Box(-1, 1, (2,))


def actions(function, action):
    described = spaces_from_gymnasium(PEDALS, action)
    start = PolicyStart(policy=PolicySpec(policy=""), spaces=described, seeds=np.zeros(2))
    return act(FunctionPolicy(function).open(start), np.eye(2)).tolist()


@pytest.mark.parametrize(
    "function",
    [
        lambda o: (np.array(o.argmax()), None),
        lambda o: (o.argmax(), (np.zeros(4), np.zeros(4))),
        lambda o: np.array([o.argmax()]),
        lambda o: torch.tensor(o).argmax(),
        lambda o: [1] if o[1] else 0,
    ],
)
def test_a_choice_may_come_in_a_pair_an_array_or_a_tensor(function):
    assert actions(function, CHOICE) == [0, 1]


@pytest.mark.parametrize(
    "function",
    [lambda o: tuple(o), lambda o: (o, None), lambda o: torch.tensor(o[None], requires_grad=True)],
)
def test_two_numbers_are_told_from_an_action_with_its_state(function):
    assert actions(function, PEDALS) == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda o: "left", SetupError, "returned the str 'left'"),
        (lambda o: (0, 1), SetupError, "returned the tuple"),
        (lambda o: None, EpisodeError, "returned None"),
        (lambda o: (np.nan, None), EpisodeError, "returned NaN"),
        (lambda o: o[5], EpisodeError, "raised IndexError"),
    ],
)
def test_a_wrong_value_is_not_called_an_exception(function, error, message):
    with pytest.raises(error, match=f"^The policy {message}"):
        actions(function, CHOICE)
