"""Options that several commands take. Values stay text: the campaign file's rules read them."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import click

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.exit_status import GateFlags
from policyfuzz_services.domain.notices.notice import parse_codes, unknown_code_message
from policyfuzz_services.simulation.environments.carla.locations import CARLA, DEFAULT_CARLA, PCLA
from policyfuzz_services.wiring.addresses import DEFAULT_ADDRESSES

F = TypeVar("F", bound=Callable[..., Any])
PATH = click.Path(path_type=Path, readable=False)


def _combine(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    """Returns one decorator that applies all of these, with their options in this order."""

    def decorate(function: F) -> F:
        """Applies the decorators as if they were stacked in the order given."""
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def _parse_ranges(
    _context: click.Context, _option: click.Parameter, values: tuple[str, ...]
) -> Any:
    """Returns the values of `--range NAME=LOW:HIGH` as a campaign file's `inputs`."""
    inputs = {}
    for value in values:
        if not (match := re.fullmatch(r"\s*([^=]+?)\s*=\s*\[?([^,:]+)[,:]([^,:\]]+)\]?\s*", value)):
            raise click.BadParameter(
                f"{value!r} should be NAME=LOW:HIGH, such as position=-1.2:0.6."
            )
        inputs[match[1]] = {"range": [match[2], match[3]]}
    return inputs or None


def _export_as(variable: str) -> Callable[[click.Context, click.Parameter, Any], None]:
    """Returns an option's callback that sets an environment variable while the command runs."""

    def export(context: click.Context, option: click.Parameter, value: Any) -> None:
        """Puts the option's value in the environment variable until the command ends."""
        if not value:
            return
        # --server is read first, by being eager.
        if context.params.get("server"):
            raise click.UsageError(
                f"A campaign service uses what its operator names; leave out {option.opts[0]}."
            )
        if (before := os.environ.get(variable)) is None:
            context.call_on_close(lambda: os.environ.pop(variable))
        else:
            context.call_on_close(lambda: os.environ.update({variable: before}))
        os.environ[variable] = " ".join(value) if option.multiple else value

    return export


site = _combine(
    click.option(
        "--carla",
        metavar="HOST:PORT",
        multiple=True,
        expose_value=False,
        callback=_export_as(CARLA),
        help=f"A CARLA server; repeat it for more.  [default: {CARLA}, or {DEFAULT_CARLA}]",
    ),
    click.option(
        "--pcla",
        metavar="DIR",
        expose_value=False,
        callback=_export_as(PCLA),
        help=f"A checkout of PCLA, for pcla: agents.  [default: {PCLA}]",
    ),
)
workers = click.option("--workers", metavar="N", help="Worker processes.  [default: one per core]")
trust_code = click.option(
    "--trust-code", is_flag=True, help="Run code that a model file or a stored campaign names."
)
script = _combine(
    click.argument("args", nargs=-1, metavar="[-- ARGS]"),
    click.option(
        "--command",
        metavar="NAME",
        multiple=True,
        help="The script's variable for the speed command, or three as VX,VY,YAW.  "
        "[default: found]",
    ),
    click.option(
        "--unneeded",
        metavar="MODULE",
        multiple=True,
        help="A module that the script imports but does not need.",
    ),
)


def gate(function: F) -> F:
    """Adds the flags that decide whether a command passes or fails in CI.

    The command gets them as `GateFlags` in the argument `gate`.
    """

    @click.option(
        "--fail-on-crash",
        "--fail-on-any-crash",
        "fails_on_any",
        is_flag=True,
        help="Exit with 1 on any crash.",
    )
    @click.option(
        "--fail-on-avoidable-crash",
        "fails_on_avoidable",
        is_flag=True,
        help="Exit with 1 on a crash, unless the validator fails on its case too.",
    )
    @click.option(
        "--accept",
        metavar="CODE",
        multiple=True,
        help="Waive the notice with this code; repeat it for more.",
    )
    @functools.wraps(function)
    def with_gate(
        fails_on_any: bool, fails_on_avoidable: bool, accept: tuple[str, ...], **arguments: Any
    ) -> Any:
        """Checks the accepted notice codes, and calls the command with its `GateFlags`."""

        if complaint := unknown_code_message(codes := parse_codes(accept)):
            raise SetupError(complaint)
        if fails_on_any:
            flags = GateFlags("any", codes)
        else:
            flags = GateFlags("avoidable" if fails_on_avoidable else None, codes)
        return function(gate=flags, **arguments)

    return cast(F, with_gate)


optional_server = click.option(
    "--server", metavar="HOST:PORT", is_eager=True, help="Run it on this server."
)
view = click.option("--view", is_flag=True, help="Play one test of a robot in MuJoCo's viewer.")
detach = click.option("--detach", is_flag=True, help="With --server: submit the job and return.")
server = click.option(
    "--server",
    metavar="HOST:PORT",
    default=DEFAULT_ADDRESSES["campaign"],
    envvar="POLICYFUZZ_SERVER",
    is_eager=True,
    show_default=True,
    show_envvar=True,
    help="The campaign service.",
)
tests = click.option("--tests", metavar="N", help="The budget in tests, such as 50000 or 1e5.")

environment = _combine(
    click.argument("file", type=PATH, required=False),
    click.option(
        "--env",
        metavar="NAME",
        help="mountain-car, bipedal-walker, quadruped, carla, a Gymnasium id or module:factory.  "
        "[default: that of an RL Zoo agent]",
    ),
    click.option("--scene", metavar="FILE", help="A robot's MJCF or URDF, in place of the file's."),
    click.option("--statistics", metavar="FILE|none", help="The agent's vecnormalize.pkl."),
    click.option(
        "--horizon", metavar="STEPS", help="The most steps in an episode, or a time such as 6s."
    ),
    click.option("--suite", metavar="hardware|off", help="The standard disturbances of a robot."),
    click.option(
        "--range",
        "inputs",
        metavar="NAME=LOW:HIGH",
        multiple=True,
        callback=_parse_ranges,
        help="Another range for one coordinate.",
    ),
    click.option("--seed", metavar="S", help="Seeds the search.  [default: 0]"),
    click.option(
        "--env-seed",
        metavar="S|vary",
        help="Seeds the environment.  [default: 0; with disturbances, and for rates: vary]",
    ),
    workers,
    site,
    click.option("--force", flag_value=True, default=None, help="Go on if the preflight objects."),
    trust_code,
)
agent = click.option(
    "--agent",
    metavar="SOURCE",
    help="A Stable-Baselines3 .zip, an RL Zoo folder, an .onnx or .pt file, hf:OWNER/REPO, "
    "pcla:NAME or module:function.  [default: the bundled agent]",
)
validator = click.option(
    "--validator",
    metavar="SOURCE|none",
    help="The policy that shows a crash was avoidable.  [default: the bundled one, if any]",
)
strategy = click.option(
    "--strategy", metavar="NAME", help="[default: portfolio; random for a bare seed]"
)
time = click.option("--time", metavar="90s", help="The budget in time.  [default: 60s]")
batch_size = click.option("--batch-size", metavar="N", help="Tests asked of the strategy at once.")
initial_size = click.option("--initial-size", metavar="N", help="Inputs in the initial corpus.")
setup = _combine(environment, agent, validator, strategy, tests, time, batch_size, initial_size)
