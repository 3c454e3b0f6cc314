"""Triages a stored campaign, and replays the example of a mode."""

import functools
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from policyfuzz.setups import stored_code
from policyfuzz_services.domain.errors import EpisodeError, SetupError
from policyfuzz_services.domain.jobs.triage import Triage, TriageFolder
from policyfuzz_services.domain.model import Remarked
from policyfuzz_services.domain.records import Outcome, Proposals, Tests, Verdict
from policyfuzz_services.domain.spec import Resources
from policyfuzz_services.jobs.triage.episodes import Trials
from policyfuzz_services.jobs.triage.options import TriageOptions
from policyfuzz_services.jobs.triage.pipeline import diagnose
from policyfuzz_services.jobs.triage.shrinking import stated_nominal
from policyfuzz_services.metrics.analysis.crashes import read_log
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.segments import to_table
from policyfuzz_services.reporting.phrases import counted
from policyfuzz_services.reporting.triage_text import replay_command
from policyfuzz_services.rollout.runner import Runner
from policyfuzz_services.rollout.stages.action_noise import shaking_simulation
from policyfuzz_services.runtime.code import CodeAccess
from policyfuzz_services.runtime.files import refuse_unwritable, user_path
from policyfuzz_services.simulation.workers.pool import PooledSimulation
from policyfuzz_services.wiring.embedded import camera, cores


class ExampleReplay(Remarked):
    mode: int
    case: str
    outcome: str
    verdict: str | None
    steps: int
    identical: bool
    repeatable: bool
    """Whether the environment promises identical episodes at all."""


def triage(
    path: Path | str, *, workers: int | None = None, trust_code: bool = False, **options: Any
) -> Triage:
    """Groups a campaign's crashes into failure modes, and stores them in its directory.

    Args:
        **options: `cases`, `reruns`, `noise`, `nominal` (values by coordinate name) and `seed`,
            and the functions that were passed to `run`.
    """
    settings = TriageOptions.taken_from(options)
    code = stored_code(trust_code, options, TriageOptions.model_fields)
    workers = Resources.parse({"workers": workers}, "Invalid option").workers
    directory, folder = CampaignDirectory(user_path(path)), TriageFolder(user_path(path))
    stated_nominal(directory.manifest.environment.input_space, settings.nominal)
    refuse_unwritable(folder.file)
    log = read_log(directory)
    found, pictures = Triage(tests=log.summary.tests), dict[str, bytes]()
    if len(log.crashes):
        with _trials(directory, code, workers or cores()) as trials:
            found, pictures = diagnose(directory, log, trials, camera(code), settings)
    if unconfirmed := log.summary.unconfirmed:
        caution = (
            f"Left out: {counted(unconfirmed, 'crash')} on which the validator does not succeed "
            "either; to triage those, run the campaign with --validator none."
        )
        found = found.with_cautions([caution])
    folder.write(found, pictures)
    names_code = directory.manifest.spec.names_code
    commands = [replay_command(directory.path, mode, names_code) for mode in found.modes]
    modes = [mode.replace(replay=own) for mode, own in zip(found.modes, commands, strict=True)]
    return found.replace(modes=modes)


def replay_mode(
    path: Path | str,
    mode: int,
    *,
    video: Path | str | None = None,
    trust_code: bool = False,
    **live: Any,
) -> ExampleReplay:
    """Runs the shrunk example of a stored mode again, and may film it beside the validator."""
    directory, code = CampaignDirectory(user_path(path)), stored_code(trust_code, live, ())
    info, stored = directory.manifest.environment, TriageFolder(directory.path).read()
    if stored is None:
        raise SetupError(f"{path} has not been triaged; run policyfuzz triage on it first.")
    if not 1 <= mode <= len(stored.modes):
        raise SetupError(f"There is no mode {mode}; the triage found {len(stored.modes)}.")
    if video:
        from policyfuzz_services.jobs.filming import film, refuse_unknown_format

        refuse_unknown_format(user_path(video))
    example = stored.modes[mode - 1].example
    remarks: list[str] = []
    with _trials(directory, code, 1) as trials:
        results = trials.test(example.cases)
        for error in trials.errors:
            raise EpisodeError(error)
        if video:
            zero = np.zeros(1, dtype=np.int64)
            lineage = dict.fromkeys(("phases", "origins", "generations", "roots", "parents"), zero)
            proposals = Proposals(cases=example.cases, **lineage)
            test = Tests(proposals=proposals, results=results, seconds=zero)
            remarks = film(
                directory, to_table(test, info), trials.runner, camera(code), user_path(video)
            )
    same_path = f"{results.trajectory_hashes[0]:016x}" == example.trajectory_hash
    return ExampleReplay(
        mode=mode,
        case=example.text,
        outcome=Outcome(results.outcomes[0]).name.lower(),
        verdict=Verdict(results.verdicts[0]).name.lower() if results.crashed[0] else None,
        steps=results.steps[0],
        identical=same_path and bool(results.crashed[0]),
        repeatable=info.repeatable,
        remarks=remarks,
        cautions=[],
    )


@contextmanager
def _trials(directory: CampaignDirectory, code: CodeAccess, workers: int) -> Iterator[Trials]:
    factory = functools.partial(shaking_simulation, directory.policies_folder.absolute(), code)
    with closing(PooledSimulation(factory, workers)) as pool, Runner(pool, workers) as runner:
        yield Trials(directory.manifest, runner)
