"""Reads the `agent.yaml` that Isaac Lab and mjlab write for a run of rsl_rl.

Each key is used, is known to concern training alone, or is reported by name.
"""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from policyfuzz_services.agent.conversion.formats import EXPORT_ADVICE
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.runtime.yaml_files import read_training_config

CONFIG_FILE, _CLIP = "agent.yaml", "clip_actions"
# The first of these that a file has describes the network that acts.
_SECTIONS = ("student", "actor", "policy")
_NORMALISES = "empirical_normalization"
# The groups of the observation are the set-up's to give, and the preflight compares their size.
_TRAINING_KEYS = re.compile(
    r"seed|device|num_steps_per_env|max_iterations|save_interval|(experiment|run)_name|obs_groups"
    r"|logger|(neptune|wandb|swanlab)_\w+|upload_model|resume|load_(run|checkpoint)|multi_gpu"
    r"|class_name|check_for_nan|torch_compile_mode|init_at_random_ep_len|compute_final_obs"
    r"|algorithm|(critic|teacher|amp)(_\w+)?"
)
# The weights give the sizes of the memory, and no noise is drawn.
_IRRELEVANT_NETWORK_KEYS = re.compile(
    r"(critic|teacher)_\w+|rnn_(hidden_dim|hidden_size|num_layers)|init_noise_std|noise_std_type"
    r"|stochastic|distribution_cfg\.(init_std|std_type|std_range|learn_std)"
)
_CLASSES = r"(ActorCritic|StudentTeacher)(Recurrent)?|(MLP|RNN)Model"
_GAUSSIAN, _HETEROSCEDASTIC = "GaussianDistribution", "HeteroscedasticGaussianDistribution"


@dataclass(frozen=True)
class RunConfig:
    """The settings in agent.yaml that affect how a policy acts. What the file lacks is None."""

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
    # The keys that were neither used nor known to be irrelevant.
    unused: list[str] = field(default_factory=list)


def read_checkpoint_config(checkpoint: Path, ignored: Collection[str]) -> RunConfig:
    """Reads the agent.yaml of an rsl_rl checkpoint's run, without the `ignored` keys."""
    file, settings = _find_config(checkpoint.parent, is_certain=True)
    section = next((name for name in _SECTIONS if _describes_network(settings.get(name))), "")
    network = _flatten_distribution(settings.get(section) or {})
    network = _drop_unset(network, ignored, f"{section}.")
    runner = _drop_unset(settings, ignored)

    def take(*keys: str) -> Any:
        """Marks the network's `keys` as used, and returns the first value that is set."""
        values = [network.pop(key) for key in keys if key in network]
        return values[0] if values else None

    if re.fullmatch(_CLASSES, _bare_class_name(network.get("class_name"))):
        del network["class_name"]
    distribution = _bare_class_name(take("distribution_cfg.class_name"))
    if distribution not in ("", _GAUSSIAN, _HETEROSCEDASTIC):
        raise SetupError(
            f"{file} has {section}.distribution_cfg.class_name {distribution!r:.60}, but only "
            f"plain Gaussians are rebuilt; {EXPORT_ADVICE}."
        )
    gives_deviations = take("state_dependent_std")
    normalises = take("obs_normalization", "student_obs_normalization", "actor_obs_normalization")
    activation, memory = take("activation"), take("rnn_type")
    sizes = take("hidden_dims", "student_hidden_dims", "actor_hidden_dims")
    clip, unused = _read_runner_settings(runner)
    unused += [f"{section}.{key}" for key in network if not _IRRELEVANT_NETWORK_KEYS.fullmatch(key)]
    return RunConfig(
        file=file,
        action_clip=clip,
        section=section,
        activation=activation and str(activation),
        normalises=runner.get(_NORMALISES) if normalises is None else normalises,
        hidden_sizes=sizes if isinstance(sizes, list) else None,
        memory=memory and str(memory).lower(),
        gives_deviations=distribution == _HETEROSCEDASTIC if distribution else gives_deviations,
        unused=unused,
    )


def read_export_config(export: Path, ignored: Collection[str]) -> RunConfig:
    """Reads the action clip from the agent.yaml of an exported ONNX or TorchScript file's run.

    An exported file holds the network and its normaliser, but not the clip on its actions.
    """
    folder = export.absolute().parent
    file, settings = _find_config(folder, is_certain=False)
    if not file and folder.name == "exported":
        file, settings = _find_config(folder.parent, is_certain=False)
    clip, unused = _read_runner_settings(_drop_unset(settings, ignored))
    return RunConfig(file=file, action_clip=clip, unused=unused)


def _find_config(run: Path, is_certain: bool) -> tuple[Path | None, dict[str, Any]]:
    """Returns the agent.yaml in a run's folder and its settings, or None and no settings.

    Other libraries use this name too, so the content is checked, unless the run `is_certain` to be
    rsl_rl's.
    """
    for file, is_known in ((run / "params" / CONFIG_FILE, is_certain), (run / CONFIG_FILE, False)):
        if file.is_file() and (is_known or _is_rsl_rl_config(file)):
            return file, read_training_config(file)
    return None, {}


def _is_rsl_rl_config(file: Path) -> bool:
    """Whether a file has a top-level key that marks it as the configuration of an rsl_rl run."""
    return bool(re.search(rf"(?m)^(num_steps_per_env|{_CLIP}):", file.read_text(errors="replace")))


def _read_runner_settings(settings: dict[str, Any]) -> tuple[float | None, list[str]]:
    """Returns the bound on actions, and the top-level keys that cannot be used."""
    clip: Any = settings.get(_CLIP)
    is_bound = type(clip) in (int, float) and clip >= 0
    known = {*_SECTIONS, _NORMALISES}
    if is_bound:
        known.add(_CLIP)
    unused = [key for key in settings if key not in known and not _TRAINING_KEYS.fullmatch(key)]
    return float(clip) if is_bound and math.isfinite(clip) else None, unused


def _drop_unset(settings: Any, ignored: Collection[str], prefix: str = "") -> dict[str, Any]:
    """Returns the settings that have a value and are not ignored under their name with `prefix`.

    Isaac Lab writes a setting that was left out as null, or as an empty mapping.
    """
    return {
        str(key): value
        for key, value in settings.items()
        if value not in (None, {}, [], "") and f"{prefix}{key}" not in ignored
    }


def _describes_network(value: Any) -> bool:
    """Whether a value is a mapping that sets more than a class name."""
    return isinstance(value, dict) and bool(_drop_unset(value, ()).keys() - {"class_name"})


def _flatten_distribution(network: dict[str, Any]) -> dict[str, Any]:
    """Returns a network's settings with those under `distribution_cfg` as dotted top-level keys."""
    settings = dict(network)
    distribution = settings.pop("distribution_cfg", None)
    if not isinstance(distribution, dict):
        return network
    return settings | {f"distribution_cfg.{key}": value for key, value in distribution.items()}


def _bare_class_name(name: Any) -> str:
    """Returns a class's name without its module."""
    return re.split(r"[.:]", str(name or ""))[-1]
