"""Trains and evaluates safety monitors on a stored campaign or study."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from policyfuzz.rerunning import rerunning
from policyfuzz.setups import stored_code
from policyfuzz_services.domain.errors import ConflictError, NotFoundError, SetupError
from policyfuzz_services.domain.jobs.monitor import FOLDER, Evaluation, files_in
from policyfuzz_services.domain.jobs.monitor_options import EvaluationOptions, TrainingOptions
from policyfuzz_services.jobs.monitor import training
from policyfuzz_services.jobs.monitor.episode_index import EpisodeIndex
from policyfuzz_services.jobs.monitor.episode_loader import EpisodeLoader
from policyfuzz_services.jobs.monitor.evaluation import evaluate, refuse_unfit
from policyfuzz_services.monitor.model import SUFFIX, Monitor
from policyfuzz_services.runtime.code import CodeAccess
from policyfuzz_services.runtime.files import refuse_unwritable, user_path

_log = logging.getLogger("policyfuzz_services.monitor")


def train_monitor(
    path: Path | str,
    out: Path | str | None = None,
    *,
    workers: int | None = None,
    trust_code: bool = False,
    progress: Callable[[str, float], None] | None = None,
    **options: Any,
) -> list[Evaluation]:
    """Trains a monitor, or with `matrix` one for each strategy, and scores it on held-out episodes.

    Args:
        path: A campaign or a study.
        out: A new .safetensors file; by default one in the folder monitors under `path`.
        progress: Called with the stage of the work and the share of it that is done.
        **options: `model`, `lead`, `false_alarms`, `strategy`, `matrix`, `epochs`, `batch_size`,
            `learning_rate`, `episodes` and `seed`, and the functions that were passed to `run`.
    """
    settings = TrainingOptions.taken_from(options).settled()
    code = stored_code(trust_code, options, TrainingOptions.model_fields)
    catalogue = EpisodeIndex(user_path(path))
    plan = {_file(catalogue.path, out, own): own for own in _each(catalogue, settings)}
    evaluations = []
    with _library(catalogue, code, workers, progress) as library:
        for file, own in plan.items():
            monitor = training.train(library, own)
            monitor.save(file)
            evaluations.append(_scored(monitor, file, library, own))
    return evaluations


def evaluate_monitor(
    path: Path | str,
    *monitors: Path | str,
    workers: int | None = None,
    trust_code: bool = False,
    progress: Callable[[str, float], None] | None = None,
    **options: Any,
) -> list[Evaluation]:
    """Scores monitors, by default the folder's own, on episodes that they have never seen.

    Args:
        **options: `episodes`, and the functions that were passed to `run`.
    """
    settings = EvaluationOptions.taken_from(options)
    code = stored_code(trust_code, options, EvaluationOptions.model_fields)
    catalogue = EpisodeIndex(user_path(path))
    files: Sequence[Path] = [user_path(file) for file in monitors]
    if not (files := files or files_in(catalogue.path, SUFFIX)):
        raise NotFoundError(f"{path} has no monitor; name one, or run policyfuzz monitor train.")
    loaded = {file: Monitor.load(file) for file in files}
    for monitor in loaded.values():
        refuse_unfit(monitor, catalogue)
    with _library(catalogue, code, workers, progress) as library:
        return [_scored(monitor, file, library, settings) for file, monitor in loaded.items()]


def _each(catalogue: EpisodeIndex, settings: TrainingOptions) -> list[TrainingOptions]:
    """In a matrix, a strategy that found too little loses only its own row."""
    names = catalogue.strategies if settings.matrix else [settings.strategy]
    fit, refusals = [], []
    for own in (settings.replace(strategy=name) for name in names):
        try:
            training.refuse_too_little(catalogue, own)
            fit.append(own)
        except SetupError as refusal:
            refusals.append(refusal)
    if not fit:
        raise refusals[0]
    for each in refusals:
        _log.warning("%s", each)
    return fit


def _file(folder: Path, out: Path | str | None, settings: TrainingOptions) -> Path:
    name = "-".join(filter(None, [settings.model, settings.strategy]))
    file = user_path(out) if out else folder / FOLDER / f"{name}{SUFFIX}"
    if out and settings.matrix:
        raise SetupError(f"--matrix writes several files, to {folder / FOLDER}; leave out --out.")
    if file.suffix != SUFFIX:
        raise SetupError(f"{file} should end in {SUFFIX}.")
    if file.exists():
        raise ConflictError(f"{file} exists, and may be in use; remove it, or name another --out.")
    refuse_unwritable(file)
    return file


def _scored(
    monitor: Monitor, file: Path, library: EpisodeLoader, settings: EvaluationOptions
) -> Evaluation:
    evaluation = evaluate(monitor, file, library, settings.episodes_for(monitor.description.model))
    evaluation.store(library.catalogue.path)
    return evaluation


@contextmanager
def _library(
    catalogue: EpisodeIndex,
    code: CodeAccess,
    workers: int | None,
    progress: Callable[[str, float], None] | None,
) -> Iterator[EpisodeLoader]:
    refuse_unwritable(catalogue.path / FOLDER / "scores.json")
    with rerunning(catalogue.campaigns[0], code, workers) as (_, runner):
        yield EpisodeLoader(catalogue, runner, progress or (lambda *_: None))
