"""Reads the `agent.yaml` that Isaac Lab and mjlab write for a run of rsl_rl.

Each key is used, is known to concern training alone, or is reported by name.
"""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from policyfuzz_services.agent.conversion.formats import OTHER_WAYS
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.runtime.yaml_files import read_settings

RECORD, _CLIP = "agent.yaml", "clip_actions"
# The first of these that a file has describes the network that acts.
_SECTIONS = ("student", "actor", "policy")
_NORMALISES = "empirical_normalization"
# The groups of the observation are the set-up's to give, and the preflight compares their size.
_OF_RUNNER = re.compile(
    r"seed|device|num_steps_per_env|max_iterations|save_interval|(experiment|run)_name|obs_groups"
    r"|logger|(neptune|wandb|swanlab)_\w+|upload_model|resume|load_(run|checkpoint)|multi_gpu"
    r"|class_name|check_for_nan|torch_compile_mode|init_at_random_ep_len|compute_final_obs"
    r"|algorithm|(critic|teacher|amp)(_\w+)?"
)
# The weights give the sizes of the memory, and no noise is drawn.
_OF_NETWORK = re.compile(
    r"(critic|teacher)_\w+|rnn_(hidden_dim|hidden_size|num_layers)|init_noise_std|noise_std_type"
    r"|stochastic|distribution_cfg\.(init_std|std_type|std_range|learn_std)"
)
_CLASSES = r"(ActorCritic|StudentTeacher)(Recurrent)?|(MLP|RNN)Model"
_GAUSSIAN, _HETEROSCEDASTIC = "GaussianDistribution", "HeteroscedasticGaussianDistribution"


@dataclass(frozen=True)
class RunRecord:
    """What is not recorded is None."""

    file: Path | None = None
    action_clip: float | None = None
    # The section that describes the network.
    section: str = ""
    activation: str | None = None
    normalises: bool | None = None
    hidden_sizes: list[int] | None = None
    memory: str | None = None
    # Whether the last layer gives deviations after the means.
    gives_deviations: bool | None = None
    unused: list[str] = field(default_factory=list)


def record_of_checkpoint(checkpoint: Path, ignored: Collection[str]) -> RunRecord:
    file, settings = _find(checkpoint.parent, is_certain=True)
    section = next((name for name in _SECTIONS if _is_section(settings.get(name))), "")
    network = _stated(_flattened(settings.get(section) or {}), ignored, f"{section}.")
    runner = _stated(settings, ignored)

    def take(*keys: str) -> Any:
        found = [network.pop(key) for key in keys if key in network]
        return found[0] if found else None

    if re.fullmatch(_CLASSES, _class(network.get("class_name"))):
        del network["class_name"]
    distribution = _class(take("distribution_cfg.class_name"))
    if distribution not in ("", _GAUSSIAN, _HETEROSCEDASTIC):
        raise SetupError(
            f"{file} has {section}.distribution_cfg.class_name {distribution!r:.60}, but only "
            f"plain Gaussians are rebuilt; {OTHER_WAYS}."
        )
    gives_deviations = take("state_dependent_std")
    normalises = take("obs_normalization", "student_obs_normalization", "actor_obs_normalization")
    activation, memory = take("activation"), take("rnn_type")
    sizes = take("hidden_dims", "student_hidden_dims", "actor_hidden_dims")
    clip, unused = _of_runner(runner)
    return RunRecord(
        file=file,
        action_clip=clip,
        section=section,
        activation=activation and str(activation),
        normalises=runner.get(_NORMALISES) if normalises is None else normalises,
        hidden_sizes=sizes if isinstance(sizes, list) else None,
        memory=memory and str(memory).lower(),
        gives_deviations=distribution == _HETEROSCEDASTIC if distribution else gives_deviations,
        unused=unused + [f"{section}.{key}" for key in network if not _OF_NETWORK.fullmatch(key)],
    )


def record_of_export(export: Path, ignored: Collection[str]) -> RunRecord:
    """An exported file holds the network and its normaliser, but not the clip on its actions."""
    folder = export.absolute().parent
    file, settings = _find(folder, is_certain=False)
    if not file and folder.name == "exported":
        file, settings = _find(folder.parent, is_certain=False)
    clip, unused = _of_runner(_stated(settings, ignored))
    return RunRecord(file=file, action_clip=clip, unused=unused)


def _find(run: Path, is_certain: bool) -> tuple[Path | None, dict[str, Any]]:
    """Other libraries and people use this name too. `is_certain` says that the run is rsl_rl's."""
    for file, is_own in ((run / "params" / RECORD, is_certain), (run / RECORD, False)):
        if file.is_file() and (is_own or _is_of_rsl_rl(file)):
            return file, read_settings(file, "record of an rsl_rl run")
    return None, {}


def _is_of_rsl_rl(file: Path) -> bool:
    return bool(re.search(rf"(?m)^(num_steps_per_env|{_CLIP}):", file.read_text(errors="replace")))


def _of_runner(settings: dict[str, Any]) -> tuple[float | None, list[str]]:
    """Returns the bound on actions, and the keys outside the network that cannot be used."""
    clip: Any = settings.get(_CLIP)
    is_bound = type(clip) in (int, float) and clip >= 0
    known = {*_SECTIONS, _NORMALISES, *([_CLIP] if is_bound else [])}
    unused = [key for key in settings if key not in known and not _OF_RUNNER.fullmatch(key)]
    return float(clip) if is_bound and math.isfinite(clip) else None, unused


def _stated(settings: dict[Any, Any], ignored: Collection[str], prefix: str = "") -> dict[str, Any]:
    """Isaac Lab writes a setting that was left out as null, or as an empty mapping."""
    return {
        str(key): value
        for key, value in settings.items()
        if value not in (None, {}, [], "") and f"{prefix}{key}" not in ignored
    }


def _is_section(value: Any) -> bool:
    return isinstance(value, dict) and bool(_stated(value, ()).keys() - {"class_name"})


def _flattened(network: dict[str, Any]) -> dict[str, Any]:
    rest = dict(network)
    distribution = rest.pop("distribution_cfg", None)
    if not isinstance(distribution, dict):
        return network
    return rest | {f"distribution_cfg.{key}": value for key, value in distribution.items()}


def _class(name: Any) -> str:
    """Returns a class's name without its module."""
    return re.split(r"[.:]", str(name or ""))[-1]
