"""Rebuilds the actor or the student of an rsl_rl checkpoint. No code of the file runs."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.agent.conversion.formats import EXPORT_ADVICE, refuse_on_error
from policyfuzz_services.agent.conversion.policy_source import PolicySource
from policyfuzz_services.agent.conversion.rsl_rl_config import CONFIG_FILE, RunConfig
from policyfuzz_services.agent.conversion.torch_export import NotConvertibleError, export_step
from policyfuzz_services.agent.notices import ACTIVATION_GUESSED, RECORD_CONTRADICTED, RECORD_UNUSED
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.spaces import Spaces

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
    "layers": r"(?:actor|student|mlp)\.(\d+\.(?:weight|bias))",
    "memory": r"(?:memory_a|memory_s|rnn)\.rnn\.(\w+)",
    "statistics": r"(?:actor_|student_)?obs_normalizer\.(\w+)",
    "deviation": r"((?:distribution\.)?(?:log_)?std(?:_param)?)",
    "unused": r"((?:critic|teacher|memory_c|memory_t).*)",
}
# From release 4 on each network has an entry of its own.
_OWN_ENTRIES = ("student_state_dict", "actor_state_dict")
_SHARED_ENTRY, _STATISTICS = "model_state_dict", "obs_norm_state_dict"
_FOR_TRAINING = re.compile(
    r"optimi[sz]er|scheduler|critic|teacher|privileged|rnd|discriminator|amp"
)
_EPSILON = 1e-2
_RNN_BY_GATE_COUNT = {4: nn.LSTM, 3: nn.GRU}


def read_rsl_rl(
    path: Path, policy: PolicySource, config: RunConfig, spaces: Spaces | None
) -> tuple[Bundle, list[Notice]]:
    """Converts the actor of an rsl_rl checkpoint, and returns its bundle and the notices.

    `spaces` are the environment's, if they are known.
    """
    name = (policy.activation or config.activation or "elu").lower()
    if name not in _ACTIVATIONS:
        raise SetupError(f"There is no activation {name!r:.60}; {suggest(name, _ACTIVATIONS)}")
    saved = _load_tensors(path)
    parts = _group_weights(saved, path)
    with refuse_on_error(f"{path} holds no actor as rsl_rl builds it", EXPORT_ADVICE):
        actor = _Actor(parts, _ACTIVATIONS[name])
    _refuse_mismatched_config(actor, parts, config, path)
    # With no deviation of its own, the last layer may give the means and then the deviations.
    actions = spaces.action.size if spaces and spaces.action.kind == "box" else 0
    is_double = not parts["deviation"] and actor.actions == 2 * actions
    if is_double and config.gives_deviations is None and _SHARED_ENTRY not in saved:
        raise SetupError(
            f"{path} gives two numbers for each action, and only its params/agent.yaml says "
            f"whether those are of a Gaussian; put that beside it, or {EXPORT_ADVICE}."
        )
    if config.gives_deviations or (is_double and config.gives_deviations is None):
        actor.actions //= 2

    def new_episode() -> Callable[[Array], Any]:
        """Starts an episode of the rebuilt actor, and returns its `act` function."""
        states = actor.initial_states()

        def act(observation: Array) -> Any:
            """Returns the action for one observation, and advances the episode's states."""
            action, *states[:] = actor(torch.from_numpy(observation), *states)
            return action.numpy()

        return act

    examples = [torch.zeros(actor.size), *actor.initial_states()]
    try:
        bundle = export_step(actor, examples, new_episode, "rsl_rl")
    except NotConvertibleError as error:
        raise SetupError(f"{path} cannot be converted, since {error}; {EXPORT_ADVICE}.") from error
    return bundle, _conversion_notices(path, policy, config, saved)


def _conversion_notices(
    path: Path, policy: PolicySource, config: RunConfig, saved: dict[str, Any]
) -> list[Notice]:
    """Returns notices about a guessed or contradicted activation, and about unused networks."""
    notices, stated, recorded = [], policy.activation, config.activation
    if not (stated or recorded):
        notices.append(ACTIVATION_GUESSED(policy=path.name))
    elif stated and recorded and stated.lower() != recorded.lower():
        names = {"key": f"{config.section}.activation", "setting": "the policy's `activation`"}
        values = {"recorded": recorded, "given": stated}
        notices.append(RECORD_CONTRADICTED(record=CONFIG_FILE, **names, **values))
    # Another network may be an estimator, whose output the actor saw in training.
    known = (*_OWN_ENTRIES, _SHARED_ENTRY, _STATISTICS, *policy.ignore)
    networks = [key for key in saved if "state_dict" in str(key) and saved[key] is not None]
    if unused := [key for key in networks if key not in known and not _FOR_TRAINING.search(key)]:
        notices.append(RECORD_UNUSED(record=path.name, keys=unused))
    return notices


