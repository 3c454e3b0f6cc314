"""Rebuilds the policy in a Stable-Baselines3 .zip of version 1.x or 2.x, without its pickles.

Rewrites a policy saved by Stable-Baselines3 or sb3-contrib 1.x as the equal one of version 2.
"""

import base64
import importlib
import io
import json
import math
import pickle
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy

from policyfuzz_services.agent.conversion import safe_unpickling
from policyfuzz_services.domain import limits
from policyfuzz_services.domain.errors import (
    PolicyfuzzError,
    SetupError,
    describe,
    size_limit_error,
)

Weights = dict[str, torch.Tensor]

_SHARED = "mlp_extractor.shared_net."
_BRANCHES = {"pi": "mlp_extractor.policy_net.", "vf": "mlp_extractor.value_net."}


def upgrade(
    policy_class: type, arguments: dict[str, Any], weights: Weights
) -> tuple[dict[str, Any], Weights]:
    arguments, weights = dict(arguments), dict(weights)
    if arguments.pop("sde_net_arch", None) is not None:
        raise SetupError("The policy uses sde_net_arch, which Stable-Baselines3 has removed.")
    if any(name.startswith(_SHARED) for name in weights):
        weights = _unshare_layers(weights)
        arguments["net_arch"] = {key: _widths(weights, start) for key, start in _BRANCHES.items()}
    elif (layers := arguments.get("net_arch")) and isinstance(layers, list):
        arguments["net_arch"] = layers[0] if isinstance(layers[0], dict) else layers
    # An image policy of SAC or TD3 once had no hidden layers unless it asked for them.
    if not arguments.get("net_arch") and "actor.features_extractor.cnn.0.weight" in weights:
        hidden = _widths(weights, "actor.latent_pi.") or _widths(weights, "actor.mu.")[:-1]
        arguments["net_arch"] = hidden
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


def _widths(weights: Weights, start: str) -> list[int]:
    layers = {
        int(index): len(tensor)
        for name, tensor in weights.items()
        if name.startswith(start)
        and (index := name.removeprefix(start).removesuffix(".weight")).isdigit()
    }
    return [layers[index] for index in sorted(layers)]


def _unshare_layers(weights: Weights) -> Weights:
    """Version 1.8 dropped layers shared by actor and critic, so each gets a copy in front."""
    # Each layer is followed by its activation, which has an index but no weights.
    shift = 2 * len(_widths(weights, _SHARED))
    result = {name: w for name, w in weights.items() if not name.startswith("mlp_extractor.")}
    for start in _BRANCHES.values():
        for name, tensor in weights.items():
            if name.startswith(_SHARED):
                result[start + name.removeprefix(_SHARED)] = tensor
            elif name.startswith(start):
                index, _, kind = name.removeprefix(start).partition(".")
                result[f"{start}{int(index) + shift}.{kind}"] = tensor
    return result


# Where the classes live that a checkpoint may name without any flag.
_LIBRARY_MODULES = {
    *(f"stable_baselines3.{name}.policies" for name in ("common", "dqn", "sac", "td3")),
    *(
        f"sb3_contrib.{name}.policies"
        for name in ("ars", "crossq", "qrdqn", "tqc", "common.maskable", "common.recurrent")
    ),
    "stable_baselines3.common.torch_layers",
    "torch.nn.modules.activation",
    "torch.nn.modules.linear",
}
_TRAINING_ONLY = ("optimizer_class", "optimizer_kwargs")
_VARIABLES = "pytorch_variables.pth"


@dataclass(frozen=True)
class Checkpoint:
    policy: BasePolicy
    # The algorithm's plain settings, such as gamma; enough to tell algorithms apart.
    settings: dict[str, Any]
    policy_arguments: dict[str, Any]


def read_checkpoint(path: Path, trust_code: bool) -> Checkpoint:
    try:
        return _read(path, trust_code)
    except PolicyfuzzError:
        raise
    except Exception as error:
        raise SetupError(
            f"{path} is damaged, or is no Stable-Baselines3 checkpoint ({describe(error):.200})."
        ) from error


def _read(path: Path, trust_code: bool) -> Checkpoint:
    with zipfile.ZipFile(path) as archive:
        _refuse_large(archive, path)
        data = json.loads(archive.read("data"))
        weights = _read_weights(archive.read("policy.pth"), path)
        if _VARIABLES in archive.namelist():
            data |= _read_weights(archive.read(_VARIABLES), path)

    def decode(key: str) -> Any:
        if not (isinstance(data[key], dict) and ":serialized:" in data[key]):
            return data[key]
        pickled = base64.b64decode(data[key][":serialized:"])
        try:
            return _revive(safe_unpickling.read(pickled))
        except _NeedsCodeError as error:
            if trust_code:
                return _unpickle(pickled, path)
            raise SetupError(
                f"{path} needs to run code of its own ({key} refers to {error}); "
                "pass --trust-code if you trust the file."
            ) from None

    policy_class = decode("policy_class")
    arguments = {k: v for k, v in decode("policy_kwargs").items() if k not in _TRAINING_ONLY}
    arguments, weights = upgrade(policy_class, arguments, weights)
    if data.get("use_sde"):
        arguments["use_sde"] = True
    observation, action = decode("observation_space"), decode("action_space")
    try:
        policy = build_policy(policy_class, observation, action, arguments)
        policy.load_state_dict(weights)
    except Exception as error:
        raise SetupError(
            f"The policy in {path} cannot be rebuilt with the classes installed here "
            f"({describe(error):.200})."
        ) from error
    return Checkpoint(policy, numeric_settings(data), arguments)


