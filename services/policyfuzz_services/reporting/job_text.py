"""TEMPORARY: use `JOBS[kind].format(result)`."""

from typing import Any


def text_of(result: Any) -> str:
    from policyfuzz_services.jobs.registry import JOBS

    return next(job for job in JOBS.values() if type(result) is job.result).format(result)
