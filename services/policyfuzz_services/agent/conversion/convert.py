"""Locates the policy that a user has named, and converts it into a bundle according to its format.

The readers are imported late, since torch takes seconds to import and most runs do not need it.
"""

import filecmp
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from policyfuzz_services.agent.bundle import PCLA_NAME, Bundle, BundleDescription
from policyfuzz_services.agent.conversion import (
    formats,
    rl_zoo,
    rsl_rl_config,
    vec_normalize_search,
)
from policyfuzz_services.agent.conversion.policy_source import HUB, NO_PIPELINE
from policyfuzz_services.agent.conversion.policy_source import PolicySource as PolicySource
from policyfuzz_services.agent.conversion.rsl_rl_config import CONFIG_FILE, RunConfig
from policyfuzz_services.agent.conversion.target_environment import Describe, TargetEnvironment
from policyfuzz_services.agent.conversion.vec_normalize import LastObservations
from policyfuzz_services.agent.notices import HUB_OFFLINE, RECORD_APPLIED, RECORD_UNUSED
from policyfuzz_services.domain import spec
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.spec import PCLA_PREFIX, EnvironmentSpec, looks_like_code
from policyfuzz_services.robot.scripts.spec import SCRIPT
from policyfuzz_services.robot.spec import ROBOT
from policyfuzz_services.runtime.files import bundled_agents

_NETWORK_FORMATS = (formats.ONNX, formats.TORCHSCRIPT)


@dataclass(frozen=True)
class LocatedPolicy:
    """A policy's file, if it has one, and what RL Zoo recorded beside it."""

    path: Path | None = None
    zoo_record: rl_zoo.ZooRecord = field(default_factory=rl_zoo.ZooRecord)


@dataclass(frozen=True)
class ConvertedPolicy:
    """A policy's bundle, with a notice for everything that its conversion had to assume."""

    bundle: Bundle
    notices: list[Notice] = field(default_factory=list)


def locate_policy(source: str) -> LocatedPolicy:
    """Finds a policy's file and its RL Zoo record, and downloads them from the Hub if need be."""
    if source.startswith(HUB):
        from policyfuzz_services.agent.conversion import huggingface

        return LocatedPolicy(*huggingface.download(source))
    is_code = looks_like_code(source) and not Path(source).exists()
    is_named = source.startswith((PCLA_PREFIX, spec.LIVE_PREFIX))
    if is_code or is_named or source in (spec.NO_POLICY, SCRIPT):
        return LocatedPolicy()
    path = _find_policy_file(source)
    if path.suffix.lower() in (formats.ONNX, formats.BUNDLE):
        return LocatedPolicy(path)
    return LocatedPolicy(path, rl_zoo.find_zoo_record(path))


def apply_robot_metadata(
    env: EnvironmentSpec, policy: PolicySource, located: LocatedPolicy, describe: Describe
) -> tuple[EnvironmentSpec, list[Notice]]:
    """Fills in the robot keys that a campaign file leaves unset from its agent's ONNX metadata.

    Any other environment or kind of policy leaves `env` as it is.
    """
    path, is_robot = located.path, env.name == ROBOT
    if not (is_robot and env.robot and path and formats.detect_format(path) == formats.ONNX):
        return env, []
    from policyfuzz_services.agent.conversion.onnx_file import add_time_group, fill_robot_from_file

    robot, notices = fill_robot_from_file(env.robot, path, policy, describe)
    return env.replace(robot=add_time_group(robot, path, policy)), notices


def convert(policy: PolicySource, trust_code: bool = False) -> Bundle:
    """Locates a policy and returns its bundle, without checking it against any environment."""
    return convert_located(policy, locate_policy(policy.source), trust_code).bundle


