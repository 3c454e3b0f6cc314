"""Rebuilds the policy in a Stable-Baselines3 .zip (1.x or 2.x) without running its pickles."""

import base64
import importlib
import io
import json
import math
import pickle
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy

from policyfuzz_services.agent.conversion import safe_unpickling
from policyfuzz_services.agent.conversion.formats import refuse_large_archive, refuse_on_error
from policyfuzz_services.agent.conversion.safe_unpickling import Placeholder, restore_numpy
from policyfuzz_services.domain.errors import SetupError

Weights = dict[str, torch.Tensor]

_Space = spaces.Space[Any]

_SHARED = "mlp_extractor.shared_net."
_BRANCHES = {"pi": "mlp_extractor.policy_net.", "vf": "mlp_extractor.value_net."}


_CONTRIB_PACKAGES = ("ars", "crossq", "qrdqn", "tqc", "common.maskable", "common.recurrent")
# Where the classes live that a checkpoint may name without any flag.
_LIBRARY_MODULES = {
    *(f"stable_baselines3.{name}.policies" for name in ("common", "dqn", "sac", "td3")),
    *(f"sb3_contrib.{name}.policies" for name in _CONTRIB_PACKAGES),
    "stable_baselines3.common.torch_layers",
    "torch.nn.modules.activation",
    "torch.nn.modules.linear",
}
_TRAINING_ONLY = ("optimizer_class", "optimizer_kwargs")
_VARIABLES = "pytorch_variables.pth"

_IMPORT_ADVICE = "install its module, or put that in the working directory or beside the checkpoint"


@dataclass(frozen=True)
class Checkpoint:
    """A Stable-Baselines3 policy, with the settings and constructor arguments of its training."""

    policy: BasePolicy
    # The algorithm's plain settings, such as gamma; enough to tell algorithms apart.
    settings: dict[str, Any]
    policy_arguments: dict[str, Any]


def read_checkpoint(path: Path, trust_code: bool) -> Checkpoint:
    """Reads a Stable-Baselines3 .zip. Its own pickled classes run only with `trust_code`."""
    with refuse_on_error(f"{path} is damaged, or is no Stable-Baselines3 checkpoint"):
        return _rebuild_checkpoint(path, trust_code)


def build_policy(
    policy_class: type[BasePolicy],
    observation: _Space,
    action: _Space,
    arguments: dict[str, Any],
) -> BasePolicy:
    """Creates an untrained Stable-Baselines3 policy, leaving torch's generator unchanged."""
    # ARS has no optimiser, and so no schedule.
    schedule = [] if "ARS" in policy_class.__name__ else [lambda _: 0.0]
    with torch.random.fork_rng(devices=[]):
        return policy_class(observation, action, *schedule, **arguments)


def find_library_class(module: str, name: str) -> type[torch.nn.Module] | None:
    """Returns a policy or layer class of the libraries, or None for a name that needs trust."""
    if module not in _LIBRARY_MODULES:
        return None
    kind = getattr(importlib.import_module(module), name, None)
    return kind if isinstance(kind, type) and issubclass(kind, torch.nn.Module) else None


def numeric_settings(attributes: dict[str, Any]) -> dict[str, Any]:
    """Returns an algorithm's numeric attributes, except those that differ between two saves."""
    settings: dict[str, Any] = {
        key: value
        for key, value in sorted(attributes.items())
        if isinstance(value, int | float) and math.isfinite(value) and key != "start_time"
    }
    if isinstance(learned := attributes.get("log_ent_coef"), torch.Tensor):
        # The library's way to say that the temperature is learned, and where it starts.
        settings["ent_coef"] = f"auto_{learned.exp().item()}"
    return settings


def _upgrade_version_1(
    policy_class: type, arguments: dict[str, Any], weights: Weights
) -> tuple[dict[str, Any], Weights]:
    """Rewrites the arguments and weights of a Stable-Baselines3 1.x policy for version 2.

    Those of 2.x are returned unchanged.
    """
    arguments, weights = dict(arguments), dict(weights)
    if arguments.pop("sde_net_arch", None) is not None:
        raise SetupError("The policy uses sde_net_arch, which Stable-Baselines3 has removed.")
    if any(name.startswith(_SHARED) for name in weights):
        weights = _unshare_layers(weights)
        arguments["net_arch"] = {key: _layer_widths(weights, _BRANCHES[key]) for key in _BRANCHES}
    elif (layers := arguments.get("net_arch")) and isinstance(layers, list):
        arguments["net_arch"] = layers[0] if isinstance(layers[0], dict) else layers
    # An image policy of SAC or TD3 once had no hidden layers unless it asked for them.
    if not arguments.get("net_arch") and "actor.features_extractor.cnn.0.weight" in weights:
        hidden = _layer_widths(weights, "actor.latent_pi.")
        arguments["net_arch"] = hidden or _layer_widths(weights, "actor.mu.")[:-1]
    # Before 1.7 the extractor that actor and critic share was saved under one name, not three.
    if issubclass(policy_class, ActorCriticPolicy) or "Maskable" in policy_class.__name__:
        for name in [name for name in weights if name.startswith("features_extractor.")]:
            for branch in _BRANCHES:
                weights.setdefault(f"{branch}_{name}", weights[name])
    # Before 1.7 the layer of a linear ARS policy was its whole network, not the first of a list.
    if "ARS" in policy_class.__name__:
        for kind in ("weight", "bias"):
            if f"action_net.{kind}" in weights:
                weights[f"action_net.0.{kind}"] = weights.pop(f"action_net.{kind}")
    return arguments, weights


