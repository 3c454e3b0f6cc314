"""What an estimate is asked, and what it finds."""

from policyfuzz_services.domain.jobs.base import Work
from policyfuzz_services.domain.model import Model, Remarked, omitted_unless_set
from policyfuzz_services.domain.spec import CampaignSpec


class EstimateSpec(Work):
    inputs = ()

    spec: CampaignSpec
    fix_env_seed: bool = False


class Span(Model):
    low: float
    high: float


class Estimate(Remarked):
    tests: int
    """Different cases that ran to their end; those that the environment refused are not counted."""
    failures: int
    rate: float
    low: float
    high: float
    """With `low`, the two-sided Clopper-Pearson 95% interval."""
    invalid: int
    failing_inputs: dict[str, Span]
    """For each coordinate that varies, the least and the greatest value among the failures."""
    broken: dict[str, int] = omitted_unless_set({})
    """For each requirement, in how many of the tests it was broken."""
