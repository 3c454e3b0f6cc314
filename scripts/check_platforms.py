"""Checks, by resolving them, that wheels exist for the base install and for the image's extras."""

import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

# The image's Debian has the GNU C library 2.36.
PLATFORMS = (
    "x86_64-manylinux_2_36",
    "aarch64-manylinux_2_36",
    "aarch64-apple-darwin",
    "x86_64-pc-windows-msvc",
)
PYTHONS = ("3.10", "3.11", "3.12", "3.13", "3.14")


def trouble(platform: str, python: str) -> str:
    """The extra includes the base install."""
    command = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", "--extra=all"]
    command += [f"--python-platform={platform}", f"--python-version={python}", "--quiet"]
    command += ["--only-binary=:all:", "--no-python-downloads", "--constraint=constraints.txt"]
    variables = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"}
    resolved = subprocess.run(command, env=variables, capture_output=True, text=True)
    return f"{platform}, Python {python}:\n{resolved.stderr}" if resolved.returncode else ""


with ThreadPoolExecutor(4) as threads:
    targets = list(itertools.product(PLATFORMS, PYTHONS))
    troubles = list(filter(None, threads.map(lambda target: trouble(*target), targets)))
print(*troubles, f"{len(targets) - len(troubles)} of {len(targets)} targets resolve.", sep="\n")
sys.exit(bool(troubles))
