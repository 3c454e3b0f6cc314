"""Reads what RL Zoo recorded beside a checkpoint, and applies the recorded env_kwargs."""

import ast
import inspect
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from policyfuzz_services.agent.conversion.formats import EXPORT_ADVICE
from policyfuzz_services.agent.notices import ENV_KWARGS_MISSING, ENV_KWARGS_OVERRIDDEN
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.spec import EnvironmentSpec, looks_like_code
from policyfuzz_services.runtime.yaml_files import read_training_config

SETTINGS_FILES = ("config.yml", "args.yml", "env_kwargs.yml")
HUB_STATISTICS = "vec_normalize.pkl"
_ORDERED_DICT_TAG = "!!python/object/apply:collections.OrderedDict"
_METRICS = "train_eval_metrics.zip"
_OFF = ("", "false", "null", "none", "[]")
# `gymnasium.make` takes this argument for itself, and does not pass it on.
_TIME_LIMIT = "max_episode_steps"
_VERSION = r"-v\d+$"


@dataclass(frozen=True)
class ZooRecord:
    """What RL Zoo recorded about a policy's training besides the network."""

    statistics: Path | None = None
    needs_statistics: bool = False
    rewards_only: bool = False
    frame_stack: int = 1
    wrappers: list[Any] = field(default_factory=list)
    env_id: str | None = None
    # None if there is no record. A value that is not plain data is a `PythonObject`.
    env_kwargs: dict[str, Any] | None = None
    # Modules that were imported to register the environment.
    packages: list[str] = field(default_factory=list)
    # Files that the Hub may hold, but could not be asked for.
    unreached: list[str] = field(default_factory=list)


def list_checkpoints(folder: Path) -> list[Path]:
    """Returns the .zip checkpoints in a folder, without other archives such as metrics."""
    return [path for path in sorted(folder.glob("*.zip")) if _may_be_checkpoint(path)]


def find_checkpoint(folder: Path) -> Path:
    """Returns the only or the final checkpoint in a folder, and raises if there is no such one."""
    candidates = list_checkpoints(folder) or sorted(folder.glob("*.zip"))
    # The Zoo names the final model after the environment, like the folder of its settings.
    final = [path for path in candidates if path.with_suffix("").is_dir()]
    if len(candidates) == 1 or len(final) == 1:
        return (final or candidates)[0]
    if not candidates:
        raise SetupError(
            f"There is no .zip checkpoint in {folder}; name the folder that holds it. For a model "
            f"of another library, {EXPORT_ADVICE}."
        )
    names = ", ".join(path.name for path in candidates[:10])
    raise SetupError(f"{folder} holds several checkpoints ({names}); name one of them.")


def statistics_path(checkpoint: Path) -> Path:
    """Returns the path at which a repair saves the statistics of the checkpoint that it writes."""
    return checkpoint.with_suffix(".vecnormalize.pkl")


def find_zoo_record(checkpoint: Path) -> ZooRecord:
    """Reads the RL Zoo files that belong to a checkpoint. Without any, the record is empty."""
    folder = checkpoint.parent
    if settings := _settings_folder(checkpoint):
        env_id = settings.name if re.search(_VERSION, settings.name) else None
        return read_zoo_record(settings, settings / "vecnormalize.pkl", env_id)
    if any(_is_from_zoo(folder / name) for name in SETTINGS_FILES):
        # Beside several models, a lone statistics file could belong to any of them.
        is_alone = len(list_checkpoints(folder)) == 1
        return read_zoo_record(folder, folder / HUB_STATISTICS if is_alone else None)
    return ZooRecord()


def read_zoo_record(folder: Path, statistics: Path | None, env_id: str | None = None) -> ZooRecord:
    """Reads RL Zoo's config.yml, args.yml and env_kwargs.yml in `folder`, as far as they exist.

    `env_id` is the fallback for a record that names no environment.
    """
    files = [folder / name for name in SETTINGS_FILES]
    config, args, kwargs = (read_training_config(file) if file.is_file() else {} for file in files)
    normalize = str(config.get("normalize", "")).lower()
    rewards_only = bool(re.search(r"norm_obs\W+false", normalize))
    wrappers = [config.get(key, "") for key in ("env_wrapper", "vec_env_wrapper")]
    frames = str(config.get("frame_stack", ""))
    # As in the Zoo, the command line's arguments replace those of the hyperparameters as a whole.
    recorded = args.get("env_kwargs") or config.get("env_kwargs") or kwargs
    packages = args.get("gym_packages")
    return ZooRecord(
        statistics=statistics if statistics and statistics.is_file() else None,
        needs_statistics=normalize not in _OFF and not rewards_only,
        rewards_only=rewards_only,
        frame_stack=int(frames) if frames.isdigit() else 1,
        wrappers=[wrapper for wrapper in wrappers if str(wrapper).lower() not in _OFF],
        env_id=args["env"] if isinstance(args.get("env"), str) else env_id,
        env_kwargs=_parse_env_kwargs(recorded, folder) if any(map(Path.is_file, files)) else None,
        packages=[str(package) for package in packages] if isinstance(packages, list) else [],
    )


