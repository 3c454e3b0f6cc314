"""Turns the coordinates that a spec declares into an input space, and an input into a start."""

import copy
import functools
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.spaces import SEED, InputSpace
from policyfuzz_services.domain.spec import INPUT_TARGETS, InputSpec
from policyfuzz_services.simulation.environments.gymnasium import initial_state
from policyfuzz_services.simulation.environments.gymnasium.attribute_paths import AttributePath
from policyfuzz_services.simulation.environments.gymnasium.factory import Env
from policyfuzz_services.simulation.environments.gymnasium.first_observation import (
    Change,
    FirstObservation,
    Reset,
)
from policyfuzz_services.simulation.environments.gymnasium.observers import recording
from policyfuzz_services.simulation.environments.gymnasium.path_syntax import parse_path
from policyfuzz_services.simulation.environments.gymnasium.physics import uses_mujoco
from policyfuzz_services.simulation.environments.gymnasium.sharing import SharedObjects


@dataclass(frozen=True)
class Start:
    """Everything that one case sets."""

    seed: int
    arguments: dict[str, Any]
    options: dict[str, Any]
    attributes: dict[str, Any]
    state: dict[str, Any]
    shared_before: SharedObjects = field(default_factory=SharedObjects)
    shared_after: SharedObjects = field(default_factory=SharedObjects)
    """Apart, since the first reset may load what later episodes share."""

    def install(self, env: Env) -> None:
        """Makes the next reset apply the attributes and the state.

        It hooks the innermost reset: on a wrapper, setting them would do nothing, and frame stacks
        must fill from the changed start.
        """
        if not (self.attributes or self.state):
            return
        core = env.unwrapped
        own_reset, was_hooked = core.reset, "reset" in vars(core)

        # Gymnasium's checker reads the signature.
        @functools.wraps(own_reset)
        def reset(**arguments: Any) -> Reset:
            if was_hooked:
                vars(core)["reset"] = own_reset
            else:
                del core.reset
            # Before, for attributes that the reset reads; after, for those that it overwrites.
            self._set_before(core)
            with recording(core) as recorded:
                first = own_reset(**arguments)
            if not (changes := self._changes(core)):
                return first
            observation = FirstObservation(core, arguments, first, recorded, changes)
            self._set_after(core, changes)
            return observation.rebuilt()

        core.reset = reset  # type: ignore[method-assign]

    def _set_before(self, core: Env) -> None:
        for text, value in self.attributes.items():
            if not hasattr(core, text) and _is_optional(type(core), text):
                setattr(core, text, copy.deepcopy(value))
            # The reset may yet create it. If it does not, the error comes afterwards.
            with suppress(SetupError):
                unshare = functools.partial(self.shared_before.unshare, core)
                AttributePath(text).set(core, value, unshare)
        _set_constants(core, self.attributes)

    def _changes(self, core: Env) -> list[Change]:
        attributes = [(AttributePath(text), value) for text, value in self.attributes.items()]
        state = [(initial_state.state_path(core, at), value) for at, value in self.state.items()]
        changes = [Change(path, v, False) for path, v in attributes if not path.holds(core, v)]
        return changes + [Change(path, value, True) for path, value in state]

    def _set_after(self, core: Env, changes: list[Change]) -> None:
        if self.state:
            initial_state.detach_state(core)
        for change in changes:
            path = change.path
            if change.is_state or path.steps[0].text in initial_state.STATE_NAMES:
                initial_state.refuse_fraction(core, path, change.value)
            if change.is_state and initial_state.is_own(core, path):
                path.set(core, change.value)
            else:
                path.set(core, change.value, functools.partial(self.shared_after.unshare, core))
        is_reshaped = _set_constants(core, [change.path.text for change in changes])
        if is_reshaped or any(change.path.steps[0].text == "data" for change in changes):
            initial_state.update_derived(core)


class Inputs:
    def __init__(self, declared: dict[str, InputSpec]) -> None:
        self._declared = declared
        for name, spec in declared.items():
            if not spec.targets:
                raise SetupError(
                    f"The input {name!r} should say where it takes effect, with one of "
                    f"{', '.join(INPUT_TARGETS)}, such as `attribute: {name}`."
                )
            if path := spec.attribute or spec.state:
                parse_path(path)
        self._shared = SharedObjects(), SharedObjects()
        coordinates = [spec.coordinate(name) for name, spec in declared.items()]
        self.space = InputSpace(coordinates=coordinates or [SEED])

    def start(self, values: Array, env_seed: int) -> Start:
        if not self._declared:
            return Start(int(values[0]), {}, {}, {}, {})
        by_target: dict[str, dict[str, Any]] = defaultdict(dict)
        for spec, value in zip(self._declared.values(), values.tolist(), strict=True):
            ((target, place),) = spec.targets.items()
            by_target[target][place] = copy.deepcopy(spec.value(value))
        return Start(
            seed=env_seed,
            arguments=by_target["argument"],
            options=by_target["option"],
            attributes=by_target["attribute"],
            state=by_target["state"],
            shared_before=self._shared[0],
            shared_after=self._shared[1],
        )


def _set_constants(core: Any, paths: Iterable[str]) -> bool:
    """Has MuJoCo derive its constants again if the paths call for it. Returns whether they do."""
    if not uses_mujoco(core):
        return False
    from policyfuzz_services.simulation.physics import mujoco_constants

    if is_needed := any(map(mujoco_constants.needs_constants, paths)):
        mujoco_constants.set_constants(core.model)
    return is_needed


def _is_optional(kind: type, name: str) -> bool:
    """Whether a method looks the attribute up by its name, as in `getattr(self, "wind", 0)`."""
    codes = (getattr(own, "__code__", None) for cls in kind.__mro__ for own in vars(cls).values())
    return any(
        name in code.co_consts and {"getattr", "hasattr"} & set(code.co_names)
        for code in codes
        if code
    )
