"""Environments that bend Gymnasium's API, share state, or misbehave in their process."""

import ctypes
import os
import random
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


def named(name):
    """Returns the FILE:NAME by which a spec names an object of this module."""
    return f"{__file__}:{name}"


def spec(name, crash="terminated", horizon=20, **more):
    """Returns the spec of one of this module's environments."""
    return {"name": named(name), "horizon": horizon, "crash": crash, **more}


def steer(observation):
    return int(observation[0] < 0)


def plain_return(env, seed, horizon=20):
    """Returns the return of `steer` in a plain Gymnasium loop, to compare rollouts with."""
    observation, _ = env.reset(seed=seed)
    total = 0.0
    for _ in range(horizon):
        action = np.int64(steer(np.ravel(observation)))
        observation, reward, terminated, *_ = env.step(action)
        total += float(np.ravel(reward)[0])
        if np.any(terminated):
            break
    return total


class Boat(gymnasium.Env):
    """Drifts off its course, and is lost at 1.5."""

    observation_space = spaces.Box(-9, 9, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.offset = (options or {}).get("start", self.np_random.uniform(-1, 1))
        self.begin(seed)
        return np.float32([self.offset]), {}

    def begin(self, seed):
        pass

    def wind(self):
        return 0.0

    def step(self, action):
        self.offset += (0.05 if action else -0.05) + self.wind()
        return np.float32([self.offset]), -abs(self.offset), abs(self.offset) > 1.5, False, {}


class NumpyGusts(Boat):
    def begin(self, seed):
        np.random.seed(seed)

    def wind(self):
        return np.random.normal(0, 0.1)


class PythonGusts(Boat):
    def begin(self, seed):
        random.seed(seed)

    def wind(self):
        return random.gauss(0, 0.1)


class ClassGusts(Boat):
    """Only the seed 77 stirs the shared weather, so no small trial would see an effect."""

    strength = 0.0

    def begin(self, seed):
        ClassGusts.strength = 0.2 * (seed == 77)

    def wind(self):
        return ClassGusts.strength


class NativeGusts(Boat):
    """Its generator is the C library's, where no Python code can see it."""

    def begin(self, seed):
        ctypes.CDLL(None).srand(seed)

    def wind(self):
        return 0.3 * (ctypes.CDLL(None).rand() % 300 == 0)


CHARTS = {}


class Charted(Boat):
    def begin(self, seed):
        CHARTS.setdefault("sea", "calm")


class SeedOnly(Boat):
    def reset(self, seed=None):
        return super().reset(seed=seed)[0], None


class Arrays(Boat):
    def step(self, action):
        observation, reward, terminated, _, info = super().step(action.item())
        if self.offset > 0:
            return observation[None], np.array([reward]), np.array([terminated]), [False], info
        return observation[0], reward, terminated, False, info


class NoSeed(Boat):
    def reset(self):
        return np.zeros(1, np.float32)


class BareReset(Boat):
    def reset(self, **given):
        return super().reset(**given)[0]


class FourValues(Boat):
    def step(self, action):
        return super().step(action)[:4]


class Misshapen(Boat):
    def step(self, action):
        return np.zeros(2), *super().step(action)[1:]


class Labelled(Boat):
    def step(self, action):
        *step, _ = super().step(action)
        return *step, {"grounded": False, "depth": self.offset}


class Sparse(Boat):
    """Sets its key only when that is true, which is seldom."""

    def step(self, action):
        *step, _ = super().step(action)
        return *step, {"grounded": True} if self.offset > 1.2 else {}


def margin(observation, *_):
    return 1.5 - abs(observation[0])


def count(observation, *_):
    return int(observation[0] > 0.5) * 2


def faulty_rule(*_):
    raise KeyError("depth")


class Logged(Boat):
    """Notes each process that makes it, and then does as told."""

    def __init__(self, log, act=""):
        with Path(log).open("a") as file:
            print(os.getpid(), file=file)
        if act == "exit":
            sys.exit()
        if act == "abort":
            os._exit(0)
        if act == "hang":
            time.sleep(600)
        if act == "linger":
            threading.Thread(target=time.sleep, args=[600]).start()
            ctypes.CDLL(None).printf(b"the simulator greets you\n")
            ctypes.CDLL(None).fflush(None)


class Launching(Boat):
    """Starts a simulator that leaves its parent and its session, and may then hang for good."""

    def __init__(self, log, hangs=False):
        self.log, self.hangs = Path(log), hangs

    def begin(self, seed):
        if not self.log.exists():
            start = "import subprocess as s; print(s.Popen(['sleep', '600'], stdout=-3).pid)"
            ran = subprocess.run(
                [sys.executable, "-c", start], stdout=subprocess.PIPE, start_new_session=True
            )
            self.log.write_text(f"{os.getpid()} {int(ran.stdout)}\n")
        if self.hangs:
            # This keeps the interpreter's lock, so no thread of the process can run.
            ctypes.PyDLL(None).sleep(600)


class Poisoning(Boat):
    """The seed 3 breaks it, and from then on every episode in that process."""

    def begin(self, seed):
        if seed == 3:
            os.environ["BOAT_BROKEN"] = "1"
        if "BOAT_BROKEN" in os.environ:
            raise RuntimeError("the hull is cracked")


CARGO = []


class Leaking(Logged):
    def begin(self, seed):
        CARGO.append(np.ones(100 << 20, np.uint8))


class OwnGenerator(Boat):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def wind(self):
        return self.rng.normal(0, 0.1)


class ReseededGenerator(OwnGenerator):
    def begin(self, seed):
        self.rng = np.random.default_rng(seed)


class Configured(Boat):
    def __init__(self, config):
        self.gale = config.pop("gale", 0.0)

    def wind(self):
        return self.gale


class Reporting(Boat):
    obstacle = "pier"

    def step(self, action):
        *step, _ = super().step(action)
        info = {"status": {"grounded": step[2]}}
        if self.offset > 8:
            info[f"hit_{self.obstacle}"] = True
        return *step, info
