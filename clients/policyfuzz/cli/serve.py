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
from policyfuzz_services.wiring import addresses
from policyfuzz_services.wiring.addresses import ALL, DEFAULT_ADDRESSES, LISTENING

_ADDRESS = "HOST:PORT"
_WORKERS, _AT_ONCE = click.IntRange(1, 1_024), click.IntRange(1, 128)


def _setting(
    name: str, metavar: str | None, help: str, **details: Any
) -> Callable[[options.F], options.F]:
    """Returns a click option that can also be set by the variable POLICYFUZZ_NAME."""
    variable = f"POLICYFUZZ_{name.upper().replace('-', '_')}"
    details |= {"envvar": variable, "show_envvar": True, "show_default": True}
    return click.option(f"--{name}", metavar=metavar, help=help, **details)


def _peer_options(function: Callable[..., Output]) -> Callable[..., Output]:
    """Adds to a command one option for the address of each inner service."""
    for name, address in reversed(DEFAULT_ADDRESSES.items()):
        if name != "campaign":
            option = _setting(name, _ADDRESS, f"Where the {name} service is.", default=address)
            function = option(function)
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


_allow_anonymous = _setting(
    "allow-anonymous", None, "Serve beyond loopback without a token.", is_flag=True
)


@command()
@click.argument("service")
@_setting("listen", _ADDRESS, "By default the service's own port on 127.0.0.1.")
@_peer_options
@_setting(
    "route",
    "ENV=HOST:PORT",
    "Campaign, validation, fuzzer, metrics: another simulation service, for one environment.",
    multiple=True,
)
@options.site
@_setting(
    "store",
    "DIR",
    "Metrics: where campaigns and policies are kept.",
    type=options.PATH,
    default="store",
)
@_setting("model", "FILE", "Monitor: the file that monitor train wrote.", type=options.PATH)
@_setting(
    "workers",
    "N",
    "Simulation: worker processes. Campaign, metrics: rollouts at once for each campaign or job. "
    "By default one per core.",
    type=_WORKERS,
)
@_setting("at-once", "N", "Campaign: how many run while the others wait.", type=_AT_ONCE, default=4)
@_setting(
    "jobs-at-once",
    "N",
    "Metrics: how many jobs run while the others wait.",
    type=_AT_ONCE,
    default=2,
)
@_setting(
    "patience",
    "SECONDS",
    "Campaign, metrics: how long a lost service is awaited, such as 90 or 2m.",
    type=_parse_patience,
    default="120",
)
@_setting(
    "policies",
    None,
    "Simulation: run policies in its workers, which is faster, or in the agent service. By "
    "default in the workers, unless --agent is given without --metrics.",
    type=click.Choice(["worker", "agent"]),
)
@_setting(
    "load-env",
    "MODULE",
    "Simulation: a module that registers Gymnasium ids, or [NAME=]MODULE:FACTORY.",
    multiple=True,
)
@_setting(
    "allow-env",
    "PATTERN",
    "Simulation: the installed environments that clients may name.",
    multiple=True,
    default=["*"],
)
@_setting(
    "allow-text",
    "PATTERN",
    "Simulation: the arguments, options and attributes to which clients may give text.",
    multiple=True,
)
@_allow_anonymous
@_setting("probes", _ADDRESS, "Also answer health checks here, without TLS.")
@_setting("prometheus", _ADDRESS, "Serve Prometheus metrics here.")
def serve(service: str, listen: str | None, route: tuple[str, ...], **settings: Any) -> Output:
    """Run one SERVICE: campaign, simulation, agent, validation, fuzzer, metrics or monitor.

    "all" runs the first six in this process, on the port of --listen and the five after it.

    POLICYFUZZ_TOKEN sets the token. POLICYFUZZ_TLS_CERT, POLICYFUZZ_TLS_KEY and POLICYFUZZ_TLS_CA
    name the files for TLS.
    """
    if service not in LISTENING:
        raise SetupError(f"There is no service {service!r}; {suggest(service, LISTENING)}")
    from policyfuzz_services.runtime.logs import configure_service_logging, events
    from policyfuzz_services.wiring.served import Deployment, run_service

    listen = listen or LISTENING[service]
    peers = {name: settings.pop(name) for name in DEFAULT_ADDRESSES if name in settings}
    source = click.get_current_context().get_parameter_source
    stated = {name for name in peers if source(name) != click.core.ParameterSource.DEFAULT}
    if service == ALL:
        consecutive = addresses.consecutive_addresses(listen)
        peers = {name: peers[name] if name in stated else consecutive[name] for name in peers}
    # Without the metrics service, the workers would not find the policies.
    has_only_agent = service != ALL and "agent" in stated and "metrics" not in stated
    settings["policies"] = settings["policies"] or ("agent" if has_only_agent else "worker")
    routes = dict(map(_parse_route, route))
    deployment = Deployment(listen=listen, addresses=peers, routes=routes, **settings)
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
@click.option("--server", metavar=_ADDRESS, help="Show this server's campaigns instead.")
@click.option(
    "--listen", metavar=_ADDRESS, default="127.0.0.1:8050", show_default=True, help="Where."
)
@click.option("--public-server", metavar=_ADDRESS, help="How the pages' commands name --server.")
@_allow_anonymous
@click.option(
    "--allow-text",
    metavar="PATTERN",
    multiple=True,
    help="The arguments, options and attributes to which an uploaded campaign may give text.",
)
@click.option("--workers", metavar="N", type=_WORKERS, help="Worker processes.")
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
