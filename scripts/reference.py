"""Writes docs/reference.md, docs/notices.md and the Python API's stub, all from the code."""

import ast
import inspect
import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import click
import jinja2
from pydantic import BaseModel

from policyfuzz.cli import main, options
from policyfuzz_services.agent.conversion.policy_source import EncoderSource, PolicySource
from policyfuzz_services.agent.pipeline import InputPart
from policyfuzz_services.campaign_file.setup import CampaignFile
from policyfuzz_services.domain import limits
from policyfuzz_services.domain.notices.notice import notice_kinds
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.fuzzer.registry import strategies
from policyfuzz_services.fuzzer.strategies.screening import ScreeningSettings
from policyfuzz_services.jobs.registry import JOBS
from policyfuzz_services.robot.scripts.spec import ScriptSpec
from policyfuzz_services.robot.spec import RobotSpec, StartPose
from policyfuzz_services.robot.tasks.tracking.spec import MotionSpec
from policyfuzz_services.robot.terms.registry import OBSERVATIONS
from policyfuzz_services.robot.terms.spec import ActionTerm, ObservationGroup
from policyfuzz_services.runtime.rpc import quotas
from policyfuzz_services.simulation.environments.carla.episode import CarlaArguments
from scripts import stub

Key = tuple[str, str, str]

FILE = Path(__file__).parents[1] / "docs" / "reference.md"
NOTICES_FILE = FILE.with_name("notices.md")
_SECTIONS = {
    "Top level": CampaignFile,
    "`env`": EnvironmentSpec,
    "`agent` and `validator`": PolicySource,
    "An encoder under `encoders`": EncoderSource,
    "A part of `inputs`": InputPart,
    "`env.robot`": RobotSpec,
    "`robot.start`": StartPose,
    "`robot.motion`": MotionSpec,
    "A term of `robot.actions`": ActionTerm,
    "A group of `robot.observation_groups`": ObservationGroup,
    "`env.script`": ScriptSpec,
    "`env.arguments` of `carla`": CarlaArguments,
}
_LIMITS = {
    "A model file": f"{limits.MODEL_BYTES // limits.MIB} MiB",
    "A scene with its meshes": f"{limits.SCENE_BYTES // limits.MIB} MiB",
    "A reference motion": f"{limits.MOTION_FRAMES:,} frames",
    "A campaign file": f"{limits.CAMPAIGN_FILE_BYTES // limits.MIB} MiB",
    "An episode": f"{limits.HORIZON:,} steps and {limits.BATCH_BYTES // limits.MIB} MiB",
    "A case": f"{limits.COORDINATES:,} coordinates and {limits.DISTURBANCES} disturbances",
    "A sequence": f"{limits.EVENTS} events",
    "Formulas": f"{limits.REQUIREMENTS} requirements and {limits.SIGNALS} signals",
    "One formula": f"{limits.FORMULA_CHARACTERS:,} characters and {limits.FORMULA_DEPTH} levels",
    "A delay": f"{limits.DELAY_STEPS:,} steps",
    "Batches": f"{limits.LAG} in flight, of {limits.BATCH_SIZE:,} cases",
    "A comparison": f"{limits.COMPARED_AGENTS} agents",
    "An upload": f"{limits.UPLOAD_BYTES // limits.MIB:,} MiB, {limits.UPLOAD_FILES:,} files",
    "A message": f"{limits.MESSAGE_BYTES // limits.MIB} MiB",
    "A checkpoint on a server": f"{quotas.JOINED_BYTES // limits.MIB:,} MiB",
    "Open calls of a replica": f"{quotas.STREAMS} streams and {quotas.SINGLE_CALLS} others",
    "A silent client's stream": f"{quotas.IDLE_SECONDS:g} seconds",
}


