"""Triages a stored campaign, and replays the example of a mode."""

from pathlib import Path

import numpy as np

from policyfuzz_services.domain.errors import EpisodeError, SetupError
from policyfuzz_services.domain.records import Outcome, Proposals, Tests, Verdict
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.replay.plot_case import write_plot
from policyfuzz_services.jobs.replay.video import film, refuse_unknown_formats
from policyfuzz_services.jobs.subject import stated_options, with_stored_options
from policyfuzz_services.jobs.triage.episodes import EpisodeRunner
from policyfuzz_services.jobs.triage.models import (
    TRIAGES,
    ExampleReplay,
    ExampleSpec,
    Triage,
    TriageFolder,
    TriageOptions,
    TriageSpec,
)
from policyfuzz_services.jobs.triage.notices import SHARED_CRASHES
from policyfuzz_services.jobs.triage.pipeline import diagnose
from policyfuzz_services.jobs.triage.report import with_replay_commands
from policyfuzz_services.jobs.triage.shrinking import stated_nominal
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.segments import to_table
from policyfuzz_services.reporting.phrases import shell_quote
from policyfuzz_services.runtime.files import refuse_unwritable
from policyfuzz_services.runtime.identity import with_current_versions


def triage(work: TriageSpec, context: JobContext) -> Triage:
    directory = CampaignDirectory(Path(work.campaign))
    options = with_stored_options(work.options, TRIAGES, work.campaign)
    found = run_triage(directory, options, context).replace(options=stated_options(options))
    TRIAGES.add(directory.path, found)
    return located(found, directory)


def run_triage(directory: CampaignDirectory, options: TriageOptions, context: JobContext) -> Triage:
    """Returns a campaign's triage. Its pictures are stored, and the caller stores the rest."""
    folder = TriageFolder(directory.path)
    stated_nominal(directory.manifest.environment.input_space, options.nominal)
    refuse_unwritable(folder.path / "triage.json")
    summary = directory.summary()
    found, pictures = Triage(tests=summary.tests), dict[str, bytes]()
    if summary.crashes:
        episode_runner = EpisodeRunner(directory.manifest, context.runner_for(directory))
        found, pictures = diagnose(directory, summary.tests, episode_runner, options, context)
    else:
        directory.verify()
    if found.shared_crashes:
        found = found.with_notices([SHARED_CRASHES(crashes=found.shared_crashes)])
    folder.add_pictures(pictures)
    return found.replace(identity=with_current_versions(directory.manifest, context.code).identity)


def located(found: Triage, directory: CampaignDirectory) -> Triage:
    """Adds the paths and the commands, which are not stored."""
    found = found.replace(folder=str(TriageFolder(directory.path).path))
    return with_replay_commands(
        found, shell_quote(directory.path), directory.manifest.spec.names_code
    )


def replay_mode(work: ExampleSpec, context: JobContext) -> ExampleReplay:
    """Runs the shrunk example of a stored mode again, and may film it beside the validator."""
    directory, mode = CampaignDirectory(Path(work.campaign)), work.mode
    info, stored = directory.manifest.environment, TriageFolder(directory.path).read()
    if stored is None:
        raise SetupError(
            f"{work.campaign} has not been triaged; run policyfuzz triage on it first."
        )
    if not 1 <= mode <= len(stored.modes):
        raise SetupError(f"There is no mode {mode}; the triage found {len(stored.modes)}.")
    refuse_unknown_formats(work.video, work.plot)
    example, notices = stored.modes[mode - 1].example, []
    episode_runner = EpisodeRunner(directory.manifest, context.runner_for(directory))
    results = episode_runner.test(example.cases)
    for error in episode_runner.errors:
        raise EpisodeError(error)
    if work.video:
        zero = np.zeros(1, dtype=np.int64)
        lineage = dict.fromkeys(("phases", "origins", "generations", "roots", "parents"), zero)
        proposals = Proposals(cases=example.cases, **lineage)
        test = to_table(Tests(proposals=proposals, results=results, seconds=zero), info)
        notices = film(directory, test, episode_runner.runner, Path(work.video))
    if work.plot:
        write_plot(directory.manifest, example.cases, episode_runner.runner, Path(work.plot))
    same_path = f"{results.trajectory_hashes[0]:016x}" == example.trajectory_hash
    return ExampleReplay(
        mode=mode,
        case=example.text,
        outcome=Outcome(results.outcomes[0]).name.lower(),
        verdict=Verdict(results.verdicts[0]).name.lower() if results.crashed[0] else None,
        steps=results.steps[0],
        identical=same_path and bool(results.crashed[0]),
        repeatable=info.repeatable,
        video=work.video,
        plot=work.plot,
        notices=notices,
    )
