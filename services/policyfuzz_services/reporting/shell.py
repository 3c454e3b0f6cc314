"""Paths and names as they are typed in a command."""

import shlex
from pathlib import Path


def quoted(path: Path | str) -> str:
    """Returns a path or a name as it should be typed in a command."""
    if isinstance(path, Path) and path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    text = str(path)
    return shlex.quote(f"./{text}" if isinstance(path, Path) and text.startswith("-") else text)
