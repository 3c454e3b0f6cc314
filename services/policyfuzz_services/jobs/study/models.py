"""What a study is asked, and what it finds."""

from typing import Annotated

from pydantic import Field

from policyfuzz_services.domain.model import Count, Model
from policyfuzz_services.domain.spec import CampaignSpec
from policyfuzz_services.domain.summary import Summary
from policyfuzz_services.jobs.declaration import JobParameters
from policyfuzz_services.jobs.report.models import Report

BASELINE = "random"
DEFAULT_REPEATS = 10

Repeats = Annotated[Count, Field(le=1_000)]


class StudySpec(JobParameters):
    inputs, resumes = ("folder",), True

    spec: CampaignSpec
    strategies: list[str]
    repeats: Repeats = DEFAULT_REPEATS
    folder: str | None = None
    server: str | None = None


class Study(Model):
    report: Report
    campaigns: list[Summary]