def convert_located(
    policy: PolicySource,
    located: LocatedPolicy,
    trust_code: bool,
    target: TargetEnvironment | None = None,
    folders: Sequence[Path] = (),
) -> ConvertedPolicy:
    """Converts a located policy into a bundle, and checks it against the `target` environment.

    `trust_code` allows a checkpoint's own pickled classes to run, here and only here. Their modules
    may lie in the working directory, in `folders` or beside the checkpoint.
    """
    path, zoo_record = located.path, located.zoo_record
    if policy.source == SCRIPT or (path and target and _is_script_actor(path, policy, target)):
        reason = "a script calls its networks itself"
        own = BundleDescription(
            algorithm="a script's", in_script=True, deterministic_because=reason
        )
        return ConvertedPolicy(policy.apply_to(Bundle(own)))
    if path is None:
        source = policy.source
        bundle = _pcla_bundle(source) if source.startswith(PCLA_PREFIX) else function_bundle(source)
        return ConvertedPolicy(policy.apply_to(bundle))
    if zoo_record.wrappers and policy.wrappers is None:
        raise SetupError(
            f"{path} was trained with the wrappers {zoo_record.wrappers!s:.200}; list them "
            "under the policy's `wrappers` in a campaign file, or write `wrappers: []` for none."
        )
    file_format, notices = formats.detect_format(path), list[Notice]()
    if policy.onnx and file_format != formats.ONNX:
        raise SetupError(f"The key `onnx` is for an .onnx file, which {path} is not.")
    if policy.activation and file_format != formats.RSL_RL:
        raise SetupError(f"The key `activation` is for an rsl_rl checkpoint, which {path} is not.")
    if (policy.inputs or policy.encoders) and file_format not in _NETWORK_FORMATS:
        raise SetupError(NO_PIPELINE.format(path))

    config, has_statistics = RunConfig(), bool(policy.statistics or zoo_record.statistics)
    if file_format == formats.SB3_CHECKPOINT:
        from policyfuzz_services.agent.conversion.sb3_checkpoint import read_checkpoint
        from policyfuzz_services.agent.conversion.sb3_export import export_checkpoint

        trusted_folders = [Path(), *folders, path.parent] if trust_code else []
        with formats.temporary_import_path(trusted_folders):
            bundle = export_checkpoint(read_checkpoint(path, trust_code))
    elif file_format == formats.RSL_RL:
        from policyfuzz_services.agent.conversion.rsl_rl_checkpoint import read_rsl_rl

        config = rsl_rl_config.read_checkpoint_config(path, policy.ignore)
        bundle, notices = read_rsl_rl(path, policy, config, target.spaces if target else None)
    elif file_format == formats.LEAPP:
        from policyfuzz_services.agent.conversion.leapp import read_leapp

        bundle, notices = read_leapp(path, policy, target)
    elif file_format in _NETWORK_FORMATS:
        from policyfuzz_services.agent.conversion.networks import read_networks

        config = rsl_rl_config.read_export_config(path, policy.ignore)
        bundle, notices = read_networks(path, policy, trust_code, target, has_statistics)
    else:
        bundle = Bundle.from_bytes(path.read_bytes(), str(path))
        if (function := bundle.description.function) and not trust_code:
            raise SetupError(
                f"{path} names the code {function!r}; pass --trust-code if you trust the file."
            )

    if (clip := config.action_clip) is not None:
        bundle = bundle.with_description(action_clip=clip)
        notices.append(RECORD_APPLIED(record=CONFIG_FILE, settings=f"clip_actions {clip:g}"))
    if config.unused:
        notices.append(RECORD_UNUSED(record=CONFIG_FILE, keys=config.unused))
    if not policy.statistics:
        spaces = bundle.description.spaces if file_format == formats.SB3_CHECKPOINT else None
        statistics, doubts = vec_normalize_search.find_statistics(path, zoo_record, spaces)
        policy = policy.replace(statistics=str(statistics) if statistics else None)
        notices += doubts
    if zoo_record.unreached:
        notices.append(HUB_OFFLINE(policy=policy.source, files=zoo_record.unreached))
    frames = policy.frame_stack or max(zoo_record.frame_stack, bundle.description.frame_stack)
    bundle = policy.replace(frame_stack=frames if frames > 1 else None).apply_to(bundle)
    notices += _check_action_bounds(policy, bundle, target, path.name)
    return ConvertedPolicy(bundle, notices)


