"""Makes a monitor from stored episodes: chooses the data, trains, and sets the threshold."""

import functools
import io
import math
import warnings
from typing import NamedTuple

import numpy as np
import torch
from scipy.stats import binom

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.text import format_percent
from policyfuzz_services.jobs.monitor.episodes import (
    TODYNET_CRASHES,
    TODYNET_PASSES,
    TODYNET_WINDOW,
    EpisodeIndex,
    EpisodeLoader,
    IndexedTests,
    Split,
)
from policyfuzz_services.jobs.monitor.models import TrainingOptions
from policyfuzz_services.jobs.monitor.networks import EARLY_WINDOW, fit_early_warning, fit_todynet
from policyfuzz_services.monitor import model
from policyfuzz_services.runtime.torch_seeding import seeded_torch

_LEAST_EPISODES = 20
_CRASHES, _PASSES, _CALIBRATION_PASSES = 8_000, 8_000, 2_000
# With only the passes that are needed, the threshold is their highest peak, which is far too high.
_CALIBRATION_FACTOR = 4
_CONFIDENCE = 0.95


class _Trained(NamedTuple):
    """A trained network, with what it learned from and the levels that raise an alarm."""

    network: model.Network
    tests: IndexedTests
    threshold: float
    baseline: model.ThresholdBaseline | None


def describe_shortage(index: EpisodeIndex, options: TrainingOptions) -> str | None:
    """Returns a message if the folder lacks the crashes or passes that this monitor needs."""
    learning, calibration = _split_for_training(index.tests(options.strategy), options)
    shortest = TODYNET_WINDOW if options.model == "todynet" else options.lead
    needs = [
        (learning.crashed, _LEAST_EPISODES, f"crashes of {shortest} steps or more to learn from"),
        (~learning.crashed, _LEAST_EPISODES, "passes to learn from"),
    ]
    if rate := options.false_alarms:
        what = f"more passes to set a threshold for {format_percent(rate)} false alarms"
        needs.append((~calibration.crashed, passes_needed(rate), what))
    for mask, least, what in needs:
        if (count := int(mask.sum())) < least:
            whose = options.strategy or "the folder"
            longer = f"about {math.ceil(least / count)} times as long" if count else "for longer"
            return (
                f"A monitor needs {least:,} {what}, all with different trajectories. With the "
                f"held-out ones set aside, {whose} has {count:,}; fuzz {longer}."
            )
    return None


def fit_monitor(loader: EpisodeLoader, options: TrainingOptions) -> model.Monitor:
    """Trains a monitor. The options have their defaults, and enough episodes are known to exist."""
    manifest = loader.index.manifest
    learning, calibration = _split_for_training(loader.index.tests(options.strategy), options)
    assert options.seed is not None
    with seeded_torch(options.seed):
        if options.model == "early":
            trained = _train_early_warning(loader, learning, calibration, options)
        else:
            trained = _train_todynet(loader, learning, options)
    crashed, used = trained.tests.crashed, IndexedTests.concatenate([learning, calibration])
    hyperparameters = {"epochs", "batch_size", "learning_rate", "seed"}
    description = model.MonitorDescription(
        model=options.model,
        env=manifest.spec.env.name,
        agent=manifest.spec.agent.policy,
        strategy=options.strategy,
        spaces=model.monitored_spaces(manifest.environment),
        window=trained.network.window,
        first_step=trained.network.first_step,
        threshold=trained.threshold,
        lead=options.lead,
        false_alarms=options.false_alarms,
        tripwire=trained.baseline,
        training={"crashes": int(crashed.sum()), "passes": int((~crashed).sum())}
        | options.model_dump(include=hyperparameters, exclude_none=True),
    )
    return model.Monitor(description, trained.network.graph, np.union1d(used.roots, used.hashes))


def passes_needed(rate: float) -> int:
    """Returns the fewest passing episodes that can set a threshold for this false-alarm rate."""
    return math.ceil(math.log(1 - _CONFIDENCE) / math.log1p(-rate))


def calibrate_threshold(peaks: Array, rate: float, roots: Array) -> float:
    """Returns the lowest peak risk that, at 95% confidence, at most `rate` of new passes exceed.

    The plain quantile would break that promise every other time. Episodes with one of the `roots`
    are relatives; where they leave too little evidence, the threshold is the highest peak.
    """
    effect = _design_effect(peaks > np.quantile(peaks, 1 - rate), roots)
    independent = round(len(peaks) / effect)
    above = np.arange(independent)
    allowed = above[binom.cdf(above, independent, rate) <= 1 - _CONFIDENCE].max(initial=0)
    return float(np.sort(peaks)[::-1][int(allowed * effect)])