def _unpickle(pickled: bytes, path: Path) -> Any:
    try:
        return pickle.loads(pickled)
    except Exception as error:
        raise SetupError(
            f"{path} refers to code that cannot be loaded ({describe(error):.200}); install its "
            "module, or put that in the working directory or beside the checkpoint."
        ) from error


def build_policy(
    policy_class: type[BasePolicy],
    observation: spaces.Space[Any],
    action: spaces.Space[Any],
    arguments: dict[str, Any],
) -> BasePolicy:
    # ARS has no optimiser, and so no schedule.
    schedule = [] if "ARS" in policy_class.__name__ else [lambda _: 0.0]
    with torch.random.fork_rng(devices=[]):
        return policy_class(observation, action, *schedule, **arguments)


def find_library_class(module: str, name: str) -> type[torch.nn.Module] | None:
    """Returns a class that a checkpoint may name without any flag, or None for any other name."""
    found = module in _LIBRARY_MODULES and getattr(importlib.import_module(module), name, None)
    return found if isinstance(found, type) and issubclass(found, torch.nn.Module) else None


def numeric_settings(attributes: dict[str, Any]) -> dict[str, Any]:
    """Keeps an algorithm's numbers, but not those that differ between two saves of one model."""
    settings: dict[str, Any] = {
        key: value
        for key, value in sorted(attributes.items())
        if isinstance(value, int | float) and math.isfinite(value) and key != "start_time"
    }
    if isinstance(learned := attributes.get("log_ent_coef"), torch.Tensor):
        # The library's way to say that the temperature is learned, and where it starts.
        settings["ent_coef"] = f"auto_{learned.exp().item()}"
    return settings


def _refuse_large(archive: zipfile.ZipFile, path: Path) -> None:
    unpacked = sum(member.file_size for member in archive.infolist())
    if unpacked > limits.MODEL_BYTES:
        raise size_limit_error(f"{path} unpacks to", unpacked, limits.MODEL_BYTES)


def _read_weights(data: bytes, path: Path) -> dict[str, torch.Tensor]:
    # Since torch 1.6 the weights are an archive within the archive.
    if zipfile.is_zipfile(io.BytesIO(data)):
        _refuse_large(zipfile.ZipFile(io.BytesIO(data)), path)
    try:
        return dict(torch.load(io.BytesIO(data), map_location="cpu", weights_only=True) or {})
    except pickle.UnpicklingError as error:
        raise SetupError(f"The weights in {path} hold more than tensors; none was run.") from error


class _NeedsCodeError(Exception):
    pass


def _revive(value: Any) -> Any:
    """Turns inert stand-ins into spaces, numbers and the libraries' own classes."""
    if isinstance(value, dict):
        return {key: _revive(item) for key, item in value.items() if key not in _TRAINING_ONLY}
    if isinstance(value, list | tuple):
        return type(value)(map(_revive, value))
    value = safe_unpickling.numbers(value)
    if (reference := safe_unpickling.reference(value)) is None:
        return value
    module, _, name = reference.rpartition(".")
    if isinstance(value, type) and (found := find_library_class(module, name)):
        return found
    if isinstance(value, safe_unpickling.Inert) and module.startswith(
        ("gym.spaces", "gymnasium.spaces")
    ):
        return _space(name, value.state)
    raise _NeedsCodeError("a pickled function or class" if "cloudpickle" in module else reference)


def _space(kind: str, state: dict[str, Any]) -> spaces.Space[Any]:
    fields = {key: safe_unpickling.numbers(value) for key, value in state.items()}
    match kind:
        case "Box":
            return spaces.Box(
                fields["low"], fields["high"], dtype=safe_unpickling.dtype(state["dtype"]).type
            )
        case "Discrete":
            return spaces.Discrete(fields["n"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(fields["nvec"])
        case "MultiBinary":
            return spaces.MultiBinary(_revive(state["n"]))
        case "Dict":
            # As pairs, which keep their order; the features are joined in it.
            return spaces.Dict(list(_revive(state["spaces"]).items()))
    raise SetupError(f"The policy has a {kind} space, which is not supported.")
