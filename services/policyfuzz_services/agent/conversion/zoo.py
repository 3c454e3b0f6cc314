"""Finds a checkpoint in a folder, and what belongs to it: RL Zoo's layout, and plainer ones."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from policyfuzz_services.core.errors import SetupError, describe

_STATISTICS_NAMES = ("vecnormalize.pkl", "vec_normalize.pkl")
_OFF = ("", "false", "null", "none")


@dataclass(frozen=True)
class Companions:
    """What training used besides the network."""

    statistics: Path | None = None
    needs_statistics: bool = False
    frame_stack: int = 1
    wrappers: list[Any] = field(default_factory=list)


def checkpoint_in(folder: Path) -> Path:
    found = sorted(folder.glob("*.zip"))
    # The Zoo names the final model after the environment, like the folder of its settings.
    final = [path for path in found if path.with_suffix("").is_dir()]
    if len(found) == 1 or len(final) == 1:
        return (final or found)[0]
    if not found:
        raise SetupError(f"There is no .zip checkpoint in {folder}; name the folder that holds it.")
    names = ", ".join(path.name for path in found[:10])
    raise SetupError(f"{folder} holds several checkpoints ({names}); name one of them.")


def companions_of(checkpoint: Path) -> Companions:
    folder = checkpoint.parent
    # CheckpointCallback saves the statistics of the moment beside each model.
    own = folder / re.sub(r"_(\d+_steps)\.zip$", r"_vecnormalize_\1.pkl", checkpoint.name)
    candidates = [own_statistics(checkpoint), *[own] * (own != checkpoint)]
    if config := _zoo_config(checkpoint):
        return from_config(config, _first_file([*candidates, config.with_name("vecnormalize.pkl")]))
    # Beside several models, a lone statistics file could belong to any of them.
    if len(list(folder.glob("*.zip"))) == 1:
        candidates += [folder / name for name in _STATISTICS_NAMES]
    return Companions(statistics=_first_file(candidates))


def own_statistics(checkpoint: Path) -> Path:
    """Where a repair puts the statistics of the checkpoint that it writes."""
    return checkpoint.with_suffix(".vecnormalize.pkl")


def from_config(config: Path, statistics: Path | None) -> Companions:
    settings = _read_config(config)
    normalize = str(settings.get("normalize", "")).lower()
    wrappers = [settings.get(key, "") for key in ("env_wrapper", "vec_env_wrapper")]
    frames = str(settings.get("frame_stack", ""))
    return Companions(
        statistics=statistics,
        needs_statistics=normalize not in _OFF and not re.search(r"norm_obs\W+false", normalize),
        frame_stack=int(frames) if frames.isdigit() else 1,
        wrappers=[wrapper for wrapper in wrappers if str(wrapper).lower() not in _OFF],
    )


def _first_file(candidates: list[Path]) -> Path | None:
    return next((path for path in candidates if path.is_file()), None)


def _zoo_config(checkpoint: Path) -> Path | None:
    own = checkpoint.with_suffix("") / "config.yml"
    if own.is_file():
        return own
    if not re.fullmatch(r"best_model|rl_model_\d+_steps", checkpoint.stem):
        return None
    found = [path.with_name("config.yml") for path in checkpoint.parent.glob("*/args.yml")]
    return _first_file(found) if len(found) == 1 else None


def _read_config(path: Path) -> dict[str, Any]:
    try:
        # The base loader ignores the Python tags that the Zoo writes, and builds nothing from them.
        document = YAML(typ="base", pure=True).load(path)
        return dict(document[0] if isinstance(document, list) else document)
    except (YAMLError, OSError, TypeError, ValueError, IndexError) as error:
        raise SetupError(f"{path} is no RL Zoo configuration ({describe(error):.200}).") from error
