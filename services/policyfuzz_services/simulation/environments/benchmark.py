"""What MountainCar and the walker share, and what a spec may change about them."""

from collections.abc import Callable, Mapping
from typing import Any

from pydantic import JsonValue

from policyfuzz_services.domain.environment import Episodes
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.input_space import InputSpace
from policyfuzz_services.domain.physics import Physics
from policyfuzz_services.domain.spaces import Spaces
from policyfuzz_services.domain.spec import EnvironmentSpec

PUBLISHED_SETTINGS: dict[str, dict[str, JsonValue]] = {
    "mdpfuzz-gmm": {"fresh_below": 0.02},
    "seqdivfuzz": {"fresh_below": 0.02},
    "curefuzz": {"standardise": False, "return_weight": 0.1, "novel_above": 10, "far_above": 10},
}
"""The strategies' settings in the published study, for both benchmarks."""


def refuse_gymnasium_settings(spec: EnvironmentSpec, gymnasium_id: str) -> None:
    """Raises `SetupError` if a benchmark's spec has a key that only Gymnasium environments take."""
    for key in ("arguments", "crash", "wrappers", "descriptor"):
        if getattr(spec, key):
            raise SetupError(
                f"The benchmark {spec.name!r} takes no {key!r}; "
                f"for that, use the Gymnasium id {gymnasium_id}."
            )


def with_ranges(
    space: InputSpace, spec: EnvironmentSpec, widest: Mapping[str, tuple[float, float]]
) -> InputSpace:
    """Returns the input space with the ranges that the spec declares.

    Each range must lie within its entry in `widest`.
    """
    coordinates = {coordinate.name: coordinate for coordinate in space.coordinates}
    for name, change in spec.inputs.items():
        if name not in coordinates:
            raise SetupError(f"{spec.name!r} has no input {name!r}; {suggest(name, coordinates)}")
        if change.choices or change.targets:
            raise SetupError(f"The input {name!r} of {spec.name!r} takes no choices and no target.")
        lowest, highest = widest[name]
        low, high = change.bounds
        if not change.range and lowest <= change.normal[0] <= highest:
            low, high = max(low, lowest), min(high, highest)
        old = coordinates[name]
        is_discrete = old.kind != "real"
        if low < lowest or high > highest or (is_discrete and (low % 1 or high % 1)):
            raise SetupError(
                f"The range of {name!r} should be {'whole ' if is_discrete else ''}numbers within "
                f"[{lowest:g}, {highest:g}], not [{low:g}, {high:g}]."
            )
        if is_discrete:
            labels = old.labels[int(low - lowest) : int(high - lowest) + 1]
            coordinates[name] = old.replace(low=low, high=high, frozen=low == high, labels=labels)
            if change.log or change.normal or change.nominal is not None:
                raise SetupError(f"The input {name!r} of {spec.name!r} takes only a range.")
        else:
            coordinates[name] = change.replace(range=[low, high], integer=False).coordinate(name)
    return space.replace(coordinates=list(coordinates.values()))


def start_drawn_episode(
    stock: Any, reset: Callable[[], Any], spaces: Spaces, prepare: Callable[[Physics], None]
) -> Episodes:
    """Starts one episode of Gymnasium's own environment `stock`, so that it can be filmed.

    The benchmarks cannot draw, but Gymnasium's environment takes the same course.
    """
    from policyfuzz_services.simulation.environments.gymnasium import episodes, physics, states

    prepare(physics.make_physics(stock))
    encoder = states.StateEncoder(spaces)
    return episodes.GymnasiumEpisodes([stock], [reset()], encoder, episodes.Stepper())
