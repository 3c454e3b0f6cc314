"""Plans a study without running it, and makes reports cheap."""

from contextlib import closing
from unittest import mock

from policyfuzz_services.jobs.registry import JOBS
from policyfuzz_services.jobs.study.request import merge_manifest
from policyfuzz_services.metrics.store.studies import StudyDirectory
from policyfuzz_services.runtime.files import expand_user_path
from policyfuzz_services.wiring.embedded import EmbeddedJobs


def planned(file=None, **options):
    """Returns the directory of a study with these options, and the manifest that it would get."""
    request = JOBS["study"].request({"file": file} | options)
    with closing(EmbeddedJobs(request.code, 1)) as host:
        parameters = request.build(host)
    directory = StudyDirectory(expand_user_path(parameters.folder))
    return directory, merge_manifest(directory, parameters)


def blank_plots():
    """Returns a context in which figures are built but not rendered, which saves most time."""
    return mock.patch("policyfuzz_services.reporting.canvas.as_svg", lambda _figure: b"<svg/>")
