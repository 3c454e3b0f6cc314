"""Gives an environment the constructor arguments that RL Zoo recorded for a policy.

Finds a checkpoint in a folder, and what RL Zoo recorded beside it, on disk or for the Hub.
"""

import ast
import inspect
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from policyfuzz_services.agent.conversion.formats import OTHER_WAYS
from policyfuzz_services.agent.notices import ENV_KWARGS_MISSING, ENV_KWARGS_OVERRIDDEN
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.spec import EnvironmentSpec, looks_like_code
from policyfuzz_services.runtime.yaml_files import TAG, read_settings

SETTINGS_FILES = ("config.yml", "args.yml", "env_kwargs.yml")
HUB_STATISTICS = "vec_normalize.pkl"
_METRICS = "train_eval_metrics.zip"
_OFF = ("", "false", "null", "none", "[]")


@dataclass(frozen=True)
class ZooRecord:
    """What training used besides the network."""

    statistics: Path | None = None
    needs_statistics: bool = False
    rewards_only: bool = False
    frame_stack: int = 1
    wrappers: list[Any] = field(default_factory=list)
    env_id: str | None = None
    # None if there is no record. A value that is no plain data is an `Unreadable`.
    env_kwargs: dict[str, Any] | None = None
    # Modules that were imported to register the environment.
    packages: list[str] = field(default_factory=list)
    # Files that the Hub may hold, but could not be asked for.
    unreached: list[str] = field(default_factory=list)


def list_checkpoints(folder: Path) -> list[Path]:
    """Leaves out sound archives of other things, such as the Hub's metrics."""
    return [path for path in sorted(folder.glob("*.zip")) if _may_be_checkpoint(path)]


def checkpoint_in(folder: Path) -> Path:
    found = list_checkpoints(folder) or sorted(folder.glob("*.zip"))
    # The Zoo names the final model after the environment, like the folder of its settings.
    final = [path for path in found if path.with_suffix("").is_dir()]
    if len(found) == 1 or len(final) == 1:
        return (final or found)[0]
    if not found:
        raise SetupError(
            f"There is no .zip checkpoint in {folder}; name the folder that holds it. For a model "
            f"of another library, {OTHER_WAYS}."
        )
    names = ", ".join(path.name for path in found[:10])
    raise SetupError(f"{folder} holds several checkpoints ({names}); name one of them.")


def statistics_path(checkpoint: Path) -> Path:
    """Where a repair puts the statistics of the checkpoint that it writes."""
    return checkpoint.with_suffix(".vecnormalize.pkl")


def companions_of(checkpoint: Path) -> ZooRecord:
    folder = checkpoint.parent
    if settings := _settings_folder(checkpoint):
        env_id = settings.name if re.search(r"-v\d+$", settings.name) else None
        return companions_in(settings, settings / "vecnormalize.pkl", env_id)
    if any(_is_from_zoo(folder / name) for name in SETTINGS_FILES):
        # Beside several models, a lone statistics file could belong to any of them.
        is_alone = len(list_checkpoints(folder)) == 1
        return companions_in(folder, folder / HUB_STATISTICS if is_alone else None)
    return ZooRecord()


def companions_in(folder: Path, statistics: Path | None, env_id: str | None = None) -> ZooRecord:
    files = [folder / name for name in SETTINGS_FILES]
    config, args, uploaded = (read_settings(file) if file.is_file() else {} for file in files)
    normalize = str(config.get("normalize", "")).lower()
    rewards_only = bool(re.search(r"norm_obs\W+false", normalize))
    wrappers = [config.get(key, "") for key in ("env_wrapper", "vec_env_wrapper")]
    frames = str(config.get("frame_stack", ""))
    # As in the Zoo, the command line's arguments replace those of the hyperparameters as a whole.
    env_kwargs = _keywords(args.get("env_kwargs") or config.get("env_kwargs") or uploaded, folder)
    packages = args.get("gym_packages")
    return ZooRecord(
        statistics=statistics if statistics and statistics.is_file() else None,
        needs_statistics=normalize not in _OFF and not rewards_only,
        rewards_only=rewards_only,
        frame_stack=int(frames) if frames.isdigit() else 1,
        wrappers=[wrapper for wrapper in wrappers if str(wrapper).lower() not in _OFF],
        env_id=args["env"] if isinstance(args.get("env"), str) else env_id,
        env_kwargs=env_kwargs if any(map(Path.is_file, files)) else None,
        packages=[str(package) for package in packages] if isinstance(packages, list) else [],
    )


