"""Repairs the agent of a stored campaign, or of a study once for each strategy."""

from pathlib import Path

from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.agent.conversion.rl_zoo import statistics_path
from policyfuzz_services.agent.service import LocalAgent
from policyfuzz_services.domain.errors import ConflictError, SetupError
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.repair import report as repair_text
from policyfuzz_services.jobs.repair.cases import CaseSplits, Dataset
from policyfuzz_services.jobs.repair.evaluation import Evaluator
from policyfuzz_services.jobs.repair.experience_replay import refuse_on_policy
from policyfuzz_services.jobs.repair.imitation import refuse_without_teacher
from policyfuzz_services.jobs.repair.models import (
    CONTROL,
    Repair,
    RepairOptions,
    RepairSpec,
    control_file,
    record_file,
)
from policyfuzz_services.jobs.repair.notices import NOTHING_TO_LEARN
from policyfuzz_services.jobs.repair.pipeline import RepairPipeline
from policyfuzz_services.jobs.repair.trainable_policy import TrainablePolicy
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.job_results import REPAIRS
from policyfuzz_services.metrics.store.studies import StudyDirectory, find_campaigns
from policyfuzz_services.rollout.random_cases import (
    has_fixed_env_seed,
    held_out_notices,
    held_out_spec,
)
from policyfuzz_services.runtime.files import refuse_unwritable, write_atomically

_BUDGETS = {
    "practice": ("episodes", 40_000),
    "imitate": ("episodes", 4_000),
    "replay": ("updates", 50_000),
}
_FUZZ_SECONDS = 60


def repair(work: RepairSpec, context: JobContext) -> Repair:
    folder, stated, code = Path(work.campaign), work.options, context.code
    sources = _campaigns_by_strategy(folder)
    first = next(iter(sources.values()))[0]
    spec, info = first.manifest.spec, first.manifest.environment
    settings = _settled(stated, first)
    suffix = "" if StudyDirectory(folder).exists else ".zip"
    out = Path(work.out) if work.out else folder / REPAIRS / f"{settings.method}{suffix}"
    files = _files(folder, out, list(sources), settings.control)
    trainable = TrainablePolicy(
        Bundle.from_bytes(first.policies.get_policy(spec.agent.policy)),
        info,
        code,
        source=spec.agent.source,
    )
    if settings.method == "replay":
        refuse_on_policy(trainable)
    if settings.method == "imitate":
        refuse_without_teacher(spec)
    runner, backends, progress = context.runner_for(first), context.backends, context.progress
    campaigns = context.campaigns()
    splits = CaseSplits(
        spec=held_out_spec(spec),
        reseeds_crashes=has_fixed_env_seed(spec, info.input_space),
        info=info,
        runner=runner,
        policies=backends.metrics,
        agent=LocalAgent(backends.metrics.get_policy, code),
        seed=settings.seed,
        held_out_size=settings.held_out,
    )
    progress("the original: held-out cases", 0)
    dataset = _dataset(sources, splits, settings.control)
    fuzzers = {name: held_out_spec(own[0].manifest.spec) for name, own in sources.items()}
    evaluator = Evaluator(splits, campaigns, settings.fuzz_tests or 0)
    pipeline = RepairPipeline(
        trainable=trainable,
        splits=splits,
        evaluator=evaluator,
        settings=settings,
        fuzzers=fuzzers if settings.fuzz_tests else {},
        progress=progress,
    )
    made = Repair(
        settings=settings,
        discrete_actions=info.spaces.action.kind != "box",
        validator_shift=evaluator.action_shift(spec.validator) if spec.validator else None,
        agents=[],
        notices=[
            *held_out_notices(splits.spec, info.input_space),
            *(NOTHING_TO_LEARN(strategy=name) for name in sources if name not in dataset),
        ],
    )
    for source, own in dataset.items():
        agent, notices = pipeline.repair(source, own, files[source])
        made = made.replace(agents=[*made.agents, agent]).with_notices(notices)
        made = made.replace(finding=repair_text.finding(made))
        write_atomically(record_file(folder, out), made.model_dump_json(indent=2).encode())
    return made


def _campaigns_by_strategy(folder: Path) -> dict[str, list[CampaignDirectory]]:
    by_strategy: dict[str, list[CampaignDirectory]] = {}
    for campaign in find_campaigns(folder):
        by_strategy.setdefault(campaign.manifest.spec.strategy, []).append(campaign)
    if not any(c.summary().unique_crashes for own in by_strategy.values() for c in own):
        raise SetupError(
            f"{folder} holds no valid or unchecked crash to learn from; fuzz for longer."
        )
    return by_strategy


def _settled(settings: RepairOptions, campaign: CampaignDirectory) -> RepairOptions:
    given = settings.model_dump(exclude_none=True).keys()
    unit, default = _BUDGETS[settings.method]
    for other in {"episodes", "updates"} & given - {unit}:
        raise SetupError(f"The method {settings.method} counts {unit}, not {other}; use --{unit}.")
    most = max(1, int(_FUZZ_SECONDS * campaign.manifest.environment.nominal_rate))
    defaults = {unit: default, "fuzz_tests": min(campaign.summary().tests, most)}
    return settings.replace(**{key: each for key, each in defaults.items() if key not in given})


def _files(folder: Path, out: Path, sources: list[str], control: bool) -> dict[str, Path]:
    """Names the checkpoints, and refuses before any work what could not be written."""
    if StudyDirectory(folder).exists:
        if out.suffix.lower() == ".zip" or out.is_file():
            raise SetupError(
                f"A study gives an agent for each strategy, so {out} should be a folder."
            )
        files = {name: out / f"{name}.zip" for name in [*sources, *[CONTROL] * control]}
    elif out.suffix != ".zip":
        raise SetupError(f"{out} should end in .zip, as Stable-Baselines3 expects.")
    else:
        files = {sources[0]: out}
        if control:
            files[CONTROL] = control_file(out)
    for file in files.values():
        for taken in filter(Path.exists, (file, statistics_path(file))):
            raise ConflictError(
                f"{taken} exists, and a repair replaces nothing; choose another --out."
            )
    for file in (record_file(folder, out), *files.values()):
        refuse_unwritable(file)
    return files


def _dataset(
    sources: dict[str, list[CampaignDirectory]], splits: CaseSplits, control: bool
) -> dict[str, Dataset]:
    everything = {name: Dataset.of(campaigns, splits) for name, campaigns in sources.items()}
    dataset = {name: own for name, own in everything.items() if own.crashes}
    if not dataset:
        raise SetupError(
            "Every crash is also the episode of a held-out case, which leaves none to learn from; "
            "lower --held-out, or give the inputs wider ranges."
        )
    if control:
        dataset[CONTROL] = next(iter(everything.values())).without_crashes()
    return dataset
