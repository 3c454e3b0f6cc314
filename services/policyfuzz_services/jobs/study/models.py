"""The parameters and the result of a study."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field
from typing_extensions import Self

from policyfuzz_services.domain.model import Count, Model
from policyfuzz_services.domain.spec import CampaignSpec
from policyfuzz_services.domain.summary import Summary
from policyfuzz_services.jobs.declaration import JobParameters, input_folder
from policyfuzz_services.jobs.options import Option, Options
from policyfuzz_services.jobs.report.models import Report

DEFAULT_REPEATS = 10

Repeats = Annotated[Count, Field(le=1_000)]


def _split_names(value: Any) -> list[str]:
    """Returns the names in a text such as "mdpfuzz,qdfuzz", or in a list of such texts."""
    parts = [value] if isinstance(value, str) else value
    if not isinstance(parts, list | tuple) or not all(isinstance(part, str) for part in parts):
        raise ValueError(f"should be names such as mdpfuzz,qdfuzz, not {value!r:.60}")
    return [name for part in parts for name in re.findall(r"[^\s,;\[\]]+", part)]


Names = Annotated[list[str], BeforeValidator(_split_names)]


class StudyArguments(Options):
    """What users give to a study besides the set-up that its campaigns share."""

    strategies: Annotated[Names | None, Option("A,B")] = None
    """The strategies to compare; random always joins."""
    repeats: Annotated[Repeats | None, Option("R", default=DEFAULT_REPEATS)] = None
    """Campaigns of each strategy."""
    out: Annotated[Path | str | None, Option("DIR", default="in campaigns/")] = None
    """The study's folder."""


class StudySpec(JobParameters):
    """What a study is asked to run: a campaign of `spec` for each strategy and repeat."""

    inputs, resumes = ("folder",), True

    spec: CampaignSpec
    strategies: list[str]
    repeats: Repeats = DEFAULT_REPEATS
    folder: str | None = None
    server: str | None = None
    """The server's address. Under a budget in time, a study goes on only where it began."""

    @property
    def created_folder(self) -> str | None:
        """The study's folder."""
        return self.folder

    def with_default_output(self) -> Self:
        """Returns the spec with a server's own folder for the study, if it names none."""
        return self if self.folder else self.replace(folder=f"{input_folder(1)}/study")


class Study(Model):
    """The result of a study: its report, and the summary of each of its campaigns."""

    report: Report
    campaigns: list[Summary]
