"""Objects that accept any use: for devices that nobody touches, and for absent modules."""

import inspect
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NoReturn

import mujoco
import numpy as np

from policyfuzz_services.robot.scripts.harness.child.calls import is_tensor

_SIMULATION_TYPES = (np.ndarray, mujoco.MjModel, mujoco.MjData, mujoco.MjSpec)


class StandInModule(ModuleType):
    """A module that makes each attribute from its full name."""

    def __init__(self, name: str, make_attribute: Callable[[str], Any]) -> None:
        super().__init__(name)
        self.__all__: list[str] = []
        self._make_attribute = make_attribute

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__version__":
            raise AttributeError(name)
        value = _exception(name) or self._make_attribute(f"{self.__name__}.{name}")
        setattr(self, name, value)
        return value

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        """Serves where a package has a class of the same name as one of its modules."""
        return self._make_attribute(self.__name__)(*args, **keywords)


class _Permissive:
    """What both kinds of stand-in accept: attributes, items, `with`, and being a base class."""

    _name: str

    def _child(self, name: str) -> Any:
        """Returns the stand-in for a part of this one."""
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_name":
            raise AttributeError(name)
        value = _exception(name) or self._child(f"{self._name}.{name}")
        setattr(self, name, value)
        return value

    def __getitem__(self, _: Any) -> Any:
        return self._child(f"{self._name}[]")

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __mro_entries__(self, bases: Any) -> tuple[type]:
        return (type("StandIn", (), self._members_of_subclasses()),)

    def __instancecheck__(self, _: Any) -> bool:
        return False

    __subclasscheck__ = __instancecheck__

    def _members_of_subclasses(self) -> dict[str, Any]:
        """Returns what a class inherits if it names this stand-in as its base."""
        return {"__init__": lambda *_, **__: None}


class Unneeded(_Permissive):
    """Part of a module that the script is said not to need. Using its value is an error."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _child(self, name: str) -> Any:
        return type(self)(name)

    def __call__(self, *args: Any, **_: Any) -> Any:
        """Returns what it decorates, or the range that it would show a progress bar for."""
        first = args[0] if args else None
        is_kept = inspect.isfunction(first) or isinstance(first, type | range)
        return first if is_kept else self._child(f"{self._name}()")

    def __repr__(self) -> str:
        return f"<a stand-in for {self._name}>"

    def _result(self, *_: Any) -> Any:
        """Returns the result of an operator, which is an error only once it is used in turn."""
        return self

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = __pow__ = _result
    __truediv__ = __rtruediv__ = __matmul__ = __rmatmul__ = __or__ = __ror__ = _result

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(f"the script needs the value of {self._name}, so install its module")

    __bool__ = __float__ = __index__ = __len__ = __iter__ = __array__ = __fspath__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = _refuse


class Missing(Unneeded):
    """Part of a module that is not installed, which nobody has called unneeded.

    Every use by which the real module could change the simulation is an error.
    """

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if any(map(_holds_simulation, [*args, *keywords.values()])):
            raise RuntimeError(
                f"{self._name} is given values that it may change, so install its module. If it "
                "only shows or logs them, list the module under unneeded_modules, as init does "
                f"with --unneeded {self._name.partition('.')[0]}"
            )
        return super().__call__(*args, **keywords)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str | int | float):
            self._refuse()
        return self is other

    __hash__, __str__ = Unneeded.__hash__, Unneeded._refuse


class Idle(_Permissive, int):
    """Part of a window or a device that nobody touches: 0, false, empty, and equal to no key.

    `results` gives what some methods return, by their names; `on_call` runs before every call.
    """

    _results: dict[str, Callable[..., Any]]
    _on_call: Callable[[], None]

    def __new__(
        cls, name: str, results: dict[str, Callable[..., Any]], on_call: Callable[[], None]
    ) -> "Idle":
        idle = int.__new__(cls, 0)
        idle._name, idle._results, idle._on_call = name, results, on_call
        return idle

    def _child(self, name: str) -> Any:
        return Idle(name, self._results, self._on_call)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        self._on_call()
        if result := self._results.get(self._name.rpartition(".")[2]):
            return result(*args, **keywords)
        return self._child(f"{self._name}()")

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __len__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other

    def __hash__(self) -> int:
        return hash(self._name)

    def __deepcopy__(self, _: Any) -> "Idle":
        return self

    def _members_of_subclasses(self) -> dict[str, Any]:
        return super()._members_of_subclasses() | {"__getattr__": lambda _, n: getattr(self, n)}


def missing_modules() -> list[str]:
    """Returns the imported modules that are not installed, without those inside them."""
    names = [
        name
        for name, module in list(sys.modules.items())
        if type(module) is StandInModule and module._make_attribute is Missing
    ]
    return [name for name in names if name.rpartition(".")[0] not in names]


def _holds_simulation(value: Any) -> bool:
    """Whether a value is an array or an object of MuJoCo's, or has one as an attribute."""
    is_instance = not isinstance(value, type | ModuleType)
    parts = [value, *(getattr(value, "__dict__", {}).values() if is_instance else ())]
    return any(isinstance(part, _SIMULATION_TYPES) or is_tensor(part) for part in parts)


def _exception(name: str) -> type | None:
    """Returns a class for a name that an `except` clause may use; None for any other."""
    is_exception = name.endswith(("Error", "Exception"))
    return type(name, (Exception,), {}) if is_exception else None
