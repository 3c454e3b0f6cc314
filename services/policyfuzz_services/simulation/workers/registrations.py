"""Takes the Gymnasium ids that a script or a notebook has registered to its workers."""

import dataclasses
import functools
import logging
import pickle
import sys
import warnings

import cloudpickle

_MAIN = "__main__:"
_log = logging.getLogger(__name__)
_offered: dict[str, bytes] = {}


def collect() -> dict[str, bytes]:
    """Pickles each on its own, so that one that cannot travel leaves the others usable."""
    pickled = {}
    for env_id, spec in getattr(sys.modules.get("gymnasium"), "registry", {}).items():
        try:
            target = spec.entry_point
            if isinstance(target, str) and target.startswith(_MAIN):
                # A worker has another main module, so the class itself must go.
                path = target.removeprefix(_MAIN).split(".")
                target = functools.reduce(getattr, path, sys.modules["__main__"])
            pickled[env_id] = cloudpickle.dumps(dataclasses.replace(spec, entry_point=target))
        except Exception as error:
            _log.debug("The id %s cannot be sent to the workers", env_id, exc_info=error)
    return pickled


def offer(pickled: dict[str, bytes]) -> None:
    """In a worker. They wait for `install`, since the built-in environments need no Gymnasium."""
    _offered.update(pickled)


def install() -> None:
    import gymnasium

    if _offered:
        # Importing an environment's package registers its ids once more.
        warnings.filterwarnings("ignore", ".*Overriding environment")
    while _offered:
        env_id, data = _offered.popitem()
        try:
            gymnasium.registry[env_id] = pickle.loads(data)
        except Exception as error:
            _log.debug("The id %s cannot be registered in a worker", env_id, exc_info=error)
