"""Reads and sets what a path of attributes, indices and keys leads to."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from policyfuzz_services.domain.errors import SetupError, describe, suggest
from policyfuzz_services.simulation.environments.gymnasium.path_syntax import Step, parse_path
from policyfuzz_services.simulation.environments.gymnasium.values import (
    MisfitError,
    as_declared,
    fitted,
    is_sequence,
    same,
    tuple_like,
)

Steps = tuple[Step, ...]


class AttributePath:
    """It creates nothing: a name, key or index that is not there is a `SetupError`."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.steps = parse_path(text)

    def get(self, root: Any) -> Any:
        with self._explained("find"):
            return _read(root, self.steps)

    def holds(self, root: Any, value: Any) -> bool:
        with self._explained(f"set {value!r:.40} as"):
            current = _read(root, self.steps)
            return same(current, fitted(value, current))

    def set(self, root: Any, value: Any, unshare: Callable[[Any], Any] = lambda own: own) -> None:
        """`unshare` is given each object on the way, and returns it or a copy to change instead."""
        with self._explained(f"set {value!r:.40} as"):
            _assign(root, self.steps, value, unshare)

    def restore(self, root: Any, value: Any) -> None:
        """Puts back what `get` gave before `set`."""
        self.set(root, as_declared(value))

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        start = f"Cannot {action} {self.text!r:.80}"
        try:
            yield
        except _MissingError as error:
            raise SetupError(f"{start}: {error}") from error
        except MisfitError as error:
            raise SetupError(f"{start}, which {error}.") from error
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise SetupError(
                f"{start} ({describe(error)}); name something that the environment lets you change."
            ) from error


class _MissingError(Exception):
    pass


@dataclass(frozen=True)
class _Slot:
    """An attribute or an item of one object."""

    owner: Any
    key: Any
    is_attribute: bool = False

    def get(self) -> Any:
        return getattr(self.owner, self.key) if self.is_attribute else self.owner[self.key]

    def put(self, value: Any) -> Any:
        """Returns the owner, or a changed copy that has to take its place."""
        owner = self.owner
        if isinstance(owner, tuple):
            items = list(owner)
            items[self.owner._fields.index(self.key) if self.is_attribute else self.key] = value
            return tuple_like(owner, items)
        if _is_frozen(owner):
            object.__setattr__(owner := copy.copy(owner), self.key, value)
            return owner
        if _needs_copy(owner):
            owner = copy.copy(owner)
        if self.is_attribute:
            setattr(owner, self.key, value)
        else:
            owner[self.key] = value
        return owner


def _is_frozen(owner: Any) -> bool:
    return bool(getattr(getattr(type(owner), "__dataclass_params__", None), "frozen", False))


def _needs_copy(owner: Any) -> bool:
    if isinstance(owner, np.ndarray):
        return not owner.flags.writeable
    # A Box2D vector may point into its body, which learns of a change only through its setter.
    return hasattr(type(owner), "thisown") and hasattr(type(owner), "__copy__")


def _first_slot(owner: Any, steps: Steps) -> tuple[_Slot, Steps]:
    """Returns the slot, and the steps that remain."""
    step, rest = steps[0], steps[1:]
    name, indices = type(owner).__name__, step.indices
    if isinstance(owner, Mapping):
        numbers = [indices[0] if len(indices) == 1 else indices] if indices else []
        for key in (*numbers, step.text):
            if key in owner:
                return _Slot(owner, key), rest
    if len(indices) > 1:
        return _first_slot(owner, (*(Step(str(i), (i,)) for i in indices), *rest))
    if indices and is_sequence(owner):
        if not -len(owner) <= indices[0] < len(owner):
            raise _MissingError(
                f"that {name} has no element {indices[0]}; give an index below {len(owner)}."
            )
        return _Slot(owner, indices[0]), rest
    if step.dotted and hasattr(owner, step.text):
        return _Slot(owner, step.text, is_attribute=True), rest
    if isinstance(owner, Mapping):
        advice = suggest(step.text, map(str, owner)) if owner else "it is empty."
        raise _MissingError(f"that {name} has no key {step.text!r:.60}; {advice}")
    if is_sequence(owner):
        raise _MissingError(f"that {name} takes an index, such as [0], not {step.text!r:.60}.")
    if indices or not step.dotted:
        raise _MissingError(f"that {name} has no elements; leave out [{step.text:.60}].")
    public = [own for own in dir(owner) if step.text.startswith("_") or not own.startswith("_")]
    advice = suggest(step.text, public) if public else "it has none."
    raise _MissingError(f"{name} has no attribute {step.text!r:.60}; {advice}")


def _read(owner: Any, steps: Steps) -> Any:
    while steps:
        slot, steps = _first_slot(owner, steps)
        owner = slot.get()
    return owner


def _assign(owner: Any, steps: Steps, value: Any, unshare: Callable[[Any], Any]) -> Any:
    slot, rest = _first_slot(owner, steps)
    current = slot.get()
    if not rest:
        return slot.put(fitted(value, current))
    changed = _assign(unshare(current), rest, value, unshare)
    # A property makes a new object each time: a view, which shows the change, or a copy.
    now = slot.get()
    if now is changed or (changed is current and same(_read(now, rest), _read(changed, rest))):
        return owner
    return slot.put(changed)
