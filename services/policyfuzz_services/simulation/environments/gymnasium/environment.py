"""Runs a Gymnasium environment as an `Environment`, with one new instance for each episode."""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.environment import EndingRules, Environment, EnvironmentInfo
from policyfuzz_services.domain.errors import (
    CannotDrawError,
    EpisodeError,
    LimitError,
    RestartError,
    SetupError,
)
from policyfuzz_services.domain.gym_compat import spaces_from_gymnasium
from policyfuzz_services.domain.notices.environments import HORIZON_NOT_REACHED
from policyfuzz_services.domain.physics import Physics
from policyfuzz_services.domain.records import Cases, Trajectories
from policyfuzz_services.domain.spaces import Spaces, idle_action
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.domain.summary import Finding
from policyfuzz_services.rollout.observation_names import raw_observation_names
from policyfuzz_services.runtime.user_code import CodeAccess, as_episode_error
from policyfuzz_services.simulation.environments.gymnasium import (
    crash_rules,
    episodes,
    physics,
    preflight,
)
from policyfuzz_services.simulation.environments.gymnasium.factory import (
    Env,
    find_factory,
    task_name,
    wrapper_layers,
)
from policyfuzz_services.simulation.environments.gymnasium.inputs import (
    DeclaredInputs,
    EpisodeStart,
    MakeEnv,
)
from policyfuzz_services.simulation.environments.gymnasium.shared_objects import SharedObjects
from policyfuzz_services.simulation.environments.gymnasium.states import StateEncoder
from policyfuzz_services.simulation.shared_state import UserCode

_BOX2D_SECONDS = 1 / 50


