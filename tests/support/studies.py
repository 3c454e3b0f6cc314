"""A study as stated, without running it."""

from contextlib import closing

from policyfuzz_services.jobs.study import request as study_plans
from policyfuzz_services.wiring.embedded import EmbeddedJobs


def planned(file=None, **options):
    """Returns its directory, and the manifest that it would get."""
    request, directory = study_plans.study(file, **options)
    with closing(EmbeddedJobs(request.code, 1)) as host:
        return directory, directory.settled(request.build(host))
