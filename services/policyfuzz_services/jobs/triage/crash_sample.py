"""The stored crashes that a triage examines, with their endings."""

from dataclasses import dataclass

import numpy as np

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array, Batch
from policyfuzz_services.domain.records import Cases, Needs
from policyfuzz_services.jobs.triage.episode_runner import EpisodeRunner, blocks, episodes_of
from policyfuzz_services.metrics.analysis.coverage import ENDING_STEPS, ending
from policyfuzz_services.metrics.analysis.crashes import Crashes, read_states
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.samples import sample_rows

_MOST = 2_000
_ENDINGS_BYTES = 32 * limits.MIB


@dataclass(frozen=True, kw_only=True, eq=False)
class Evidence(Batch):
    cases: Cases
    steps: Array
    distinct: Array
    weights: Array
    """How many of the campaign's unique crashes each stands for."""
    windows: Array


def gather(
    directory: CampaignDirectory, crashes: Crashes, episode_runner: EpisodeRunner
) -> Evidence:
    """Samples distinct crashes and their repeats apart, so that repeats crowd nothing out.

    A crash that was stored without its states is run again, and left out if it then passes.
    """
    info = directory.manifest.environment
    most = min(_MOST, _ENDINGS_BYTES // (8 * ENDING_STEPS * info.state_size))
    weights = np.zeros(len(crashes))
    for kind in filter(len, map(np.flatnonzero, (crashes.distinct, ~crashes.distinct))):
        picked = kind[sample_rows(crashes.cases.ids[kind], most)]
        weights[picked] = len(kind) / len(picked)
    crashes, weights = crashes[weights > 0], weights[weights > 0]

    stored = read_states(directory, crashes.cases.ids[crashes.recorded])
    windows = {test: ending(states) for test, states in stored.items()}
    for block in blocks(crashes.cases[~crashes.recorded], info):
        episodes = episodes_of(episode_runner.run(block, Needs(trajectories="crashes")))
        again = zip(block.ids.tolist(), episodes, strict=True)
        windows |= {test: ending(states) for test, states in again if len(states)}
    known = np.isin(crashes.cases.ids, list(windows))
    return Evidence(
        cases=crashes.cases[known],
        steps=crashes.steps[known],
        distinct=crashes.distinct[known],
        weights=weights[known],
        windows=np.array([windows[test] for test in crashes.cases.ids[known].tolist()]),
    )
