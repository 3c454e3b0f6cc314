"""What a replay is asked, and what it finds."""

from typing import Annotated

from pydantic import Field

from policyfuzz_services.domain.model import Whole, omitted_unless_set
from policyfuzz_services.domain.notices.notice import WithNotices
from policyfuzz_services.jobs.declaration import FileReference, JobParameters
from policyfuzz_services.jobs.options import Option, StoredFolder


class ReplaySpec(JobParameters):
    """Which stored tests to run again, and where to record one."""

    outputs = ("video", "plot")

    campaign: StoredFolder
    """The campaign."""
    ids: Annotated[list[Whole], Option("ID", command="argument", python="positional")] = Field(
        default_factory=list
    )
    """The tests. In Python the default is every crash, or the first for a video or a plot."""
    every_crash: Annotated[bool, Option(flag="--all", python=None)] = False
    """Replay every crash."""
    video: Annotated[str | None, Option("FILE")] = None
    """Film one test: .gif, .mp4, or .zip for frames."""
    plot: Annotated[str | None, Option("FILE")] = omitted_unless_set(None)
    """Plot one test's signals, as .png."""
    signals: Annotated[list[str], Option("NAME", flag="--signal")] = omitted_unless_set(
        [], max_length=8
    )
    """Add a signal to the plot, such as joint.left_knee_joint.torque."""
    reruns: Annotated[Whole, Option("N")] = Field(default=0, le=10_000)
    """For a stochastic agent, also run each test so many times with other noise."""


class Replay(WithNotices):
    """How the tests that were run again compare with their records."""

    replayed: int = 0
    identical: int = 0
    crashed: int = 0
    """How many tests ended in a crash this time, identical or not."""
    stored_crashes: int = 0
    recurred: int = 0
    """How many of the `stored_crashes` among the replayed tests crashed again."""
    differing: list[int] = Field(default_factory=list)
    """The ids of the tests that came out otherwise."""
    crashed_with_recorded_actions: int = 0
    """How many of the differing crashes the stored actions still bring about."""
    reruns: int = 0
    crashes_in_reruns: dict[int, int] = Field(default_factory=dict)
    """The number of `reruns` with other action noise that crashed, by test."""
    repeatable: bool = True
    """Whether the environment promises identical episodes at all."""
    video: FileReference | None = None
    plot: FileReference | None = omitted_unless_set(None)
    ended: dict[int, list[str]] = omitted_unless_set({})
    """The endings of a robot that were met, for each test that was named."""
    broken: dict[int, dict[str, float]] = omitted_unless_set({})
    """The margins of the broken requirements, for each test that was named."""
