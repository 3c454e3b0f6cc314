"""Rebuilds the actor of an rsl_rl checkpoint from its weights. No code of the file runs."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.agent.conversion.formats import OTHER_WAYS
from policyfuzz_services.agent.conversion.torch_steps import bundle_of
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError, describe, suggest
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.notices.policies import ACTIVATION_GUESSED

Weights = dict[str, torch.Tensor]
_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "elu": nn.ELU,
    "selu": nn.SELU,
    "relu": nn.ReLU,
    "crelu": nn.CELU,
    "lrelu": nn.LeakyReLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "softplus": nn.Softplus,
    "gelu": nn.GELU,
    "swish": nn.SiLU,
    "mish": nn.Mish,
    "identity": nn.Identity,
}
# The parts of an actor, under their names in all releases.
_PARTS = {
    "layers": r"(?:actor|mlp)\.(\d+\.(?:weight|bias))",
    "memory": r"(?:memory_a|rnn)\.rnn\.(\w+)",
    "statistics": r"(?:actor_)?obs_normalizer\.(\w+)",
    "unused": r"((?:critic|memory_c).*|(?:distribution\.)?(?:log_)?std(?:_param)?)",
}
_EPSILON = 1e-2
_GATES = {4: nn.LSTM, 3: nn.GRU}


def read_rsl_rl(
    path: Path, activation: str | None, actions: int | None
) -> tuple[Bundle, list[Notice]]:
    """`actions` is the size of the environment's action, if that is known."""
    stated = activation or _recorded_activation(path)
    notices = [] if stated else [ACTIVATION_GUESSED(policy=path.name)]
    if (name := (stated or "elu").lower()) not in _ACTIVATIONS:
        raise SetupError(f"There is no activation {name!r:.60}; {suggest(name, _ACTIVATIONS)}")
    try:
        actor = _Actor(_parts(path), _ACTIVATIONS[name], actions)
    except (RuntimeError, LookupError, ValueError) as error:
        raise SetupError(
            f"{path} holds no actor as rsl_rl builds it ({describe(error):.200}); {OTHER_WAYS}."
        ) from error

    def new_episode() -> Callable[[Array], Any]:
        states = actor.zeros()

        def act(seen: Array) -> Any:
            action, *states[:] = actor(torch.from_numpy(seen), *states)
            return action.numpy()

        return act

    examples = [torch.zeros(actor.size), *actor.zeros()]
    return bundle_of(actor, examples, new_episode, "rsl_rl", str(path)), notices


def _parts(path: Path) -> dict[str, Weights]:
    try:
        saved = torch.load(path, "cpu", weights_only=True)
        weights = dict(saved.get("actor_state_dict") or saved["model_state_dict"])
        weights |= {
            f"obs_normalizer.{k}": v for k, v in saved.get("obs_norm_state_dict", {}).items()
        }
    except Exception as error:
        raise SetupError(
            f"{path} is damaged, or holds more than tensors ({type(error).__name__}); {OTHER_WAYS}."
        ) from error
    parts: dict[str, Weights] = {part: {} for part in _PARTS}
    for key, tensor in weights.items():
        matches = [
            (part, found[1]) for part, p in _PARTS.items() if (found := re.fullmatch(p, key))
        ]
        if not matches:
            raise SetupError(
                f"{path} has the weights {key!r:.80}, which no actor of rsl_rl itself has, so how "
                f"they are used is unknown; {OTHER_WAYS}."
            )
        parts[matches[0][0]][matches[0][1]] = tensor
    if "actor_state_dict" in saved and not parts["unused"]:
        raise SetupError(f"{path} has no plain Gaussian over its actions; {OTHER_WAYS}.")
    return parts


def _recorded_activation(path: Path) -> str | None:
    """Isaac Lab and mjlab write their settings beside the checkpoints, the actor's first."""
    settings = path.parent / "params" / "agent.yaml"
    text = settings.read_text(errors="replace") if settings.is_file() else ""
    if "Squashed" in text:
        raise SetupError(f"{path} squashes its actions; {OTHER_WAYS}.")
    found = re.search(r"^\s+activation: (\w+)", text, re.MULTILINE)
    return found[1] if found else None


class _Actor(nn.Module):
    def __init__(
        self, parts: dict[str, Weights], activation: Callable[[], nn.Module], actions: int | None
    ) -> None:
        super().__init__()
        weights, memory, statistics = parts["layers"], parts["memory"], parts["statistics"]
        layers: list[nn.Module] = []
        for index in range(0, len(weights), 2):
            outputs, inputs = weights[f"{index}.weight"].shape
            layers += [nn.Linear(inputs, outputs), activation()]
        self.size = weights["0.weight"].shape[1]
        self.layers = nn.Sequential(*layers[:-1])
        self.layers.load_state_dict(weights)
        # With no deviation of its own, the last layer gives the means and then the deviations.
        has_deviation = any("std" in key for key in parts["unused"])
        self.actions = (
            actions if actions and outputs == 2 * actions and not has_deviation else outputs
        )
        self.memory: Any = None
        if memory:
            (gates, self.size), hidden = (
                memory["weight_ih_l0"].shape,
                memory["weight_hh_l0"].shape[1],
            )
            self.memory = _GATES[gates // hidden](self.size, hidden, len(memory) // 4)
            self.memory.load_state_dict(memory)
        self.mean = statistics["_mean"].flatten() if statistics else torch.zeros(())
        self.deviation = statistics["_std"].flatten() + _EPSILON if statistics else torch.ones(())
        self.requires_grad_(False).eval()

    def zeros(self) -> list[torch.Tensor]:
        count = 0 if self.memory is None else 1 + isinstance(self.memory, nn.LSTM)
        return [
            torch.zeros(self.memory.num_layers, 1, self.memory.hidden_size) for _ in range(count)
        ]

    def forward(self, observation: torch.Tensor, *states: torch.Tensor) -> list[torch.Tensor]:
        features = ((observation - self.mean) / self.deviation)[None]
        if states:
            outputs, following = self.memory(
                features[None], states if len(states) > 1 else states[0]
            )
            features, states = outputs[0], following if len(states) > 1 else (following,)
        return [self.layers(features)[0, : self.actions], *states]