def _refuse_mismatched_config(
    actor: "_Actor", parts: dict[str, Weights], config: RunConfig, path: Path
) -> None:
    """Raises SetupError if agent.yaml does not fit the checkpoint's weights.

    Such a file is another run's, so nothing in it can be trusted.
    """
    linear = [layer for layer in actor.layers if isinstance(layer, nn.Linear)]
    sizes = [layer.out_features for layer in linear[:-1]]
    recorded = list(config.hidden_sizes or sizes)
    recorded = [linear[0].in_features if size == -1 else size for size in recorded]
    memory = "none" if actor.memory is None else type(actor.memory).__name__.lower()
    if recorded != sizes:
        problem = f"the hidden_dims {recorded!s:.80}, but {path.name} has {sizes}"
    elif config.memory and config.memory != memory and actor.memory is not None:
        problem = f"the rnn_type {config.memory:.20}, but {path.name} has {memory}"
    elif config.normalises and not parts["statistics"]:
        problem = f"obs_normalization or empirical_normalization, but {path.name} has no normaliser"
    elif config.gives_deviations and parts["deviation"]:
        problem = f"a state-dependent deviation, but {path.name} has a fixed one"
    else:
        return
    raise SetupError(f"{config.file} records {problem}; put the run's own agent.yaml there.")


def _load_tensors(path: Path) -> dict[str, Any]:
    """Loads a checkpoint with torch's weights-only reader, which runs no code of the file."""
    try:
        return dict(torch.load(path, "cpu", weights_only=True))
    except Exception as error:
        raise SetupError(
            f"{path} is damaged, or holds more than tensors ({type(error).__name__}); "
            f"{EXPORT_ADVICE}."
        ) from error


def _group_weights(saved: dict[str, Any], path: Path) -> dict[str, Weights]:
    """Groups the actor's weights by the part that they belong to, and refuses unknown ones."""
    entries = [saved[key] for key in (*_OWN_ENTRIES, _SHARED_ENTRY) if saved.get(key) is not None]
    statistics = saved.get(_STATISTICS) or {}
    if not (entries and isinstance(entries[0], dict) and isinstance(statistics, dict)):
        raise SetupError(f"{path} holds no actor or student of rsl_rl; {EXPORT_ADVICE}.")
    weights = entries[0] | {f"obs_normalizer.{key}": value for key, value in statistics.items()}
    parts: dict[str, Weights] = {part: {} for part in _PARTS}
    for key, tensor in weights.items():
        for part, pattern in _PARTS.items():
            if match := re.fullmatch(pattern, str(key)):
                parts[part][match[1]] = tensor
                break
        else:
            raise SetupError(
                f"{path} has the weights {key!r:.80}, which no actor of rsl_rl itself has, so how "
                f"they are used is unknown; {EXPORT_ADVICE}."
            )
    return parts


class _Actor(nn.Module):
    """An rsl_rl actor for one robot: a normaliser, an optional LSTM or GRU, and an MLP."""

    def __init__(self, parts: dict[str, Weights], activation: Callable[[], nn.Module]) -> None:
        """Builds the layers from the shapes of the grouped weights, and loads those."""
        super().__init__()
        weights, memory, statistics = parts["layers"], parts["memory"], parts["statistics"]
        layers: list[nn.Module] = []
        for index in range(0, len(weights), 2):
            outputs, inputs = weights[f"{index}.weight"].shape
            layers += [nn.Linear(inputs, outputs), activation()]
        self.size = weights["0.weight"].shape[1]
        self.layers = nn.Sequential(*layers[:-1])
        self.layers.load_state_dict(weights)
        self.actions: int = outputs
        self.memory: Any = None
        if memory:
            gates, self.size = memory["weight_ih_l0"].shape
            hidden = memory["weight_hh_l0"].shape[1]
            self.memory = _RNN_BY_GATE_COUNT[gates // hidden](self.size, hidden, len(memory) // 4)
            self.memory.load_state_dict(memory)
        self.mean = statistics["_mean"].flatten() if statistics else torch.zeros(())
        self.deviation = statistics["_std"].flatten() + _EPSILON if statistics else torch.ones(())
        self.requires_grad_(False).eval()

    def initial_states(self) -> list[torch.Tensor]:
        """Returns the zero states of the memory: two for an LSTM, one for a GRU, or none."""
        if self.memory is None:
            return []
        shape = (self.memory.num_layers, 1, self.memory.hidden_size)
        return [torch.zeros(shape) for _ in range(2 if isinstance(self.memory, nn.LSTM) else 1)]

    def forward(self, observation: torch.Tensor, *states: torch.Tensor) -> list[torch.Tensor]:
        """Returns the mean action for one observation, followed by the next states."""
        features = ((observation - self.mean) / self.deviation)[None]
        if states:
            state = states if len(states) > 1 else states[0]
            outputs, next_states = self.memory(features[None], state)
            features, states = outputs[0], next_states if len(states) > 1 else (next_states,)
        return [self.layers(features)[0, : self.actions], *states]