def apply_recorded_env_kwargs(
    env: EnvironmentSpec, recorded: ZooRecord, live: Mapping[str, Any]
) -> EnvironmentSpec:
    """Returns `env` with those constructor arguments of training that it does not state itself.

    `live` holds the environment's factory, if that is a Python object.
    """
    trained = recorded.env_kwargs or {}
    arguments = {key: value for key, value in trained.items() if key not in env.arguments}
    if isinstance(limit := arguments.get(_TIME_LIMIT), int) and limit > 0:
        del arguments[_TIME_LIMIT]
        env = EnvironmentSpec.parse(dict(env) | {"horizon": env.horizon or limit}, "env_kwargs")
    if not arguments or not _takes_recorded_arguments(env.name, recorded.env_id, arguments, live):
        return env
    for key, value in arguments.items():
        try:
            arguments[key] = _to_json_value(value)
        except TypeError:
            raise SetupError(
                f"The agent was trained with {key}={value!r:.80} in its env_kwargs, which is no "
                f"plain value; state {key!r} under env.arguments, or name a function that makes "
                "the environment."
            ) from None
    return env.replace(arguments=arguments | env.arguments)


def check_env_kwargs(env: EnvironmentSpec, recorded: ZooRecord, role: str) -> list[Notice]:
    """Returns notices about recorded constructor arguments that `env` lacks, changes or varies."""
    varied = {coordinate.argument for coordinate in env.inputs.values()}
    given = {_TIME_LIMIT: env.horizon} | env.arguments
    notices, absent = [], []
    for key, value in (recorded.env_kwargs or {}).items():
        trained = f"{value!r:.60}"
        if key not in varied and key not in given:
            absent.append(f"{key}={trained}")
        elif key in varied or not _equals_stated(value, given[key]):
            change = f"varies {key}" if key in varied else f"has {given[key]!r:.60}"
            notices += [ENV_KWARGS_OVERRIDDEN(role=role, key=key, trained=trained, change=change)]
    if absent:
        remedy = "State them under env.arguments if it takes them."
        if re.fullmatch(r"[a-z-]+", env.name):
            remedy = f"A benchmark takes none, so use {recorded.env_id or 'the Gymnasium id'}."
        notices.append(ENV_KWARGS_MISSING(role=role, arguments=absent, env=env.name, step=remedy))
    return notices


def _parse_env_kwargs(recorded: Any, folder: Path) -> dict[str, Any]:
    """Returns recorded env_kwargs, a mapping or Python source for one, as a dictionary."""
    try:
        if isinstance(recorded, str):
            # The Zoo takes Python source, such as "dict(g=2.0)", for its dictionaries.
            match ast.parse(recorded.strip(), mode="eval").body:
                case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords):
                    recorded = {item.arg: ast.literal_eval(item.value) for item in keywords}
                case literal:
                    recorded = ast.literal_eval(literal)
        # Rendering does not change what the environment does.
        return {str(key): value for key, value in recorded.items() if key != "render_mode"}
    except (SyntaxError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise SetupError(
            f"The env_kwargs recorded in {folder} are not plain keys and values "
            f"({recorded!r:.100}); write them there as such."
        ) from error


def _may_be_checkpoint(path: Path) -> bool:
    """Whether a .zip has a Stable-Baselines3 checkpoint's `data`, or is too damaged to tell."""
    try:
        with zipfile.ZipFile(path) as archive:
            return "data" in archive.namelist()
    except (OSError, zipfile.BadZipFile):
        return path.is_file()


def _settings_folder(checkpoint: Path) -> Path | None:
    """Returns the folder with RL Zoo's settings for a checkpoint's run, if there is one."""
    named_alike = checkpoint.with_suffix("")
    if (named_alike / "config.yml").is_file() or _is_from_zoo(named_alike / "args.yml"):
        return named_alike
    if not re.fullmatch(r"best_model|rl_model_\d+_steps", checkpoint.stem):
        return None
    files = list(checkpoint.parent.glob("*/args.yml"))
    files = files or list(filter(_is_from_zoo, checkpoint.parent.glob("*/config.yml")))
    settings = files[0].parent if len(files) == 1 else None
    return settings if settings and (settings / "config.yml").is_file() else None


def _is_from_zoo(file: Path) -> bool:
    """Whether RL Zoo wrote a settings file, judged by its first bytes and the files beside it.

    People have files of the same names that mean other things.
    """
    try:
        with file.open("rb") as opened:
            start = opened.read(len(_ORDERED_DICT_TAG))
    except OSError:
        return False
    has_siblings = sum(file.with_name(name).is_file() for name in (*SETTINGS_FILES, _METRICS)) > 1
    return start.startswith(_ORDERED_DICT_TAG.encode()) or has_siblings


def _takes_recorded_arguments(
    name: str, env_id: str | None, arguments: dict[str, Any], live: Mapping[str, Any]
) -> bool:
    """Whether recorded arguments are meant for the environment `name`.

    They are if it is that of training in any version, or a live factory that accepts them.
    """
    if name in live:
        try:
            return arguments.keys() <= inspect.signature(live[name]).parameters.keys()
        except ValueError:
            return False
    if env_id is None:
        return bool(re.search(_VERSION, name)) and not looks_like_code(name)
    # The Zoo's folders have a dash for the slash of a namespace.
    ids = [full_id.rpartition(":")[2].replace("/", "-") for full_id in (name, env_id)]
    return re.sub(_VERSION, "", ids[0]) == re.sub(_VERSION, "", ids[1])


def _equals_stated(recorded: Any, stated: Any) -> bool:
    """Whether a recorded argument is plain data and equals the value that the campaign states."""
    try:
        return bool(_to_json_value(recorded) == stated)
    except TypeError:
        return False


def _to_json_value(value: Any) -> Any:
    """Returns a value as JSON data, and raises TypeError if it holds any other object."""
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _to_json_value(item) for key, item in value.items()}
    if not isinstance(value, str | int | float | None):
        raise TypeError(type(value))
    return value
