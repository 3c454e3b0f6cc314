"""Repairs the agent of a stored campaign, or of a study once for each strategy."""

import filecmp
import functools
import hashlib
import itertools
from pathlib import Path

from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.agent.conversion.rl_zoo import statistics_path
from policyfuzz_services.agent.service import LocalAgent
from policyfuzz_services.domain.errors import ConflictError, SetupError
from policyfuzz_services.domain.spaces import Spaces
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.repair import models
from policyfuzz_services.jobs.repair.cases import CaseSplits, Dataset
from policyfuzz_services.jobs.repair.evaluation import Assessor
from policyfuzz_services.jobs.repair.models import (
    CONTROL,
    Repair,
    RepairedAgent,
    RepairOptions,
    RepairSpec,
)
from policyfuzz_services.jobs.repair.notices import NOTHING_TO_LEARN
from policyfuzz_services.jobs.repair.report import finding_sentences
from policyfuzz_services.jobs.repair.trainable_policy import TrainablePolicy, save_checkpoint
from policyfuzz_services.jobs.repair.training import refuse_unsuited_method, train_policy
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.job_results import content_digest
from policyfuzz_services.metrics.store.studies import StudyDirectory, find_campaigns
from policyfuzz_services.reporting.endings import known_endings
from policyfuzz_services.rollout import random_cases
from policyfuzz_services.runtime.files import refuse_unwritable, write_atomically
from policyfuzz_services.runtime.identity import with_current_versions
from policyfuzz_services.runtime.torch_seeding import seeded_torch

_FUZZ_SECONDS = 60


def repair(work: RepairSpec, context: JobContext) -> Repair:
    """Trains copies of the agent on its crashes, writes them, and measures whether they improve."""
    folder = Path(work.campaign)
    sources = _campaigns_by_strategy(folder)
    first = next(iter(sources.values()))[0]
    spec, info = first.manifest.spec, first.manifest.environment
    options = _with_default_budgets(work.options, first)
    suffix = "" if StudyDirectory(folder).exists else ".zip"
    out = Path(work.out or models.REPAIRED_AGENTS.path(folder, options.method + suffix))
    files = _output_files(folder, out, list(sources), options.control)
    original = Bundle.from_bytes(first.policies.get_policy(spec.agent.policy))
    trainable = TrainablePolicy(original, info, context.code, source=spec.agent.source)
    refuse_unsuited_method(options.method, trainable, spec)

    evaluator = context.campaign_evaluator(first, folder=folder)
    training_key = _training_key(sources, options, context)
    checkpoints = context.checkpoint_folder(evaluator, training_key)
    for source, file in files.items():
        _refuse_foreign_file(file, staged := checkpoints / f"{source}.zip")
        _refuse_foreign_file(statistics_path(file), statistics_path(staged))
    splits = CaseSplits(
        evaluator=evaluator,
        policies=context.backends.metrics,
        agent=LocalAgent(context.backends.metrics.get_policy, context.code),
        seed=options.seed,
        held_out_size=options.held_out,
        reseeds_crashes=random_cases.has_fixed_env_seed(spec, info.input_space),
    )
    context.progress("the original: held-out cases")
    datasets = _read_datasets(sources, splits, options.control)
    fuzzers = {name: random_cases.held_out_spec(c[0].manifest.spec) for name, c in sources.items()}
    assessor = Assessor(splits, context, options.fuzz_tests or 0, checkpoints / "campaigns")
    result = Repair(
        settings=options,
        discrete_actions=info.spaces.action.kind != "box",
        validator_shift=assessor.action_shift(spec.validator) if spec.validator else None,
        agents=[],
        endings=known_endings(first.manifest),
        notices=[
            *random_cases.held_out_notices(splits.spec, info.input_space),
            *(NOTHING_TO_LEARN(strategy=name) for name in sources if name not in datasets),
        ],
    )
    record_name = content_digest(f"{training_key} {options.model_dump_json()} {out.name}".encode())
    for source, dataset in datasets.items():
        file, staged = files[source], checkpoints / f"{source}.zip"
        progress = functools.partial(context.progress, f"{source}: training")
        with seeded_torch(options.seed):
            state_file = staged.with_suffix(".safetensors")
            seconds = train_policy(trainable, splits, dataset, options, state_file, progress)
            # Before it is measured, so that the user has the agent even if that fails.
            statistics = _write_agent(trainable, info.spaces, staged, file)
        context.progress(f"{source}: held-out cases")
        policy = splits.upload_policy(trainable.to_bundle())
        held_out = assessor.compare_on_held_out(policy)
        agent = RepairedAgent(
            source=source,
            file=str(file),
            sha256=hashlib.sha256(file.read_bytes()).hexdigest(),
            statistics=statistics,
            crash_cases=len(dataset.crashes),
            seconds=seconds,
            failures=held_out.failures,
            mean_return=held_out.returns,
            action_shift=assessor.action_shift(policy),
            fuzzed={
                name: assessor.compare_by_fuzzing(like, policy, f"{source}: fuzzing by {name}")
                for name, like in fuzzers.items()
                if options.fuzz_tests
            },
            better=held_out.better,
            worse_on=held_out.worse_on,
        )
        result = result.replace(agents=[*result.agents, agent]).with_notices(held_out.notices)
        result = result.replace(finding=finding_sentences(result))
        models.REPAIR_RECORDS.write(folder, record_name, _without_local_paths(result, folder, out))
    return result


