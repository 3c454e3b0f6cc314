"""The job that measures an agent's failure rate. See docs/estimate.md."""

from policyfuzz_services.domain.exit_status import GateFlags, gate_exit_status
from policyfuzz_services.jobs.declaration import Job
from policyfuzz_services.jobs.estimate.models import Estimate, EstimateSpec


class EstimateJob(Job[EstimateSpec, Estimate]):
    """Measure how often an agent fails, with a 95% interval.

    FILE may be a campaign's folder, whose report then shows the result.
    """

    name = "estimate"
    spec, result = EstimateSpec, Estimate
    work = "job:estimate"
    text = "report:format_estimate"
    section = "report:section"
    subject = "setup"
    is_resumable = True
    setup_overrides = ("seed", "tests")

    def apply_gate(self, result: Estimate, flags: GateFlags) -> Estimate:
        """Returns the result with pass or fail decided anew, if the flags waive notices."""
        return flags.decide_anew(result, result.evidence)

    def exit_status(self, result: Estimate, flags: GateFlags) -> int:
        """Returns the exit status for the gate on the failure rate."""
        return gate_exit_status(result.gate)
