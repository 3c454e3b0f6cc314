"""What a triage is asked, and what it finds. See docs/triage.md."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from policyfuzz_services.domain.model import Count, Model, Real, Whole, omitted_unless_set
from policyfuzz_services.domain.notices.notice import WithNotices
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.summary import FORMAT
from policyfuzz_services.jobs.declaration import (
    FileReference,
    JobParameters,
    StoredResult,
)
from policyfuzz_services.jobs.measurement import Share
from policyfuzz_services.jobs.options import Option, Options, StoredFolder
from policyfuzz_services.jobs.triage.rules import Rule
from policyfuzz_services.metrics.store.job_results import TRIAGE, ResultSeries, content_digest
from policyfuzz_services.runtime.files import (
    damaged_file_error,
    write_atomically,
)

DEFAULT_RERUNS = 4
_CONFIRMING_P = 0.01


class TriageOptions(Options):
    """The options of a triage. One that is None is taken from the campaign's last triage."""

    cases: Annotated[Count | None, Option("N", default="by the environment's speed")] = Field(
        default=None, le=100_000
    )
    """Fresh cases for each rule; the search for causes gets up to 30 times as many."""
    reruns: Annotated[Count | None, Option("N", default=DEFAULT_RERUNS)] = Field(
        default=None, le=1_000
    )
    """Reruns of a crash with action noise."""
    noise: Annotated[Real | None, Option("X", default="0.001, or 0.01")] = Field(
        default=None, gt=0, le=1
    )
    """A share of a real action's range, or the chance of a random discrete action."""
    nominal: Annotated[dict[str, object], Option("NAME=VALUE", default="its nominal value")] = (
        Field(default_factory=dict)
    )
    """The value toward which one coordinate is shrunk."""
    seed: Annotated[Whole, Option("S")] = 0
    """Seeds the fresh cases."""
    search_tests: Count | None = omitted_unless_set(None)
    """The most episodes of the search for causes, which a sign-off sets."""


class TriageSpec(JobParameters):
    """What a triage is asked to do."""

    campaign: StoredFolder
    """The campaign, in which the result is stored."""
    options: TriageOptions = TriageOptions()


class ExampleSpec(JobParameters):
    """Which failure mode's example to run again, and where to record it."""

    outputs = ("video", "plot")

    campaign: StoredFolder
    """A campaign with a triage."""
    mode: Annotated[Whole, Option("MODE", flag="--replay", python="positional")]
    """Only run the example of the mode with this number again."""
    video: Annotated[str | None, Option("FILE")] = None
    """With --replay: film the example, as .gif or .mp4."""
    plot: Annotated[str | None, Option("FILE")] = omitted_unless_set(None)
    """With --replay: plot the example's signals, as .png."""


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
    """With `crashes`, on fresh cases that the rule holds for: those with the mode's failure."""
    elsewhere: Share | None = omitted_unless_set(None)
    """The same failure on random cases outside this rule and those of its other causes."""

    def is_confirmed(self, base: Share) -> bool:
        """`base` is the mode's. Stored tests cannot tell, since the search chose where they lie."""
        from scipy.stats import fisher_exact

        if self.same_mode.interval[0] <= base.rate:
            return False
        if self.elsewhere is None:
            return True
        table = [[own.count, own.of - own.count] for own in (self.same_mode, self.elsewhere)]
        return bool(fisher_exact(table, alternative="greater").pvalue < _CONFIRMING_P)


class Trait(Model):
    """A state value that sets a mode's last steps apart."""

    index: int
    mean: float
    ordinary: float
    """Its mean in random episodes."""
    name: str = omitted_unless_set("")

    @property
    def label(self) -> str:
        return self.name or f"state value {self.index}"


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
    broken: list[str] = omitted_unless_set([])
    """The requirements that it breaks."""
    brief: str = omitted_unless_set("")
    """As `text`, without the coordinates that are at nominal."""

    @property
    def cases(self) -> Cases:
        return Cases.of(np.array([self.input]), self.env_seed)


class Mode(Model):
    number: int
    """Its rank: 1 is the one most worth fixing."""
    sentence: str = omitted_unless_set("")
    requirement: str = omitted_unless_set("")
    """The one that its crashes break; none if they meet the crash rule."""
    falls: bool = omitted_unless_set(False)
    """Whether its crashes are known to be falls."""
    shared: bool = False
    """Whether the validator does not succeed on them either."""
    unique_crashes: int
    distinct_crashes: int
    steps: int
    """The median number of steps until its episodes fail."""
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
    plot: str = omitted_unless_set("", pattern=r"^(mode-[0-9a-f]+\.png)?$")
    """The example's signals over time, if there are disturbances or requirements."""
    tests: list[int]
    """The ids of its crashes, or of a sample of them."""

    @property
    def confirmed(self) -> Trigger | None:
        """Earlier releases also stored rules that fresh cases did not confirm."""
        return self.trigger if self.trigger and self.trigger.is_confirmed(self.base) else None


class Triage(StoredResult):
    format: int = FORMAT
    tests: int
    """The campaign's length when it was triaged."""
    unique_crashes: int = 0
    grouped: int = 0
    """How many of them were examined; if not all, the modes' counts are estimates."""
    shared_crashes: int = omitted_unless_set(0)
    """The unique crashes that the validator shares, which the two counts above leave out."""
    unexplained: Share | None = omitted_unless_set(None)
    """Of all the unique crashes, those that no confirmed rule for their failure holds for."""
    shrunk: int = omitted_unless_set(0)
    """How many were shrunk in the search for causes."""
    base: Share = Share(count=0, of=0)
    """Fresh random cases that crash."""
    noise: float = 0.0
    nominal: str = ""
    episodes: int = 0
    """How many the agent ran for this triage."""
    errors: int = 0
    modes: list[Mode] = Field(default_factory=list)
    folder: FileReference = ""
    """Where the pictures are. It is not stored, and neither is the next."""
    campaign_arguments: str = ""
    """How a command names the campaign."""


class ExampleReplay(WithNotices):
    mode: int
    case: str
    outcome: str
    verdict: str | None
    steps: int
    identical: bool
    repeatable: bool
    """Whether the environment promises identical episodes at all."""
    video: FileReference | None = None
    plot: FileReference | None = omitted_unless_set(None)


TRIAGES = ResultSeries(
    TRIAGE,
    "triage",
    Triage,
    "triage",
    unstored={"folder": True, "campaign_arguments": True, "modes": {"__all__": {"replay"}}},
)


class TriageFolder:
    def __init__(self, campaign: Path) -> None:
        self._campaign, self.path = campaign, campaign / TRIAGE

    def read(self) -> Triage | None:
        """Returns the latest triage."""
        return TRIAGES.latest(self._campaign)

    def picture(self, name: str) -> bytes:
        try:
            return (self.path / name).read_bytes()
        except OSError as error:
            raise damaged_file_error(
                self.path / name, error, "run policyfuzz triage again"
            ) from error

    def add_pictures(self, pictures: Mapping[str, bytes]) -> None:
        for name, data in pictures.items():
            write_atomically(self.path / name, data)


def picture_name(data: bytes, suffix: str) -> str:
    return f"mode-{content_digest(data)}{suffix}"
