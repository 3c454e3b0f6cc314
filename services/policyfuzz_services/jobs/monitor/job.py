"""Trains and evaluates safety monitors on a stored campaign or study."""

from collections.abc import Sequence
from pathlib import Path

from policyfuzz_services.domain.errors import ConflictError, NotFoundError, SetupError
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.monitor import training
from policyfuzz_services.jobs.monitor.episode_index import EpisodeIndex
from policyfuzz_services.jobs.monitor.episode_loader import EpisodeLoader
from policyfuzz_services.jobs.monitor.evaluation import evaluate, refuse_unfit
from policyfuzz_services.jobs.monitor.models import (
    Evaluation,
    EvaluationOptions,
    Evaluations,
    MonitorEvaluationSpec,
    MonitorTrainingSpec,
    TrainingOptions,
    monitor_files,
    write_evaluation,
)
from policyfuzz_services.jobs.monitor.notices import MONITOR_NOT_TRAINED
from policyfuzz_services.metrics.store.job_results import MONITORS
from policyfuzz_services.monitor.model import SUFFIX, Monitor
from policyfuzz_services.runtime.files import refuse_unwritable


def train_monitor(work: MonitorTrainingSpec, context: JobContext) -> Evaluations:
    """Trains one monitor, or with `matrix` one for each strategy, and scores it."""
    settings, index = work.options.settled(), EpisodeIndex(Path(work.campaign))
    each, notices = _each(index, settings)
    plan = {_file(index.path, work.out, own): own for own in each}
    loader, evaluations = _loader(index, context), []
    for file, own in plan.items():
        monitor = training.train(loader, own)
        monitor.save(file)
        evaluations.append(_scored(monitor, file, loader, own, notices))
    return Evaluations(evaluations=evaluations)


def evaluate_monitor(work: MonitorEvaluationSpec, context: JobContext) -> Evaluations:
    index = EpisodeIndex(Path(work.campaign))
    if not (files := list(map(Path, work.monitors)) or monitor_files(index.path, SUFFIX)):
        raise NotFoundError(
            f"{work.campaign} has no monitor; name one, or run policyfuzz monitor train."
        )
    loaded = {file: Monitor.load(file) for file in files}
    for monitor in loaded.values():
        refuse_unfit(monitor, index)
    loader = _loader(index, context)
    scored = [_scored(monitor, file, loader, work.options) for file, monitor in loaded.items()]
    return Evaluations(evaluations=scored)


def _each(
    index: EpisodeIndex, settings: TrainingOptions
) -> tuple[list[TrainingOptions], list[Notice]]:
    """In a matrix, a strategy that found too little loses only its own row."""
    names = index.strategies if settings.matrix else [settings.strategy]
    fit, refusals = [], []
    for own in (settings.replace(strategy=name) for name in names):
        try:
            training.refuse_too_little(index, own)
            fit.append(own)
        except SetupError as refusal:
            refusals.append(refusal)
    if not fit:
        raise refusals[0]
    return fit, [MONITOR_NOT_TRAINED(cause=refusal) for refusal in refusals]


def _file(folder: Path, out: str | None, settings: TrainingOptions) -> Path:
    name = "-".join(filter(None, [settings.model, settings.strategy]))
    file = Path(out) if out else folder / MONITORS / f"{name}{SUFFIX}"
    if out and settings.matrix:
        raise SetupError(f"--matrix writes several files, to {folder / MONITORS}; leave out --out.")
    if file.suffix != SUFFIX:
        raise SetupError(f"{file} should end in {SUFFIX}.")
    if file.exists():
        raise ConflictError(f"{file} exists, and may be in use; name another --out, or remove it.")
    refuse_unwritable(file)
    return file


def _scored(
    monitor: Monitor,
    file: Path,
    loader: EpisodeLoader,
    settings: EvaluationOptions,
    notices: Sequence[Notice] = (),
) -> Evaluation:
    evaluation = evaluate(monitor, file, loader, settings.episodes_for(monitor.description.model))
    evaluation = evaluation.with_notices([*loader.notices, *notices])
    write_evaluation(loader.index.path, evaluation)
    return evaluation


def _loader(index: EpisodeIndex, context: JobContext) -> EpisodeLoader:
    refuse_unwritable(index.path / MONITORS / "scores.json")
    return EpisodeLoader(index, context.runner_for(index.campaigns[0]), context.progress)
