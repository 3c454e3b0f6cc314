"""Finds a kind of disturbance by its name."""

from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.rollout.disturbances.base import Disturbance
from policyfuzz_services.runtime.plugins import find, registered

_GROUP = "policyfuzz.disturbances"
_BUILT_IN = {
    kind: f"{__package__}.{module}:{kind.title().replace('_', '')}"
    for module, kinds in {
        "distortions": ("observation_noise", "action_noise", "observation_bias", "action_scale"),
        "delays": ("observation_delay", "action_delay", "observation_dropout", "action_dropout"),
        "physical": (
            *("attribute", "push", "kick", "friction", "mass"),
            *("motor_strength", "damping", "slope"),
        ),
        "robot": ("command", "rough_ground", "steps"),
    }.items()
    for kind in kinds
}


def is_built_in_kind(name: str) -> bool:
    return name in _BUILT_IN


def find_kind(name: str) -> type[Disturbance]:
    entry = find(name, _GROUP, _BUILT_IN)
    if entry is None:
        raise SetupError(f"There is no such kind; {suggest(name, registered(_GROUP, _BUILT_IN))}")
    kind = entry.load()
    if not (isinstance(kind, type) and issubclass(kind, Disturbance)):
        raise SetupError(f"Its plug-in {entry.value} should be a subclass of Disturbance.")
    return kind
