"""The functions that Python calls, which are compiled once and then kept on disk."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.simulation.environments.walker.mechanics import assembly, contacts
from policyfuzz_services.simulation.environments.walker.mechanics.constraints import solve
from policyfuzz_services.simulation.environments.walker.mechanics.contact_forces import CONSTRAINT
from policyfuzz_services.simulation.environments.walker.mechanics.distance import SIMPLEX
from policyfuzz_services.simulation.environments.walker.mechanics.impacts import resolve_impacts
from policyfuzz_services.simulation.environments.walker.mechanics.lanes import BLOCK, LANES
from policyfuzz_services.simulation.environments.walker.mechanics.plane import Real, Vector
from policyfuzz_services.simulation.environments.walker.mechanics.state import (
    BODIES,
    MOST_CONTACTS,
)


def workspace() -> tuple[Array, Array, Array]:
    return np.zeros(1, BLOCK), np.empty(LANES * MOST_CONTACTS, CONSTRAINT), np.zeros(1, SIMPLEX)


def _entry_points(version: str) -> tuple[Callable[..., Any], ...]:
    """Numba's cache overlooks changes in other files, but not those of a closure's variables."""

    def assemble(walkers: Array) -> str:
        for row in range(len(walkers)):
            assembly.assemble(walkers[row])
        return version

    def set_mass(bodies: Array, index: int, mass: Real, centre: Vector, inertia: Real) -> str:
        assembly.set_mass(bodies[index], mass, centre, inertia)
        return version

    def step(walkers: Array, rows: Array, blocks: Array, scratch: Array, simplices: Array) -> str:
        for start in range(0, len(rows), LANES):
            own = rows[start : start + LANES]
            for row in own:
                contacts.add_contacts(walkers[row])
                contacts.update_contacts(walkers[row])
            solve(walkers, own, blocks[0], scratch)
            for row in own:
                for index in range(BODIES):
                    contacts.renew_reach(walkers[row].bodies[index])
                contacts.add_contacts(walkers[row])
                resolve_impacts(walkers[row], blocks[0].bodies[0], scratch, simplices[0])
        return version

    cached: Any = numba.njit(cache=True, error_model="numpy")
    return cached(assemble), cached(set_mass), cached(step)


def _version() -> str:
    folder = Path(__file__).parent
    files = [*sorted(folder.glob("*.py")), folder.parent / "course.py"]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


assemble, set_mass, step = _entry_points(_version())
