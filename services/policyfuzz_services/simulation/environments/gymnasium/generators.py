"""Finds a random generator that an environment draws from, but that the seed does not reach.

Each episode has a new instance, so one that is seeded in a constructor repeats its draws in all.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import gymnasium
import numpy as np

from policyfuzz_services.domain.notices.environments import FIXED_GENERATOR
from policyfuzz_services.domain.spaces import TensorSpec
from policyfuzz_services.domain.summary import Finding
from policyfuzz_services.rollout.trial import random_action
from policyfuzz_services.simulation.environments.gymnasium import api
from policyfuzz_services.simulation.environments.gymnasium.factory import Env
from policyfuzz_services.simulation.environments.gymnasium.inputs import Start
from policyfuzz_services.simulation.shared_state import digest

_STEPS, _DEPTH = 5, 2


def examine_generators(
    make: Callable[[Start], Env], starts: list[Start], action: TensorSpec
) -> Iterator[Finding]:
    """`starts` have different seeds."""
    seeded, drawn_from = [], set[str]()
    for start in starts:
        with make(start) as env:
            made = _states(env)
            api.reset(env, start.seed, start.options)
            seeded.append(_states(env))
            rng = np.random.default_rng(0)
            # Whether it can take random actions is for others to report.
            with suppress(Exception):
                for _ in range(_STEPS if made else 0):
                    if any(env.step(random_action(action, None, rng)[0])[2:4]):
                        break
            drawn_from |= {name for name, state in _states(env).items() if state != made.get(name)}
        if not seeded[0]:
            return
    for name in sorted(drawn_from):
        if name in seeded[0] and all(states.get(name) == seeded[0][name] for states in seeded):
            yield Finding.of(f"generator {name}", FIXED_GENERATOR(generator=name))


def _states(value: Any, depth: int = _DEPTH) -> dict[str, object]:
    """The state of each generator among the attributes, apart from Gymnasium's own."""
    states: dict[str, object] = {}
    for name, part in getattr(value, "__dict__", {}).items():
        if isinstance(part, np.random.Generator | np.random.RandomState | random.Random):
            states |= {} if name == "_np_random" else {name: digest(part)}
        elif isinstance(part, gymnasium.Env) and isinstance(value, gymnasium.Wrapper):
            states |= _states(part, depth)
        elif depth and not callable(part) and not isinstance(part, type(random)):
            states |= {f"{name}.{key}": state for key, state in _states(part, depth - 1).items()}
    return states
