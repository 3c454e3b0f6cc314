"""The job that tests whether a new agent is worse than a campaign's own. See docs/triage.md."""

from policyfuzz_services.domain.exit_status import BROKEN, GateFlags, gate_exit_status
from policyfuzz_services.jobs.declaration import Job
from policyfuzz_services.jobs.regress.models import RegressArguments, Regression, RegressSpec


class RegressJob(Job[RegressSpec, Regression]):
    """Run a new agent against a campaign's own; exit with 1 unless it is shown to be no worse."""

    name = "regress"
    spec, result = RegressSpec, Regression
    work = "job:regress"
    text = "report:format_regression"
    is_resumable = True
    arguments = RegressArguments
    builder = "request:regress_request"

    def apply_gate(self, result: Regression, flags: GateFlags) -> Regression:
        """Returns the result with pass or fail decided anew, if the flags waive notices."""
        return flags.decide_anew(result, result.evidence)

    def exit_status(self, result: Regression, flags: GateFlags) -> int:
        """Returns `BROKEN` if an episode ended in an error, and else the gate's status."""
        return BROKEN if result.errors else gate_exit_status(result.gate)