def _keywords(recorded: Any, folder: Path) -> dict[str, Any]:
    try:
        if isinstance(recorded, str):
            # The Zoo takes Python source, such as "dict(g=2.0)", for its dictionaries.
            match ast.parse(recorded.strip(), mode="eval").body:
                case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords):
                    recorded = {word.arg: ast.literal_eval(word.value) for word in keywords}
                case literal:
                    recorded = ast.literal_eval(literal)
        # How it was shown is no part of what it did.
        return {str(key): value for key, value in recorded.items() if key != "render_mode"}
    except (SyntaxError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise SetupError(
            f"The env_kwargs recorded in {folder} are not plain keys and values "
            f"({recorded!r:.100}); write them there as such."
        ) from error


def _may_be_checkpoint(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return "data" in archive.namelist()
    except (OSError, zipfile.BadZipFile):
        return path.is_file()


def _settings_folder(checkpoint: Path) -> Path | None:
    own = checkpoint.with_suffix("")
    if (own / "config.yml").is_file() or _is_from_zoo(own / "args.yml"):
        return own
    if not re.fullmatch(r"best_model|rl_model_\d+_steps", checkpoint.stem):
        return None
    found = {path.parent for path in checkpoint.parent.glob("*/args.yml")}
    found = found or {p.parent for p in checkpoint.parent.glob("*/config.yml") if _is_from_zoo(p)}
    settings = found.pop() if len(found) == 1 else None
    return settings if settings and (settings / "config.yml").is_file() else None


def _is_from_zoo(file: Path) -> bool:
    """People have files of these names of their own, which mean other things."""
    try:
        with file.open("rb") as opened:
            start = opened.read(len(TAG))
    except OSError:
        return False
    has_company = sum(file.with_name(name).is_file() for name in (*SETTINGS_FILES, _METRICS)) > 1
    return start.startswith(TAG.encode()) or has_company


# `gymnasium.make` takes it for itself.
_TIME_LIMIT = "max_episode_steps"
_VERSION = r"-v\d+$"


def with_recorded(
    env: EnvironmentSpec, recorded: ZooRecord, live: Mapping[str, Any]
) -> EnvironmentSpec:
    """What the campaign states wins. `live` holds the environment's factory, if it is an object."""
    arguments = {k: v for k, v in (recorded.env_kwargs or {}).items() if k not in env.arguments}
    if isinstance(limit := arguments.get(_TIME_LIMIT), int) and limit > 0:
        del arguments[_TIME_LIMIT]
        env = EnvironmentSpec.parse(dict(env) | {"horizon": env.horizon or limit}, "env_kwargs")
    if not arguments or not _takes(env.name, recorded.env_id, arguments, live):
        return env
    for key, value in arguments.items():
        try:
            arguments[key] = _plain(value)
        except TypeError:
            raise SetupError(
                f"The agent was trained with {key}={value!r:.80} in its env_kwargs, which is no "
                f"plain value; state {key!r} under env.arguments, or name a function that makes "
                "the environment."
            ) from None
    return env.replace(arguments=arguments | env.arguments)


def differences(env: EnvironmentSpec, recorded: ZooRecord, role: str) -> list[Notice]:
    """Returns the notices about recorded arguments that `env` does not have."""
    varied = {coordinate.argument for coordinate in env.inputs.values()}
    given = {_TIME_LIMIT: env.horizon} | env.arguments
    notices, absent = [], []
    for key, value in (recorded.env_kwargs or {}).items():
        trained = f"{value!r:.60}"
        if key not in varied and key not in given:
            absent.append(f"{key}={trained}")
        elif key in varied or not _is_same(value, given[key]):
            change = f"varies {key}" if key in varied else f"has {given[key]!r:.60}"
            notices.append(
                ENV_KWARGS_OVERRIDDEN(role=role, key=key, trained=trained, change=change)
            )
    if absent:
        step = "State them under env.arguments if it takes them."
        if re.fullmatch(r"[a-z-]+", env.name):
            step = f"A benchmark takes none, so use {recorded.env_id or 'the Gymnasium id'}."
        notices.append(ENV_KWARGS_MISSING(role=role, arguments=absent, env=env.name, step=step))
    return notices


def _takes(
    name: str, env_id: str | None, arguments: dict[str, Any], live: Mapping[str, Any]
) -> bool:
    """Whether they are meant for this environment: the one of training, in any version."""
    if name in live:
        try:
            return arguments.keys() <= inspect.signature(live[name]).parameters.keys()
        except ValueError:
            return False
    if env_id is None:
        return bool(re.search(_VERSION, name)) and not looks_like_code(name)
    # The Zoo's folders have a dash for the slash of a namespace.
    own, other = (
        re.sub(_VERSION, "", n.rpartition(":")[2]).replace("/", "-") for n in (name, env_id)
    )
    return own == other


def _is_same(recorded: Any, stated: Any) -> bool:
    try:
        return bool(_plain(recorded) == stated)
    except TypeError:
        return False


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _plain(item) for key, item in value.items()}
    if not isinstance(value, str | int | float | None):
        raise TypeError(type(value))
    return value
