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
from policyfuzz_services.jobs.compare.models import Ranking
from policyfuzz_services.jobs.envelope.models import Envelope, EnvelopeOptions
from policyfuzz_services.jobs.estimate.models import Estimate, EstimateOptions
from policyfuzz_services.jobs.monitor.models import Evaluation, EvaluationOptions, TrainingOptions
from policyfuzz_services.jobs.regress.models import Regression, RegressOptions
from policyfuzz_services.jobs.repair.models import Repair, RepairOptions
from policyfuzz_services.jobs.replay.models import Replay
from policyfuzz_services.jobs.report.models import Report
from policyfuzz_services.jobs.signoff.models import Signoff, SignoffOptions
from policyfuzz_services.jobs.study.request import StudyFile
from policyfuzz_services.jobs.summary import JobSummary
from policyfuzz_services.jobs.triage.models import ExampleReplay, Triage, TriageOptions
from policyfuzz_services.metrics.analysis.crashes import METRICS
from policyfuzz_services.runtime.files import bundled_agents
from policyfuzz_services.simulation.environments.carla.episode import CarlaArguments
from tests.fuzzer.scripted import session_of

MODELS = {
    "file": StudyFile,
    "arguments carla": CarlaArguments,
    "settings screening": ScreeningSettings,
    "options envelope": EnvelopeOptions,
    "options estimate": EstimateOptions,
    "options signoff": SignoffOptions,
    "options evaluate_monitor": EvaluationOptions,
    "options regress": RegressOptions,
    "options repair": RepairOptions,
    "options train_monitor": TrainingOptions,
    "options triage": TriageOptions,
    "result check": Finding,
    "result compare": Ranking,
    "result envelope": Envelope,
    "result signoff": Signoff,
    "result estimate": Estimate,
    "result job": JobSummary,
    "result monitor": Evaluation,
    "result regress": Regression,
    "result repair": Repair,
    "result replay": Replay,
    "result report": Report,
    "result run": Summary,
    "result triage": Triage,
    "result triage --replay": ExampleReplay,
}


def surface():
    lines = [*commands(main, "policyfuzz"), *python()]
    lines += [f"{label} {key}" for label, model in MODELS.items() for key in keys(model)]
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
