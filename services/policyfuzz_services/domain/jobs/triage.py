"""What a triage found, and how it is kept in the campaign directory. See docs/triage.md."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from pydantic import Field

from policyfuzz_services.domain.model import Model, Remarked
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.rules import Rule
from policyfuzz_services.runtime.documents import damaged, read_document
from policyfuzz_services.runtime.files import write_atomically

FORMAT = 1
_PICTURES = "mode-*"
_REMEDY = "run policyfuzz triage again"


class Share(Model):
    count: int
    of: int

    @property
    def rate(self) -> float:
        return self.count / self.of if self.of else 0.0


class Trigger(Model):
    """Where a mode's crashes lie, and what happens there."""

    text: str
    rule: Rule
    covers: Share
    """The mode's stored crashes that the rule holds for."""
    breadth: Share
    """The random inputs that it holds for."""
    crashes: Share
    same_mode: Share
    """With `crashes`, on fresh cases that the rule holds for."""


class Trait(Model):
    """A state value that sets a mode's last steps apart."""

    index: int
    mean: float
    ordinary: float
    """Its mean in random episodes."""


class Example(Model):
    """A stored crash, shrunk."""

    test: int
    input: list[float]
    env_seed: int
    text: str
    off_nominal_before: int
    off_nominal: list[str]
    """The coordinates that still differ from the nominal input."""
    verdict: str
    steps: int
    trajectory_hash: str

    @property
    def cases(self) -> Cases:
        return Cases.of(np.array([self.input]), self.env_seed)


class Mode(Model):
    number: int
    """Its rank: 1 is the one most worth fixing."""
    unique_crashes: int
    distinct_crashes: int
    steps: int
    """The median length of its episodes."""
    traits: list[Trait]
    trigger: Trigger | None
    base: Share
    """Random cases that end in this mode."""
    rate: float
    """The estimated share of random cases that do, from all the fresh cases."""
    sturdiness: Share
    """Reruns with noise on the actions that still crash."""
    example: Example
    replay: str = ""
    """The command that runs the example. It names the directory, so it is not stored."""
    picture: str = Field(pattern=r"^mode-[0-9a-f]+\.(gif|png)$")
    tests: list[int]
    """The ids of the crashes that were grouped into it."""


class Triage(Remarked):
    format: int = FORMAT
    tests: int
    """The campaign's length when it was triaged."""
    unique_crashes: int = 0
    grouped: int = 0
    """How many of them were examined; if not all, the modes' counts are estimates."""
    base: Share = Share(count=0, of=0)
    """Fresh random cases that crash."""
    noise: float = 0.0
    nominal: str = ""
    episodes: int = 0
    """How many the agent ran for this triage."""
    errors: int = 0
    modes: list[Mode] = Field(default_factory=list)


class TriageFolder:
    def __init__(self, campaign: Path) -> None:
        self.path = campaign / "triage"
        self.file = self.path / "triage.json"

    def read(self) -> Triage | None:
        return read_document(self.file, Triage, _REMEDY) if self.file.exists() else None

    def picture(self, mode: Mode) -> bytes:
        try:
            return (self.path / mode.picture).read_bytes()
        except OSError as error:
            raise damaged(self.path / mode.picture, error, _REMEDY) from error

    def write(self, triage: Triage, pictures: Mapping[str, bytes]) -> None:
        """The earlier triage stays whole until the new JSON replaces it."""
        for name, data in pictures.items():
            write_atomically(self.path / name, data)
        text = triage.model_dump_json(exclude={"modes": {"__all__": {"replay"}}})
        write_atomically(self.file, text.encode())
        for file in self.path.glob(_PICTURES):
            if file.name not in pictures:
                file.unlink(missing_ok=True)


def picture_name(data: bytes, suffix: str) -> str:
    return _PICTURES.replace("*", hashlib.sha256(data).hexdigest()[:12]) + suffix
