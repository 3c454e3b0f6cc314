"""The checkpoints of a training run; each is a folder in RL Zoo's style."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def checkpoints(folder: Path) -> list[Path]:
    """Returns the finished ones in training order."""
    return sorted(folder.glob("step-*[0-9]"))


def steps_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


@contextmanager
def saving(folder: Path, steps: int) -> Iterator[Path]:
    """Yields a folder that becomes a checkpoint once it is filled."""
    (partial := folder / "partial").mkdir(parents=True, exist_ok=True)
    yield partial
    partial.rename(folder / f"step-{steps:09d}")