def convert_live_model(
    policy: PolicySource, model: Any, target: TargetEnvironment | None = None
) -> ConvertedPolicy:
    """Converts a live Stable-Baselines3 model, and checks the set-up against its training."""
    from policyfuzz_services.agent.conversion.sb3_export import check_wrappers

    bundle = policy.apply_to(live_model_bundle(model))
    subject = f"The {type(model).__name__} model"
    spaces = bundle.description.spaces
    assert spaces
    notices = []
    if not policy.statistics and not model.get_vec_normalize_env():
        last = LastObservations.from_attributes(vars(model))
        notices += vec_normalize_search.check_missing_statistics(subject, last, spaces)
    # With an empty list, the user states that the policy needs no wrappers.
    if target and policy.wrappers != []:
        notices += check_wrappers(model, target, subject)
    return ConvertedPolicy(bundle, notices + _check_action_bounds(policy, bundle, target, subject))


def function_bundle(name: str) -> Bundle:
    """Returns the bundle of a policy that is the Python function or class `name` (module:name)."""
    reason = "a Python function takes no noise"
    description = BundleDescription(algorithm="Python", function=name, deterministic_because=reason)
    return Bundle(description)


def live_model_bundle(model: Any) -> Bundle:
    """Returns the bundle of a live Stable-Baselines3 model, without checking any environment."""
    from policyfuzz_services.agent.conversion.sb3_export import export_live_model

    return export_live_model(model)


def _is_script_actor(path: Path, policy: PolicySource, target: TargetEnvironment) -> bool:
    """Whether a policy is the very network that the target's script loads, with no key changed.

    It then runs in the script's process, since a converted copy would round differently.
    """
    if not target.env.script or policy.changes_bundle:
        return False
    script = target.describe(target.env).script
    actor = Path(script.actor_file) if script and script.actor_file else None
    return bool(actor and actor.is_file() and filecmp.cmp(path, actor, shallow=False))


def _pcla_bundle(source: str) -> Bundle:
    """Returns the bundle that names one of the CARLA agents of the PCLA collection."""
    if not re.fullmatch(PCLA_NAME, name := source.removeprefix(PCLA_PREFIX)):
        raise SetupError(
            f"{name!r:.60} is none of PCLA's Roach and CaRL agents; "
            f"name one such as {PCLA_PREFIX}carl_roach_0 or {PCLA_PREFIX}carl_carlv11."
        )
    reason = "PCLA chooses how its agents sample"
    return Bundle(BundleDescription(algorithm="PCLA", pcla=name, deterministic_because=reason))


def _find_policy_file(source: str) -> Path:
    """Returns the file for a bundled agent's name, a path, or a folder that holds a checkpoint."""
    bundled = bundled_agents()
    path = bundled.get(source, Path(source))
    # Stable-Baselines3 adds the suffix when it saves, so people leave it out.
    with_suffix = Path(f"{path}.zip")
    if not path.is_file() and with_suffix.is_file():
        return with_suffix
    if path.is_dir():
        return rl_zoo.find_checkpoint(path)
    if not path.exists() and not path.suffix:
        raise SetupError(
            f"{source} is neither a file nor a bundled agent; {suggest(path.name, bundled)}"
        )
    return formats.require_model_file(path)


def _check_action_bounds(
    policy: PolicySource, bundle: Bundle, target: TargetEnvironment | None, subject: str
) -> list[Notice]:
    """Compares the action bounds of training with the environment's, unless rescaling is set."""
    description = bundle.description
    is_settled = policy.rescale_actions is not None or description.rescale_actions
    if is_settled or not (target and description.spaces):
        return []
    return target.check_bounds(description.spaces.action, subject)
