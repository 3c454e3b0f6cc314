"""Recognises what kind of policy a user has named, and converts it.

What the conversion of a campaign's bundle had to guess, for when the bundle is used again.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from policyfuzz_services.agent import notices as policies
from policyfuzz_services.agent.bundle import PCLA_NAME, Bundle, BundleDescription
from policyfuzz_services.agent.conversion import rl_zoo, vec_normalize_search
from policyfuzz_services.agent.conversion.formats import (
    RSL_RL,
    TORCHSCRIPT,
    checked,
    detect_format,
    temporary_import_path,
)
from policyfuzz_services.agent.conversion.policy_source import HUB
from policyfuzz_services.agent.conversion.policy_source import PolicySource as PolicySource
from policyfuzz_services.agent.conversion.rsl_rl_config import (
    RECORD,
    RunRecord,
    record_of_checkpoint,
    record_of_export,
)
from policyfuzz_services.agent.conversion.target_environment import Describe, TargetEnvironment
from policyfuzz_services.agent.conversion.vec_normalize import LastStep
from policyfuzz_services.agent.notices import HUB_OFFLINE, RECORD_APPLIED, RECORD_UNUSED
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.notices.notice import Notice, NoticeKind
from policyfuzz_services.domain.robot import ROBOT
from policyfuzz_services.domain.spec import (
    LIVE_PREFIX,
    NO_POLICY,
    PCLA_PREFIX,
    EnvironmentSpec,
    looks_like_code,
)
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.runtime.files import bundled_agents, read_document

_OF_CONVERSION = {kind.code for kind in vars(policies).values() if isinstance(kind, NoticeKind)}


def doubts_of_first_conversion(bundle: Path) -> list[Notice]:
    """Returns the blocking notices about a bundle in the manifest of the campaign that holds it."""
    folder = bundle.absolute().parent
    if folder.name != "policies" or not (file := folder.parent / "manifest.json").is_file():
        return []
    spec = read_document(file, Manifest, "restore it from a copy").spec
    stored = (
        notice for own in spec.policies if own.policy == bundle.stem for notice in own.notices
    )
    return [notice for notice in stored if notice.can_block and notice.code in _OF_CONVERSION]


@dataclass(frozen=True)
class LocatedPolicy:
    """A policy's file, if it has one, and what was recorded beside it."""

    path: Path | None = None
    companions: rl_zoo.ZooRecord = field(default_factory=rl_zoo.ZooRecord)


@dataclass(frozen=True)
class ConvertedPolicy:
    bundle: Bundle
    # What had to be assumed.
    notices: list[Notice] = field(default_factory=list)
    # The environment's arguments in training, if RL Zoo recorded them.
    env_kwargs: dict[str, Any] | None = None


def locate(source: str) -> LocatedPolicy:
    if source.startswith(HUB):
        from policyfuzz_services.agent.conversion import huggingface

        return LocatedPolicy(*huggingface.download(source))
    is_code = looks_like_code(source) and not Path(source).exists()
    if is_code or source.startswith((PCLA_PREFIX, LIVE_PREFIX)) or source == NO_POLICY:
        return LocatedPolicy()
    path = _file(source)
    is_checkpoint = path.suffix.lower() not in (".onnx", ".safetensors")
    return LocatedPolicy(path, rl_zoo.companions_of(path)) if is_checkpoint else LocatedPolicy(path)


def with_recorded_robot(
    env: EnvironmentSpec, policy: PolicySource, located: LocatedPolicy, describe: Describe
) -> tuple[EnvironmentSpec, list[Notice]]:
    """Gives a robot the keys that its campaign file leaves unset and its ONNX agent records."""
    if not (
        env.name == ROBOT and env.robot and located.path and detect_format(located.path) == ".onnx"
    ):
        return env, []
    from policyfuzz_services.agent.conversion.onnx_file import with_metadata

    robot, notices = with_metadata(env.robot, located.path, policy, describe)
    return env.replace(robot=robot), notices


def convert(policy: PolicySource, trust_code: bool = False) -> Bundle:
    """The bundle alone, for no particular environment."""
    return convert_located(policy, locate(policy.source), trust_code).bundle


