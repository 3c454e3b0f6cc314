"""The job that runs every stage before a release, and gives one verdict. See docs/signoff.md."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from policyfuzz_services.domain.exit_status import (
    BROKEN,
    GateFlags,
    campaign_exit_status,
    gate_exit_status,
)
from policyfuzz_services.jobs.declaration import Job
from policyfuzz_services.jobs.signoff.models import Signoff, SignoffSpec
from policyfuzz_services.jobs.triage import TriageJob
from policyfuzz_services.reporting.phrases import shell_quote

if TYPE_CHECKING:
    from policyfuzz_services.campaign_file.setup import Setup


class SignoffJob(Job[SignoffSpec, Signoff]):
    """Run a campaign, its triage, the envelope and the estimate, and write one report.

    FILE may be the folder of a finished campaign, or of a sign-off to continue.
    """

    name = "signoff"
    spec, result = SignoffSpec, Signoff
    work = "job:signoff"
    text = "report:format_signoff"
    subject = "setup"
    is_resumable = True
    setup_flags = ("agent", "validator", "strategy")
    has_crash_gate = True
    supersedes_report = True

    def default_folder(self, setup: "Setup") -> str:
        """Returns the folder that the set-up names, or else a new one under campaigns/."""
        return setup.stated.out or self.new_folder(setup)

    def apply_gate(self, result: Signoff, flags: GateFlags) -> Signoff:
        """Returns the result with pass or fail decided anew from its stages and the flags."""
        result = result.replace(notices=flags.add_waivers(result.notices))
        fail_on = flags.fail_on or result.fail_on
        return result.with_gate(fail_on, result.campaign, result.envelope, result.estimate)

    def exit_status(self, result: Signoff, flags: GateFlags) -> int:
        """Returns `BROKEN` after triage errors, else the campaign's or the gate's status."""
        if result.triage.errors:
            return BROKEN
        return campaign_exit_status(result.campaign) or gate_exit_status(result.gate)

    def document(self, result: Signoff, flags: GateFlags) -> dict[str, Any]:
        """Returns the result with the fields of its stages at the top level too."""
        document = result.model_dump(mode="json")
        stages = (document[stage] or {} for stage in ("campaign", "triage", "envelope", "estimate"))
        return {key: value for stage in stages for key, value in stage.items()} | document

    def with_commands(self, result: Signoff, name_campaign: Callable[[Path], str]) -> Signoff:
        """Returns the result with replay commands that name the sign-off's folder."""
        # Its campaign has been downloaded with it, so the commands need no server.
        folder = shell_quote(Path(result.directory))
        return result.replace(triage=TriageJob().with_commands(result.triage, lambda _: folder))
