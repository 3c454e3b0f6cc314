"""The job that finds how much of each disturbance an agent tolerates. See docs/signoff.md."""

from typing import TYPE_CHECKING, Any

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.jobs.declaration import Job
from policyfuzz_services.jobs.envelope.models import Envelope, EnvelopeSpec

if TYPE_CHECKING:
    from policyfuzz_services.campaign_file.setup import Setup
    from policyfuzz_services.jobs.request import Request


class EnvelopeJob(Job[EnvelopeSpec, Envelope]):
    """Find how much of each disturbance an agent tolerates.

    FILE may be a campaign's folder, whose report then shows the result.
    """

    name = "envelope"
    spec, result = EnvelopeSpec, Envelope
    work = "job:envelope"
    text = "report:format_envelope"
    section = "report:section"
    subject = "setup"
    is_resumable = True
    setup_overrides = ("seed", "tests")

    def request(self, arguments: dict[str, Any], server: str | None = None) -> "Request":
        """Returns the request, and refuses a time budget in place of a number of tests."""
        if arguments.get("time") is not None:
            raise SetupError("An envelope needs a fixed number of tests; give one with --tests.")
        return super().request(arguments, server)

    def default_folder(self, setup: "Setup") -> str:
        """Returns a new folder under campaigns/, so that an envelope is always stored."""
        return self.new_folder(setup)
