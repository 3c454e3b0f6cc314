"""The status and the progress of a job. jobs.proto specifies each field."""

from policyfuzz_services.domain.model import Model
from policyfuzz_services.domain.summary import Status, Summary


class JobProgress(Model):
    """How far the present stage of a job has come."""

    stage: str = ""
    share: float = 0.0
    """The part of the stage that is done, from 0 to 1."""
    seconds_left: float | None = None
    """The estimated time until the stage ends. None until its pace is known."""
    campaign: Summary | None = None
    """The summary of the campaign that the stage is running, if it runs one."""


class JobSummary(Model):
    """The status of a job on a server."""

    id: str
    kind: str
    status: Status
    reason: str = ""
    """Why the job stopped short: cancelled, shutdown, setup or failure."""
    error: str = ""
    """The cause of a failure, and the way out."""
    created: str = ""
    """When the job was submitted, in ISO 8601."""
    progress: JobProgress = JobProgress()
    campaign: str = ""
    """The id of the server's campaign or study that the job reads or makes, if there is one."""

    @property
    def active(self) -> bool:
        """Whether the job is queued or running."""
        return self.status in ("queued", "running")
