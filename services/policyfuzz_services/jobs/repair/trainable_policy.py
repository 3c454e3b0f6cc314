"""A bundle's Stable-Baselines3 policy, rebuilt so that it can learn.

A policy as Stable-Baselines3's own algorithm object, for the library to train or save.
"""

import inspect
import pkgutil
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium
import sb3_contrib
import stable_baselines3
import torch
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.agent.conversion.formats import temporary_import_path
from policyfuzz_services.agent.conversion.rl_zoo import statistics_path
from policyfuzz_services.agent.conversion.sb3_checkpoint import (
    Checkpoint,
    build_policy,
    find_library_class,
)
from policyfuzz_services.agent.conversion.sb3_export import export_checkpoint
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.errors import SetupError, describe
from policyfuzz_services.domain.gym_compat import spaces_to_gymnasium
from policyfuzz_services.domain.spaces import OBSERVATION, Spaces
from policyfuzz_services.runtime.files import atomic_path
from policyfuzz_services.runtime.user_code import CodeAccess

Weights = Mapping[str, torch.Tensor]

_WEIGHTS = "weights/"


class TrainablePolicy:
    def __init__(
        self, original: Bundle, info: EnvironmentInfo, code: CodeAccess, source: str = ""
    ) -> None:
        """The agent's own classes may lie in the working directory, or beside its `source`."""
        _refuse_untrainable(original, info)
        assert original.description.spaces
        self.original = original
        self.spaces = original.description.spaces
        training: Any = original.description.training
        self._first_settings: dict[str, Any] = training["settings"]
        with temporary_import_path(
            [Path(), Path(source), Path(source).parent] if code.trusted else []
        ):
            self.policy_arguments: dict[str, Any] = _with_classes(
                training["policy_arguments"], code
            )
            self.policy: BasePolicy = build_policy(
                _with_classes(training["policy_class"], code),
                *spaces_to_gymnasium(self.spaces),
                self.policy_arguments,
            )
        self.policy.set_training_mode(False)
        self.forget()

    @property
    def algorithm(self) -> str:
        return self.original.description.algorithm

    def forget(self) -> None:
        """Returns to the weights that it came with."""
        self.settings = dict(self._first_settings)
        arrays = self.original.arrays
        self.policy.load_state_dict(
            {
                name.removeprefix(_WEIGHTS): torch.tensor(array)
                for name, array in arrays.items()
                if name.startswith(_WEIGHTS)
            }
        )

    def weights(self) -> Weights:
        return {name: tensor.clone() for name, tensor in self.policy.state_dict().items()}

    def update_targets(self) -> None:
        """Makes the slow copies of the network that acts equal to it, for further training."""
        for name in ("actor", "q_net", "quantile_net"):
            if target := getattr(self.policy, f"{name}_target", None):
                target.load_state_dict(getattr(self.policy, name).state_dict())

    def bundle(self) -> Bundle:
        """The policy as it is now, with the original's normalisation and frame stack."""
        made = export_checkpoint(Checkpoint(self.policy, self.settings, self.policy_arguments))
        description = self.original.description.replace(provenance={})
        return Bundle(description, made.graph, self.original.arrays | made.arrays)

    def with_graph(self, graph: bytes) -> Bundle:
        """A light bundle that takes noise, for acting only."""
        arrays = {k: v for k, v in self.original.arrays.items() if not k.startswith(_WEIGHTS)}
        description = self.original.description.replace(deterministic_because=None)
        return replace(self.original, description=description, graph=graph, arrays=arrays)


def _refuse_untrainable(bundle: Bundle, info: EnvironmentInfo) -> None:
    description, spaces = bundle.description, info.spaces
    if not description.training:
        raise SetupError(
            f"Repair trains a Stable-Baselines3 checkpoint, but this agent is "
            f"{description.algorithm}; run the campaign with the .zip that it came from."
        )
    obstacles = {
        "recurrent agents": description.algorithm == "RecurrentPPO",
        "action masks": description.masked,
        "rescale_actions, only the wrapper RescaleAction": description.rescale_actions,
        "MultiBinary actions": spaces.action.kind == "multi_binary",
        "observations too large to record whole, such as images": info.state_size
        != sum(spec.size for spec in spaces.observations),
    }
    for obstacle in (name for name, present in obstacles.items() if present):
        raise SetupError(
            f"Repair does not support {obstacle}; export the crashes, and add them to your own "
            "training."
        )


