"""Stronger kicks, pushes and biases than the set-up declares, for learning the risk.

A robot that rarely falls shows most of its weak directions and moments only under these. Their
tests count toward no rate, and a failure outside the declared ranges is never reported.
"""

from dataclasses import dataclass
from typing import Any

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.events import place_of
from policyfuzz_services.domain.input_space import Coordinate
from policyfuzz_services.domain.services import Simulation
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.jobs.scores import ScoreFunction
from policyfuzz_services.rollout.disturbances.declared import is_built_in_disturbance

STRETCHES = (1.7, 1.5, 1.3, 1.15)
"""The factor on the sizes in each round of the learning."""


@dataclass(frozen=True)
class Stretching:
    """The coordinates that may be stretched, and a function that scores cases beyond the ranges."""

    names: frozenset[str]
    score: ScoreFunction


def stretched_setup(
    manifest: Manifest, simulation: Simulation
) -> tuple[Manifest, frozenset[str]] | None:
    """Returns the manifest with its sizes' ranges stretched, and the names of their coordinates.

    The result is None if there is no such size, or if the environment refuses the wider ranges.
    """
    env, names = manifest.spec.env, set[str]()
    disturbances = dict(env.disturbances)
    for coordinate in filter(_is_signed_size, manifest.environment.input_space.coordinates):
        name, _, key = place_of(coordinate)
        if name not in disturbances or _reaches_user_code(disturbances[name].kind):
            continue
        declared: Any = disturbances[name].parameters.get(key)
        if isinstance(declared, dict) and all(
            isinstance(n, int | float) for n in declared["range"]
        ):
            assert coordinate.low is not None and coordinate.high is not None
            ends = [
                f * end for f in (1, max(STRETCHES)) for end in (coordinate.low, coordinate.high)
            ]
            wider = {key: declared | {"range": [min(ends), max(ends)]}}
            parameters = disturbances[name].parameters | wider
            disturbances[name] = disturbances[name].replace(parameters=parameters)
            names.add(coordinate.name)
    if not names:
        return None
    stretched = manifest.with_spec(env=env.replace(disturbances=disturbances))
    try:
        info = simulation.describe(stretched.spec.agent_env)
    except SetupError:
        return None
    return stretched.replace(environment=info), frozenset(names)


def _reaches_user_code(kind: str) -> bool:
    """Returns whether a kind hands its values to code whose limits only the declared range says."""
    return kind == "attribute" or not is_built_in_disturbance(kind)


def _is_signed_size(coordinate: Coordinate) -> bool:
    """Returns whether a coordinate is a disturbance's uniform amount along an axis, or about 0.

    A factor, a friction or a delay often has a cliff or a limit just beyond its range.
    """
    if not (coordinate.role == "disturbance" and coordinate.kind == "real"):
        return False
    is_signed = coordinate.name.endswith(("_x", "_y", "_z")) or coordinate.low == -(
        coordinate.high or 0
    )
    return is_signed and coordinate.is_uniform and coordinate.varies
