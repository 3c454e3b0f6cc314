"""A Gymnasium environment as an `Environment`: one new instance for each episode."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import gymnasium
import numpy as np

from policyfuzz_services.core import limits
from policyfuzz_services.core.batches import Array
from policyfuzz_services.core.code import CodeAccess
from policyfuzz_services.core.environment import Environment, EnvironmentInfo, Episodes, Step
from policyfuzz_services.core.errors import EpisodeError, LimitError, SetupError
from policyfuzz_services.core.gym_spaces import from_gymnasium
from policyfuzz_services.core.records import Cases, Outcome, Trajectories
from policyfuzz_services.core.spaces import ACTION_MASK, Spaces
from policyfuzz_services.core.spec import CrashRule, EnvironmentSpec
from policyfuzz_services.simulation.generic.crash_rules import default_rule
from policyfuzz_services.simulation.generic.factory import Env, family, find_factory
from policyfuzz_services.simulation.generic.inputs import Inputs, Start
from policyfuzz_services.simulation.generic.states import States


class GymnasiumEnvironment(Environment):
    def __init__(
        self, spec: EnvironmentSpec, code: CodeAccess, other_names: Sequence[str] = ()
    ) -> None:
        self._spec = spec
        self._factory = find_factory(spec, code, other_names)
        self._wrappers = [(code.load(w.name), w.arguments) for w in spec.wrappers]
        self._descriptor = code.load(spec.descriptor) if spec.descriptor else None
        self._inputs = Inputs(spec.inputs)
        some_input = self._inputs.space.sample(1, np.random.default_rng(0))[0]
        with self._make(self._inputs.start(some_input, 0)) as env:
            masked = env.has_wrapper_attr("action_masks")
            spaces = from_gymnasium(env.observation_space, env.action_space, masked)
            horizon = _horizon(spec, env)
            self._rule = spec.crash or default_rule(family(env), spec.name)
            self._frames_per_second = float(env.metadata.get("render_fps") or 30)
        self._function = code.load(self._rule.function) if self._rule.function else None
        self._states = States(spaces)
        size = len(self._states.low)
        self.info = EnvironmentInfo(
            input_space=self._inputs.space,
            spaces=spaces,
            horizon=horizon,
            state_size=size,
            state_low=self._states.low,
            state_high=self._states.high,
            descriptor_size=2 if self._descriptor else 2 * size,
        )

    def start(self, cases: Cases) -> Episodes:
        with ExitStack() as opened:
            envs, resets = [], []
            for values, env_seed in zip(cases.inputs, cases.env_seeds.tolist(), strict=True):
                start = self._inputs.start(values, env_seed)
                envs.append(opened.enter_context(self._make(start)))
                resets.append(envs[-1].reset(seed=start.seed, options=start.options or None))
            oracle = _Oracle(self._rule, self._function, self.info.horizon, len(envs))
            episodes = _Episodes(envs, resets, oracle, self.info.spaces, self._states)
            opened.pop_all()
        return episodes

    def describe_behaviour(self, trajectories: Trajectories) -> Array:
        if not self._descriptor:
            return super().describe_behaviour(trajectories)
        states, actions = trajectories.states, trajectories.actions
        pairs = [self._descriptor(states[span], actions[span][1:]) for span in trajectories.spans()]
        descriptors = np.array(pairs, dtype=np.float64)
        if descriptors.shape[1:] != (2,) or not np.isfinite(descriptors).all():
            raise EpisodeError(f"The descriptor should return two finite numbers, not {pairs[0]}.")
        return descriptors

    def film(self, inputs: Array, env_seed: int, actions: Array) -> Iterator[Array]:
        start = self._inputs.start(inputs, env_seed)
        try:
            env = self._make(start, render_mode="rgb_array")
        except TypeError as error:
            raise SetupError(
                f"To be filmed, {self._spec.name!r} must take the argument render_mode."
            ) from error
        with env:
            env.reset(seed=start.seed, options=start.options or None)
            yield np.asarray(env.render())
            for action in _one_by_one(actions):
                env.step(action)
                yield np.asarray(env.render())

    @property
    def frames_per_second(self) -> float:
        return self._frames_per_second

    def _make(self, start: Start, **more: Any) -> Env:
        # Never reused: Box2D and others carry traces of one episode into the next.
        env = self._factory(**{**self._spec.arguments, **start.arguments, **more})
        if not isinstance(env, gymnasium.Env):
            raise SetupError(
                f"{self._spec.name!r} should make one Gymnasium environment, "
                f"not a {type(env).__name__}."
            )
        start.install(env)
        for wrapper, arguments in self._wrappers:
            env = wrapper(env, **arguments)
        return env


def _horizon(spec: EnvironmentSpec, env: Env) -> int:
    horizon = spec.horizon
    if not horizon and env.has_wrapper_attr("_max_episode_steps"):
        horizon = env.get_wrapper_attr("_max_episode_steps")
    if not horizon:
        raise SetupError(
            f"{spec.name!r} has no time limit of its own; give the most steps in an episode with "
            "--horizon, or as env.horizon in a campaign file."
        )
    if horizon > limits.HORIZON:
        raise LimitError(
            f"Episodes of {spec.name!r} last up to {horizon} steps, and the limit is "
            f"{limits.HORIZON}; set a shorter horizon."
        )
    return int(horizon)


def _one_by_one(actions: Array) -> Any:
    """Plain integers, or rows of a copy, since some environments write into their action."""
    return actions.tolist() if actions.ndim == 1 and actions.dtype.kind == "i" else actions.copy()


class _Oracle:
    """Applies the horizon and the crash rule to the steps of a batch."""

    def __init__(
        self, rule: CrashRule, function: Callable[..., Any] | None, horizon: int, count: int
    ) -> None:
        self._rule = rule
        self._function = function
        self._steps_left = np.full(count, horizon)
        self._returns = np.zeros(count)

    def outcomes(self, rows: Array, steps: list[Any], rewards: Array) -> Array:
        rule = self._rule
        _, _, terminations, truncations, infos = zip(*steps, strict=True)
        self._steps_left[rows] -= 1
        self._returns[rows] += rewards
        terminated = np.array(terminations, dtype=bool)
        ended = terminated | np.array(truncations, dtype=bool) | (self._steps_left[rows] == 0)
        crashed = np.where(terminated, rule.terminated, ended & rule.truncated)
        if rule.return_below is not None:
            crashed |= ended & (self._returns[rows] < rule.return_below)
        if rule.last_reward_below is not None:
            crashed |= ended & (rewards < rule.last_reward_below)
        if rule.info:
            crashed |= [bool(info.get(rule.info)) for info in infos]
        if self._function:
            crashed |= [bool(self._function(*step)) for step in steps]
        return np.where(crashed, Outcome.CRASH, ended * Outcome.PASS).astype(np.int8)


class _Episodes(Episodes):
    def __init__(
        self, envs: list[Env], resets: list[Any], oracle: _Oracle, spaces: Spaces, states: States
    ) -> None:
        self._envs = envs
        self._oracle = oracle
        self._spaces = spaces
        self._is_dict = spaces.is_dict
        self._states = states
        refused = np.array([bool(info.get("invalid")) for _, info in resets])
        outcomes = (refused * Outcome.INVALID).astype(np.int8)
        self.first = self._gather(envs, resets, np.zeros(len(envs)), outcomes)

    def step(self, rows: Array, actions: Array) -> Step:
        envs = [self._envs[row] for row in rows.tolist()]
        steps = [env.step(action) for env, action in zip(envs, _one_by_one(actions), strict=True)]
        rewards = np.array([step[1] for step in steps], dtype=np.float64).reshape(len(rows))
        return self._gather(envs, steps, rewards, self._oracle.outcomes(rows, steps, rewards))

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _gather(self, envs: list[Env], steps: list[Any], rewards: Array, outcomes: Array) -> Step:
        observations = {}
        for spec in self._spaces.observations:
            parts = [step[0][spec.name] if self._is_dict else step[0] for step in steps]
            batch = observations[spec.name] = np.array(parts, dtype=spec.dtype)
            if batch.shape[1:] != spec.shape:
                raise SetupError(
                    f"The environment declares {spec.name!r} with shape {spec.shape}, "
                    f"but returns {batch.shape[1:]}."
                )
        states = self._states(observations)
        if self._spaces.action_mask:
            masks = [np.ravel(env.get_wrapper_attr("action_masks")()) for env in envs]
            observations[ACTION_MASK] = np.array(masks, dtype=bool)
        return Step(outcomes=outcomes, observations=observations, states=states, rewards=rewards)
