"""The dashboard behind a web server, over a folder or a deployment."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from cheroot import wsgi
from cheroot.ssl.builtin import BuiltinSSLAdapter

from policyfuzz_services.campaign.wire import RemoteCampaigns
from policyfuzz_services.dashboard.app import create_app
from policyfuzz_services.dashboard.site import Site, SpecReader
from policyfuzz_services.domain.errors import InfrastructureError, SetupError
from policyfuzz_services.domain.model import split_address
from policyfuzz_services.jobs.service import LocalJobs
from policyfuzz_services.jobs.store import JobStore
from policyfuzz_services.jobs.wire import RemoteJobs
from policyfuzz_services.metrics.queries.service import LocalQueries
from policyfuzz_services.metrics.queries.wire import RemoteQueries
from policyfuzz_services.metrics.store.tree import CampaignTree
from policyfuzz_services.reporting.phrases import shell_quote
from policyfuzz_services.runtime.files import scratch_folder
from policyfuzz_services.runtime.rpc import security
from policyfuzz_services.runtime.rpc.channels import Connection
from policyfuzz_services.runtime.user_code import CodeAccess
from policyfuzz_services.simulation.allowlist import Allowlist
from policyfuzz_services.wiring import job_program
from policyfuzz_services.wiring.folder_campaigns import FolderCampaigns

_THREADS = 16
_EXAMPLE = "--env mountain-car --tests 50000"
_log = logging.getLogger(__name__)


class _WebServer(wsgi.Server):
    def error_log(self, msg: str = "", level: int = 0, traceback: bool = False) -> None:
        """These are about browsers that hang up; the application logs its own errors."""
        _log.debug("%s", msg, exc_info=traceback)


@contextmanager
def folder_site(
    folder: Path, read_spec: SpecReader, trust_code: bool, workers: int | None, text: Sequence[str]
) -> Iterator[Site]:
    """Jobs last only as long as it does, but what they add to a campaign stays."""
    if not folder.is_dir():
        raise SetupError(f"There is no folder {folder}; name one that holds campaigns, or will.")
    tree = CampaignTree(folder)
    with scratch_folder() as scratch:
        settings = job_program.EmbeddedSettings(
            CodeAccess(trust_code), workers, scratch / "policies"
        )
        with (
            closing(FolderCampaigns(tree, settings, Allowlist(text=text))) as campaigns,
            closing(LocalJobs(JobStore(scratch, tree), job_program.__name__, settings)) as jobs,
        ):
            yield Site(
                campaigns=campaigns,
                jobs=jobs,
                queries=LocalQueries(tree),
                read_spec=read_spec,
                place=str(tree.folder),
                typed=lambda name: shell_quote(tree.find(name)),
                first_command=f"policyfuzz run {_EXAMPLE} --out {shell_quote(tree.folder / 'first')}",
            )


@contextmanager
def server_site(address: str, read_spec: SpecReader, public: str | None = None) -> Iterator[Site]:
    """`public` is the server's address for users, if that is another."""
    option = f"--server {shell_quote(public or address)}"
    with closing(Connection("campaign", address)) as connection:
        yield Site(
            campaigns=RemoteCampaigns(connection),
            jobs=RemoteJobs(connection),
            queries=RemoteQueries(connection),
            read_spec=read_spec,
            place=public or address,
            typed=lambda name: f"{shell_quote(name)} {option}",
            first_command=f"policyfuzz submit {_EXAMPLE} {option}",
        )


@contextmanager
def serving(site: Site, listen: str, allow_anonymous: bool = False) -> Iterator[str]:
    """Yields the address of the first page. The port 0 takes any free one."""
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
        yield f"http{'s' * bool(tls)}://{host}:{port}/"
    finally:
        server.stop()
