"""Where the scene of the built-in quadruped is installed."""

from pathlib import Path

SCENE = Path(__file__).with_suffix(".xml")