class GymnasiumEnvironment(Environment):
    """A Gymnasium id or factory, with the inputs, wrappers and crash rule of a spec."""

    def __init__(
        self, spec: EnvironmentSpec, code: CodeAccess, other_names: Sequence[str] = ()
    ) -> None:
        """Makes one trial instance, to learn the spaces, the horizon and the crash rule."""
        self._spec = spec
        self._factory = find_factory(spec, code, other_names)
        self._wrappers = [(code.load(w.name), w.arguments) for w in spec.wrappers]
        self._descriptor = code.load(spec.descriptor) if spec.descriptor else None
        self._inputs = DeclaredInputs(spec.inputs)
        self._stepper = episodes.Stepper()
        self._shared = SharedObjects()
        some_input = self._inputs.space.sample(1, np.random.default_rng(0))[0]
        with self._make_env(start := self._inputs.start(some_input, 0)) as env:
            masked = env.has_wrapper_attr("action_masks")
            spaces = spaces_from_gymnasium(env.observation_space, env.action_space, masked)
            has_limit = env.has_wrapper_attr("_max_episode_steps")
            self._time_limit = env.get_wrapper_attr("_max_episode_steps") if has_limit else None
            horizon = _resolve_horizon(spec, self._time_limit)
            default_rule = crash_rules.default_crash_rule(task_name(env))
            reads_rewards = default_rule and default_rule.reads_rewards
            self._reward_wrapper = crash_rules.find_reward_wrapper(env) if reads_rewards else ""
            if self._reward_wrapper and spec.crash:
                default_rule = None
            rule = crash_rules.effective_crash_rule(spec, default_rule)
            self._bounds = crash_rules.TerminationBounds(env) if rule.terminated else None
            is_by_termination = (spec.crash or rule).is_termination_alone
            self._cannot_crash = is_by_termination and crash_rules.never_terminates(env)
            self._frames_per_second = float(env.metadata.get("render_fps") or 30)
            if frame_rate := env.metadata.get("render_fps"):
                self.assumed_step_seconds = 1 / frame_rate
            if spec.has_scenario or spec.horizon_seconds:
                self.step_seconds = _measure_step_seconds(env, spaces, start)
                self.action_groups = physics.action_groups(env)
            core: Any = env.unwrapped
            model = core.model if spec.has_scenario and physics.uses_mujoco(core) else None
            self.code = [self._factory, *map(type, wrapper_layers(env))]
        self._watched = UserCode(self.code)
        function = code.load(rule.function) if rule.function else None
        self.rules = EndingRules(horizon=horizon, crash=rule, function=function, usual=default_rule)
        self._has_penalty = default_rule is not None and default_rule.last_reward_below is not None
        self._states = StateEncoder(spaces)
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
        if model is not None and (names := raw_observation_names(spec, size)):
            # Late, since it needs MuJoCo.
            from policyfuzz_services.simulation.environments.gymnasium.sensors import TaskSensors

            self.sensors = TaskSensors(model, names, size)

    def start(self, cases: Cases) -> episodes.GymnasiumEpisodes:
        """Makes and resets one Gymnasium instance for each case."""
        return self._start_episodes(cases, self._make_env)

    def start_with_physics(
        self, cases: Cases, prepare: Callable[[Physics], None], drawn: bool = False
    ) -> episodes.GymnasiumEpisodes:
        """Makes an instance for each case, and hands its physics to `prepare` before reset."""

        def make(start: EpisodeStart) -> Env:
            """Returns a new instance, after handing its physics to `prepare`."""
            env = self._make_rendering_env(start) if drawn else self._make_env(start)
            if drawn and not any("camera" in key for key in self._spec.arguments):
                physics.follow_with_camera(env.unwrapped)
            prepare(physics.make_physics(env.unwrapped, self._shared))
            return env

        return self._start_episodes(cases, make)

    def margins(self, trajectories: Trajectories, returns: Array, extras: Arrays) -> Array | None:
        """Returns each episode's distance from the termination bounds or `return_below`.

        The smaller distance counts where both apply. The result is None where neither does.
        """
        assert self.rules
        margins = [self._bounds.distances(trajectories)] if self._bounds else []
        if (threshold := self.rules.crash.return_below) is not None:
            margins.append(returns - threshold)
        return np.min(margins, axis=0) if margins else None

    def _start_episodes(self, cases: Cases, make: MakeEnv) -> episodes.GymnasiumEpisodes:
        """Makes and resets an instance for each case, and notes if that changed shared state."""
        is_watched, shares_state = len(cases) > 1 and bool(self._watched), False
        if is_watched:
            self._watched.mark()
        with ExitStack() as opened:
            envs, resets = [], []
            for values, env_seed in zip(cases.inputs, cases.env_seeds.tolist(), strict=True):
                start = self._inputs.start(values, env_seed)
                envs.append(opened.enter_context(make(start)))
                resets.append(episodes.reset_env(envs[-1], start.seed, start.options))
                # After each reset, since the next one may put back what it changed.
                if is_watched and not shares_state:
                    shares_state = self._watched.has_changed(with_generators=False)
            batch = episodes.GymnasiumEpisodes(envs, resets, self._states, self._stepper)
            batch.shares_state, batch.has_penalty = shares_state, self._has_penalty
            opened.pop_all()
        return batch

    def examine(self, afterwards: bool) -> list[Finding]:
        """Returns findings on the horizon, the crash rule, seeding and the first observation."""
        if afterwards:
            return []
        name, spaces, findings = self._spec.name, self.info.spaces, []
        if (limit := self._time_limit) and limit < self.info.horizon:
            notice = HORIZON_NOT_REACHED(horizon=self.info.horizon, env=name, limit=limit)
            findings.append(Finding.of("horizon", notice))
        if self._cannot_crash and not self._spec.requirements:
            detail = (
                f"Set up like this, {name!r} never terminates, so the crash rule `terminated` can "
                "never be met; declare another under env.crash."
            )
            return [*findings, Finding(name="termination", passed=False, detail=detail)]
        if self._reward_wrapper and not self._spec.crash:
            detail = (
                f"The default crash rule of {name!r} reads its rewards, which the wrapper "
                f"{self._reward_wrapper} changes; declare a rule under env.crash."
            )
            return [*findings, Finding(name="rewards", passed=False, detail=detail)]
        inputs = self._inputs.space.sample(2, np.random.default_rng(0))
        starts = [self._inputs.start(values, seed) for seed, values in enumerate(inputs)]
        with as_episode_error():
            findings += preflight.examine_crash_rule(self, bool(self._spec.requirements))
            findings += preflight.examine_generators(self._make_env, starts, spaces.action)
            findings += preflight.examine_first_observation(
                self._make_env, starts, self._spec.inputs, spaces
            )
        return findings

    def describe_behaviour(self, trajectories: Trajectories) -> Array:
        """Returns each episode's two numbers from the user's `descriptor`, or else the default."""
        if not self._descriptor:
            return super().describe_behaviour(trajectories)
        states, actions = trajectories.states, trajectories.actions
        with as_episode_error("The descriptor"):
            pairs = [self._descriptor(states[s], actions[s][1:]) for s in trajectories.spans()]
        with suppress(TypeError, ValueError):
            descriptors = np.array(pairs, dtype=np.float64)
            if descriptors.shape[1:] == (2,) and np.isfinite(descriptors).all():
                return descriptors
        raise EpisodeError(f"The descriptor should return two finite numbers, not {pairs[0]}.")

    @property
    def frames_per_second(self) -> float:
        return self._frames_per_second

    def _make_env(self, start: EpisodeStart, **extra_arguments: Any) -> Env:
        """Returns a new wrapped instance whose next reset applies `start`."""
        # Never reused: Box2D and others carry traces of one episode into the next.
        arguments = {**self._spec.arguments, **start.arguments, **extra_arguments}
        env = episodes.as_gymnasium(self._factory(**_copy_arguments(arguments)), self._spec.name)
        start.install(env)
        for wrapper, arguments in self._wrappers:
            env = wrapper(env, **_copy_arguments(arguments))
        return env

    def _make_rendering_env(self, start: EpisodeStart) -> Env:
        """Returns a new instance that renders RGB arrays, or raises `CannotDrawError`."""
        try:
            return self._make_env(start, render_mode="rgb_array")
        except TypeError as error:
            # A class with no `__init__` does not name the argument that it refuses.
            if not ("render_mode" in str(error) or "takes no arguments" in str(error)):
                raise
        if (env := self._make_env(start)).render_mode == "rgb_array":
            return env
        env.close()
        raise CannotDrawError(
            f"To be filmed, {self._spec.name!r} must take the argument render_mode."
        )


