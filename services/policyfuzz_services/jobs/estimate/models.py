"""What an estimate is asked, and what it finds. See docs/signoff.md."""

from typing import Annotated, Literal

from policyfuzz_services.domain.gates import Gate
from policyfuzz_services.domain.model import (
    Count,
    Model,
    Rate,
    Whole,
    omitted_unless_set,
)
from policyfuzz_services.domain.summary import FORMAT
from policyfuzz_services.jobs.declaration import (
    FileReference,
    StoredResult,
)
from policyfuzz_services.jobs.measurement import FailingCase, MeasurementSpec
from policyfuzz_services.jobs.options import Option, Options, Waivers
from policyfuzz_services.metrics.store.job_results import SIGNOFF, ResultSeries

DEFAULT_TESTS, DEFAULT_SUBSET_TESTS = 1_000, 20_000


class EstimateOptions(Options):
    """The options of an estimate. One that is None is taken from the campaign's last estimate."""

    tests: Annotated[
        Count | None,
        Option(
            "N", default=f"{DEFAULT_TESTS}, and up to {DEFAULT_SUBSET_TESTS} if failures are rare"
        ),
    ] = None
    """The most episodes."""
    method: Annotated[Literal["auto", "monte-carlo", "subset"] | None, Option(default="auto")] = (
        None
    )
    """auto takes subset simulation if random cases fail too rarely."""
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
    low: float
    high: float


class FailureRate(Model):
    rate: float
    low: float
    high: float
    reliable: bool = True
    """If not, `rate` says nothing, and the interval is that of the random cases."""


class Estimate(StoredResult):
    format: int = FORMAT
    tests: int
    """Different random cases that ran to their end; those that were refused are not counted."""
    failures: int
    """Among those."""
    rate: float
    low: float
    high: float
    """With `low`, the two-sided 95% interval."""
    different_episodes: int | None = omitted_unless_set(None)
    """Among the tests."""
    plain_bound: float | None = omitted_unless_set(None)
    """The upper bound from the random cases alone, with identical episodes counted once."""
    invalid: int
    failing_inputs: dict[str, Span]
    """For each coordinate that varies, the least and the greatest value among the failures."""
    broken: dict[str, int] = omitted_unless_set({})
    """For each requirement, in how many of the tests it was broken."""
    method: Literal["monte-carlo", "subset"] = "monte-carlo"
    reliable: bool = True
    episodes: int = 0
    """All that ran, those of subset simulation too."""
    rates: dict[str, FailureRate] = omitted_unless_set({})
    """For "crash rule", and for each requirement."""
    likeliest: list[FailingCase] = omitted_unless_set([])
    at_most: float | None = omitted_unless_set(None)
    evidence: Gate | None = omitted_unless_set(None)
    """What the episodes show about `at_most`, whatever the notices say."""
    gate: Gate | None = omitted_unless_set(None)
    passed: bool | None = omitted_unless_set(None)
    """Whether the gate is `pass`."""
    folder: FileReference = omitted_unless_set("")
    """The campaign or the folder that holds it. This is not stored."""

    @property
    def is_mostly_repeats(self) -> bool:
        return 2 * (self.different_episodes or self.tests) < self.tests


ESTIMATES = ResultSeries(SIGNOFF, "estimate", Estimate, "estimate")
