"""What MountainCar and the walker share, and what a spec may change about them."""

from collections.abc import Mapping

from pydantic import JsonValue

from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.spaces import Coordinate, InputSpace
from policyfuzz_services.domain.spec import EnvironmentSpec

PUBLISHED_SETTINGS: dict[str, dict[str, JsonValue]] = {
    "mdpfuzz-gmm": {"fresh_below": 0.02},
    "seqdivfuzz": {"fresh_below": 0.02},
    "curefuzz": {"standardise": False, "return_weight": 0.1, "novel_above": 10, "far_above": 10},
}


def refuse_changes(spec: EnvironmentSpec, gymnasium_id: str) -> None:
    for key in ("arguments", "crash", "wrappers", "descriptor"):
        if getattr(spec, key):
            raise SetupError(
                f"The benchmark {spec.name!r} takes no {key!r}; "
                f"for that, use the Gymnasium id {gymnasium_id}."
            )


def with_ranges(
    space: InputSpace, spec: EnvironmentSpec, widest: Mapping[str, tuple[float, float]]
) -> InputSpace:
    """Applies the spec's ranges, each of which must lie within its entry in `widest`."""
    coordinates = {coordinate.name: coordinate for coordinate in space.coordinates}
    for name, change in spec.inputs.items():
        if name not in coordinates:
            raise SetupError(f"{spec.name!r} has no input {name!r}; {suggest(name, coordinates)}")
        if change.choices or change.targets:
            raise SetupError(f"The input {name!r} of {spec.name!r} takes only a range and a step.")
        (low, high), (least, most) = change.range, widest[name]
        old = coordinates[name]
        whole = old.kind != "real"
        if low < least or high > most or (whole and (low % 1 or high % 1)):
            raise SetupError(
                f"The range of {name!r} should be {'whole ' if whole else ''}numbers within "
                f"[{least:g}, {most:g}], not [{low:g}, {high:g}]."
            )
        if whole:
            labels = old.labels[int(low - least) : int(high - least) + 1]
            coordinates[name] = old.replace(low=low, high=high, frozen=low == high, labels=labels)
        else:
            coordinates[name] = Coordinate.real(name, low, high, change.step)
    return space.replace(coordinates=list(coordinates.values()))
