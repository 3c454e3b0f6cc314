"""Says whose code raised an exception."""

import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import policyfuzz_services
from policyfuzz_services.domain.errors import EpisodeError, PolicyfuzzError, describe


@contextmanager
def as_episode_error(subject: str = "The environment") -> Iterator[None]:
    """`subject` is blamed only for an exception that has passed through code of its own."""
    try:
        yield
    except PolicyfuzzError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        foreign = [frame for frame in frames if _is_foreign(Path(frame.filename))]
        frame = (foreign or frames)[-1]
        fact = f"raised {describe(error)} ({Path(frame.filename).name}, line {frame.lineno})"
        if foreign:
            raise EpisodeError(f"{subject} {fact}.") from error
        raise EpisodeError(f"policyfuzz itself {fact}; --verbose shows where.") from error


def _is_foreign(file: Path) -> bool:
    own = (Path(module.__file__ or "").parent for module in (policyfuzz_services, np))
    is_standard = file.is_relative_to(sysconfig.get_path("stdlib")) or "<frozen" in file.name
    is_installed = "site-packages" in file.parts
    return not any(map(file.is_relative_to, own)) and (is_installed or not is_standard)
