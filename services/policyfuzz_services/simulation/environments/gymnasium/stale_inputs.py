"""Finds an attribute whose new value the observations show only from the first step on."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.notices.environments import STALE_FIRST_OBSERVATION
from policyfuzz_services.domain.spaces import Spaces
from policyfuzz_services.domain.spec import InputSpec
from policyfuzz_services.domain.summary import Finding
from policyfuzz_services.rollout.trial import idle_action
from policyfuzz_services.simulation.environments.gymnasium import api
from policyfuzz_services.simulation.environments.gymnasium.attribute_paths import AttributePath
from policyfuzz_services.simulation.environments.gymnasium.factory import Env
from policyfuzz_services.simulation.environments.gymnasium.inputs import Start
from policyfuzz_services.simulation.environments.gymnasium.observers import numbers_of


def examine_first_observation(
    make: Callable[[Start], Env],
    starts: list[Start],
    inputs: Mapping[str, InputSpec],
    spaces: Spaces,
) -> Iterator[Finding]:
    """Tests the attributes that are set to real numbers, which no element equals by chance."""
    paths = {
        name: spec.attribute
        for name, spec in inputs.items()
        if spec.attribute and not (spec.choices or spec.integer)
    }
    if not paths:
        return
    stale = []
    # Whether the environment can take these steps is for others to report.
    with suppress(Exception):
        seen = [_first_two(make, start, idle_action(spaces)[0]) for start in starts]
        with make(replace(starts[0], attributes={})) as env:
            api.reset(env, starts[0].seed, starts[0].options)
            for name, path in paths.items():
                old = np.float32(AttributePath(path).get(env.unwrapped))
                news = [np.float32(start.attributes[path]) for start in starts]
                each = [(a == old) & (b == new) for (a, b), new in zip(seen, news, strict=True)]
                if len(set(news)) > 1 and np.all(each, axis=0).any():
                    stale.append(name)
    for name in stale:
        yield Finding.of(f"first observation of {name}", STALE_FIRST_OBSERVATION(input=name))


def _first_two(make: Callable[[Start], Env], start: Start, action: Any) -> tuple[Array, Array]:
    """Returns the flattened observations after the reset and after one step."""
    with make(start) as env:
        first = numbers_of(api.reset(env, start.seed, start.options)[0])
        second = numbers_of(env.step(action)[0])
    return first, second