def _copy_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy of constructor arguments, since a constructor may change them."""
    return {k: copy.deepcopy(v) if isinstance(v, dict | list) else v for k, v in arguments.items()}


def _resolve_horizon(spec: EnvironmentSpec, env_limit: int | None) -> int:
    """Returns the spec's horizon or else the environment's time limit, if it is usable."""
    horizon = spec.horizon or env_limit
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


def _measure_step_seconds(env: Env, spaces: Spaces, start: EpisodeStart) -> float | None:
    """Returns the simulated seconds that one step of `env` takes, or None if that is unknown.

    It takes one step, since a wrapper may repeat each action. `env` is of no use afterwards.
    """
    core: Any = env.unwrapped
    is_mujoco = physics.uses_mujoco(core)
    declared = _declared_step_seconds(core)
    if spaces.action_mask or not (is_mujoco or declared):
        return declared
    episodes.reset_env(env, start.seed, start.options)
    start_time = core.data.time if is_mujoco else 0
    original_step, actions = core.step, []

    def counting_step(action: Any) -> Any:
        """Steps the unwrapped environment, and records that it was stepped."""
        actions.append(action)
        return original_step(action)

    core.step = counting_step
    with suppress(RestartError):
        episodes.Stepper(wants_numpy=True)([env], idle_action(spaces))
    if is_mujoco:
        seconds = core.data.time - start_time
    else:
        seconds = len(actions) * (_declared_step_seconds(core) or 0)
    return round(float(seconds), 12) if seconds > 0 else None


def _declared_step_seconds(core: Any) -> float | None:
    """Returns the step time of one of Gymnasium's own environments, and None for any other.

    A user's `dt` may be that of only a part of the step, so it is not believed.
    """
    if physics.box2d_physics_class(core):
        return _BOX2D_SECONDS
    if not type(core).step.__module__.startswith("gymnasium.envs."):
        return None
    return getattr(core, "dt", None) or getattr(core, "tau", None)
