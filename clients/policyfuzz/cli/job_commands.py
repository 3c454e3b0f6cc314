"""Makes a command of each job's declaration. Values stay text, for the job's models to read."""

import typing
from collections.abc import Callable, Sequence
from typing import Any, Literal

import click

from policyfuzz.cli import options
from policyfuzz.cli.command import Output, command
from policyfuzz.cli.jobs import run_request, view_test
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.exit_status import NO_GATE, GateFlags
from policyfuzz_services.jobs.declaration import Job
from policyfuzz_services.jobs.options import Parameter
from policyfuzz_services.jobs.registry import JOBS

_Decorator = Callable[[Callable[..., Output]], Callable[..., Output]]


def add_job_commands(main: click.Group) -> None:
    """Adds each job's command to `main`. A name such as `monitor train` makes a subcommand."""
    jobs_by_command: dict[str, list[Job[Any, Any]]] = {}
    for job in JOBS.values():
        jobs_by_command.setdefault(job.command or job.name.replace("_", "-"), []).append(job)
    for words, jobs in jobs_by_command.items():
        group_name, _, name = words.rpartition(" ")
        group: Any = main
        if group_name:
            new_group = click.Group(group_name, help=jobs[0].command_group_help)
            group = main.commands.setdefault(group_name, new_group)
        group.add_command(_make_command(name, sorted(jobs, key=lambda job: bool(job.selector))))


def _make_command(name: str, jobs: list[Job[Any, Any]]) -> click.Command:
    """Returns the one command of these jobs. It runs the first, unless a flag selects another."""

    def run(server: str | None, detach: bool, gate: GateFlags = NO_GATE, **given: Any) -> Output:
        """Builds the job's request from the flags and runs it, or shows a test for `--view`."""
        arguments = {name: value for name, value in given.items() if value is not None}
        if arguments.pop("view", False):
            return view_test(arguments, server)
        job = _select_job(jobs, arguments)
        if job.has_crash_gate:
            arguments["fail_on"] = gate.fail_on
            if "accept" in job.options.model_fields:
                arguments["accept"] = list(gate.accept)
        return run_request(job.request(arguments, server), server, detach, gate)

    run.__doc__ = jobs[0].help
    function: Callable[..., Output] = run
    for decorator in reversed(_shared_options(jobs[0])):
        function = decorator(function)
    built = command(name)(function)
    params: dict[str, click.Parameter] = {}
    for job in jobs:
        for parameter in job.parameters():
            if parameter.option.command:
                params.setdefault(parameter.name, _click_parameter(parameter, job.selector is None))
    # A job's own option takes the place of a shared one with its name.
    built.params = [*params.values(), *(p for p in built.params if p.name not in params)]
    return built


def _shared_options(job: Job[Any, Any]) -> list[_Decorator]:
    """Returns the decorators of the options that a job has in common with other commands."""
    shared: list[_Decorator] = []
    if job.subject == "setup":
        shared += [options.environment, *(getattr(options, name) for name in job.setup_flags)]
    elif job.subject == "stored":
        shared += [options.workers, options.site, options.trust_code]
    if job.has_viewer:
        shared.append(options.view)
    shared += [options.optional_server, options.detach]
    return [*shared, options.gate] if job.has_crash_gate else shared


def _click_parameter(parameter: Parameter, can_be_required: bool) -> click.Parameter:
    """Returns the click argument or flag of a parameter. One that is not given yields None."""
    container = typing.get_origin(parameter.value_type)
    is_many = container in (list, Sequence, dict)
    metavar, is_required = parameter.option.metavar, parameter.is_required and can_be_required
    if parameter.option.command == "argument":
        if is_many:
            metavar = f"{metavar}..." if is_required else f"[{metavar}]..."
        return click.Argument(
            [parameter.name], metavar=metavar, nargs=-1 if is_many else 1, required=is_required
        )
    names, help_text = [parameter.flag, parameter.name], parameter.help
    if parameter.default_text:
        help_text += f"  [default: {parameter.default_text}]"
    if parameter.value_type is bool:
        return click.Option(names, flag_value=True, default=None, help=help_text)
    if container is Literal:
        metavar = metavar or "|".join(typing.get_args(parameter.value_type))
    return click.Option(
        names,
        metavar=metavar,
        multiple=is_many,
        callback=_parse_pairs if container is dict else _none_if_empty,
        required=is_required,
        help=help_text,
    )


def _none_if_empty(_context: click.Context, _option: click.Parameter, value: Any) -> Any:
    """Returns None for a repeatable flag that was not given, and any other value unchanged."""
    return None if value == () else value


def _parse_pairs(
    _context: click.Context, _option: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, str] | None:
    """Returns the values of a repeated NAME=VALUE flag by name; None if it was not given."""
    values = {}
    for pair in pairs:
        name, equals_sign, value = pair.partition("=")
        if not equals_sign:
            raise click.BadParameter(f"{pair!r} should be NAME=VALUE, such as wind=0.")
        values[name] = value
    return values or None


def _select_job(jobs: list[Job[Any, Any]], arguments: dict[str, Any]) -> Job[Any, Any]:
    """Returns the job that the arguments select, and refuses flags that only other jobs take."""
    selected = next((job for job in jobs if job.selector in arguments), jobs[0])
    flags = {parameter.name: parameter.flag for job in jobs for parameter in job.parameters()}
    allowed = {parameter.name for parameter in selected.parameters()}
    for job in jobs:
        if foreign := [p.flag for p in job.parameters() if p.name in arguments.keys() - allowed]:
            if selected.selector:
                raise SetupError(f"{flags[selected.selector]} does not go with {foreign[0]}.")
            raise SetupError(f"{foreign[0]} goes only with {flags[job.selector or '']}.")
    return selected
