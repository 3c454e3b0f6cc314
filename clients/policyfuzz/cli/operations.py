"""Commands for operators and maintainers: serve and train."""

import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from policyfuzz.cli import options
from policyfuzz.cli.command import Output, command, say
from policyfuzz_services.core.errors import ConflictError, SetupError, suggest
from policyfuzz_services.wiring.addresses import DEFAULT_ADDRESSES


def _peer_options(function: Callable[..., Output]) -> Callable[..., Output]:
    for name, address in reversed(DEFAULT_ADDRESSES.items()):
        if name != "campaign":
            function = click.option(
                f"--{name}",
                metavar="HOST:PORT",
                default=address,
                show_default=True,
                envvar=f"POLICYFUZZ_{name.upper()}",
                show_envvar=True,
                help=f"Where the {name} service is.",
            )(function)
    return function


@command()
@click.argument("service")
@click.option("--listen", metavar="HOST:PORT", help="[default: the service's port on 127.0.0.1]")
@_peer_options
@click.option(
    "--store",
    metavar="DIR",
    type=options.PATH,
    default="store",
    show_default=True,
    help="Where the metrics service keeps campaigns and policies.",
)
@click.option(
    "--workers",
    metavar="N",
    type=click.IntRange(1, 1_024),
    help="Simulation's workers, or a campaign's rollouts at once.  [default: one per core]",
)
def serve(
    service: str, listen: str | None, store: Path, workers: int | None, **peers: str
) -> Output:
    """Run one SERVICE: campaign, simulation, agent, validation, fuzzer or metrics."""
    if service not in DEFAULT_ADDRESSES:
        raise SetupError(f"There is no service {service!r}; {suggest(service, DEFAULT_ADDRESSES)}")
    from policyfuzz_services.wiring.served import Deployment, serving

    listen = listen or DEFAULT_ADDRESSES[service]
    deployment = Deployment(listen=listen, addresses=peers, store=store, workers=workers)
    with serving(service, deployment) as server:
        try:
            say(f"Serving {service} on {server.address}.")
            threading.Event().wait()
        except KeyboardInterrupt:
            say(f"Stopping {service}.")
    return Output({"service": service, "address": server.address}, "")


@command()
@click.argument("name", metavar="BUNDLED-NAME")
@click.option("--out", metavar="FILE", type=options.PATH, help="[default: NAME.safetensors]")
@click.option(
    "--checkpoints",
    metavar="DIR",
    type=options.PATH,
    help="Where checkpoints go, and from which training goes on.  [default: training/NAME]",
)
@click.option("--seed", metavar="S", type=click.IntRange(0), help="[default: the recipe's]")
def train(name: str, out: Path | None, checkpoints: Path | None, seed: int | None) -> Output:
    """Train a bundled agent from scratch, and choose its checkpoint by failure rate."""
    from rich.console import Console
    from rich.progress import Progress

    from policyfuzz_services.core.files import write_atomically
    from policyfuzz_services.training.learning import learn
    from policyfuzz_services.training.recipes import RECIPES
    from policyfuzz_services.training.selection import select

    if name not in RECIPES:
        raise SetupError(f"There is no recipe {name!r}; {suggest(name, RECIPES)}")
    out = out or Path(f"{name}.safetensors")
    if out.suffix != ".safetensors":
        raise SetupError(f"The bundle {out} should end in .safetensors.")
    if out.exists():
        raise ConflictError(f"{out} exists; remove it, or choose another --out.")
    recipe = RECIPES[name] if seed is None else replace(RECIPES[name], seed=seed)
    folder = checkpoints or Path("training", name if seed is None else f"{name}-{seed}")
    with Progress(console=Console(file=sys.stderr), transient=True) as bar:
        task = bar.add_task(name, total=recipe.steps)
        learn(recipe, folder, lambda steps: bar.update(task, completed=steps))
    bundle = select(recipe, folder, say)
    write_atomically(out, bundle.to_bytes())
    provenance: Any = bundle.description.provenance
    rates = [f"{m['failure_rate']:.1%} ({key})" for key, m in provenance["measured"].items()]
    text = f"Wrote step {provenance['chosen_step']:,} to {out}; it fails on {', '.join(rates)}."
    return Output({"file": str(out), **provenance}, text)
