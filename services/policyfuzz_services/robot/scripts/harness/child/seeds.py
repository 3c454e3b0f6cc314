"""Seeds the random generators that a script leaves unseeded from its episode's seed."""

import random
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import numpy as np

from policyfuzz_services.robot.scripts.harness.child.imports import Imports, patch


class Seeds:
    """The generators to seed. One that the script seeds itself keeps its own sequence."""

    def __init__(self) -> None:
        self._seed = 0
        self._seeders: dict[str, Callable[[int], object]] = {}

    def install(self, imports: Imports) -> None:
        """Takes charge of Python's, NumPy's and torch's generators."""
        self._watch(random, "seed", random.seed)
        self._watch(np.random, "seed", np.random.seed)
        imports.after(
            "torch",
            lambda torch: self._watch(torch, "manual_seed", torch.default_generator.manual_seed),
        )
        make_generator = np.random.default_rng

        def default_rng(seed: Any = None) -> np.random.Generator:
            generator = make_generator(seed)
            if seed is None:
                place = len(self._seeders)
                self._add(f"generator {place}", partial(_seed_generator, generator, place))
            return generator

        patch(np.random, default_rng=default_rng)

    def reseed(self, seed: int) -> None:
        """Seeds all generators for an episode."""
        self._seed = int(np.random.SeedSequence(seed % 2**64).generate_state(1)[0])
        for seeder in self._seeders.values():
            seeder(self._seed)

    def _add(self, name: str, seeder: Callable[[int], object]) -> None:
        """Seeds a generator now, and again when an episode begins."""
        self._seeders[name] = seeder
        seeder(self._seed)

    def _watch(self, module: Any, name: str, seeder: Callable[[int], object]) -> None:
        """Adds a module's global generator, until the script calls the function `name`."""
        self._add(module.__name__, seeder)
        function = getattr(module, name)

        @wraps(function)
        def seed(*args: Any, **keywords: Any) -> Any:
            if all(value is None for value in (*args, *keywords.values())):
                return seeder(self._seed)
            self._seeders[module.__name__] = lambda _: None
            return function(*args, **keywords)

        setattr(module, name, seed)


def _seed_generator(generator: np.random.Generator, place: int, seed: int) -> None:
    """Restarts one of the generators that the script has made."""
    generator.bit_generator.state = np.random.PCG64([seed, place]).state
