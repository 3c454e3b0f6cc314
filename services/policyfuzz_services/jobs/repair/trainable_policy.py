"""A bundle's Stable-Baselines3 policy, rebuilt so that it can be trained and saved again."""

import inspect
import pkgutil
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import gymnasium
import sb3_contrib
import stable_baselines3
import torch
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

Weights: TypeAlias = Mapping[str, torch.Tensor]

_WEIGHTS_PREFIX = "weights/"
# These settings concern one run of training, and not the agent.
_NOT_CARRIED_OVER = ("seed", "verbose", "optimize_memory_usage")
_TRAINING_PROGRESS = ("num_timesteps", "exploration_rate")


class TrainablePolicy:
    """A torch policy with the weights of a bundle, and the settings of the algorithm behind it.

    Args:
        source: The agent's file. Its own classes may lie beside it, or in the working directory.
    """

    def __init__(
        self, original: Bundle, info: EnvironmentInfo, code: CodeAccess, source: str = ""
    ) -> None:
        """Rebuilds the bundle's Stable-Baselines3 policy with its weights, if it can train."""
        _refuse_untrainable(original, info)
        assert original.description.spaces
        self.original, self.algorithm = original, original.description.algorithm
        self.spaces = original.description.spaces
        training: Any = original.description.training
        self._original_settings: dict[str, Any] = training["settings"]
        with temporary_import_path(
            [Path(), Path(source), Path(source).parent] if code.trusted else []
        ):
            self.policy_arguments = _resolve_classes(training["policy_arguments"], code)
            policy_class = _resolve_classes(training["policy_class"], code)
            gym_spaces = spaces_to_gymnasium(self.spaces)
            self.policy = build_policy(policy_class, *gym_spaces, self.policy_arguments)
        self.policy.set_training_mode(False)
        self.restore_original()

    def restore_original(self) -> None:
        """Undoes all training, by loading the bundle's weights and settings again."""
        self.settings = dict(self._original_settings)
        self.policy.load_state_dict(
            {
                name.removeprefix(_WEIGHTS_PREFIX): torch.tensor(array)
                for name, array in self.original.arrays.items()
                if name.startswith(_WEIGHTS_PREFIX)
            }
        )

    def copy_weights(self) -> Weights:
        """Returns a copy of the policy's current weights."""
        return {name: tensor.clone() for name, tensor in self.policy.state_dict().items()}

    def sync_target_networks(self) -> None:
        """Copies the network that acts into its target network, for further training."""
        for name in ("actor", "q_net", "quantile_net"):
            if target := getattr(self.policy, f"{name}_target", None):
                target.load_state_dict(getattr(self.policy, name).state_dict())

    def to_bundle(self) -> Bundle:
        """Returns the policy as it is now, with the original's normalisation and frame stack."""
        exported = export_checkpoint(Checkpoint(self.policy, self.settings, self.policy_arguments))
        description = self.original.description.replace(provenance={})
        return Bundle(description, exported.graph, self.original.arrays | exported.arrays)

    def bundle_for_graph(self, graph: bytes) -> Bundle:
        """Returns a bundle that acts by a stochastic ONNX graph, without weights for training."""
        arrays = {
            k: v for k, v in self.original.arrays.items() if not k.startswith(_WEIGHTS_PREFIX)
        }
        description = self.original.description.replace(deterministic_because=None)
        return replace(self.original, description=description, graph=graph, arrays=arrays)


def algorithm_class(trainable: TrainablePolicy) -> Any:
    """Returns the class in Stable-Baselines3 or sb3-contrib of the agent's algorithm."""
    name = trainable.algorithm.replace("-", "")
    return getattr(stable_baselines3, name, None) or getattr(sb3_contrib, name)


