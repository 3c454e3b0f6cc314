"""Lists the public names that users can depend on, a line each.

`python -m tests.released.surface` prints the list. tests/fuzzer pins the keys of checkpoints.
"""

import inspect
import typing

import click
from pydantic import BaseModel

import policyfuzz
from policyfuzz import plugins
from policyfuzz.cli import main
from policyfuzz_services.domain.summary import Finding, Summary
from policyfuzz_services.fuzzer.registry import strategies
from policyfuzz_services.fuzzer.strategies.screening import ScreeningSettings
from policyfuzz_services.jobs.registry import JOBS
from policyfuzz_services.jobs.study.request import StudyFile
from policyfuzz_services.jobs.summary import JobSummary
from policyfuzz_services.metrics.analysis.crashes import METRICS
from policyfuzz_services.robot.terms.registry import OBSERVATIONS
from policyfuzz_services.robot.terms.spec import Term
from policyfuzz_services.runtime.files import bundled_agents
from policyfuzz_services.simulation.environments.carla.episode import CarlaArguments
from tests.fuzzer.scripted import session_of

MODELS = {
    "file": StudyFile,
    "arguments carla": CarlaArguments,
    "settings screening": ScreeningSettings,
    "result check": Finding,
    "result job": JobSummary,
    "result run": Summary,
    **{f"result {name}": job.result for name, job in JOBS.items()},
}


def surface():
    lines = [*commands(main, "policyfuzz"), *python()]
    lines += [f"{label} {key}" for label, model in MODELS.items() for key in keys(model)]
    lines += [f"options {name} {key}" for name, job in JOBS.items() for key in keys(job.options)]
    lines += [f"agent {name}" for name in bundled_agents()]
    lines += [f"metric {name}" for name in METRICS]
    for name in strategies():
        session = session_of(name)
        lines += [f"strategy {name}"]
        lines += [f"settings {name} {key}" for key in keys(session.strategy.settings_type)]
    lines += [f"python plugins.{name}" for name in plugins.__all__]
    return sorted(set(lines))


def commands(command, path):
    yield f"command {path}"
    arguments = [own for own in command.params if isinstance(own, click.Argument)]
    for place, own in enumerate(arguments, 1):
        yield f"command {path} argument {place}{' required' * own.required}"
    for own in (own for own in command.params if own not in arguments):
        yield from (f"command {path} {flag}{' required' * own.required}" for flag in own.opts)
        if own.envvar:
            yield f"variable {own.envvar}"
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{path} {name}")


def python():
    for name in policyfuzz.__all__:
        yield from parameters(name, item := getattr(policyfuzz, name))
        for member, value in vars(item).items() if isinstance(item, type) else ():
            if not member.startswith("_"):
                yield from parameters(f"{name}.{member}", value)


def parameters(name, item):
    yield f"python {name}"
    if not callable(item) or name.endswith("Error"):
        return
    for place, own in enumerate(inspect.signature(item).parameters.values()):
        if own.kind == own.VAR_KEYWORD:
            yield f"python {name} **"
        elif own.name != "self":
            position = f" {place}" * (own.kind != own.KEYWORD_ONLY)
            yield f"python {name}{position} {own.name}{' required' * (own.default is own.empty)}"


def keys(annotation):
    if annotation is Term:
        # A term's other keys are the parameters of its function.
        for term in OBSERVATIONS.built_in.values():
            yield from keys(term.parameter_model)
    """The dotted keys of a model, and of the models within it."""
    if hasattr(annotation, "model_fields") and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield name
            yield from (f"{name}.{key}" for key in keys(field.annotation))
        yield from annotation.model_computed_fields
    for inner in typing.get_args(annotation):
        yield from keys(inner)


if __name__ == "__main__":
    print(*surface(), sep="\n")
