"""What a triage is asked, and what it finds. See docs/triage.md."""

from typing import Annotated

import numpy as np
from pydantic import Field

from policyfuzz_services.domain.model import Count, Model, Real, Whole, omitted_unless_set
from policyfuzz_services.domain.notices.notice import WithNotices
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.summary import FORMAT
from policyfuzz_services.jobs.declaration import FileReference, JobParameters, StoredResult
from policyfuzz_services.jobs.measurement import Share
from policyfuzz_services.jobs.options import Option, Options, StoredFolder
from policyfuzz_services.jobs.triage.rules import Rule
from policyfuzz_services.metrics.store.job_results import TRIAGE, Attachments, ResultSeries

DEFAULT_RERUNS = 4
SEARCH_TESTS_PER_CASE = 30
"""The default budget of the search for causes, in multiples of the option `cases`."""
_CONFIRMING_P = 0.01


class TriageOptions(Options):
    """The options of a triage. One that is None is taken from the campaign's last triage."""

    cases: Annotated[Count | None, Option("N", default="by the environment's speed")] = Field(
        default=None, le=100_000
    )
    """Fresh cases for each rule; the search for causes gets a multiple of them."""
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
    """A rule on the inputs under which a failure mode occurs, with the rates measured under it."""

    text: str
    rule: Rule
    covers: Share
    """The share of the mode's stored crashes that the rule holds for."""
    breadth: Share
    """The share of random inputs that the rule holds for."""
    crashes: Share
    """The fresh cases under the rule that crash in any way."""
    same_mode: Share
    """The fresh cases under the rule that show the mode's failure."""
    elsewhere: Share | None = omitted_unless_set(None)
    """The same failure on random cases outside this rule and those of its other causes."""

    def is_confirmed(self, base: Share) -> bool:
        """Returns whether fresh cases fail significantly more often under the rule than elsewhere.

        `base` is the share of random cases that end in the mode. Stored tests cannot tell, since
        the search chose where they lie.
        """
        from scipy.stats import fisher_exact

        if self.same_mode.interval[0] <= base.rate:
            return False
        if self.elsewhere is None:
            return True
        table = [
            [share.count, share.of - share.count] for share in (self.same_mode, self.elsewhere)
        ]
        return bool(fisher_exact(table, alternative="greater").pvalue < _CONFIRMING_P)


class Trait(Model):
    """A state value that sets a mode's last steps apart."""

    index: int
    mean: float
    ordinary: float
    """The value's mean in random episodes."""
    name: str = omitted_unless_set("")

    @property
    def label(self) -> str:
        """The value's name, or its index in words if it has none."""
        return self.name or f"state value {self.index}"


class Example(Model):
    """A stored crash of a mode, with its input moved as near to nominal as still fails."""

    test: int
    """The id of the stored test that it was shrunk from."""
    input: list[float]
    env_seed: int
    text: str
    off_nominal_before: int
    """The number of coordinates in which the stored crash differed from the nominal input."""
    off_nominal: list[str]
    """The coordinates that still differ from the nominal input."""
    verdict: str
    steps: int
    trajectory_hash: str
    broken: list[str] = omitted_unless_set([])
    """The requirements that it breaks."""
    brief: str = omitted_unless_set("")
    """The case in words, without the coordinates that are at nominal."""
    events: str = omitted_unless_set("")
    """The events that are left of its sequences, with their timing, in words."""
    needs_each_event: bool = omitted_unless_set(False)
    """Whether the failure was seen to go with any one of those events."""

    @property
    def cases(self) -> Cases:
        """The example as a batch of one case, ready to run."""
        return Cases.of(np.array([self.input]), self.env_seed)


class Mode(Model):
    """A failure mode: a group of crashes with one cause, or those for which none was found."""

    number: int
    """The mode's rank: 1 is the one most worth fixing."""
    sentence: str = omitted_unless_set("")
    requirement: str = omitted_unless_set("")
    """The requirement that its crashes break; empty if they meet the crash rule."""
    ending: str = omitted_unless_set("")
    """The ending that its crashes meet, such as `fall` or `drop`, if that has a name."""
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
    """The random cases that end in this mode."""
    rate: float
    """The estimated share of random cases that do, from all the fresh cases."""
    sturdiness: Share
    """The reruns with noise on the actions that still crash."""
    example: Example
    replay: str = ""
    """The command that runs the example. It names the directory, so it is not stored."""
    picture: str = Field(pattern=r"^mode-[0-9a-f]+\.(gif|png)$")
    """The file name of a clip of the example, or else of a plot of the mode's last steps."""
    plot: str = omitted_unless_set("", pattern=r"^(mode-[0-9a-f]+\.png)?$")
    """The file name of a plot of the example's signals, if there are disturbances or requirements.
    """
    tests: list[int]
    """The ids of its crashes, or of a sample of them."""

    @property
    def confirmed(self) -> Trigger | None:
        """The rule on the inputs that triggers this mode, or None unless fresh cases confirm it.

        A stored triage may hold an unconfirmed trigger.
        """
        return self.trigger if self.trigger and self.trigger.is_confirmed(self.base) else None


class Triage(StoredResult):
    """The failure modes of a campaign, ranked, with the totals behind them."""

    format: int = FORMAT
    tests: int
    """The campaign's length when it was triaged."""
    unique_crashes: int = 0
    grouped: int = 0
    """How many of the unique crashes were examined; if not all, the modes' counts are estimates."""
    shared_crashes: int = omitted_unless_set(0)
    """The unique crashes that the validator shares, which the two counts above leave out."""
    unexplained: Share | None = omitted_unless_set(None)
    """The unique crashes that no confirmed rule for their failure holds for."""
    shrunk: int = omitted_unless_set(0)
    """How many crashes were shrunk in the search for causes."""
    base: Share = Share(count=0, of=0)
    """The fresh random cases that crash."""
    noise: float = 0.0
    """The size of the action noise in the reruns that measure sturdiness."""
    nominal: str = ""
    """The input that crashes were shrunk toward, in words."""
    episodes: int = 0
    """How many episodes the agent ran for this triage."""
    errors: int = 0
    """How many of those episodes ended in an error."""
    modes: list[Mode] = Field(default_factory=list)
    folder: FileReference = ""
    """The folder of the pictures. It is not stored."""
    campaign_arguments: str = ""
    """The arguments by which a command names the campaign. They are not stored."""


class ExampleReplay(WithNotices):
    """The outcome of running a mode's example again."""

    mode: int
    case: str
    outcome: str
    failures: list[str] = omitted_unless_set([])
    """How the agent failed, such as "falls" or "breaks upright"."""
    verdict: str | None
    steps: int
    identical: bool
    """Whether the episode crashed along the same trajectory as in the triage."""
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
PICTURES = Attachments(TRIAGE, "run policyfuzz triage again")