def _write_agent(
    trainable: TrainablePolicy, spaces: Spaces, staged: Path, file: Path
) -> str | None:
    """Writes the trained agent to `file`, and returns its statistics file, if it has one.

    A copy stays at `staged`, by which a later attempt knows the files as its own.
    """
    if not staged.exists():
        save_checkpoint(trainable, spaces, staged)
    if has_statistics := statistics_path(staged).exists():
        write_atomically(statistics_path(file), statistics_path(staged).read_bytes())
    write_atomically(file, staged.read_bytes())
    return str(statistics_path(file)) if has_statistics else None


def _campaigns_by_strategy(folder: Path) -> dict[str, list[CampaignDirectory]]:
    """Returns the campaigns in a folder by their strategy; refuses if none has a crash."""
    campaigns = find_campaigns(folder)
    if not any(campaign.summary().unique_crashes for campaign in campaigns):
        raise SetupError(
            f"{folder} holds no valid or unchecked crash to learn from; fuzz for longer."
        )
    by_strategy: dict[str, list[CampaignDirectory]] = {}
    for campaign in campaigns:
        by_strategy.setdefault(campaign.manifest.spec.strategy, []).append(campaign)
    return by_strategy


def _with_default_budgets(options: RepairOptions, campaign: CampaignDirectory) -> RepairOptions:
    """Returns the options with the method's budget, and that of the new campaigns, filled in."""
    given = options.model_dump(exclude_none=True).keys()
    if options.method == "replay":
        unit, other, default = "updates", "episodes", models.DEFAULT_UPDATES
    else:
        unit, other, default = "episodes", "updates", models.DEFAULT_EPISODES[options.method]
    if other in given:
        raise SetupError(f"The method {options.method} counts {unit}, not {other}; use --{unit}.")
    affordable = max(1, int(_FUZZ_SECONDS * campaign.manifest.environment.nominal_rate))
    defaults = {unit: default, "fuzz_tests": min(campaign.summary().tests, affordable)}
    return options.replace(**{key: value for key, value in defaults.items() if key not in given})


def _output_files(folder: Path, out: Path, sources: list[str], control: bool) -> dict[str, Path]:
    """Returns the file of each repaired agent by its source; refuses what cannot be written."""
    is_study = StudyDirectory(folder).exists
    if is_study and (out.suffix.lower() == ".zip" or out.is_file()):
        raise SetupError(f"A study gives an agent for each strategy, so {out} should be a folder.")
    if not is_study and out.suffix != ".zip":
        raise SetupError(f"{out} should end in .zip, as Stable-Baselines3 expects.")
    files = {name: out / f"{name}.zip" if is_study else out for name in sources}
    if control:
        files[CONTROL] = out / f"{CONTROL}.zip" if is_study else models.control_file(out)
    models.REPAIR_RECORDS.refuse_unwritable(folder)
    for file in files.values():
        refuse_unwritable(file)
    return files


def _refuse_foreign_file(file: Path, staged: Path) -> None:
    """Raises `ConflictError` if `file` exists, unless an earlier attempt copied `staged` to it."""
    if file.exists() and not (staged.exists() and filecmp.cmp(file, staged, shallow=False)):
        raise ConflictError(f"{file} exists, and a repair replaces nothing; choose another --out.")


def _training_key(
    sources: dict[str, list[CampaignDirectory]], options: RepairOptions, context: JobContext
) -> str:
    """Returns a hash of all that decides the trained weights: the tests, the code, the options."""
    campaigns = list(itertools.chain.from_iterable(sources.values()))
    parts = [
        with_current_versions(campaigns[0].manifest, context.code).identity.model_dump_json(),
        options.model_dump_json(exclude={"fuzz_tests", "control"}),
        *(campaign.summary().digest for campaign in campaigns),
    ]
    return content_digest(" ".join(parts).encode())


def _read_datasets(
    sources: dict[str, list[CampaignDirectory]], splits: CaseSplits, control: bool
) -> dict[str, Dataset]:
    """Returns the dataset of each strategy that has crashes to learn from, and of the control."""
    everything = {name: Dataset.read(campaigns, splits) for name, campaigns in sources.items()}
    datasets = {name: dataset for name, dataset in everything.items() if dataset.crashes}
    if not datasets:
        raise SetupError(
            "Every crash is also the episode of a held-out case, which leaves none to learn from; "
            "lower --held-out, or give the inputs wider ranges."
        )
    if control:
        first = next(iter(everything.values()))
        datasets[CONTROL] = Dataset(first.crashes[:0], first.passes)
    return datasets


def _without_local_paths(result: Repair, folder: Path, out: Path) -> Repair:
    """Returns a repair as it is stored: its files relative to the campaign, or else by name.

    The name of a study's agent begins with that of the folder `out`.
    """
    base = folder if out.resolve().is_relative_to(folder.resolve()) else out.resolve().parent

    def reference(file: str | None) -> str | None:
        """Returns a file's path relative to `base`, or no path if none is given."""
        return file and Path(file).resolve().relative_to(base.resolve()).as_posix()

    agents = [
        agent.replace(file=reference(agent.file), statistics=reference(agent.statistics))
        for agent in result.agents
    ]
    return result.replace(agents=agents)