def convert_located(
    policy: PolicySource,
    located: LocatedPolicy,
    trust_code: bool,
    target: TargetEnvironment | None = None,
    folders: Sequence[Path] = (),
) -> ConvertedPolicy:
    """`trust_code` allows a checkpoint's own pickled classes to run, here and only here.

    Their modules may lie in the working directory, in `folders` or beside the checkpoint.
    """
    path, companions = located.path, located.companions
    if path is None:
        source = policy.source
        is_pcla = source.startswith(PCLA_PREFIX)
        bundle = _of_pcla(source.removeprefix(PCLA_PREFIX)) if is_pcla else function_bundle(source)
        return ConvertedPolicy(policy.applied_to(bundle))
    if companions.wrappers and policy.wrappers is None:
        raise SetupError(
            f"{path} was trained with the wrappers {companions.wrappers!s:.200}; list them "
            "under the policy's `wrappers` in a campaign file, or write `wrappers: []` for none."
        )
    kind, notices = detect_format(path), list[Notice]()
    if policy.onnx and kind != ".onnx":
        raise SetupError(f"The key `onnx` is for an .onnx file, which {path} is not.")
    if policy.activation and kind != RSL_RL:
        raise SetupError(f"The key `activation` is for an rsl_rl checkpoint, which {path} is not.")
    record = RunRecord()
    if kind in (RSL_RL, TORCHSCRIPT, ".onnx"):
        record = (record_of_checkpoint if kind == RSL_RL else record_of_export)(path, policy.ignore)
    if kind == ".zip":
        with temporary_import_path([Path(), *folders, path.parent] if trust_code else []):
            bundle = _read_checkpoint(path, trust_code)
    elif kind == RSL_RL:
        bundle, notices = _read_rsl_rl(policy, path, record, target)
    elif kind == TORCHSCRIPT:
        bundle, notices = _read_torchscript(policy, path, companions, trust_code, target)
    elif kind == ".onnx":
        policy, bundle, notices = _read_onnx(policy, path, companions, target)
    else:
        bundle, notices = _read_bundle(path, trust_code), doubts_of_first_conversion(path)
    if (clip := record.action_clip) is not None:
        bundle = replace(bundle, description=bundle.description.replace(action_clip=clip))
        notices.append(RECORD_APPLIED(record=RECORD, settings=f"clip_actions {clip:g}"))
    if record.unused:
        notices.append(RECORD_UNUSED(record=RECORD, keys=record.unused))
    if not policy.statistics:
        spaces = bundle.description.spaces if kind == ".zip" else None
        found, doubts = vec_normalize_search.find(path, companions, spaces)
        policy, notices = policy.replace(statistics=found and str(found)), notices + doubts
    if companions.unreached:
        notices.append(HUB_OFFLINE(policy=policy.source, files=companions.unreached))
    frames = policy.frame_stack or max(companions.frame_stack, bundle.description.frame_stack)
    bundle = policy.replace(frame_stack=frames if frames > 1 else None).applied_to(bundle)
    notices += _check_bounds(policy, bundle, target, path.name)
    return ConvertedPolicy(bundle, notices, companions.env_kwargs)


def convert_model(
    policy: PolicySource, model: Any, target: TargetEnvironment | None = None
) -> ConvertedPolicy:
    """Converts a live Stable-Baselines3 model, and checks the set-up against its training."""
    from policyfuzz_services.agent.conversion.sb3_export import check_wrappers

    bundle, subject = (
        policy.applied_to(live_model_bundle(model)),
        f"The {type(model).__name__} model",
    )
    assert bundle.description.spaces
    notices = []
    if not policy.statistics and not model.get_vec_normalize_env():
        step = LastStep.of(vars(model))
        notices += vec_normalize_search.missing(subject, step, bundle.description.spaces)
    # An empty list is the user's word that it needs none.
    if target and policy.wrappers != []:
        notices += check_wrappers(model, target, subject)
    return ConvertedPolicy(bundle, notices + _check_bounds(policy, bundle, target, subject))


def function_bundle(name: str) -> Bundle:
    reason = "a Python function takes no noise"
    return Bundle(
        BundleDescription(algorithm="Python", function=name, deterministic_because=reason)
    )


def live_model_bundle(model: Any) -> Bundle:
    """Converts a live Stable-Baselines3 model, with the vector wrappers of its environment."""
    from policyfuzz_services.agent.conversion.sb3_export import bundle_of

    return bundle_of(model)


