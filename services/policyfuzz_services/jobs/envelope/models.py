"""The options, the spec and the result of an envelope."""

from typing import Annotated, Literal

from pydantic import Field

from policyfuzz_services.domain.model import Count, Model, Rate, Whole, omitted_unless_set
from policyfuzz_services.domain.summary import FORMAT
from policyfuzz_services.domain.text import format_percent
from policyfuzz_services.jobs.declaration import FileReference, StoredResult
from policyfuzz_services.jobs.measurement import FailingCase, MeasurementSpec, Share, Value
from policyfuzz_services.jobs.options import Option, Options, Waivers
from policyfuzz_services.metrics.store.job_results import SIGNOFF, ResultSeries

DEFAULT_TOLERATE = 0.05
Tolerate = Annotated[Rate | None, Option("RATE", default=format_percent(DEFAULT_TOLERATE))]


class EnvelopeOptions(Options):
    """The options of an envelope. One that is None is taken from the campaign's last envelope."""

    tests: Annotated[
        Count | None, Option("N", default="enough to see windows of a tenth of a side")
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
    """The tests at one value of a coordinate, and the modelled failure rate there."""

    value: Value
    tests: int
    failures: int
    rate: float
    low: float
    high: float
    """The upper end of the rate's 90% interval. The model draws on neighbouring points too."""


class Side(Model):
    """One coordinate, from nominal to one end of its range.

    The chance is at most 5% that `limit` reaches into any of these, whatever the curve's shape:

    - a window as wide as `window`, throughout which the envelope's `window_rate` of cases fail;
    - a stretch throughout which more than the tolerable rate fail, and which is as wide as
      `stretch` or runs to the end of the range.

    So where failures only grow with the distance from nominal, the rate is tolerable up to `limit`.
    """

    end: Value
    """The end of the declared range on this side."""
    limit: Value | None
    """The farthest value that is shown to be tolerable; None if there is none."""
    window: float | None = omitted_unless_set(None)
    """The width of the narrowest window that the limit rules out, in the coordinate's unit.

    It is 0 if each value was tested enough by itself. It is None if there is no limit, or for a
    choice that is no number, which is always tested by itself.
    """
    stretch: float | None = omitted_unless_set(None)
    """The width of the narrowest stretch that the limit rules out, given as `window` is."""
    estimate: Value | None
    """The likeliest limit, by a Bayesian model of the curve."""
    exceeded_by: Value | None
    """The value by which that model finds the rate intolerable, with a probability of 95%."""
    beyond_range: bool
    """Whether the rate is tolerable all the way, so that `limit` is only the range's end."""
    breaks: str
    """What fails most often near the limit: a requirement, or "crash rule"."""
    curve: list[CurvePoint]
    """The failure rate at each point, beginning at nominal."""
    set_aside: bool = omitted_unless_set(False)
    """Whether the screening left this side out, so that it has no limit and no curve."""


class Limits(Model):
    """The range of one coordinate that the agent tolerates."""

    low: float | None
    high: float | None
    """The upper limit, as `low` is the lower; None if no value is shown to be tolerable, or if the
    values have no order.
    """
    nominal: Value
    unit: str
    log: bool = False
    low_beyond_range: bool = False
    high_beyond_range: bool = False
    sides: list[Side]
    """The sides below and above nominal; for choices that are no numbers, one for each."""


class PairMap(Model):
    """The tests of two coordinates over their whole ranges, with all others at nominal."""

    coordinates: tuple[str, str]
    at: tuple[Value, Value]
    """A value of each coordinate that is estimated to be tolerable alone."""
    together: Share
    """The failures with both coordinates at the values `at`."""
    first: list[Value]
    second: list[Value]
    failed: list[bool]
    """Whether each test failed. `first` and `second` hold the two coordinates' values in it."""


class Mildest(FailingCase):
    """The failing case of the least severity that the envelope found."""

    severity: float
    """The largest share of the way from nominal to its range's end that any coordinate goes."""
    needs: list[str]
    """The coordinates that are off nominal."""
    recurs: Share
    """The failures of this combination in fresh circumstances."""


Reason = Literal["ends", "inside", "search"]


class Effect(Model):
    """What the screening has shown of one side of a coordinate."""

    coordinate: str
    meaning: str = ""
    """The coordinate in plain words, if its kind is known."""
    unit: str = ""
    end: Value
    """The end of the declared range on this side."""
    at_end: Share
    """The failures among the screening's tests with the coordinate at `end`."""
    at_nominal: Share
    """The failures among those with it at nominal. The other coordinates vary alike in both."""
    matters: Reason | None
    """What shows that the side matters: the tests at the `ends`, failures that cluster `inside`
    its range, or a cause that the `search` has found. None is no proof that it is harmless.
    """
    breaks: str
    """What fails more often at the end, most of all: a requirement, or "crash rule"."""
    swept: bool
    """Whether the envelope has looked for a limit on this side."""


class Screening(Model):
    """Which of many coordinates matter, by tests with a random part of them at their ends."""

    tests: int
    at_ends: Share
    """The failures among the tests that `effects` counts."""
    coordinates_at_ends: float
    """The mean number of coordinates that such a test has at an end."""
    effects: list[Effect]
    """Every side: first those that matter, and then by how much more often its end fails."""
    set_aside: Share | None
    """The failures with the sides that were not swept varying together, and the others at nominal;
    None if all were swept.
    """


class Envelope(StoredResult):
    """How far each coordinate can move from nominal before more than `tolerate` of cases fail."""

    format: int = FORMAT
    tolerate: float
    window_rate: float | None = omitted_unless_set(None)
    """The failure rate of the windows that `Side` rules out; None in an earlier release's result,
    whose limits rest on the model alone.
    """
    tests: int
    nominal: Share
    """The failures with every coordinate at nominal."""
    limits: dict[str, Limits]
    circumstances: list[str]
    """The other coordinates that vary, which follow their distributions."""
    broken: dict[str, int]
    """The number of tests that broke "crash rule", and each requirement."""
    pairs: list[PairMap]
    mildest: Mildest | None
    screening: Screening | None = omitted_unless_set(None)
    """What matters among many coordinates; None if there are so few that all are swept."""
    folder: FileReference = ""
    """The campaign or the folder that holds the result. Neither this nor `report` is stored."""
    report: FileReference = ""

    @property
    def swept_limits(self) -> dict[str, Limits]:
        """The limits of the coordinates of which at least one side was swept."""
        return {
            name: limits
            for name, limits in self.limits.items()
            if not all(side.set_aside for side in limits.sides)
        }


ENVELOPES = ResultSeries(SIGNOFF, "envelope", Envelope, "envelope")
