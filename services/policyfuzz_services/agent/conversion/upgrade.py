"""Rewrites a policy saved by Stable-Baselines3 or sb3-contrib 1.x as the equal one of version 2."""

from typing import Any

import torch
from stable_baselines3.common.policies import ActorCriticPolicy

from policyfuzz_services.domain.errors import SetupError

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
