"""The options, the spec and the result of a regression gate."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, TypeAdapter

from policyfuzz_services.domain.gates import Gate
from policyfuzz_services.domain.model import Count, Model, Rate, Real, Whole, omitted_unless_set
from policyfuzz_services.domain.notices.notice import WithNotices
from policyfuzz_services.domain.spec import EnvironmentSpec, PolicySpec
from policyfuzz_services.domain.statistics import Difference, PairedOutcomes
from policyfuzz_services.domain.text import format_percent
from policyfuzz_services.jobs.declaration import JobParameters
from policyfuzz_services.jobs.options import Option, Options, StoredFolder, Waivers

DEFAULT_MARGIN = 0.05
"""The rise of a failure rate that a pass rules out, unless the user states a margin."""
ANY_FAILURE = "any failure"
"""The check on failures as a whole. No requirement can have this name."""
DEFAULT_PASSES = 1_000


def _parse_seed_or_vary(value: int | str) -> str:
    """Returns "vary", or a whole number as text."""
    if str(value).strip().lower() == "vary":
        return "vary"
    try:
        return str(TypeAdapter(Whole).validate_python(value))
    except ValueError:
        raise ValueError(f"should be a whole number or vary, not {value!r:.60}") from None


SeedOrVary = Annotated[str, BeforeValidator(_parse_seed_or_vary, int | str)]


class RegressArguments(Options):
    """What users say about the two agents, from which the spec's `agent` is converted."""

    agent: Annotated[object, Option("SOURCE", python="positional")]
    """The new agent, as for run; or a .yaml file with only `agent`, or a robot's campaign file."""
    statistics: Annotated[Path | str | None, Option("FILE")] = None
    """The new agent's vecnormalize.pkl."""
    old_agent: Annotated[object, Option(command=None)] = None
    """The campaign's own agent, if that was passed to `run` as a function."""


class RegressOptions(Options):
    """The options of a regression gate."""

    strict: Annotated[bool, Option()] = False
    """Also fail the gate if any stored case crashes."""
    cases: Annotated[Count | None, Option("N", default="by the environment's speed")] = None
    """Fresh cases for the gate."""
    crashes: Annotated[Whole | None, Option("N", default="all")] = None
    """Stored crashes to run."""
    passes: Annotated[Whole | None, Option("N", default=f"up to {DEFAULT_PASSES}")] = None
    """Stored passes to run."""
    margin: Annotated[Rate | None, Option("RATE", default=format_percent(DEFAULT_MARGIN))] = (
        omitted_unless_set(None)
    )
    """The rise of each failure rate that a pass rules out."""
    alpha: Annotated[Real, Option("P")] = Field(default=0.05, gt=0, lt=1)
    """The gate's rate of false alarms."""
    env_seed: Annotated[
        SeedOrVary | None, Option("S|vary", default="vary, or the campaign's if that is not 0")
    ] = None
    """The environment seed of the fresh cases."""
    seed: Annotated[Whole, Option("S")] = 0
    """Seeds the fresh cases."""
    accept: Waivers = omitted_unless_set([])
    """Waive the notice with this code; repeat it for more."""


class RegressSpec(JobParameters):
    """What a regression gate is asked to do."""

    outputs = ("junit",)

    campaign: StoredFolder
    """The campaign of the old agent."""
    agent: PolicySpec
    stated: list[Literal["wrappers", "stochastic", "frame_stack", "statistics"]] = Field(
        default_factory=list
    )
    """The settings that the user gave for the new agent. The others are the old agent's."""
    options: RegressOptions = RegressOptions()
    junit: Annotated[str | None, Option("FILE.xml")] = None
    """Write the gate as JUnit XML."""
    env: EnvironmentSpec | None = omitted_unless_set(None)
    """The new agent's environment, if it has an adapter of its own."""


class ModeChange(Model):
    """How many stored crashes of one failure mode the new agent has fixed."""

    mode: int
    rule: str | None
    fixed: int
    still_failing: int


class RateChange(Model):
    """Both agents' failures of one kind, and the change of their rate with an interval."""

    paired: PairedOutcomes
    difference: Difference


class ReturnChange(Model):
    """Both agents' mean returns, and their difference with an interval."""

    before: float
    after: float
    difference: Difference


class Regression(WithNotices):
    """How a new agent compares with a campaign's own, on fresh cases and on stored ones."""

    gate: Gate
    evidence: Gate
    """What the episodes show, before the notices have their say."""
    passed: bool
    """Whether the gate is "pass"."""
    worse: bool
    """Whether the paired tests on fresh cases found the new agent worse on any check."""
    paired: PairedOutcomes
    """The failures of any kind on the fresh cases."""
    checks: dict[str, Gate] = omitted_unless_set({})
    """The evidence on "any failure", and on each of `requirements`."""
    distinct_episodes: int | None = omitted_unless_set(None)
    """The number of fresh cases, with those counted once on which both agents repeat an episode."""
    alpha: float
    strict: bool
    fixed: int
    still_failing: int
    newly_failing: int
    still_passing: int
    unreproduced: int
    """The number of stored cases on which the campaign's own agent no longer does what it did."""
    errors: int
    failing_tests: dict[str, list[int]]
    """The ids behind `still_failing` and `newly_failing`."""
    modes: list[ModeChange]
    difference: Difference | None = None
    """The new agent's failure rate minus the old one's, with an interval of 95% or more."""
    smallest_visible_loss: float | None = None
    """The smallest rise of the failure rate that is detected with 80% power; None if none is."""
    returns: ReturnChange | None = None
    requirements: dict[str, RateChange] = Field(default_factory=dict)
    """The change on each requirement, and on "crash rule" too if there is any requirement."""
    margin: float | None = None
    endings: list[str] | None = omitted_unless_set(None)
    """The endings that make up the check "crash rule", such as `fall`, if they have names."""
