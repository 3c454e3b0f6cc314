"""TODO."""

from policyfuzz_services.domain.model import Model
from policyfuzz_services.domain.summary import Status, Summary


class JobProgress(Model):
    stage: str = ""
    share: float = 0.0
    seconds_left: float | None = None
    campaign: Summary | None = None


class JobSummary(Model):
    id: str
    kind: str
    status: Status
    reason: str = ""
    error: str = ""
    created: str = ""
    progress: JobProgress = JobProgress()

    @property
    def active(self) -> bool:
        return self.status in ("queued", "running")
