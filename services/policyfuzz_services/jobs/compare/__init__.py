"""The job that ranks checkpoints. See docs/signoff.md."""

from policyfuzz_services.jobs.compare.models import CompareArguments, CompareSpec, Ranking
from policyfuzz_services.jobs.declaration import Job


class CompareJob(Job[CompareSpec, Ranking]):
    """Rank checkpoints by their failures on the same cases."""

    name = "compare"
    spec, result = CompareSpec, Ranking
    work = "job:compare"
    text = "report:format_ranking"
    subject = "setup"
    setup_flags = ()
    arguments = CompareArguments
    builder = "request:compare_request"
