"""The dashboard behind a web server, with the services of a folder or of a deployment."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from cheroot import wsgi
from cheroot.ssl.builtin import BuiltinSSLAdapter

from policyfuzz_services.agent.bundle import validate_upload
from policyfuzz_services.campaign.backends import Backends
from policyfuzz_services.campaign.service import LocalCampaigns
from policyfuzz_services.campaign.wire import RemoteCampaigns
from policyfuzz_services.dashboard.app import create_app
from policyfuzz_services.dashboard.site import Site
from policyfuzz_services.domain.errors import ConflictError, InfrastructureError, SetupError
from policyfuzz_services.domain.model import split_address
from policyfuzz_services.jobs.service import LocalJobs
from policyfuzz_services.jobs.store import JobStore
from policyfuzz_services.jobs.wire import RemoteJobs
from policyfuzz_services.metrics.queries.service import LocalQueries
from policyfuzz_services.metrics.queries.wire import RemoteQueries
from policyfuzz_services.metrics.service import TreeMetrics
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.policies import PolicyFolder
from policyfuzz_services.metrics.store.tree import CampaignTree
from policyfuzz_services.reporting.phrases import shell_quote
from policyfuzz_services.runtime.files import scratch_folder
from policyfuzz_services.runtime.rpc import security
from policyfuzz_services.runtime.rpc.channels import Connection
from policyfuzz_services.runtime.user_code import CodeAccess
from policyfuzz_services.simulation.allowlist import Allowlist, GuardedSimulation
from policyfuzz_services.wiring import job_program
from policyfuzz_services.wiring.embedded import embedded_backends

_THREADS = 16
_EXAMPLE_OPTIONS = "--env mountain-car --tests 50000"
_STOP_REQUEST_SECONDS, _POLL_SECONDS = 5.0, 0.05
_log = logging.getLogger(__name__)


@contextmanager
def folder_site(
    folder: Path,
    trust_code: bool = False,
    workers: int | None = None,
    allow_text: Sequence[str] = (),
) -> Iterator[Site]:
    """Yields the site of the campaigns under a folder, whose services run in this process.

    An upload gets no more trust than on a server, whatever stored campaigns get. Jobs last only as
    long as the site does, but what they add to a campaign stays.
    """
    if not folder.is_dir():
        raise SetupError(f"There is no folder {folder}; name one that holds campaigns, or will.")
    tree, code = CampaignTree(folder), CodeAccess(trust_code)
    with ExitStack() as opened:
        scratch = opened.enter_context(scratch_folder())
        policies = scratch / "policies"
        metrics = opened.enter_context(closing(TreeMetrics(tree, PolicyFolder(policies))))
        start_services = partial(embedded_backends, workers=workers, policies=policies)

        def open_backends(code: CodeAccess) -> Backends:
            """Returns services that store in the folder, and start workers only when needed."""
            backends = start_services(scratch, code, eager=False)
            return replace(opened.enter_context(backends), metrics=metrics)

        untrusting = open_backends(CodeAccess(on_server=True))
        guarded = GuardedSimulation(untrusting.simulation, Allowlist(text=allow_text))
        campaigns = LocalCampaigns(
            open_backends(code),
            submission_backends=replace(untrusting, simulation=guarded),
            check_upload=validate_upload,
        )
        settings = job_program.JobSettings(code, partial(start_services, code=code))
        jobs = LocalJobs(JobStore(scratch, tree), job_program.__name__, settings)
        first_folder = shell_quote(tree.folder / "first")
        yield Site(
            campaigns=opened.enter_context(closing(campaigns)),
            jobs=opened.enter_context(closing(jobs)),
            queries=LocalQueries(tree),
            location=str(tree.folder),
            command_arguments=lambda name: shell_quote(tree.find(name)),
            first_command=f"policyfuzz run {_EXAMPLE_OPTIONS} --out {first_folder}",
            new_campaign_id=tree.new_id,
            stop_other_process=partial(_stop_other_process, tree),
        )


@contextmanager
def server_site(address: str, public_address: str | None = None) -> Iterator[Site]:
    """Yields the site of a server's campaigns.

    `public_address` is how the pages' commands name the server, if users reach it at another.
    """
    option = f"--server {shell_quote(public_address or address)}"
    with closing(Connection("campaign", address)) as connection:
        yield Site(
            campaigns=RemoteCampaigns(connection),
            jobs=RemoteJobs(connection),
            queries=RemoteQueries(connection),
            location=public_address or address,
            command_arguments=lambda name: f"{shell_quote(name)} {option}",
            first_command=f"policyfuzz submit {_EXAMPLE_OPTIONS} {option}",
        )


@contextmanager
def serve_site(site: Site, listen: str, allow_anonymous: bool = False) -> Iterator[str]:
    """Serves a site's dashboard over HTTP, and yields the address of its first page.

    The port 0 takes any free one.
    """
    host, port = split_address(listen, "127.0.0.1:8050")
    security.refuse_exposure(listen, allow_anonymous)
    tls = security.certificate_and_key()
    app = create_app(site, security.authorization(), is_tls=bool(tls))
    server = _WebServer((host.strip("[]"), port), app, _THREADS, request_queue_size=128)
    if tls:
        server.ssl_adapter = BuiltinSSLAdapter(*tls)
    try:
        server.prepare()
    except OSError as error:
        raise InfrastructureError(f"Cannot listen on {listen}; is the port in use?") from error
    port = int(server.bind_addr[1])
    # Browsers share the cookies of all the ports of a host.
    app.config["SESSION_COOKIE_NAME"] = f"policyfuzz-{port}"
    threading.Thread(target=server.serve, daemon=True).start()
    try:
        yield f"{'https' if tls else 'http'}://{host}:{port}/"
    finally:
        server.stop()


class _WebServer(wsgi.Server):
    """The WSGI server, with its own complaints moved to the debug log."""

    def error_log(self, msg: str = "", level: int = 0, traceback: bool = False) -> None:
        """Logs a complaint, such as about a browser that hung up, at the debug level."""
        _log.debug("%s", msg, exc_info=traceback)


def _stop_other_process(tree: CampaignTree, campaign: str) -> None:
    """Asks the command that is running a campaign to stop it, by leaving a stop file there.

    Returns at once if nothing runs the campaign, and raises if its program ignores the file.
    """
    directory = CampaignDirectory(tree.find(campaign))
    if not directory.summary().active:
        return
    try:
        directory.stop_file.touch()
    except OSError as error:
        raise InfrastructureError(f"Cannot write in {directory.path}: {error.strerror}.") from error
    deadline = time.monotonic() + _STOP_REQUEST_SECONDS
    try:
        while directory.stop_file.exists() and directory.summary().active:
            if time.monotonic() > deadline:
                raise ConflictError(
                    f"{campaign} runs in a program that takes no request to stop, such as a study "
                    "or a sign-off; stop it there, with Ctrl-C."
                )
            time.sleep(_POLL_SECONDS)
    finally:
        directory.stop_file.unlink(missing_ok=True)
