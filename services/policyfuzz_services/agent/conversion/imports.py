"""Lets a trusted checkpoint find its classes in the user's folders, as a script there would."""

import importlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def importing_from(folders: Iterable[Path]) -> Iterator[None]:
    wanted = dict.fromkeys(str(folder.resolve()) for folder in folders if folder.is_dir())
    added = [folder for folder in wanted if folder not in sys.path]
    known = set(sys.modules)
    sys.path[:0] = added
    importlib.invalidate_caches()
    try:
        yield
    finally:
        # The next checkpoint may have another module of the same name beside it.
        new = sys.modules.keys() - known
        local = {name for name in new if "." not in name and _lies_in(name, added)}
        for name in new:
            if name.partition(".")[0] in local:
                del sys.modules[name]
        sys.path[:] = [folder for folder in sys.path if folder not in added]


def _lies_in(name: str, folders: list[str]) -> bool:
    spec = getattr(sys.modules[name], "__spec__", None)
    places = spec and (spec.submodule_search_locations or [spec.origin or ""])
    return any(str(Path(place).parent) in folders for place in places or ())
