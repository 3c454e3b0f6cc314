"""Carries the Gymnasium ids that a script or a notebook has registered over to its workers."""

import inspect
import pickle
import sys
import warnings
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from policyfuzz_services.domain.errors import SetupError, describe

_MAIN = "__main__"


@dataclass(frozen=True)
class Registrations:
    """Gymnasium's registry as the parent process has it, in a form that can be sent."""

    pickled: dict[str, bytes] = field(default_factory=dict)
    """Each id's spec, with the objects of the main module that it names."""
    failures: dict[str, str] = field(default_factory=dict)
    """Why each of the other ids cannot be pickled."""
    protected: set[str] = field(default_factory=set)
    """The ids that stay as they are when a worker imports one of `modules`."""
    modules: frozenset[str] = frozenset()
    """The modules that the parent has imported."""


_received: list[Registrations] = []


def collect() -> Registrations:
    """Returns this process's Gymnasium registrations.

    Each id is pickled separately, so that one that cannot be pickled leaves the others usable.
    """
    registrations = Registrations(modules=frozenset(sys.modules) - {_MAIN})
    for env_id, spec in getattr(sys.modules.get("gymnasium"), "registry", {}).items():
        targets = [spec.entry_point, *(wrapper.entry_point for wrapper in spec.additional_wrappers)]
        # A worker has another main module, so what is named there must go too.
        names = [t.partition(":")[2] for t in targets if str(t).startswith(f"{_MAIN}:")]
        try:
            main_objects = {name: getattr(sys.modules[_MAIN], name) for name in names}
            registrations.pickled[env_id] = cloudpickle.dumps((spec, main_objects))
        except Exception as error:
            registrations.failures[env_id] = describe(error)
        is_from_main = names or getattr(targets[0], "__module__", "") == _MAIN
        if is_from_main or env_id in registrations.pickled:
            registrations.protected.add(env_id)
    return registrations


def receive(registrations: Registrations) -> None:
    """Keeps the parent's registrations in a worker until `install` is called.

    They wait, since the built-in environments need no Gymnasium.
    """
    if registrations.pickled or registrations.failures:
        _received.append(registrations)


def install() -> None:
    """Puts the registrations that this worker has received into Gymnasium's registry, once."""
    if not _received:
        return
    import gymnasium
    from gymnasium.envs import registration

    sent = _received.pop()
    warnings.filterwarnings("ignore", ".*Overriding environment")
    registry = _Registry(gymnasium.registry, sent)
    gymnasium.registry = gymnasium.envs.registry = registration.registry = registry
    for env_id, data in sent.pickled.items():
        try:
            registry[env_id], main_objects = pickle.loads(data)
            vars(sys.modules[_MAIN]).update(main_objects)
        except Exception as error:
            sent.failures[env_id] = describe(error)
            sent.protected.discard(env_id)
    for env_id, cause in sent.failures.items():
        registry[env_id] = registration.EnvSpec(env_id, _refusing_factory(env_id, cause))


class _Registry(dict[str, Any]):
    """Gymnasium's registry in a worker, which protects the ids that the parent has sent.

    A module registers its ids again when the worker imports it, which would undo later changes.
    """

    def __init__(self, specs: dict[str, Any], sent: Registrations) -> None:
        super().__init__(specs)
        self._sent = sent

    def __setitem__(self, env_id: str, spec: Any) -> None:
        """Registers an id, unless a module that the parent had imported overwrites a sent id."""
        frame = inspect.currentframe()
        while frame and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        is_repeated = frame and frame.f_globals.get("__name__") in self._sent.modules
        if not (is_repeated and env_id in self._sent.protected and env_id in self):
            super().__setitem__(env_id, spec)


def _refusing_factory(env_id: str, cause: str) -> Any:
    """Returns an entry point that raises an error saying why the id could not be sent."""

    def refuse(**_: Any) -> None:
        """Raises `SetupError`, saying why the environment cannot be sent to the workers."""
        raise SetupError(
            f"The environment {env_id!r} cannot be sent to the workers ({cause}); define it in a "
            "module, or make what it holds inside its constructor."
        )

    return refuse