def build_model(trainable: TrainablePolicy, **changes: Any) -> Any:
    """Returns a Stable-Baselines3 model with a copy of the policy's weights and new optimisers.

    The model has the original's settings, but for `changes`.
    """
    algorithm, settings = algorithm_class(trainable), trainable.settings
    known = inspect.signature(algorithm).parameters.keys() - _NOT_CARRIED_OVER
    arguments = {k: v for k, v in trainable.policy_arguments.items() if k != "use_sde"}
    with warnings.catch_warnings():
        # They concern the sizes of buffers for training that does not happen here.
        warnings.simplefilter("ignore")
        model = algorithm(
            type(trainable.policy),
            _SpacesOnlyEnv(trainable.spaces),
            **{key: settings[key] for key in known & settings.keys()} | changes,
            policy_kwargs=arguments,
            device="cpu",
        )
    model.policy.load_state_dict(trainable.copy_weights())
    vars(model).update({key: settings[key] for key in _TRAINING_PROGRESS if key in settings})
    return model


def save_checkpoint(trainable: TrainablePolicy, env_spaces: Spaces, file: Path) -> Path | None:
    """Writes a Stable-Baselines3 checkpoint, and returns its VecNormalize file, if it has one."""
    statistics = None
    if normalisation := trainable.original.description.normalisation:
        statistics, arrays, spaces = statistics_path(file), trainable.original.arrays, env_spaces
        shapes = {spec.name: spec.shape for spec in spaces.observations}
        if any(arrays[f"mean/{key}"].shape != shapes[key] for key in normalisation.keys):
            # VecNormalize was outside the frame stack, so it saw what the network sees.
            spaces = trainable.spaces
        normaliser = VecNormalize(
            DummyVecEnv([lambda: _SpacesOnlyEnv(spaces)]),
            training=False,
            norm_reward=False,
            clip_obs=normalisation.clip,
            epsilon=normalisation.epsilon,
            norm_obs_keys=normalisation.keys if spaces.is_dict else None,
        )
        running: Any = normaliser.obs_rms if spaces.is_dict else {OBSERVATION: normaliser.obs_rms}
        for key, moments in running.items():
            moments.mean, moments.var = arrays[f"mean/{key}"], arrays[f"variance/{key}"]
            # So that further training does not replace them with its first batch's.
            moments.count = trainable.settings.get("num_timesteps", 1)
        with atomic_path(statistics) as partial:
            normaliser.save(str(partial))
    with atomic_path(file) as partial:
        build_model(trainable).save(partial)
    return statistics


class _SpacesOnlyEnv(gymnasium.Env[Any, Any]):
    """An environment that tells Stable-Baselines3 the spaces, and never runs."""

    def __init__(self, spaces: Spaces) -> None:
        self.observation_space, self.action_space = spaces_to_gymnasium(spaces)


def _refuse_untrainable(bundle: Bundle, info: EnvironmentInfo) -> None:
    """Raises `SetupError` if the agent is of a kind that repair cannot train."""
    description, spaces = bundle.description, info.spaces
    if not description.training:
        raise SetupError(
            f"Repair trains a Stable-Baselines3 checkpoint, but this agent is "
            f"{description.algorithm}; run the campaign with the .zip that it came from. If there "
            "is none, add the cases of policyfuzz export --crashes to your own training."
        )
    observation_size = sum(spec.size for spec in spaces.observations)
    obstacles = {
        "recurrent agents": description.algorithm == "RecurrentPPO",
        "action masks": description.masked,
        "rescale_actions, only the wrapper RescaleAction": description.rescale_actions,
        "MultiBinary actions": spaces.action.kind == "multi_binary",
        "observations too large to record whole, such as images": (
            info.state_size != observation_size
        ),
    }
    if present := [name for name, is_present in obstacles.items() if is_present]:
        raise SetupError(
            f"Repair does not support {present[0]}; export the crashes, and add them to your own "
            "training."
        )


def _resolve_classes(value: Any, code: CodeAccess) -> Any:
    """Returns a value from a bundle's description with each "module:name" made a class again."""
    if isinstance(value, dict):
        return {key: _resolve_classes(item, code) for key, item in value.items()}
    if isinstance(value, list):
        return [_resolve_classes(item, code) for item in value]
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