def _with_classes(value: Any, code: CodeAccess) -> Any:
    """Turns the names of classes in a bundle's description back into classes."""
    if isinstance(value, dict):
        return {key: _with_classes(item, code) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_classes(item, code) for item in value]
    if not (isinstance(value, str) and ":" in value):
        return value
    if known := find_library_class(*value.split(":", 1)):
        return known
    if not code.trusted:
        raise SetupError(f"The agent is built from {value!r}; pass --trust-code if you trust it.")
    try:
        return pkgutil.resolve_name(value)
    except (ImportError, AttributeError, ValueError) as error:
        raise SetupError(
            f"The agent is built from {value!r}, which cannot be imported ({describe(error)})."
        ) from error


# They concern one run of training, and not the agent.
_NOT_CARRIED_OVER = ("seed", "verbose", "optimize_memory_usage")
_PROGRESS = ("num_timesteps", "exploration_rate")


def algorithm_of(trainable: TrainablePolicy) -> Any:
    name = trainable.algorithm.replace("-", "")
    return getattr(stable_baselines3, name, None) or getattr(sb3_contrib, name)


def model_of(trainable: TrainablePolicy, **changes: Any) -> Any:
    """Returns a copy with the original's settings and new optimisers."""
    algorithm, settings = algorithm_of(trainable), trainable.settings
    known = inspect.signature(algorithm).parameters.keys() - _NOT_CARRIED_OVER
    arguments = {
        key: value for key, value in trainable.policy_arguments.items() if key != "use_sde"
    }
    with warnings.catch_warnings():
        # They concern the sizes of buffers for training that does not happen here.
        warnings.simplefilter("ignore")
        model = algorithm(
            type(trainable.policy),
            _Spaces(trainable.spaces),
            **{key: settings[key] for key in known & settings.keys()} | changes,
            policy_kwargs=arguments,
            device="cpu",
        )
    model.policy.load_state_dict(trainable.weights())
    vars(model).update({key: settings[key] for key in _PROGRESS if key in settings})
    return model


def save_checkpoint(trainable: TrainablePolicy, seen: Spaces, file: Path) -> Path | None:
    """Writes the checkpoint, and returns where its observation statistics went, if it has any."""
    statistics = None
    if normalisation := trainable.original.description.normalisation:
        statistics, arrays = statistics_path(file), trainable.original.arrays
        shapes = {spec.name: spec.shape for spec in seen.observations}
        if any(arrays[f"mean/{key}"].shape != shapes[key] for key in normalisation.keys):
            # VecNormalize was outside the frame stack, so it saw what the network sees.
            seen = trainable.spaces
        normaliser = VecNormalize(
            DummyVecEnv([lambda: _Spaces(seen)]),
            training=False,
            norm_reward=False,
            clip_obs=normalisation.clip,
            epsilon=normalisation.epsilon,
            norm_obs_keys=normalisation.keys if seen.is_dict else None,
        )
        running: Any = normaliser.obs_rms if seen.is_dict else {OBSERVATION: normaliser.obs_rms}
        for key, moments in running.items():
            moments.mean, moments.var = arrays[f"mean/{key}"], arrays[f"variance/{key}"]
            # So that further training does not replace them with its first batch's.
            moments.count = trainable.settings.get("num_timesteps", 1)
        with atomic_path(statistics) as partial:
            normaliser.save(str(partial))
    with atomic_path(file) as partial:
        model_of(trainable).save(partial)
    return statistics


class _Spaces(gymnasium.Env[Any, Any]):
    """Tells the library an environment's spaces. It never runs."""

    def __init__(self, spaces: Spaces) -> None:
        self.observation_space, self.action_space = spaces_to_gymnasium(spaces)
