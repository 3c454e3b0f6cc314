"""highway-env with its traffic as arguments, and two rule-based drivers."""

import gymnasium
import highway_env

gymnasium.register_envs(highway_env)

FASTER, SLOWER = 3, 4


def make_highway(density, lanes, render_mode=None):
    config = {"vehicles_density": density, "lanes_count": lanes, "vehicles_count": 6}
    return gymnasium.make("highway-fast-v0", config=config, render_mode=render_mode)


def tailgater(observation):
    """Each row after the first is another car: present, then x and y in shares of their range."""
    ahead = [x for present, x, y, *_ in observation[1:] if present and x > 0 and abs(y) < 0.1]
    return SLOWER if ahead and min(ahead) < 0.08 else FASTER


def dawdler(observation):
    return SLOWER