def _design_effect(alarms: Array, roots: Array) -> float:
    """Returns the design effect: the factor by which correlated alarms shrink the sample size.

    Episodes with the same root, the initial input that they were mutated from, form one cluster.
    """
    deviations = alarms - alarms.mean()
    of_families = np.bincount(np.unique(roots, return_inverse=True)[1], deviations)
    return max(1.0, float(of_families @ of_families / max(deviations @ deviations, 1e-9)))


def _split_for_training(
    tests: IndexedTests, options: TrainingOptions
) -> tuple[IndexedTests, IndexedTests]:
    """Returns the tests that the network learns from, and the passes that set its threshold."""
    tests = tests.distinct()
    if options.model == "todynet":
        return tests.in_splits(Split.TRAINING, Split.VALIDATION).usable_by_todynet(), tests[:0]
    learning, validation = tests.in_splits(Split.TRAINING), tests.in_splits(Split.VALIDATION)
    # Only passes set the threshold, so the crashes beside them are free to learn from.
    learning = IndexedTests.concatenate([learning, validation[validation.crashed]])
    is_long_enough = ~learning.crashed | (learning.steps >= options.lead)
    return learning[is_long_enough], validation[~validation.crashed]


def _train_early_warning(
    loader: EpisodeLoader, learning: IndexedTests, passing: IndexedTests, options: TrainingOptions
) -> _Trained:
    """Trains the default monitor, and calibrates it and its baseline on the `passing` tests."""
    rate = options.false_alarms
    assert options.epochs and rate
    sample = loader.load(learning, _CRASHES, _PASSES, "training")
    crashes, passes = sample[sample.tests.crashed].episodes, sample[~sample.tests.crashed].episodes
    progress = functools.partial(loader.context.progress, "training")
    fitted = fit_early_warning(crashes, passes, options.lead, options.epochs, progress)
    examples = {"rows": torch.zeros(2, EARLY_WINDOW, passes[0].shape[1]), "steps": torch.zeros(2)}
    network = model.Network(_export_to_onnx(fitted, examples), EARLY_WINDOW)

    most = max(_CALIBRATION_PASSES, _CALIBRATION_FACTOR * passes_needed(rate))
    spare = loader.load(passing, 0, most, "the threshold")
    if len(spare) < passes_needed(rate):
        raise SetupError(f"Only {len(spare):,} passes could be loaded; raise --false-alarms.")
    episodes = loader.with_progress("the threshold", spare.episodes)
    peaks = np.array([network.episode_risks(rows).max() for rows in episodes])
    columns = loader.index.manifest.environment.state_size
    baseline = model.best_threshold_baseline(crashes, passes, columns, options.lead, rate)
    baseline_peaks = np.array([baseline.signal(rows).max() for rows in spare.episodes])
    baseline = baseline.replace(level=calibrate_threshold(baseline_peaks, rate, spare.tests.roots))
    threshold = calibrate_threshold(peaks, rate, spare.tests.roots)
    return _Trained(network, sample.tests, threshold, baseline)


def _train_todynet(
    loader: EpisodeLoader, learning: IndexedTests, options: TrainingOptions
) -> _Trained:
    """Trains TodyNet on one window of each episode, from a sample of fixed maximum size."""
    sample = loader.load(learning, TODYNET_CRASHES * 4 // 5, TODYNET_PASSES * 4 // 5, "training")
    joined, ends = model.JoinedEpisodes(sample.episodes), sample.todynet_window_ends()
    windows = torch.from_numpy(joined.windows(np.arange(len(sample)), ends, TODYNET_WINDOW))
    progress = functools.partial(loader.context.progress, "training")
    fitted = fit_todynet(windows, torch.tensor(sample.tests.crashed), options, progress)
    graph = _export_to_onnx(fitted, {"rows": windows[:2]})
    network = model.Network(graph, TODYNET_WINDOW, first_step=TODYNET_WINDOW)
    return _Trained(network, sample.tests, threshold=0.5, baseline=None)


def _export_to_onnx(network: torch.nn.Module, examples: dict[str, torch.Tensor]) -> bytes:
    """Returns the network as an ONNX graph whose inputs are named and shaped like `examples`."""
    graph = io.BytesIO()
    with warnings.catch_warnings():
        # They concern shapes that are constants of these networks.
        warnings.simplefilter("ignore")
        torch.onnx.export(
            network.eval(),
            tuple(examples.values()),
            graph,  # type: ignore[arg-type]
            input_names=list(examples),
            output_names=["logit"],
            dynamic_axes={name: {0: "batch"} for name in [*examples, "logit"]},
            dynamo=False,
        )
    return graph.getvalue()
