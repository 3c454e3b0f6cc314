"""What an envelope is asked, and what it finds. See docs/signoff.md."""

from typing import Annotated

from pydantic import Field

from policyfuzz_services.domain.model import Count, Model, Rate, Whole, omitted_unless_set
from policyfuzz_services.domain.summary import FORMAT
from policyfuzz_services.jobs.declaration import (
    FileReference,
    StoredResult,
)
from policyfuzz_services.jobs.measurement import FailingCase, MeasurementSpec, Share, Value
from policyfuzz_services.jobs.options import Option, Options, Waivers
from policyfuzz_services.metrics.store.job_results import SIGNOFF, ResultSeries

DEFAULT_TOLERATE = 0.05


LEAST_DEFAULT_TESTS_PER_SIDE = 240
Tolerate = Annotated[Rate | None, Option("RATE", default=f"{DEFAULT_TOLERATE:.0%}")]


class EnvelopeOptions(Options):
    """The options of an envelope. One that is None is taken from the campaign's last envelope."""

    tests: Annotated[
        Count | None, Option("N", default=f"{LEAST_DEFAULT_TESTS_PER_SIDE} or more a side")
    ] = Field(default=None, le=1_000_000)
    """The most episodes."""
    tolerate: Tolerate = None
    """The failure rate for which limits hold."""
    seed: Annotated[Whole | None, Option("S", default=0)] = None
    """Seeds the cases."""
    accept: Waivers = omitted_unless_set([])
    """Waive the notice with this code; repeat it for more."""


class EnvelopeSpec(MeasurementSpec):
    """What an envelope is asked to do."""

    out: Annotated[str | None, Option("DIR", default="in campaigns/")] = omitted_unless_set(None)
    """The folder for the results."""
    options: EnvelopeOptions = EnvelopeOptions()


class CurvePoint(Model):
    value: Value
    tests: int
    failures: int
    rate: float
    low: float
    high: float
    """With `low`, a 90% interval. All three draw on the neighbouring points too."""


class Side(Model):
    """One coordinate, from nominal to one end of its range.

    The chance is at most 5% that `limit` reaches into any of these, whatever the curve's shape:

    - a window as wide as `window`, throughout which the envelope's `window_rate` of cases fail;
    - a stretch throughout which more than the tolerable rate fail, and which is as wide as
      `stretch` or runs to the end of the range.

    So where failures only grow with the distance from nominal, the rate is tolerable up to `limit`.
    """

    end: Value
    limit: Value | None
    window: float | None = omitted_unless_set(None)
    stretch: float | None = omitted_unless_set(None)
    """Both are in the coordinate's unit. They are 0 if each value was tested enough by itself, and
    None if there is no limit, or for a choice that is no number, which is always tested so."""
    estimate: Value | None
    """The likeliest limit, by a Bayesian model of the curve, as is the next."""
    exceeded_by: Value | None
    """The rate is more than tolerable here or nearer, with a probability of 95%."""
    beyond_range: bool
    """Whether the rate is tolerable all the way, so that `limit` is only the range's end."""
    breaks: str
    """What fails most often near the limit: a requirement, or "crash rule"."""
    curve: list[CurvePoint]
    """It starts at nominal."""


class Limits(Model):
    low: float | None
    high: float | None
    """The sides' limits; None if no value is shown to be tolerable, or if there is no order."""
    nominal: Value
    unit: str
    log: bool = False
    low_beyond_range: bool = False
    high_beyond_range: bool = False
    sides: list[Side]
    """Below and above nominal; for choices that are no numbers, one for each."""


class PairMap(Model):
    coordinates: tuple[str, str]
    at: tuple[Value, Value]
    """Values that are each estimated to be tolerable alone."""
    together: Share
    """The failures with both."""
    first: list[Value]
    second: list[Value]
    failed: list[bool]
    """With `first` and `second`, the tests of the map."""


class Mildest(FailingCase):
    severity: float
    needs: list[str]
    """The coordinates that are off nominal."""
    recurs: Share
    """The failures of this combination in fresh circumstances."""


class Envelope(StoredResult):
    format: int = FORMAT
    tolerate: float
    window_rate: float | None = omitted_unless_set(None)
    """See `Side`. None in an earlier release's result, whose limits rest on the model alone."""
    tests: int
    nominal: Share
    """The failures with every coordinate at nominal."""
    limits: dict[str, Limits]
    circumstances: list[str]
    """The other coordinates that vary, which follow their distributions."""
    broken: dict[str, int]
    """For "crash rule" and each requirement, the tests that broke it."""
    pairs: list[PairMap]
    mildest: Mildest | None
    folder: FileReference = ""
    """The campaign or the folder that holds it. This is not stored, and neither is the next."""
    report: FileReference = ""


ENVELOPES = ResultSeries(SIGNOFF, "envelope", Envelope, "envelope")
