"""Runs an environment's reset on a copy that ignores assignments.

The reset then computes its observation and its info from the attributes as they are now.
"""

import copy
import functools
import inspect
import random
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from policyfuzz_services.simulation.environments.gymnasium.attribute_paths import AttributePath
from policyfuzz_services.simulation.environments.gymnasium.sharing import has_finaliser
from policyfuzz_services.simulation.environments.gymnasium.values import same

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
# A loop that draws a start until it is a legal one would otherwise never end.
_MOST_IGNORED = 10_000
_FROZEN, _IGNORED = "_policyfuzz_frozen", "_policyfuzz_ignored"


def frozen_reset(
    core: Any, arguments: dict[str, Any], paths: Sequence[AttributePath]
) -> tuple[Any, dict[str, Any]] | None:
    """Returns None if the reset needs what cannot be copied, or changes a path in place."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        twin = _frozen_copy(core)
        accepted = inspect.signature(twin.reset).parameters
        takes_any = any(own.kind is own.VAR_KEYWORD for own in accepted.values())
        given = {key: value for key, value in arguments.items() if takes_any or key in accepted}
        observation, info = twin.reset(**given)
        held = all(same(path.get(twin), path.get(core)) for path in paths)
        return (observation, info) if held else None
    except Exception:
        # The real reset has just worked, so this says only that the copy is no use.
        return None
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _frozen_copy(core: Any) -> Any:
    twin: Any = object.__new__(_ignoring(type(core)))  # type: ignore[arg-type]
    copies, memo = vars(twin), {id(core): twin}
    for name, value in vars(core).items():
        if name != "reset" and not has_finaliser(value):
            with suppress(Exception):
                copies[name] = copy.deepcopy(value, memo)
    # The reset seeds its generators anew, and draws the noise of its observation from them.
    frozen = {name for name, value in copies.items() if not isinstance(value, _GENERATORS)}
    copies.update({_FROZEN: frozen, _IGNORED: 0})
    return twin


@functools.cache
def _ignoring(kind: Any) -> type:
    def assign(self: Any, name: str, value: Any) -> None:
        if name not in vars(self)[_FROZEN]:
            kind.__setattr__(self, name, value)
            return
        vars(self)[_IGNORED] += 1
        if vars(self)[_IGNORED] > _MOST_IGNORED:
            raise RuntimeError("The reset waits for an assignment.")

    return type(kind.__name__, (kind,), {"__setattr__": assign, "__del__": lambda _: None})
