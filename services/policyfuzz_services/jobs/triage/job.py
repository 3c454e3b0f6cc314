"""Triages a stored campaign, and replays the example of a mode."""

from pathlib import Path

from threadpoolctl import threadpool_limits

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.records import Needs, Outcome, Verdict
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.replay.job import write_plot
from policyfuzz_services.jobs.replay.video import Pane, refuse_unknown_formats, write_video
from policyfuzz_services.jobs.subject import stated_options, with_stored_options
from policyfuzz_services.jobs.triage import models
from policyfuzz_services.jobs.triage.diagnosis import Diagnosis
from policyfuzz_services.jobs.triage.report import with_replay_commands
from policyfuzz_services.jobs.triage.shrinking import parse_nominal_option
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.reporting.endings import episode_failures, extras_in_row
from policyfuzz_services.reporting.phrases import shell_quote
from policyfuzz_services.runtime.identity import with_current_versions


def triage(work: models.TriageSpec, context: JobContext) -> models.Triage:
    """Groups a campaign's crashes into failure modes, and stores the result in its folder."""
    directory = CampaignDirectory(Path(work.campaign))
    options = with_stored_options(work.options, models.TRIAGES, work.campaign)
    result = run_triage(directory, options, context).replace(options=stated_options(options))
    models.TRIAGES.add(directory.path, result)
    return located(result, directory)


def run_triage(
    directory: CampaignDirectory, options: models.TriageOptions, context: JobContext
) -> models.Triage:
    """Returns a campaign's triage. Its pictures are stored, and the caller stores the rest."""
    parse_nominal_option(directory.manifest.environment.input_space, options.nominal)
    models.TRIAGES.refuse_unwritable(directory.path)
    summary = directory.summary()
    if summary.crashes:
        # On these small matrices more threads only wait, and may change the rounding.
        with threadpool_limits(limits=1):
            result = Diagnosis(directory, summary.tests, options, context).run()
    else:
        directory.verify()
        result = models.Triage(tests=summary.tests)
    return result.replace(identity=with_current_versions(directory.manifest, context.code).identity)


def located(result: models.Triage, directory: CampaignDirectory) -> models.Triage:
    """Returns a triage with its local folder and its replay commands, which are not stored."""
    result = result.replace(folder=str(directory.path / models.PICTURES.within))
    names_code = directory.manifest.spec.names_code
    return with_replay_commands(result, shell_quote(directory.path), names_code)


def replay_mode(work: models.ExampleSpec, context: JobContext) -> models.ExampleReplay:
    """Runs the shrunk example of a stored mode again, and may film it beside the validator."""
    directory, number = CampaignDirectory(Path(work.campaign)), work.mode
    info, stored = directory.manifest.environment, models.TRIAGES.latest(directory.path)
    if stored is None:
        raise SetupError(
            f"{work.campaign} has not been triaged; run policyfuzz triage on it first."
        )
    if not 1 <= number <= len(stored.modes):
        raise SetupError(f"There is no mode {number}; the triage found {len(stored.modes)}.")
    refuse_unknown_formats(work.video, work.plot)
    example, notices = stored.modes[number - 1].example, []
    evaluator = context.campaign_evaluator(directory, cached=False)
    results = evaluator.run(example.cases, needs=Needs(trajectories="all"), validate=True)
    if work.video:
        pane = Pane.from_results("agent", evaluator.manifest, results)
        notices = write_video(evaluator, example.cases, pane, Path(work.video))
    if work.plot:
        write_plot(evaluator, example.cases, Path(work.plot))
    crashed = bool(results.crashed[0])
    return models.ExampleReplay(
        mode=number,
        case=example.text,
        outcome=Outcome(results.outcomes[0]).name.lower(),
        failures=episode_failures(directory.manifest, extras_in_row(results.extras))
        if crashed
        else [],
        verdict=Verdict(results.verdicts[0]).name.lower() if crashed else None,
        steps=results.steps[0],
        identical=crashed and f"{results.trajectory_hashes[0]:016x}" == example.trajectory_hash,
        repeatable=info.repeatable,
        video=work.video,
        plot=work.plot,
        notices=notices,
    )