def _layer_widths(weights: Weights, prefix: str) -> list[int]:
    """Returns the output sizes of the numbered layers whose weights' names begin with `prefix`."""
    matches = (re.fullmatch(rf"{re.escape(prefix)}(\d+)\.weight", name) for name in weights)
    layers = {int(match[1]): len(weights[match[0]]) for match in matches if match}
    return [layers[index] for index in sorted(layers)]


def _unshare_layers(weights: Weights) -> Weights:
    """Returns the weights with the shared layers copied in front of the actor and the critic.

    Stable-Baselines3 1.8 dropped layers that the two share.
    """
    # Each layer is followed by its activation, which has an index but no weights.
    shift = 2 * len(_layer_widths(weights, _SHARED))
    result = {name: weights[name] for name in weights if not name.startswith("mlp_extractor.")}
    for prefix in _BRANCHES.values():
        for name, tensor in weights.items():
            if name.startswith(_SHARED):
                result[prefix + name.removeprefix(_SHARED)] = tensor
            elif name.startswith(prefix):
                index, _, kind = name.removeprefix(prefix).partition(".")
                result[f"{prefix}{int(index) + shift}.{kind}"] = tensor
    return result


def _rebuild_checkpoint(path: Path, trust_code: bool) -> Checkpoint:
    """Rebuilds the policy from the data and the weights in a .zip."""
    with zipfile.ZipFile(path) as archive:
        refuse_large_archive(archive, path)
        data = json.loads(archive.read("data"))
        weights = _read_weights(archive.read("policy.pth"), path)
        if _VARIABLES in archive.namelist():
            data |= _read_weights(archive.read(_VARIABLES), path)

    def decode(key: str) -> Any:
        """Returns one entry of the checkpoint's data, safely unpickled where possible."""
        if not (isinstance(data[key], dict) and ":serialized:" in data[key]):
            return data[key]
        pickled = base64.b64decode(data[key][":serialized:"])
        try:
            return _restore_objects(safe_unpickling.loads(pickled))
        except _NeedsCodeError as error:
            if trust_code:
                problem = f"{path} refers to code that cannot be loaded"
                with refuse_on_error(problem, _IMPORT_ADVICE):
                    return pickle.loads(pickled)
            raise SetupError(
                f"{path} needs to run code of its own ({key} refers to {error}); "
                "pass --trust-code if you trust the file."
            ) from None

    policy_class, stated = decode("policy_class"), decode("policy_kwargs")
    arguments = {key: value for key, value in stated.items() if key not in _TRAINING_ONLY}
    arguments, weights = _upgrade_version_1(policy_class, arguments, weights)
    if data.get("use_sde"):
        arguments["use_sde"] = True
    observation, action = decode("observation_space"), decode("action_space")
    with refuse_on_error(f"The policy in {path} cannot be rebuilt with the classes installed here"):
        policy = build_policy(policy_class, observation, action, arguments)
        policy.load_state_dict(weights)
    return Checkpoint(policy, numeric_settings(data), arguments)


def _read_weights(data: bytes, path: Path) -> dict[str, torch.Tensor]:
    """Loads the tensors of a file of torch.save, and refuses anything else in it."""
    # Since torch 1.6 the weights are an archive within the archive.
    if zipfile.is_zipfile(io.BytesIO(data)):
        refuse_large_archive(zipfile.ZipFile(io.BytesIO(data)), path)
    try:
        return dict(torch.load(io.BytesIO(data), map_location="cpu", weights_only=True) or {})
    except pickle.UnpicklingError as error:
        raise SetupError(f"The weights in {path} hold more than tensors; none was run.") from error


class _NeedsCodeError(Exception):
    """A pickled value refers to a class or function that runs only if it is trusted."""


def _restore_objects(value: Any) -> Any:
    """Turns a safely read pickle's placeholders into spaces, numbers and library classes."""
    if isinstance(value, dict):
        return {key: _restore_objects(value[key]) for key in value if key not in _TRAINING_ONLY}
    if isinstance(value, list | tuple):
        return type(value)(map(_restore_objects, value))
    value = restore_numpy(value)
    if (reference := safe_unpickling.qualified_name(value)) is None:
        return value
    module, _, name = reference.rpartition(".")
    if isinstance(value, type) and (library_class := find_library_class(module, name)):
        return library_class
    if isinstance(value, Placeholder) and module.startswith(("gym.spaces", "gymnasium.spaces")):
        return _restore_space(name, value.state)
    raise _NeedsCodeError("a pickled function or class" if "cloudpickle" in module else reference)


def _restore_space(kind: str, state: dict[str, Any]) -> _Space:
    """Builds a Gymnasium space of the class `kind` from its pickled attributes."""
    fields = {key: restore_numpy(value) for key, value in state.items()}
    match kind:
        case "Box":
            dtype = safe_unpickling.restore_dtype(state["dtype"]).type
            return spaces.Box(fields["low"], fields["high"], dtype=dtype)
        case "Discrete":
            return spaces.Discrete(fields["n"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(fields["nvec"])
        case "MultiBinary":
            return spaces.MultiBinary(_restore_objects(state["n"]))
        case "Dict":
            # A list of pairs keeps its order, in which the features are joined.
            return spaces.Dict(list(_restore_objects(state["spaces"]).items()))
    raise SetupError(f"The policy has a {kind} space, which is not supported.")
