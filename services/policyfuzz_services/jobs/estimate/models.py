"""The options, the spec and the result of an estimate."""

from typing import Annotated, Literal

from policyfuzz_services.domain.gates import Gate
from policyfuzz_services.domain.model import Count, Model, Rate, Whole, omitted_unless_set
from policyfuzz_services.domain.summary import FORMAT
from policyfuzz_services.jobs.declaration import FileReference, StoredResult
from policyfuzz_services.jobs.measurement import FailingCase, MeasurementSpec
from policyfuzz_services.jobs.options import Option, Options, Waivers
from policyfuzz_services.metrics.store.job_results import SIGNOFF, ResultSeries
from policyfuzz_services.reporting.motion.counts import MotionCounts

DEFAULT_TESTS, DEFAULT_RARE_TESTS = 1_000, 20_000

Method = Literal["monte-carlo", "importance", "subset"]


class EstimateOptions(Options):
    """The options of an estimate. One that is None is taken from the campaign's last estimate."""

    tests: Annotated[
        Count | None,
        Option(
            "N", default=f"{DEFAULT_TESTS}, and up to {DEFAULT_RARE_TESTS} if failures are rare"
        ),
    ] = None
    """The most episodes."""
    method: Annotated[
        Literal["auto", "monte-carlo", "importance", "subset"] | None, Option(default="auto")
    ] = None
    """auto samples by a learned risk if failures are rare."""
    at_most: Annotated[Rate | None, Option("RATE")] = None
    """The gate passes only if the failure rate is shown to be below this."""
    seed: Annotated[Whole | None, Option("S", default=0)] = None
    """Seeds the cases."""
    accept: Waivers = omitted_unless_set([])
    """Waive the notice with this code; repeat it for more."""


class EstimateSpec(MeasurementSpec):
    """What an estimate is asked to do."""

    outputs = ("out", "junit")

    out: Annotated[str | None, Option("DIR")] = omitted_unless_set(None)
    """Store the result in this folder, from which an interrupted estimate continues."""
    junit: Annotated[str | None, Option("FILE.xml")] = omitted_unless_set(None)
    """Write the gate as JUnit XML."""
    options: EstimateOptions = omitted_unless_set(EstimateOptions())


class Span(Model):
    """The least and the greatest value of a coordinate."""

    low: float
    high: float


class FailureRate(Model):
    """A failure rate with its 95% interval."""

    rate: float
    low: float
    high: float
    reliable: bool = True
    """Whether `rate` means anything. If not, the interval is that of the random cases."""


class Stratum(Model):
    """What importance sampling has found among the cases of one level of learned risk."""

    share: float
    """The share of random cases that the stratum is meant to hold."""
    tests: int
    failures: int
    rate: float
    """The part of the failure rate that lies in the stratum."""


class Estimate(StoredResult):
    """An agent's failure rate, the counts behind it, and the gate if one was asked for."""

    format: int = FORMAT
    tests: int
    """The number of different plain random cases that ran to their end, without refused ones."""
    failures: int
    """The failures among `tests`."""
    rate: float
    low: float
    high: float
    """The upper end of the rate's two-sided 95% interval, whose lower end is `low`."""
    different_episodes: int | None = omitted_unless_set(None)
    """The number of distinct episodes among `tests`."""
    plain_bound: float | None = omitted_unless_set(None)
    """The upper bound from the random cases alone, with identical episodes counted once."""
    stratified_bound: float | None = omitted_unless_set(None)
    """The upper bound from importance sampling, which assumes nothing of the learned risk."""
    equivalent_tests: int | None = omitted_unless_set(None)
    """The plain random cases that would give as narrow an interval as importance sampling."""
    strata: list[Stratum] = omitted_unless_set([])
    """The strata of importance sampling, the safest first."""
    invalid: int
    """The number of random cases that the environment refused."""
    failing_inputs: dict[str, Span]
    """The range of each varying coordinate among the failures."""
    broken: dict[str, int] = omitted_unless_set({})
    """The number of `tests` that broke each requirement."""
    ended: dict[str, int] = omitted_unless_set({})
    """The number of `tests` that met each of a robot's endings."""
    motion: MotionCounts | None = omitted_unless_set(None)
    """Where `tests` passed through a robot's reference motion, and where they failed."""
    method: Method = "monte-carlo"
    reliable: bool = True
    """Whether `rate` means anything. If not, the interval is that of the random cases."""
    episodes: int = 0
    """The number of episodes that the estimate ran, with those that were not drawn plainly."""
    rates: dict[str, FailureRate] = omitted_unless_set({})
    """The rate of "crash rule", and of each requirement."""
    likeliest: list[FailingCase] = omitted_unless_set([])
    """The failing cases that lie nearest to the middle of the distributions."""
    at_most: float | None = omitted_unless_set(None)
    """The limit of the gate."""
    evidence: Gate | None = omitted_unless_set(None)
    """What the episodes show about `at_most`, whatever the notices say."""
    gate: Gate | None = omitted_unless_set(None)
    passed: bool | None = omitted_unless_set(None)
    """Whether the gate is `pass`."""
    folder: FileReference = omitted_unless_set("")
    """The campaign or the folder that holds the result. This field is not stored."""

    @property
    def bound(self) -> float:
        """The upper bound that assumes nothing, on which a gate rests."""
        return self.stratified_bound or self.plain_bound or self.high

    @property
    def is_mostly_repeats(self) -> bool:
        """Whether more than half of the tests repeated another test's episode."""
        return 2 * (self.different_episodes or self.tests) < self.tests


ESTIMATES = ResultSeries(SIGNOFF, "estimate", Estimate, "estimate")