def _of_pcla(name: str) -> Bundle:
    if not re.fullmatch(PCLA_NAME, name):
        raise SetupError(
            f"{name!r:.60} is none of PCLA's Roach and CaRL agents; "
            f"name one such as {PCLA_PREFIX}carl_roach_0 or {PCLA_PREFIX}carl_carlv11."
        )
    reason = "PCLA chooses how its agents sample"
    return Bundle(BundleDescription(algorithm="PCLA", pcla=name, deterministic_because=reason))


def _file(source: str) -> Path:
    bundled = bundled_agents()
    path = bundled.get(source, Path(source))
    # Stable-Baselines3 adds the suffix when it saves, so people leave it out.
    with_suffix = Path(f"{path}.zip")
    if not path.is_file() and with_suffix.is_file():
        return with_suffix
    if path.is_dir():
        return rl_zoo.checkpoint_in(path)
    if not path.exists() and not path.suffix:
        raise SetupError(
            f"{source} is neither a file nor a bundled agent; {suggest(path.name, bundled)}"
        )
    return checked(path)


def _read_checkpoint(path: Path, trust_code: bool) -> Bundle:
    # Late, because torch takes seconds to import and nothing else here needs it.
    from policyfuzz_services.agent.conversion.sb3_checkpoint import read_checkpoint
    from policyfuzz_services.agent.conversion.sb3_export import export_checkpoint

    return export_checkpoint(read_checkpoint(path, trust_code))


def _read_rsl_rl(
    policy: PolicySource, path: Path, record: RunRecord, target: TargetEnvironment | None
) -> tuple[Bundle, list[Notice]]:
    from policyfuzz_services.agent.conversion.rsl_rl_checkpoint import read_rsl_rl

    action = target.spaces.action if target and target.spaces else None
    return read_rsl_rl(
        path, policy, record, action.size if action and action.kind == "box" else None
    )


def _read_torchscript(
    policy: PolicySource,
    path: Path,
    companions: rl_zoo.ZooRecord,
    trust_code: bool,
    target: TargetEnvironment | None,
) -> tuple[Bundle, list[Notice]]:
    if not trust_code:
        raise SetupError(
            f"{path} is {TORCHSCRIPT}, which holds code; pass --trust-code if you trust the file. "
            "Or export the policy to ONNX, or load it in a Python function of your own."
        )
    from policyfuzz_services.agent.conversion.torchscript import (
        ends_in_tanh,
        read_torchscript,
        unused_statistics,
    )

    spaces = target.spaces if target else None
    size = spaces.observations[0].size * (policy.frame_stack or 1) if spaces else None
    bundle, notices = read_torchscript(path, size)
    if not (policy.statistics or companions.statistics):
        notices += unused_statistics(bundle, path)
    doubts = target.check_tanh(path.name) if target and policy.rescale_actions is None else []
    if doubts and ends_in_tanh(bundle):
        notices += doubts
    return bundle, notices


def _read_bundle(path: Path, trust_code: bool) -> Bundle:
    bundle = Bundle.from_bytes(path.read_bytes(), str(path))
    if bundle.description.function and not trust_code:
        raise SetupError(
            f"{path} names the code {bundle.description.function!r}; "
            "pass --trust-code if you trust the file."
        )
    return bundle


def _read_onnx(
    policy: PolicySource, path: Path, companions: rl_zoo.ZooRecord, target: TargetEnvironment | None
) -> tuple[PolicySource, Bundle, list[Notice]]:
    from policyfuzz_services.agent.conversion.onnx_file import OnnxFile

    file = OnnxFile(path, policy, target)
    notices = list(file.notices)
    if not (policy.statistics or companions.statistics):
        notices += file.unused_statistics()
    if policy.rescale_actions is None:
        rescale, doubts = file.rescaling(target)
        policy, notices = policy.replace(rescale_actions=rescale), notices + doubts
    return policy, file.bundle, notices


def _check_bounds(
    policy: PolicySource, bundle: Bundle, target: TargetEnvironment | None, subject: str
) -> list[Notice]:
    description = bundle.description
    is_settled = policy.rescale_actions is not None or description.rescale_actions
    if is_settled or not (target and description.spaces):
        return []
    return target.check_bounds(description.spaces.action, subject)
