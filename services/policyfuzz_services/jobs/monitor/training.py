"""Makes a monitor from stored episodes: chooses the data, trains, and sets the threshold."""

import functools
import io
import math
import warnings
from typing import Any

import numpy as np
import torch

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.jobs.monitor import early_warning, todynet, windows
from policyfuzz_services.jobs.monitor.episode_index import EpisodeIndex, Listings, Part
from policyfuzz_services.jobs.monitor.episode_loader import EpisodeLoader, Sample
from policyfuzz_services.jobs.monitor.models import TrainingOptions
from policyfuzz_services.jobs.monitor.thresholds import passes_needed, threshold_for
from policyfuzz_services.monitor.model import Description, Monitor, Network
from policyfuzz_services.monitor.steps import Tape, monitored_spaces
from policyfuzz_services.monitor.threshold_baseline import best_tripwire
from policyfuzz_services.runtime.torch_seeding import seeded_torch

LEAST_EPISODES = 20
_CRASHES, _PASSES, _CALIBRATION_PASSES = 8_000, 8_000, 2_000
# With only the passes that are needed, the threshold is their highest peak, which is far too high.
_CALIBRATION_FACTOR = 4


def refuse_too_little(index: EpisodeIndex, options: TrainingOptions) -> None:
    learning, calibration = _data(index.listings(options.strategy), options)
    shortest = windows.STEPS if options.model == "todynet" else options.lead
    wants = [
        (learning.crashed, LEAST_EPISODES, f"crashes of {shortest} steps or more to learn from"),
        (~learning.crashed, LEAST_EPISODES, "passes to learn from"),
    ]
    if rate := options.false_alarms:
        what = f"more passes to set a threshold for {rate * 100:g}% false alarms"
        wants.append((~calibration.crashed, passes_needed(rate), what))
    for marks, least, what in wants:
        if (found := int(marks.sum())) < least:
            whose = f"{options.strategy} in " if options.strategy else ""
            longer = f"about {math.ceil(least / found)} times as long" if found else "for longer"
            raise SetupError(
                f"A monitor needs {least:,} {what}, all with different trajectories. With the "
                f"held-out ones set aside, {whose}{index.path} has {found:,}; fuzz {longer}."
            )


def train(loader: EpisodeLoader, options: TrainingOptions) -> Monitor:
    """`options` are settled, and have passed `refuse_too_little`."""
    index = loader.index
    manifest = index.manifest
    learning, calibration = _data(index.listings(options.strategy), options)
    assert options.seed is not None
    with seeded_torch(options.seed):
        if options.model == "early":
            network, sample, found = _early(loader, learning, calibration, options)
        else:
            network, sample, found = _todynet(loader, learning, options)
    crashed, used = sample.listings.crashed, Listings.concatenate([learning, calibration])
    stated = {"epochs", "batch_size", "learning_rate", "seed"}
    description = Description(
        model=options.model,
        env=manifest.spec.env.name,
        agent=manifest.spec.agent.policy,
        strategy=options.strategy,
        spaces=monitored_spaces(manifest.environment),
        window=network.window,
        first_step=network.first_step,
        lead=options.lead,
        false_alarms=options.false_alarms,
        training={"crashes": int(crashed.sum()), "passes": int((~crashed).sum())}
        | options.model_dump(include=stated, exclude_none=True),
        **found,
    )
    return Monitor(description, network.graph, np.union1d(used.roots, used.hashes))


def _data(listings: Listings, options: TrainingOptions) -> tuple[Listings, Listings]:
    """What the network learns from, and what sets its threshold."""
    listings = listings.distinct()
    if options.model == "todynet":
        return windows.usable(listings.of_part(Part.TRAINING, Part.VALIDATION)), listings[:0]
    learning, apart = listings.of_part(Part.TRAINING), listings.of_part(Part.VALIDATION)
    # Only passes set the threshold, so the crashes beside them are free to learn from.
    learning = Listings.concatenate([learning, apart[apart.crashed]])
    return learning[~learning.crashed | (learning.steps >= options.lead)], apart[~apart.crashed]


def _early(
    loader: EpisodeLoader, learning: Listings, calibration: Listings, options: TrainingOptions
) -> tuple[Network, Sample, dict[str, Any]]:
    rate = options.false_alarms
    assert options.epochs and rate
    sample = loader.sample(learning, _CRASHES, _PASSES, "training")
    crashed = sample.listings.crashed
    crashes, passes = sample[crashed].episodes, sample[~crashed].episodes
    progress = functools.partial(loader.progress, "training")
    trained = early_warning.fit(crashes, passes, options.lead, options.epochs, progress)
    examples = {
        "rows": torch.zeros(2, early_warning.WINDOW, passes[0].shape[1]),
        "steps": torch.zeros(2),
    }
    network = Network(_graph(trained, examples), early_warning.WINDOW)

    most = max(_CALIBRATION_PASSES, _CALIBRATION_FACTOR * passes_needed(rate))
    apart = loader.sample(calibration, 0, most, "the threshold")
    calm, roots = apart.episodes, apart.listings.roots
    if len(calm) < passes_needed(rate):
        raise SetupError(f"Only {len(calm):,} passes could be loaded; raise --false-alarms.")
    peaks = np.array([network.follow(rows).max() for rows in loader.counted("the threshold", calm)])
    columns = loader.index.manifest.environment.state_size
    rule = best_tripwire(crashes, passes, columns, options.lead, rate)
    level = threshold_for(np.array([rule.signal(rows).max() for rows in calm]), rate, roots)
    found = {"threshold": threshold_for(peaks, rate, roots), "tripwire": rule.replace(level=level)}
    return network, sample, found


def _todynet(
    loader: EpisodeLoader, learning: Listings, options: TrainingOptions
) -> tuple[Network, Sample, dict[str, Any]]:
    assert options.epochs and options.batch_size and options.learning_rate
    sample = loader.sample(learning, windows.CRASHES * 4 // 5, windows.PASSES * 4 // 5, "training")
    numbers: Array = np.arange(len(sample))
    cut = torch.from_numpy(
        Tape(sample.episodes).windows(numbers, windows.window_ends(sample), windows.STEPS)
    )
    trained = todynet.fit(
        cut,
        torch.tensor(sample.listings.crashed),
        options.epochs,
        options.batch_size,
        options.learning_rate,
        functools.partial(loader.progress, "training"),
    )
    network = Network(_graph(trained, {"rows": cut[:2]}), windows.STEPS, windows.STEPS)
    return network, sample, {"threshold": 0.5, "tripwire": None}


def _graph(network: torch.nn.Module, examples: dict[str, torch.Tensor]) -> bytes:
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
