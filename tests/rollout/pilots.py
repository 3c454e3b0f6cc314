"""Policies whose every action depends on what they see."""

import numpy as np


def hop(observation):
    return np.clip(-3 * observation[2:5] - 0.2 * observation[8:11] + observation[5], -1, 1).astype(
        np.float32
    )


def crawl(observation):
    return np.sin(3 * observation[5:13] + observation[13]).astype(np.float32)


def sway(observation):
    """Drives Hopper or Ant by all of its positions and velocities."""
    seen, motors = observation[:27], 3 if len(observation) == 11 else 8
    weights = np.sin(np.outer(np.arange(1, motors + 1), np.arange(1, len(seen) + 1)))
    return np.tanh(0.3 * weights @ seen).astype(np.float32)


def balance(observation):
    return int(observation[2] + 0.5 * observation[3] > 0)


def swing(observation):
    return 2 * int(observation[1] >= 0)


def land(observation):
    return np.clip([-3 * observation[3] - 0.3, 4 * observation[4] + observation[2]], -1, 1).astype(
        np.float32
    )


def stride(observation):
    return np.sin(9 * observation[[4, 6, 9, 11]] + observation[2]).astype(np.float32)
