"""The crash rules of well-known environments, and what is known about how they end."""

import gymnasium

from policyfuzz_services.domain.crash_rule import CrashRule
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.simulation.environments.gymnasium.factory import Env, family

_ENDS_ON_FAILURE = (
    "CartPole",
    "InvertedPendulum",
    "InvertedDoublePendulum",
    "Hopper",
    "Walker2d",
    "Ant",
    "Humanoid",
)
_ENDS_ON_SUCCESS = ("Acrobot", "MountainCar", "MountainCarContinuous")
# These terminate either way, and give -100 for a failure.
_ENDS_WITH_PENALTY = (
    "LunarLander",
    "LunarLanderContinuous",
    "BipedalWalker",
    "BipedalWalkerHardcore",
)

_RULES = {
    **dict.fromkeys(_ENDS_ON_FAILURE, CrashRule(terminated=True)),
    **dict.fromkeys(_ENDS_ON_SUCCESS, CrashRule(truncated=True)),
    **dict.fromkeys(_ENDS_WITH_PENALTY, CrashRule(last_reward_below=-99)),
    # Swinging up from the worst start costs under 400.
    "Pendulum": CrashRule(return_below=-500),
}


_NEVER_TERMINATE = ("Pendulum", "HalfCheetah", "Swimmer", "Reacher", "Pusher", "HumanoidStandup")


def known_rule(family: str) -> CrashRule | None:
    return _RULES.get(family)


def never_terminates(env: Env) -> bool:
    """Whether that is certain. A wrapper that is not Gymnasium's own could end an episode."""
    layer = env
    while type(layer).__module__.startswith("gymnasium."):
        if not isinstance(layer, gymnasium.Wrapper):
            is_lenient = not getattr(layer, "_terminate_when_unhealthy", True)
            return is_lenient or family(env) in _NEVER_TERMINATE
        layer = layer.env
    return False


def reward_wrapper(env: Env) -> str:
    """Returns the name of a wrapper that is known to change the rewards, or else nothing."""
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.RewardWrapper | gymnasium.wrappers.NormalizeReward):
            return type(env).__name__
        env = env.env
    return ""


def rule_in_force(spec: EnvironmentSpec, known: CrashRule | None) -> CrashRule:
    """Returns the declared rule together with the known one."""
    name = spec.name
    rule = spec.crash.added_to(known) if spec.crash else known or CrashRule.model_construct()
    if not (rule.can_hold or spec.requirements):
        raise SetupError(
            f"What counts as a crash in {name!r}? Add one of these lines to a campaign file:\n"
            "  env:\n"
            f"    name: {name}\n"
            "    crash: terminated               # it ends early only on failure\n"
            "    crash: truncated                # it ends early only on success\n"
            "    crash: {return_below: 100}\n"
            "    crash: {info: crashed}          # a key of the step's info\n"
            "    crash: {function: rules:fell}   # fell(observation, reward, terminated, "
            "truncated, info)"
        )
    return rule
