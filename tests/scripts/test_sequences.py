"""A sequence in a user's script, against a plain loop."""

import numpy as np
import pytest

from tests.scripts.test_environment import plain_walk, walker

__all__ = ["walker"]


@pytest.mark.slow
def test_commands_and_a_kick_after_them_are_those_of_a_plain_loop(walker):
    turn = {"range": [-0.5, 0.5]}
    disturbances = {
        "swerve": {"kind": "command", "times": 3, "turn": turn, "at": 4, "every": 8},
        "shove": {"kind": "kick", "velocity_y": 0.5, "after": "swerve", "gap": 5},
    }
    # Each event's turn and whether it occurs, and then whether the kick does.
    inputs = [[0.4, 1, 0.1, 0, -0.3, 1, 1]]
    robot = {"command": {"forward": 0.5}}
    results, _ = walker.run(inputs, disturbances=disturbances, robot=robot, step_timeout=60)
    turns = np.repeat([0, 0.4, -0.3], [4, 16, 20])
    actions, _ = plain_walk(walker, lambda step: (0.5, 0, turns[step]), kick_at=25)
    assert np.array_equal(results.trajectories.actions[1:], actions)
