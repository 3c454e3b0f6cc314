"""Exports a Stable-Baselines3 policy, from a checkpoint or a live model, as a bundle.

The policy is traced into an ONNX graph through the library's own code.
"""

import copy
from collections.abc import Iterator
from typing import Any, TypeAlias

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import distributions, vec_env
from stable_baselines3.common.policies import BasePolicy

from policyfuzz_services.agent.bundle import Bundle, BundleDescription
from policyfuzz_services.agent.conversion.formats import refuse_on_error
from policyfuzz_services.agent.conversion.sb3_checkpoint import Checkpoint, numeric_settings
from policyfuzz_services.agent.conversion.target_environment import TargetEnvironment
from policyfuzz_services.agent.conversion.torch_export import export_onnx
from policyfuzz_services.agent.conversion.vec_normalize import NormStats
from policyfuzz_services.agent.graph_policy import GraphPolicy
from policyfuzz_services.agent.notices import WRAPPERS_LOST, WRAPPERS_MISSING
from policyfuzz_services.agent.ports import NOISE_INPUT, STATE_PREFIX
from policyfuzz_services.domain.batches import Arrays
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.gym_compat import spaces_from_gymnasium
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.services import PolicyStart
from policyfuzz_services.domain.spaces import ACTION_MASK, OBSERVATION, Spaces
from policyfuzz_services.domain.spec import PolicySpec

_LARGE_OBSERVATION_BYTES = 4_096
_TOLERANCE = 1e-4

_SCORE_LAYERS = ("action_net", "q_net", "quantile_net")
_WRAP_ADVICE = "wrap it in a Python function and name that as module:name"
_WrapperClass: TypeAlias = type[gymnasium.Wrapper[Any, Any, Any, Any]]
_ALGORITHM_OF_MODULE = {
    **{name.lower(): name for name in ("DQN", "SAC", "TD3", "TQC", "CrossQ", "ARS")},
    "maskable": "MaskablePPO",
    "recurrent": "RecurrentPPO",
    "qrdqn": "QR-DQN",
}


