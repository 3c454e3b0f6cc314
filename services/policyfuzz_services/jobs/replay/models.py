"""What a replay is asked, and what it finds."""

from pydantic import Field

from policyfuzz_services.domain.model import Whole, omitted_unless_set
from policyfuzz_services.domain.notices.notice import WithNotices
from policyfuzz_services.jobs.declaration import JobParameters


class ReplaySpec(JobParameters):
    outputs = ("video", "plot")

    campaign: str
    ids: list[int] = Field(default_factory=list)
    every_crash: bool = False
    reruns: Whole = Field(default=0, le=10_000)
    video: str | None = None
    plot: str | None = omitted_unless_set(None)


class Replay(WithNotices):
    replayed: int = 0
    identical: int = 0
    crashed: int = 0
    """How many ended in a crash this time, identical or not."""
    stored_crashes: int = 0
    recurred: int = 0
    """Of the `stored_crashes` among those replayed, how many crashed again."""
    differing: list[int] = Field(default_factory=list)
    crashed_with_recorded_actions: int = 0
    """Of the differing crashes, those that the stored actions still bring about."""
    reruns: int = 0
    crashes_in_reruns: dict[int, int] = Field(default_factory=dict)
    """For each test, in how many of the `reruns` with other action noise it crashed."""
    repeatable: bool = True
    """Whether the environment promises identical episodes at all."""
    video: str | None = None
    plot: str | None = omitted_unless_set(None)
    broken: dict[int, dict[str, float]] = omitted_unless_set({})
    """For each test that was named, the margins of the requirements that it breaks."""
