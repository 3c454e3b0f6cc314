"""Writes constraints.txt: one version of every dependency, with markers for each Python."""

import re
import subprocess
import sys
from pathlib import Path

CHOSEN = "torch==2.13.0"
# torch's builds for GPUs pin these themselves, and its CPU build needs none of them.
GPU_LIBRARY = re.compile(r"nvidia-|cuda-|triton")

command = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", "--all-extras"]
command += ["--no-python-downloads"]
options = ["--universal", "--python-version=3.10", "--no-header", "--no-annotate", "--constraint=-"]
compiled = subprocess.run(
    [*command, *options], input=CHOSEN, text=True, stdout=subprocess.PIPE, check=True
)
pins = [line for line in compiled.stdout.splitlines() if not GPU_LIBRARY.match(line)]
Path("constraints.txt").write_text("\n".join(["# Written by `make constraints`.", *pins, ""]))
