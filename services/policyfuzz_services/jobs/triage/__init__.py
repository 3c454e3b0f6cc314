"""The jobs that group a campaign's crashes by cause, and show one group. See docs/triage.md."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from policyfuzz_services.domain.exit_status import BROKEN, GATE_FAILED, SUCCESS, GateFlags
from policyfuzz_services.jobs.declaration import Job
from policyfuzz_services.jobs.triage.models import ExampleReplay, ExampleSpec, Triage, TriageSpec

if TYPE_CHECKING:
    from policyfuzz_services.jobs.request import Request


class TriageJob(Job[TriageSpec, Triage]):
    """Group a campaign's crashes into failure modes by cause, each with a rule and an example."""

    name = "triage"
    spec, result = TriageSpec, Triage
    work = "job:triage"
    text = "report:triage_lines"
    section = "report:triage_section"
    is_resumable = True

    def exit_status(self, result: Triage, flags: GateFlags) -> int:
        """Returns `BROKEN` if an episode ended in an error, and otherwise `SUCCESS`."""
        return BROKEN if result.errors else SUCCESS

    def with_commands(self, result: Triage, name_campaign: Callable[[Path], str]) -> Triage:
        """Returns the result with replay commands that name the campaign for this machine."""
        from policyfuzz_services.jobs.triage.report import with_replay_commands

        campaign = name_campaign(Path(result.folder).parent)
        return with_replay_commands(result, campaign, names_code=False)


class ModeReplayJob(Job[ExampleSpec, ExampleReplay]):
    """Run the example of a stored failure mode again."""

    name = "replay_mode"
    command, selector = "triage", "mode"
    spec, result = ExampleSpec, ExampleReplay
    work = "job:replay_mode"
    text = "report:example_replay_lines"

    def request(self, arguments: dict[str, Any], server: str | None = None) -> "Request":
        """Returns the request, always for a single worker, since it runs one episode."""
        return super().request(arguments | {"workers": 1}, server)

    def exit_status(self, result: ExampleReplay, flags: GateFlags) -> int:
        """Returns `GATE_FAILED` if the replay differed although the environment is repeatable."""
        return GATE_FAILED if result.repeatable and not result.identical else SUCCESS