# These leave observations and actions alone, or do to them what policyfuzz does anyway.
_HARMLESS_WRAPPERS = {
    *("ActionMasker", "Autoreset", "ClipAction", "HumanRendering", "Monitor", "NormalizeReward"),
    *("OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "RecordVideo"),
    *("RenderCollection", "TimeLimit"),
    *("VecCheckNan", "VecMonitor", "VecTransposeImage", "VecVideoRecorder"),
}
_TRANSFORMING_WRAPPERS = (gymnasium.ObservationWrapper, gymnasium.ActionWrapper)


def export_checkpoint(checkpoint: Checkpoint) -> Bundle:
    """Converts a checkpoint into a bundle, and tests that against the policy's own `predict`."""
    policy = checkpoint.policy
    policy_spaces = spaces_from_gymnasium(policy.observation_space, policy.action_space)
    algorithm = _algorithm_name(checkpoint)
    was_training = policy.training
    policy.set_training_mode(False)
    try:
        actor = Actor(policy, policy_spaces)
        large = sum(spec.nbytes for spec in policy_spaces.observations) > _LARGE_OBSERVATION_BYTES
        description = BundleDescription(
            algorithm=algorithm,
            spaces=policy_spaces,
            tile=4 if large else 64,
            masked=algorithm == "MaskablePPO",
            deterministic_because=_reason_for_determinism(actor, algorithm),
            training={
                "policy_class": _to_json_value(type(policy)),
                "policy_arguments": _to_json_value(checkpoint.policy_arguments),
                "settings": checkpoint.settings,
            },
        )
        tensors = policy.state_dict()
        weights = {f"weights/{name}": tensors[name].cpu().numpy().copy() for name in tensors}
        bundle = Bundle(description, trace_actor(actor, policy_spaces), weights)
        _verify_against_predict(bundle, policy, policy_spaces)
    finally:
        policy.set_training_mode(was_training)
    return bundle


class Actor(torch.nn.Module):
    """A Stable-Baselines3 policy as a torch module that can be traced.

    The inputs are the observations and then `extra_inputs`: recurrent states and noise. The outputs
    are the actions, or scores for discrete ones, and the next states.
    """

    def __init__(self, policy: BasePolicy, policy_spaces: Spaces) -> None:
        """Wraps the policy, and declares the extra inputs for its LSTM state and its noise."""
        super().__init__()
        self.policy: Any = policy
        self.policy_spaces = policy_spaces
        self.distribution = getattr(getattr(policy, "actor", policy), "action_dist", None)
        self.extra_inputs: dict[str, tuple[int, ...]] = {}
        if shape := getattr(policy, "lstm_hidden_state_shape", None):
            layers, _, size = shape
            for state in ("hidden", "cell"):
                self.extra_inputs[STATE_PREFIX + state] = (layers, size)
        if isinstance(self.distribution, distributions.DiagGaussianDistribution):
            self.extra_inputs[NOISE_INPUT] = (policy_spaces.action.size,)

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Returns the actions or scores, followed by the next recurrent states."""
        names = [spec.name for spec in self.policy_spaces.observations]
        inputs = dict(zip([*names, *self.extra_inputs], tensors, strict=True))
        observation: Any = {name: inputs[name] for name in names}
        if not self.policy_spaces.is_dict:
            observation = observation[OBSERVATION]
        states = [inputs[name].transpose(0, 1) for name in inputs if name.startswith(STATE_PREFIX)]

        # The graph returns scores, not their argmax, so that NaN shows and masks can be applied.
        scores: list[torch.Tensor] = []
        heads = (getattr(self.policy, name, None) for name in _SCORE_LAYERS)
        head = next((module for module in heads if module is not None), self)
        with head.register_forward_hook(lambda _module, _inputs, output: scores.append(output)):
            if states:
                # A zero state is what the start of an episode means, so the flag can stay off.
                starts = torch.zeros(len(tensors[0]), device=tensors[0].device)
                action, states = self.policy._predict(observation, states, starts, True)
            else:
                action = self.policy._predict(observation, deterministic=True)

        if self.policy_spaces.action.kind == "box":
            action = self._continuous_action(action, inputs.get(NOISE_INPUT))
        elif self.policy_spaces.action.kind != "multi_binary":
            action = scores[-1].mean(dim=1) if hasattr(self.policy, "quantile_net") else scores[-1]
        return action, *(state.transpose(0, 1) for state in states)

    def _continuous_action(self, action: torch.Tensor, noise: torch.Tensor | None) -> torch.Tensor:
        """Adds sampling noise to a continuous action, and scales or clips it to its space."""
        if noise is not None and self.distribution is not None:
            normal = self.distribution.distribution
            action = normal.mean + normal.stddev * noise
            if isinstance(self.distribution, distributions.SquashedDiagGaussianDistribution):
                action = torch.tanh(action)
        space = self.policy.action_space
        low, high = (torch.tensor(bound.ravel()).to(action) for bound in (space.low, space.high))
        if self.policy.squash_output:
            return low + 0.5 * (action + 1.0) * (high - low)
        return torch.minimum(torch.maximum(action, low), high)


def trace_actor(actor: Any, policy_spaces: Spaces) -> bytes:
    """Traces an actor module into a serialised ONNX graph.

    `actor` is an `Actor`, or any module with its `policy` and `extra_inputs`.
    """
    examples = {
        spec.name: torch.from_numpy(np.zeros((2, *spec.shape), dtype=spec.dtype))
        for spec in policy_spaces.observations
    } | {name: torch.zeros(2, *shape) for name, shape in actor.extra_inputs.items()}
    outputs = ["action", *(f"next_{name}" for name in examples if name.startswith(STATE_PREFIX))]
    with refuse_on_error("The policy cannot be converted to ONNX", _WRAP_ADVICE):
        return export_onnx(
            actor.eval(),
            tuple(example.to(actor.policy.device) for example in examples.values()),
            input_names=list(examples),
            output_names=outputs,
            dynamic_axes={name: {0: "batch"} for name in [*examples, *outputs]},
        )


def export_live_model(model: Any) -> Bundle:
    """Converts a live Stable-Baselines3 model, with its VecNormalize and VecFrameStack."""
    settings = numeric_settings(vars(model))
    bundle = export_checkpoint(Checkpoint(model.policy, settings, model.policy_kwargs))
    if normaliser := model.get_vec_normalize_env():
        bundle = NormStats.from_attributes(vars(normaliser)).attach_to(bundle)
    stack: Any = model.env and vec_env.unwrap_vec_wrapper(model.env, vec_env.VecFrameStack)
    return bundle.with_description(frame_stack=stack.stacked_obs.n_stack if stack else 1)


def check_wrappers(model: Any, target: TargetEnvironment, subject: str) -> list[Notice]:
    """Compares the wrappers of a live model's training environment with those of the target.

    A missing observation or action wrapper is refused. Notices are returned for other wrappers that
    are missing or cannot be reproduced.
    """
    env, lost = model.env, []
    reproduced = [vec_env.VecNormalize, vec_env.VecFrameStack]
    while isinstance(env, vec_env.VecEnvWrapper):
        if matching := [kind for kind in reproduced if isinstance(env, kind)]:
            # The bundle holds one of each.
            reproduced.remove(matching[0])
        elif type(env).__name__ not in _HARMLESS_WRAPPERS:
            lost.append(type(env).__name__)
        env = env.venv
    absent = []
    for wrapper in filter(_may_affect_policy, _gymnasium_wrappers(env)):
        if issubclass(wrapper, gymnasium.wrappers.NormalizeObservation):
            # Each episode would start its running statistics afresh.
            lost.append(f"the statistics of {wrapper.__name__}")
        elif target.lacks_wrapper(wrapper.__name__):
            absent.append(wrapper)
    notices = []
    if absent:
        names = [kind.__name__ for kind in reversed(absent)]
        notices.append(WRAPPERS_MISSING(policy=subject, wrappers=names))
        is_certain = any(issubclass(kind, _TRANSFORMING_WRAPPERS) for kind in absent)
        # The declared wrappers may do the same under another name.
        if is_certain and not target.env.wrappers:
            raise SetupError(notices[0].text)
    if lost:
        notices.append(WRAPPERS_LOST(policy=subject, wrappers=lost))
    return notices


def _verify_against_predict(bundle: Bundle, policy: BasePolicy, policy_spaces: Spaces) -> None:
    """Raises SetupError unless the bundle acts like `policy.predict` on random observations."""
    masked, count = bundle.description.masked, 32
    env_spaces, seeds = policy_spaces.replace(action_mask=masked), np.zeros(count, np.uint64)
    start = PolicyStart(policy=PolicySpec(policy=""), spaces=env_spaces, seeds=seeds)
    session = GraphPolicy(bundle).open(start)
    space = copy.deepcopy(policy.observation_space)
    space.seed(0)
    state = None
    # The second step tests a recurrent state too.
    for _ in range(2):
        observations = _sample_observations(space, count)
        inputs: Any = observations if policy_spaces.is_dict else observations[OBSERVATION]
        expected, state = policy.predict(inputs, state, deterministic=True)
        if masked:
            observations[ACTION_MASK] = np.ones((count, sum(policy_spaces.action.choices)), bool)
        actions = session.act(np.arange(count), observations)
        agree = np.isclose(actions, expected, _TOLERANCE, _TOLERANCE).reshape(count, -1).all(axis=1)
        # Rounding may tip one near tie between choices.
        if (~agree).sum() > (policy_spaces.action.kind != "box"):
            problem = "Converted to ONNX, the policy acts differently from its own predict()"
            raise SetupError(f"{problem}; {_WRAP_ADVICE}.")


def _sample_observations(space: spaces.Space[Any], count: int) -> Arrays:
    """Returns `count` random observations of a space, as arrays by key."""
    parts = space.spaces if isinstance(space, spaces.Dict) else {OBSERVATION: space}
    batches = {}
    for name, part in parts.items():
        batches[name] = np.array([part.sample() for _ in range(count)], dtype=part.dtype)
        if batches[name].dtype.kind == "f":
            # Some spaces are bounded by the largest float, where any network overflows.
            batches[name] = np.tanh(batches[name])
    return batches


def _algorithm_name(checkpoint: Checkpoint) -> str:
    """Infers the name of the training algorithm from the policy's class and the settings."""
    modules = ".".join(base.__module__ for base in type(checkpoint.policy).__mro__).split(".")
    known = next(filter(None, map(_ALGORITHM_OF_MODULE.get, modules)), None)
    settings = checkpoint.settings
    if known == "TD3" and settings.get("target_noise_clip") == 0:
        return "DDPG"
    if known:
        return known
    if "cg_max_steps" in settings:
        return "TRPO"
    return "PPO" if "n_epochs" in settings else "A2C"


def _reason_for_determinism(actor: Actor, algorithm: str) -> str | None:
    """Returns why the policy cannot sample its actions, or None if it can."""
    if actor.distribution is None:
        return f"{algorithm} has no distribution over actions"
    if actor.policy_spaces.action.kind == "multi_binary":
        return "sampling MultiBinary actions is not supported"
    if actor.policy_spaces.action.kind == "box" and NOISE_INPUT not in actor.extra_inputs:
        return "it explores with gSDE, whose noise predict() never draws again"
    return None


def _to_json_value(value: Any) -> Any:
    """Returns a value as JSON data, with each class, function or other object as module:name."""
    if isinstance(value, dict):
        return {str(key): _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, str | int | float | None):
        return value
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}:{named.__qualname__}"


