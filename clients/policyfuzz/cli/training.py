"""The command for maintainers: train."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from policyfuzz.cli import options
from policyfuzz.cli.command import Output, command, say
from policyfuzz_services.domain.errors import ConflictError, SetupError, suggest
from policyfuzz_services.domain.text import format_percent
from policyfuzz_services.runtime.files import write_atomically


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
    """Train a bundled agent by its recipe, and choose its checkpoint by failure rate."""
    from rich.console import Console
    from rich.progress import Progress

    from policyfuzz_services.training.recipes import RECIPES
    from policyfuzz_services.training.selection import select_checkpoint
    from policyfuzz_services.training.trainer import run_recipe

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
        task = bar.add_task(name, total=recipe.stages[-1].until)
        run_recipe(recipe, folder, lambda steps: bar.update(task, completed=steps))
    bundle = select_checkpoint(recipe, folder, say)
    write_atomically(out, bundle.to_bytes())
    provenance: Any = bundle.description.provenance
    rates = [
        f"{format_percent(m['failure_rate'])} ({key})" for key, m in provenance["measured"].items()
    ]
    text = f"Wrote step {provenance['chosen_step']:,} to {out}; it fails on {', '.join(rates)}."
    return Output({"file": str(out), **provenance}, text)
