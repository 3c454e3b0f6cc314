"""The job that runs stored tests again, and films or plots one."""

from typing import TYPE_CHECKING, Any

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.exit_status import GATE_FAILED, SUCCESS, GateFlags
from policyfuzz_services.jobs.declaration import Job
from policyfuzz_services.jobs.replay.models import Replay, ReplaySpec

if TYPE_CHECKING:
    from policyfuzz_services.jobs.request import Request


class ReplayJob(Job[ReplaySpec, Replay]):
    """Run stored tests again and compare them with their record; by default the first crash."""

    name = "replay"
    spec, result = ReplaySpec, Replay
    work = "job:replay"
    text = "report:replay_lines"
    has_viewer = True

    def request(self, arguments: dict[str, Any], server: str | None = None) -> "Request":
        """Returns the request. Without ids, a video or a plot, it replays every crash."""
        is_recorded = bool(arguments.get("video") or arguments.get("plot"))
        if arguments.get("ids") is None:
            return super().request(arguments | {"every_crash": not is_recorded}, server)
        ids = list(arguments["ids"])
        if arguments.get("every_crash") and (ids or is_recorded):
            raise SetupError(
                "--all replays every crash, so it goes with neither ids nor --video or --plot."
            )
        return super().request(arguments | {"ids": ids}, server)

    def exit_status(self, result: Replay, flags: GateFlags) -> int:
        """Returns `GATE_FAILED` if a replay differed although the environment is repeatable."""
        return GATE_FAILED if result.differing and result.repeatable else SUCCESS
