"""A policy as Stable-Baselines3's own algorithm object, for the library to train or save."""

import inspect
import warnings
from pathlib import Path
from typing import Any

import gymnasium
import sb3_contrib
import stable_baselines3
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from policyfuzz_services.agent.conversion.zoo import own_statistics
from policyfuzz_services.domain.gym_spaces import to_gymnasium
from policyfuzz_services.domain.spaces import OBSERVATION, Spaces
from policyfuzz_services.jobs.repair.trainable_policy import TrainablePolicy
from policyfuzz_services.runtime.files import atomically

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


def save(trainable: TrainablePolicy, seen: Spaces, file: Path) -> Path | None:
    """Writes the checkpoint, and returns where its observation statistics went, if it has any."""
    statistics = None
    if normalisation := trainable.original.description.normalisation:
        statistics, arrays = own_statistics(file), trainable.original.arrays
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
        with atomically(statistics) as partial:
            normaliser.save(str(partial))
    with atomically(file) as partial:
        model_of(trainable).save(partial)
    return statistics


class _Spaces(gymnasium.Env[Any, Any]):
    """Tells the library an environment's spaces. It never runs."""

    def __init__(self, spaces: Spaces) -> None:
        self.observation_space, self.action_space = to_gymnasium(spaces)