def reference() -> str:
    setup = _flags(click.command()(options.environment(options.agent(lambda: None))))
    template = jinja2.Template(
        Path(__file__).with_suffix(".md.jinja").read_text(),
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    return template.render(
        setup_options=f"`{' '.join(setup)}`",
        commands=list(_commands(main, "", setup)),
        jobs=list(_job_options()),
        sections=[(title, _written_keys(model)) for title, model in _SECTIONS.items()],
        terms=list(_observation_terms()),
        strategies=_strategies(),
        limits=_LIMITS,
    )


def notices() -> str:
    template = jinja2.Template(
        Path(__file__).with_name("notices.md.jinja").read_text(),
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    return template.render(kinds=notice_kinds().values())


def _flags(command: click.Command) -> list[str]:
    own = (param.opts[0] for param in command.params if isinstance(param, click.Option))
    return [flag for flag in own if flag not in ("--json", "--verbose")]


def _commands(group: click.Group, prefix: str, setup: list[str]) -> Iterator[tuple[str, str, str]]:
    for name, command in sorted(group.commands.items()):
        if isinstance(command, click.Group):
            yield from _commands(command, f"{name} ", setup)
            continue
        usage = [prefix + name, *command.collect_usage_pieces(click.Context(command))[1:]]
        flags, shared = _flags(command), ""
        if set(setup) <= set(flags):
            flags, shared = [flag for flag in flags if flag not in setup], "*Set-up* "
        named = f"`{' '.join(flags)}`" if flags else ""
        yield " ".join(usage), command.get_short_help_str(200), (shared + named).strip()


def _observation_terms() -> Iterator[Key]:
    """Yields each built-in observation term with its own keys, and its docstring's first line."""
    for name, term in OBSERVATIONS.built_in.items():
        keys = ", ".join(f"`{key}`" for key in term.parameter_model.model_fields)
        summary = inspect.getdoc(term.function).splitlines()[0]
        yield name, "", f"{summary} Keys: {keys}." if keys else summary


def _job_options() -> Iterator[tuple[str, list[Key]]]:
    """Yields the name of each job, with the default and the help of each of its own flags."""
    for name, job in sorted(JOBS.items()):
        flags = [parameter for parameter in job.parameters() if parameter.option.command == "flag"]
        yield name, [(flag.flag, flag.default_text, flag.help) for flag in flags]


def _keys(model: type[BaseModel]) -> list[Key]:
    """Returns the fields that a class declares itself, each with its default and its docstring."""
    body = [*ast.parse(inspect.getsource(model)).body[0].body, ast.Pass()]
    return [
        (
            name,
            _default(model, name),
            " ".join(after.value.value.split()) if isinstance(after, ast.Expr) else "",
        )
        for field, after in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign) and (name := field.target.id) in model.model_fields
    ]


def _models(model: type[BaseModel]) -> list[type[BaseModel]]:
    return [
        kind
        for kind in reversed(model.__mro__)
        if kind is not BaseModel and getattr(kind, "model_fields", None)
    ]


def _written_keys(model: type[BaseModel]) -> list[Key]:
    """Returns the keys that users write, which are the fields with a docstring."""
    return [key for kind in _models(model) for key in _keys(kind) if key[2]]


def _default(model: type[BaseModel], name: str) -> str:
    default = model.model_fields[name].default
    return json.dumps(default).strip('"') if isinstance(default, bool | int | float | str) else ""


def _strategies() -> list[tuple[str, list[Key]]]:
    """Returns the strategies' settings, each once, under all the strategies that have it."""
    users: dict[type[BaseModel], list[str]] = {ScreeningSettings: ["portfolio's arm screening"]}
    for name, entry in strategies().items():
        for kind in _models(entry.load().settings_type):
            users.setdefault(kind, []).append(name)
    keys: dict[str, list[Key]] = {}
    for kind, names in users.items():
        keys.setdefault(", ".join(names), []).extend(_keys(kind))
    return sorted(keys.items())


if __name__ == "__main__":
    FILE.write_text(reference())
    NOTICES_FILE.write_text(notices())
    stub.FILE.write_text(stub.stub())
