"""The list of all jobs, and the spec that holds any one of them."""

import importlib
import inspect
from typing import TYPE_CHECKING, Any

from pydantic import Field, create_model, model_validator
from typing_extensions import Self

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.model import Count, Model
from policyfuzz_services.jobs.declaration import Job, JobParameters

# A report shows the jobs' sections in this order.
_FOLDERS = [
    "envelope",
    "estimate",
    "compare",
    "signoff",
    "triage",
    "regress",
    "repair",
    "monitor",
    "replay",
    "study",
    "report",
]


def _declared_jobs(package: str) -> list[type[Job[Any, Any]]]:
    """Returns the subclasses of `Job` with a name that a package's `__init__.py` defines."""
    classes = inspect.getmembers(importlib.import_module(package), inspect.isclass)
    return [
        declared
        for _, declared in classes
        if issubclass(declared, Job)
        and declared.__module__ == package
        and hasattr(declared, "name")
    ]


JOBS: dict[str, Job[Any, Any]] = {
    declared.name: declared()
    for folder in _FOLDERS
    for declared in _declared_jobs(f"{__package__}.{folder}")
}
"""Every job, by its name."""

if TYPE_CHECKING:
    _FieldForEachJob = Model
else:
    _FieldForEachJob = create_model(
        "_FieldForEachJob",
        __base__=Model,
        **{name: (job.spec | None, None) for name, job in JOBS.items()},
    )


class JobSpec(_FieldForEachJob):
    """One job to run. Like its proto message it has a field for each kind, of which one is set."""

    workers: Count | None = Field(default=None, le=limits.WORKERS)

    @classmethod
    def of(cls, work: JobParameters, workers: int | None = None) -> Self:
        """Returns the spec that runs `work`, whose type decides the kind of job."""
        kind = next(name for name, job in JOBS.items() if type(work) is job.spec)
        return cls.model_validate({kind: work, "workers": workers})

    @model_validator(mode="after")
    def _require_one_kind(self) -> Self:
        if sum(getattr(self, kind) is not None for kind in JOBS) != 1:
            raise ValueError(f"should set exactly one of {', '.join(JOBS)}")
        return self

    @property
    def kind(self) -> str:
        """The name of the job whose field is set."""
        return next(kind for kind in JOBS if getattr(self, kind) is not None)

    @property
    def work(self) -> JobParameters:
        """The value of the field that is set."""
        work: JobParameters = getattr(self, self.kind)
        return work

    def with_work(self, work: JobParameters) -> Self:
        """Returns a copy with other parameters for the same kind of job."""
        changes: dict[str, Any] = {self.kind: work}
        return self.replace(**changes)
