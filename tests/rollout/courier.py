"""An environment in which the agent's action decides how its episode goes and ends."""

import gymnasium
import numpy as np

RIDE, SWERVE, DELIVER, FINISH, GIVE_UP = range(5)


def named(name):
    return f"{__name__}:{name}"


def courier(requirement=None, **changes):
    """Ten steps of 0.1 s, with one input that the agents read."""
    return {
        "name": named("Courier"),
        "horizon": 10,
        "step_seconds": 0.1,
        "inputs": {"load": {"range": [0, 1], "option": "load"}},
        "crash": "terminated",
        **({"requirements": {"it": requirement}} if requirement else {}),
        **changes,
    }


class Courier(gymnasium.Env):
    """The observation is the load and the number of steps so far."""

    observation_space = gymnasium.spaces.Box(0, 1_000, (2,), np.float64)
    action_space = gymnasium.spaces.Discrete(5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.load, self.steps = (options or {}).get("load", 0.5), 0
        return np.array([self.load, 0]), {}

    def step(self, action):
        self.steps += 1
        info = {"swerve": float(action == SWERVE), "delivered": action == DELIVER}
        return np.array([self.load, self.steps]), 1.0, action == FINISH, action == GIVE_UP, info


class Forgetful(Courier):
    """Its reset reports the default load, whatever the attribute holds."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.array([0.5, 0.0]), {}


class Reporting(Courier):
    def __init__(self, success):
        self.success = success

    def step(self, action):
        observation, reward, _, truncated, info = super().step(action)
        return observation, reward, True, truncated, info | {"success": self.success}


class Filmed(Courier):
    metadata = {"render_fps": 10}  # noqa: RUF012 (as Gymnasium declares it)


class Fragile(Filmed):
    def step(self, action):
        if action != RIDE and self.steps:
            raise ValueError("once under way, it can only ride")
        return super().step(action)


class RepeatAction(gymnasium.Wrapper):
    def step(self, action):
        first = self.env.step(action)
        return first if first[2] or first[3] else self.env.step(action)


class SumRewards(gymnasium.Wrapper):
    def step(self, action):
        total = 0
        for _ in range(4):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total += reward
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info


def rides(observation):
    return RIDE


def delivers(observation):
    return DELIVER if observation[1] >= 3 else RIDE


def delivers_and_finishes(observation):
    return (RIDE, RIDE, DELIVER, FINISH)[int(observation[1])]


def delivers_light_loads(observation):
    return delivers(observation) if observation[0] < 0.8 else RIDE


def finishes_with_heavy_loads(observation):
    return delivers(observation) if observation[0] < 0.8 else FINISH


def gives_up_on_heavy_loads(observation):
    return delivers(observation) if observation[0] < 0.8 else GIVE_UP


def swerves_and_recovers(observation):
    """Swerves for one step, at a time that depends on the load."""
    return SWERVE if observation[1] == int(10 * observation[0]) else RIDE


def swerves_at_the_end(observation):
    return SWERVE if observation[1] >= 8 and observation[0] > 0.8 else RIDE


def never(observation, reward, terminated, truncated, info):
    return False
