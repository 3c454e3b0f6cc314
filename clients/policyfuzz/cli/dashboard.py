"""The command that serves the dashboard."""

from contextlib import suppress
from pathlib import Path

import click

from policyfuzz.cli import options
from policyfuzz.cli.command import Output, command, say, wait_for_interrupt
from policyfuzz_services.domain.errors import SetupError


@command()
@click.argument("folder", type=options.PATH, required=False)
@click.option("--server", metavar="HOST:PORT", help="Show this server's campaigns instead.")
@click.option(
    "--listen", metavar="HOST:PORT", default="127.0.0.1:8050", show_default=True, help="Where."
)
@click.option("--public-server", metavar="HOST:PORT", help="How the pages' commands name --server.")
@click.option(
    "--allow-anonymous",
    is_flag=True,
    envvar="POLICYFUZZ_ALLOW_ANONYMOUS",
    help="Serve beyond loopback without a token.",
)
@click.option(
    "--allow-text",
    metavar="PATTERN",
    multiple=True,
    help="The arguments, options and attributes to which an uploaded campaign may give text.",
)
@click.option("--workers", metavar="N", type=click.IntRange(1, 1_024), help="Worker processes.")
@options.trust_code
def dashboard(
    folder: Path | None,
    server: str | None,
    listen: str,
    public_server: str | None,
    allow_anonymous: bool,
    allow_text: tuple[str, ...],
    workers: int | None,
    trust_code: bool,
) -> Output:
    """Watch the campaigns under FOLDER, by default this one, or those of a server, in a browser.

    With POLICYFUZZ_TOKEN set, it asks for that token.
    """
    if server and (folder or trust_code or workers or allow_text):
        raise SetupError(
            "With --server the work is the server's, so leave out FOLDER, --trust-code, --workers "
            "and --allow-text."
        )
    from policyfuzz.uploaded_campaigns import uploaded_spec
    from policyfuzz_services.wiring.dashboard import folder_site, server_site, serving

    if server:
        opening = server_site(server, uploaded_spec, public_server)
    else:
        opening = folder_site(folder or Path(), uploaded_spec, trust_code, workers, allow_text)
    with opening as site, serving(site, listen, allow_anonymous) as address:
        say(f"The dashboard of {site.place} is at {address}; Ctrl-C stops it.")
        with suppress(KeyboardInterrupt):
            wait_for_interrupt()
    return Output({"address": address}, "")
