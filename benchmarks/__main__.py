"""Runs the named benchmarks, or the usual ones, and exits with 1 if a requirement is missed."""

import importlib
import platform
import sys

import click

from benchmarks.measuring import Sheet
from policyfuzz_services.wiring.embedded import count_cores

BENCHMARKS = (
    "mountain_car",
    "long_campaign",
    "walker",
    "walker_memory",
    "cart_pole",
    "hopper",
    "robot",
    "suite",
    "spin_kick",
    "sequences",
    "script",
    "strategies",
    "dashboard",
)
ON_REQUEST = ("portfolio", "estimate", "envelope", "gates")


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(BENCHMARKS + ON_REQUEST))
@click.option("--quick", is_flag=True, help="Runs the short forms of portfolio and estimate.")
def main(names: tuple[str, ...], quick: bool) -> None:
    print(f"{platform.machine()}, {count_cores()} cores, Python {platform.python_version()}")
    sheet = Sheet(quick)
    for name in names or BENCHMARKS:
        print(f"\n{name}", flush=True)
        importlib.import_module(f"benchmarks.{name}").measure(sheet)
    sys.exit(1 if sheet.missed else 0)


if __name__ == "__main__":
    main()
