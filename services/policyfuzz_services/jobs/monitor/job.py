"""Trains and evaluates safety monitors on a stored campaign or study."""

import filecmp
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from policyfuzz_services.domain.errors import ConflictError, NotFoundError, SetupError
from policyfuzz_services.domain.notices.notice import Notice, WithNotices
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.monitor import models
from policyfuzz_services.jobs.monitor.episodes import EpisodeIndex, EpisodeLoader
from policyfuzz_services.jobs.monitor.evaluation import score_monitor
from policyfuzz_services.jobs.monitor.notices import MONITOR_NOT_TRAINED
from policyfuzz_services.jobs.monitor.training import describe_shortage, fit_monitor
from policyfuzz_services.metrics.store.job_results import content_digest
from policyfuzz_services.monitor.model import SUFFIX, Monitor, monitored_spaces
from policyfuzz_services.runtime.files import refuse_unwritable, write_atomically


def train_monitor(work: models.MonitorTrainingSpec, context: JobContext) -> models.Evaluations:
    """Trains one monitor, or with `matrix` one for each strategy, writes it, and scores it."""
    options, index = work.options.with_defaults(), EpisodeIndex(Path(work.campaign))
    trainable, notices = _options_for_each_monitor(index, options)
    plan = {_output_file(index.path, work.out, planned): planned for planned in trainable}
    models.EVALUATIONS.refuse_unwritable(index.path)
    loader = EpisodeLoader(index, context)
    staged = {file: _staged_file(loader, monitor_options) for file, monitor_options in plan.items()}
    for file, copy in staged.items():
        if file.exists() and not (copy.exists() and filecmp.cmp(file, copy, shallow=False)):
            raise ConflictError(
                f"{file} exists, and may be in use; name another --out, or remove it."
            )
    evaluations = []
    for file, monitor_options in plan.items():
        monitor = _train_or_load(loader, monitor_options, staged[file])
        write_atomically(file, staged[file].read_bytes())
        evaluations.append(_score_and_store(monitor, file, loader, monitor_options, notices))
    return models.Evaluations(evaluations=evaluations)


def evaluate_monitor(work: models.MonitorEvaluationSpec, context: JobContext) -> models.Evaluations:
    """Scores the named monitors, or else all of the folder's own, on the folder's episodes."""
    index = EpisodeIndex(Path(work.campaign))
    names = models.MONITOR_FILES.names(index.path, SUFFIX)
    stored = [models.MONITOR_FILES.path(index.path, name) for name in names]
    if not (files := list(map(Path, work.monitors)) or stored):
        raise NotFoundError(
            f"{work.campaign} has no monitor; name one, or run policyfuzz monitor train."
        )
    monitors = {file: Monitor.load(file) for file in files}
    for monitor in monitors.values():
        monitor.refuse_other_spaces(monitored_spaces(index.manifest.environment))
    models.EVALUATIONS.refuse_unwritable(index.path)
    loader = EpisodeLoader(index, context)
    scored = [_score_and_store(monitors[file], file, loader, work.options) for file in monitors]
    return models.Evaluations(evaluations=scored)


def _options_for_each_monitor(
    index: EpisodeIndex, options: models.TrainingOptions
) -> tuple[list[models.TrainingOptions], list[Notice]]:
    """Returns the options of each monitor to train, and a notice for each that lacks episodes.

    In a matrix, a strategy that found too little loses only its own row.
    """
    trainable, shortages = [], []
    for strategy in index.strategies if options.matrix else [options.strategy]:
        candidate = options.replace(strategy=strategy)
        if shortage := describe_shortage(index, candidate):
            shortages.append(shortage)
        else:
            trainable.append(candidate)
    if not trainable:
        raise SetupError(shortages[0])
    return trainable, [MONITOR_NOT_TRAINED(cause=shortage) for shortage in shortages]


def _output_file(folder: Path, out: str | None, options: models.TrainingOptions) -> Path:
    """Returns the file that a monitor will be written to; refuses one that cannot be."""
    name = "-".join(filter(None, [options.model, options.strategy]))
    default = models.MONITOR_FILES.path(folder, name + SUFFIX)
    if out and options.matrix:
        raise SetupError(f"--matrix writes several files, to {default.parent}; leave out --out.")
    file = Path(out) if out else default
    if file.suffix != SUFFIX:
        raise SetupError(f"{file} should end in {SUFFIX}.")
    refuse_unwritable(file)
    return file


def _staged_file(loader: EpisodeLoader, options: models.TrainingOptions) -> Path:
    """Returns where a trained monitor is kept until the job ends, named by its data and options."""
    parts = [campaign.summary().digest for campaign in loader.index.campaigns]
    parts.append(options.model_dump_json(exclude={"episodes", "matrix"}))
    key = content_digest(" ".join(parts).encode())
    return loader.context.checkpoint_folder(loader.evaluator, key) / f"monitor{SUFFIX}"


def _train_or_load(loader: EpisodeLoader, options: models.TrainingOptions, staged: Path) -> Monitor:
    """Loads the monitor that an earlier attempt left at `staged`, or trains and saves one."""
    notices_file = staged.with_name("notices.json")
    # The notices are written first, so a monitor that loads has them beside it.
    with suppress(SetupError):
        monitor = Monitor.load(staged)
        loader.notices += WithNotices.model_validate_json(notices_file.read_bytes()).notices
        return monitor
    earlier = len(loader.notices)
    monitor = fit_monitor(loader, options)
    notices = WithNotices(notices=loader.notices[earlier:])
    write_atomically(notices_file, notices.model_dump_json().encode())
    write_atomically(staged, monitor.to_bytes())
    return monitor


def _score_and_store(
    monitor: Monitor,
    file: Path,
    loader: EpisodeLoader,
    options: models.EvaluationOptions,
    notices: Sequence[Notice] = (),
) -> models.Evaluation:
    """Scores the monitor from `file`, and stores its evaluation without any local path."""
    folder = loader.index.path
    is_at_home = file.parent.resolve() == (folder / models.MONITOR_FILES.within).resolve()
    # Another folder's monitor may have the name of one of this folder's.
    name = file.stem if is_at_home else f"{file.stem}-{monitor.fingerprint}"
    episodes = options.episodes_for(monitor.description.model)
    evaluation = score_monitor(monitor, name, file, loader, episodes)
    evaluation = evaluation.with_notices([*loader.notices, *notices])
    reference = models.MONITOR_FILES.reference(file.name) if is_at_home else file.name
    models.EVALUATIONS.write(folder, name, evaluation.replace(file=reference))
    return evaluation
