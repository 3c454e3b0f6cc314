"""The commands that run servers: `serve` for one gRPC service or all, and `dashboard`."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from policyfuzz.cli import options
from policyfuzz.cli.command import Output, command, say, wait_for_interrupt
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.times import parse_duration
from policyfuzz_services.wiring.addresses import (
    ALL,
    DEFAULT_ADDRESSES,
    LISTENING,
    consecutive_addresses,
)


def _environment_option(
    name: str, description: str, **details: Any
) -> Callable[[options.F], options.F]:
    """Returns a click option that can also be set by the variable POLICYFUZZ_NAME."""
    variable = f"POLICYFUZZ_{name.upper().replace('-', '_')}"
    return click.option(
        f"--{name}",
        help=description,
        envvar=variable,
        show_envvar=True,
        show_default=True,
        **details,
    )


def _peer_options(function: Callable[..., Output]) -> Callable[..., Output]:
    """Adds to a command one option for the address of each inner service."""
    for name, address in reversed(DEFAULT_ADDRESSES.items()):
        if name != "campaign":
            where = f"Where the {name} service is."
            function = _environment_option(name, where, metavar="HOST:PORT", default=address)(
                function
            )
    return function


def _parse_route(text: str) -> tuple[str, str]:
    """Splits ENV=HOST:PORT into the environment and the address."""
    env, _, address = text.partition("=")
    if not (env and address):
        raise SetupError(f"{text!r} should be ENV=HOST:PORT, such as carla=127.0.0.1:50062.")
    return env, address


def _parse_patience(text: str) -> float:
    """Returns the seconds of a duration such as "2m", or of a whole number without a unit."""
    seconds = float(text) if text.isdecimal() else parse_duration(text)
    if seconds is None or seconds < 0:
        raise ValueError(f"{text!r} should be a duration, such as 90 or 2m")
    return seconds


@command()
@click.argument("service")
@_environment_option(
    "listen", "By default the service's own port on 127.0.0.1.", metavar="HOST:PORT"
)
@_peer_options
@_environment_option(
    "route",
    "Campaign, validation, fuzzer, metrics: another simulation service, for one environment.",
    metavar="ENV=HOST:PORT",
    multiple=True,
)
@options.site
@_environment_option(
    "store",
    "Metrics: where campaigns and policies are kept.",
    metavar="DIR",
    type=options.PATH,
    default="store",
)
@_environment_option(
    "model", "Monitor: the file that monitor train wrote.", metavar="FILE", type=options.PATH
)
@_environment_option(
    "workers",
    "Simulation: worker processes. Campaign, metrics: rollouts at once for each campaign or job. "
    "By default one per core.",
    metavar="N",
    type=click.IntRange(1, 1_024),
)
@_environment_option(
    "at-once",
    "Campaign: how many run while the others wait.",
    metavar="N",
    type=click.IntRange(1, 128),
    default=4,
)
@_environment_option(
    "jobs-at-once",
    "Metrics: how many jobs run while the others wait.",
    metavar="N",
    type=click.IntRange(1, 128),
    default=2,
)
@_environment_option(
    "patience",
    "Campaign, metrics: how long a lost service is awaited, such as 90 or 2m.",
    metavar="SECONDS",
    type=_parse_patience,
    default="120",
)
@_environment_option(
    "policies",
    "Simulation: run policies in its workers, which is faster, or in the agent service. By "
    "default in the workers, unless --agent is given without --metrics.",
    type=click.Choice(["worker", "agent"]),
)
@_environment_option(
    "load-env",
    "Simulation: a module that registers Gymnasium ids, or [NAME=]MODULE:FACTORY.",
    metavar="MODULE",
    multiple=True,
)
@_environment_option(
    "allow-env",
    "Simulation: the installed environments that clients may name.",
    metavar="PATTERN",
    multiple=True,
    default=["*"],
)
@_environment_option(
    "allow-text",
    "Simulation: the arguments, options and attributes to which clients may give text.",
    metavar="PATTERN",
    multiple=True,
)
@_environment_option("allow-anonymous", "Serve beyond loopback without a token.", is_flag=True)
@_environment_option("probes", "Also answer health checks here, without TLS.", metavar="HOST:PORT")
@_environment_option("prometheus", "Serve Prometheus metrics here.", metavar="HOST:PORT")
def serve(
    service: str,
    listen: str | None,
    route: tuple[str, ...],
    **settings: Any,
) -> Output:
    """Run one SERVICE: campaign, simulation, agent, validation, fuzzer, metrics or monitor.

    "all" runs the first six in this process, on the port of --listen and the five after it.

    POLICYFUZZ_TOKEN sets the token. POLICYFUZZ_TLS_CERT, POLICYFUZZ_TLS_KEY and POLICYFUZZ_TLS_CA
    name the files for TLS.
    """
    if service not in LISTENING:
        raise SetupError(f"There is no service {service!r}; {suggest(service, LISTENING)}")
    from policyfuzz_services.runtime.logs import configure_service_logging, events
    from policyfuzz_services.wiring.served import Deployment, run_service

    peers = {name: settings.pop(name) for name in DEFAULT_ADDRESSES if name in settings}
    source = click.get_current_context().get_parameter_source
    stated = {name for name in peers if source(name) != click.core.ParameterSource.DEFAULT}
    if service == ALL:
        consecutive = consecutive_addresses(listen or LISTENING[ALL])
        peers = {name: peers[name] if name in stated else consecutive[name] for name in peers}
    elif "agent" in stated and "metrics" not in stated:
        # Its workers would not find the policies.
        settings["policies"] = settings["policies"] or "agent"
    settings["policies"] = settings["policies"] or "worker"
    deployment = Deployment(
        listen=listen or LISTENING[service],
        addresses=peers,
        routes=dict(map(_parse_route, route)),
        **settings,
    )
    configure_service_logging(service)
    with run_service(service, deployment) as server:
        try:
            events.info("Serving %s on %s.", service, server.address)
            wait_for_interrupt()
        except KeyboardInterrupt:
            events.info("Draining.")
    events.info("Stopped.")
    return Output({"service": service, "address": server.address}, "")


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
    from policyfuzz_services.wiring.dashboard import folder_site, serve_site, server_site

    if server:
        site_context = server_site(server, public_server)
    else:
        site_context = folder_site(folder or Path(), trust_code, workers, allow_text)
    with site_context as site, serve_site(site, listen, allow_anonymous) as address:
        say(f"The dashboard of {site.location} is at {address}; Ctrl-C stops it.")
        with suppress(KeyboardInterrupt):
            wait_for_interrupt()
    return Output({"address": address}, "")