def _may_affect_policy(wrapper: _WrapperClass) -> bool:
    """Whether a Gymnasium wrapper class may change what the policy sees or does."""
    if wrapper.__name__ in _HARMLESS_WRAPPERS or issubclass(wrapper, gymnasium.RewardWrapper):
        return False
    return (wrapper.step, wrapper.reset) != (gymnasium.Wrapper.step, gymnasium.Wrapper.reset)


def _gymnasium_wrappers(env: Any) -> Iterator[_WrapperClass]:
    """Yields the Gymnasium wrapper classes inside a vector environment, outermost first."""
    if isinstance(env, vec_env.DummyVecEnv):
        layer = env.envs[0]
        while isinstance(layer, gymnasium.Wrapper):
            yield type(layer)
            layer = layer.env
    elif isinstance(env, vec_env.SubprocVecEnv) and not env.closed:
        # The environments are in other processes, and print as <Outer<Inner<...>>>.
        names = env.env_method("__str__", indices=0)[0].split("<")
        kinds = {kind.__name__: kind for kind in _subclasses(gymnasium.Wrapper)}
        yield from (kinds[name] for name in names if name in kinds)


def _subclasses(base: type[Any]) -> Iterator[type[Any]]:
    """Yields all direct and indirect subclasses of a class."""
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
