"""Converts a Stable-Baselines3 model of the user's own process, and checks its wrappers."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import gymnasium
from stable_baselines3.common import vec_env

from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.agent.conversion.checkpoint import Checkpoint, plain_settings
from policyfuzz_services.agent.conversion.export import export
from policyfuzz_services.agent.conversion.statistics import Statistics
from policyfuzz_services.agent.conversion.target import Target
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.notices.policies import WRAPPERS_LOST, WRAPPERS_MISSING

# They leave observations and actions alone, or do to them what policyfuzz does anyway.
_HARMLESS = {
    *("ActionMasker", "Autoreset", "ClipAction", "HumanRendering", "Monitor", "NormalizeReward"),
    *("OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "RecordVideo"),
    *("RenderCollection", "TimeLimit"),
    *("VecCheckNan", "VecMonitor", "VecTransposeImage", "VecVideoRecorder"),
}
_CHANGING = (gymnasium.ObservationWrapper, gymnasium.ActionWrapper)


def bundle_of(model: Any) -> Bundle:
    bundle = export(Checkpoint(model.policy, plain_settings(vars(model)), model.policy_kwargs))
    if normaliser := model.get_vec_normalize_env():
        bundle = Statistics.of(vars(normaliser)).frozen_into(bundle)
    stack: Any = model.env and vec_env.unwrap_vec_wrapper(model.env, vec_env.VecFrameStack)
    frames = stack.stacked_obs.n_stack if stack else 1
    return replace(bundle, description=bundle.description.replace(frame_stack=frames))


def check_wrappers(model: Any, target: Target, subject: str) -> list[Notice]:
    """Refuses a set-up that lacks a wrapper of training, or returns the notices for that."""
    env, lost = model.env, []
    frozen = [vec_env.VecNormalize, vec_env.VecFrameStack]
    while isinstance(env, vec_env.VecEnvWrapper):
        if held := [kind for kind in frozen if isinstance(env, kind)]:
            # The bundle holds one of each.
            frozen.remove(held[0])
        elif type(env).__name__ not in _HARMLESS:
            lost.append(type(env).__name__)
        env = env.venv
    kinds = [kind for kind in _gymnasium_wrappers(env) if _may_change(kind)]
    # Each episode would start its running statistics afresh.
    learning = [kind for kind in kinds if issubclass(kind, gymnasium.wrappers.NormalizeObservation)]
    lost += [f"the statistics of {kind.__name__}" for kind in learning]
    absent = [kind for kind in kinds if kind not in learning and target.lacks(kind.__name__)]
    notices = []
    if absent:
        names = [kind.__name__ for kind in reversed(absent)]
        notices.append(WRAPPERS_MISSING(policy=subject, wrappers=names))
        is_certain = any(issubclass(kind, _CHANGING) for kind in absent)
        # Those that are declared may do the same under another name.
        if is_certain and not target.env.wrappers:
            raise SetupError(notices[0].text)
    if lost:
        notices.append(WRAPPERS_LOST(policy=subject, wrappers=lost))
    return notices


def _may_change(kind: type[gymnasium.Wrapper[Any, Any, Any, Any]]) -> bool:
    if kind.__name__ in _HARMLESS or issubclass(kind, gymnasium.RewardWrapper):
        return False
    return kind.step is not gymnasium.Wrapper.step or kind.reset is not gymnasium.Wrapper.reset


def _gymnasium_wrappers(env: Any) -> Iterator[type[gymnasium.Wrapper[Any, Any, Any, Any]]]:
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


def _subclasses(kind: type[Any]) -> Iterator[type[Any]]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
